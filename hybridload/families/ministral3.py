"""Ministral 3 and Devstral 2: a Mistral with an attention temperature, which scales queries at long positions."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.metadata import rope_from_gguf
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.temperature import Temperature
from hybridload.families.llama import LLAMA, WINDOW_KEY, windowed_attention
from hybridload.schema.config import Config
from hybridload.schema.rope import MOST_POSITIONS, rope_parameters

ROPE_FIELDS = ("llama_4_scaling_beta", "max_position_embeddings")  # nothing reads the second


def query_temperature(config: Config) -> Temperature | None:
    """Reads the attention temperature, llama_4_scaling_beta, from the RoPE block."""
    if not config.has("rope_scaling"):
        config.get("rope_parameters")  # without which transformers would take one release's YaRN and temperature
    fields = config.section(rope_parameters(config))
    context = config.integer("max_position_embeddings", most=MOST_POSITIONS)
    length = fields.integer("original_max_position_embeddings", context, most=MOST_POSITIONS)
    beta = fields.number("llama_4_scaling_beta", 0, zero=True)
    return Temperature(beta, length) if beta else None


def _describe(config: Config) -> Spec:
    attention = replace(windowed_attention(config), temperature=query_temperature(config))
    return readers.uniform(config, Layer.of(attention, readers.feed_forward(config)))


def _from_gguf(fields: GgufFields) -> Fields:
    fields.refuse("realtime_delay_tokens")  # Voxtral's
    rope = rope_from_gguf(fields)
    rope.setdefault("original_max_position_embeddings", fields.get("context_length"))
    rope["llama_4_scaling_beta"] = fields.number("attention.temperature_scale", 0, zero=True)
    if weight := fields.number("rope.scaling.yarn_log_multiplier", 0, zero=True):  # not a tenth, unlike deepseek2's
        fields.only("rope.scaling.attn_factor", 1)
        rope |= {"mscale": 1.0, "mscale_all_dim": weight}
    return {"rope_parameters": rope}


def _to_gguf(config: Config, spec: Spec) -> Fields:
    keys: Fields = {}
    if weight := rope_parameters(config).get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = float(weight)
    if temperature := query_temperature(config):
        keys["attention.temperature_scale"] = temperature.beta
        keys["rope.scaling.original_context_length"] = temperature.length
    return keys


MINISTRAL3 = Family(
    name="ministral3",
    model_types=("ministral3",),
    class_name="Ministral3ForCausalLM",
    architecture="mistral3",
    describe=_describe,
    defaults={"rms_norm_eps": 1e-5, "head_dim": 128},
    naming=LLAMA.naming,
    gguf_keys=WINDOW_KEY,
    rope_fields=ROPE_FIELDS,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)
