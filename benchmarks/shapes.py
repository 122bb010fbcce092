"""Writes a GGUF with the layer shapes of a large model and random weights, to measure speed on."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.large_configs import CONFIGS
from hybridload.architecture.family import Fields
from hybridload.architecture.metadata import gguf_from_config
from hybridload.checkpoint.identity import Identity, from_config
from hybridload.conversion.writing import add_keys
from hybridload.formats.tensor_types import TYPES, TensorType
from hybridload.quantization.recipes import RECIPES, is_quantizable, type_for
from hybridload.schema.table import Convention, Entry

_BY_LAYER = ("layer_types", "mlp_layer_types", "hybrid_override_pattern", "compress_ratios")
EVEN = 0.25  # the share of the choices that the busiest quarter of the experts takes, if routing is not skewed
# Where a block has its F16 factors, and their proportions. Q4_K's second one centres the values.
_FACTORS = {"Q4_K": {0: 1, 2: 7.5}, "Q6_K": {208: 1}, "Q5_0": {0: 1}, "Q8_0": {0: 1}}
# What each kind of block adds to the embedding, over all layers: enough to show in the logits, and no more.
_OUTPUT_GAINS = dict.fromkeys(("attn_output", "attn_output_b", "ssm_out", "ffn_down", "ffn_down_shexp"), 0.5)
_OUTPUT_GAINS["ffn_down_exps"] = 1.0


def entries_of(identity: Identity, convention: Convention) -> list[Entry]:
    table = identity.family.table(identity.spec, identity.family.naming)
    return list(dict.fromkeys(table.usual(convention, part) for part in table.parts))


@cache
def block_pool(kind: gguf.GGMLQuantizationType, deviation: float) -> np.ndarray:
    """Blocks to draw from: random bytes, with factors that give their values this deviation."""
    generator, count = np.random.default_rng(0), 2**14
    blocks = generator.integers(256, size=(count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind.name == "Q4_K":  # each group's minimum follows its scale, or the groups' offsets would outweigh the rest
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = blocks[:, 12:16] % 16 * 0x11
    signs = generator.choice([-1, 1], count)

    def set_factors(size: float) -> None:
        for offset, proportion in _FACTORS[kind.name].items():
            blocks.view(np.float16)[:, offset // 2] = signs * size * proportion

    set_factors(1)
    set_factors(deviation / gguf.dequantize(blocks, kind).std())
    return blocks


@cache
def router_gains(experts: int, chosen: int, busy_share: float) -> np.ndarray:
    """An expert whose score varies more is chosen more often. The spread of the gains is found by simulation."""
    generator = np.random.default_rng(0)
    scores, ranks = generator.normal(size=(4096, experts)), generator.normal(size=experts)
    for spread in np.arange(0, 2, 0.005):
        gains = np.exp(spread * ranks)
        choices = np.argpartition(-scores * gains, chosen)[:, :chosen]
        counts = np.sort(np.bincount(choices.ravel(), minlength=experts))
        if counts[-(experts // 4) :].sum() >= busy_share * choices.size:
            return gains
    raise ValueError(f"A quarter of {experts} experts cannot be made to take {busy_share:.0%} of the choices.")


def shared_kv_layers(config: dict[str, Any], layers: int) -> dict[str, int]:
    """About the same share of fewer layers reads earlier KV caches, of which the last is a global layer's."""
    if not (shared := config.get("num_kv_shared_layers")):
        return {}
    period = config["layer_types"].index("full_attention") + 1
    periods = max(1, round(layers * (1 - shared / config["num_hidden_layers"]) / period))
    return {"num_kv_shared_layers": max(0, layers - periods * period)}


class RandomModel:
    """The first layers of one of `CONFIGS`, with random weights."""

    def __init__(
        self, name: str, layers: int, busy_share: float, tokenizer: Path | None = None, overrides: Fields | None = None
    ) -> None:
        fields = gguf.GGUFReader(tokenizer).fields if tokenizer else {}
        self.tokenizer = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}
        vocabulary = {"vocab_size": len(self.tokenizer["tokenizer.ggml.tokens"])} if tokenizer else {}
        shortened = {field: CONFIGS[name][field][:layers] for field in _BY_LAYER if field in CONFIGS[name]}
        shortened |= shared_kv_layers(CONFIGS[name], layers)
        self.identity = from_config(
            CONFIGS[name] | shortened | vocabulary | {"num_hidden_layers": layers}, name, overrides
        )
        self.layers, self.busy_share = layers, busy_share
        self.chosen_experts = CONFIGS[name].get("num_experts_per_tok", 0)
        self.generator = np.random.default_rng(0)

    def type_of(self, entry: Entry) -> TensorType:
        if entry.parts[0].holds_indices:
            return TYPES["I32"]
        if not is_quantizable(entry.parts[0]):
            return TYPES["F32"]
        return type_for(RECIPES["Q4_K_M"], entry.parts, entry.shape[-1], self.identity.spec, tied=False)

    def blocks_of(self, kind: TensorType, deviation: float) -> np.ndarray:
        return block_pool(gguf.GGMLQuantizationType[kind.name], deviation)

    def size_of(self, entry: Entry) -> int:
        return self.type_of(entry).bytes_of(math.prod(entry.shape))

    def data_of(self, entry: Entry) -> np.ndarray:
        if entry.name.endswith("ssm_a"):  # a rate of decay of 1, with the family's sign
            return entry.transform.values[0](np.zeros(entry.shape, np.float32))
        if not entry.parts[0].columns:
            return np.ones(entry.shape, np.float32)
        if entry.parts[0].holds_indices:
            ranks = self.generator.random((entry.shape[0], self.identity.spec.expert_count), np.float32).argsort()
            return ranks[:, : entry.shape[1]].astype(np.int32)
        role = entry.name.split(".")[-2]
        deviation = 1.0 if role == "token_embd" else entry.shape[-1] ** -0.5
        if role == "ffn_gate_inp":
            gains = self.generator.permutation(router_gains(entry.shape[0], self.chosen_experts, self.busy_share))
            return (self.generator.normal(0, deviation, entry.shape) * gains[:, None]).astype(np.float32)
        if role in _OUTPUT_GAINS:
            deviation *= _OUTPUT_GAINS[role] / math.sqrt(self.layers)
        kind = self.type_of(entry)
        if kind.name == "F32":
            return self.generator.normal(0, deviation, entry.shape).astype(np.float32)
        pool, count = self.blocks_of(kind, deviation), math.prod(entry.shape) // kind.block_values
        return pool.take(self.generator.integers(len(pool), size=count, dtype=np.int32), axis=0)

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        family, spec = self.identity.family, self.identity.spec
        keys, _ = gguf_from_config(family, self.identity.config(), spec)
        add_keys(writer, {f"{family.architecture}.{key}": value for key, value in keys.items()})
        if self.tokenizer:
            add_keys(writer, self.tokenizer)
            return
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens + [f"w{index}" for index in range(len(tokens), spec.vocabulary)])

    def write(self, path: Path) -> None:
        """Writes the GGUF, one tensor at a time. The file gets its name only once it is whole."""
        unfinished, entries = path.with_name(f"{path.name}.part"), entries_of(self.identity, "gguf")
        writer = gguf.GGUFWriter(unfinished, self.identity.family.architecture)
        self.add_metadata(writer)
        rope_tensors = gguf_from_config(self.identity.family, self.identity.config(), self.identity.spec)[1]
        for name, values in rope_tensors.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for entry in entries:
            writer.add_tensor_info(
                entry.name, entry.shape, np.dtype(np.float32), self.size_of(entry), self.type_of(entry).ggml_id
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in rope_tensors.values():
            writer.write_tensor_data(values)
        for entry in entries:
            writer.write_tensor_data(self.data_of(entry))
        writer.close()
        unfinished.replace(path)


def layers_within(name: str, size: int) -> int:
    """The most layers of a model whose file has at most that size. They go by fours, as a hybrid's do."""
    for layers in range(CONFIGS[name]["num_hidden_layers"], 4, -4):
        model = RandomModel(name, layers, EVEN)
        if sum(map(model.size_of, entries_of(model.identity, "gguf"))) <= size:
            return layers
    return 4


def shapes(
    name: str,
    path: Path,
    layers: int,
    busy_share: float,
    tokenizer: Path | None = None,
    overrides: Fields | None = None,
) -> None:
    """Writes a GGUF with the layer shapes of a large model and random weights.

    It has Q4_K_M's types. Its embedding outweighs its layers, so each token is routed on its own.
    """
    RandomModel(name, layers, busy_share, tokenizer, overrides).write(path)
