"""Accounts for the config fields and GGUF keys that a family's reader did not ask for.

What a reader asks for is obeyed, or refused there. The rest is harmless, as listed here or in the family, or unknown.
A name that ends in "." or "_" stands for all that begin with it.
"""

from collections.abc import Iterable, Mapping

from hybridload.architecture.family import Family, GgufFields
from hybridload.errors import listed
from hybridload.schema.config import Config

HARMLESS_FIELDS = """
    model_type architectures auto_map dtype torch_dtype transformers_version name_or_path _ unsloth_ transformers.
    quantization quantization_config compression_config tokenizer_class vision_config
    use_cache cache_implementation attn_implementation return_dict output_attentions output_hidden_states
    output_router_logits chunk_size_feed_forward torchscript use_bfloat16 tf_legacy_loss pretraining_tp
    initializer_range attention_dropout gradient_checkpointing router_aux_loss_coef router_jitter_noise
    num_nextn_predict_layers num_mtp_layers mtp_ intermediate_size
    bos_token_id eos_token_id pad_token_id sep_token_id image_token_id video_token_id
    id2label label2id is_decoder is_encoder_decoder add_cross_attention tie_encoder_decoder pruned_heads
    do_sample temperature top_k top_p typical_p repetition_penalty encoder_repetition_penalty max_length min_length
    num_beams num_beam_groups num_return_sequences early_stopping diversity_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size output_scores return_dict_in_generate remove_invalid_values
""".split()  # noqa: SIM905

HARMLESS_KEYS = (
    *("vocab_size", "attention.value_length", "embedding_length_out"),  # the tensors' shapes are checked instead
    *("attention.layer_norm_epsilon", "rope.scaling.finetuned", "rope.scaling.alpha", "tensor_data_layout"),
    *("rope.dimension_sections", "rope.section_order", "deepstack_mapping"),  # these place images, not text
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),  # see `window_from_gguf`
    *("classifier.", "classifier_free_guidance", "decision."),  # other uses of the same model
)

ROPE_FIELDS = """
    rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings attention_factor
    low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim short_factor long_factor
    mrope_section mrope_interleaved attn_factor extrapolation_factor finetuned
""".split()  # noqa: SIM905


def unknown_among(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """Lists the names that are not known, either in full or by their beginning."""
    known = set(known)
    prefixes = tuple(name for name in known if name.endswith((".", "_")))
    return sorted(name for name in names if name not in known and not name.startswith(prefixes))


def _unread(config: Config) -> list[str]:
    return [name for name, value in config.values.items() if value is not None and name not in config.asked]


def _rope_names(block: object) -> list[str]:
    """Lists the fields of a RoPE block, which may hold another for each kind of layer."""
    if not isinstance(block, Mapping):
        return []
    nested = [name for value in block.values() for name in _rope_names(value)]
    return nested + [name for name, value in block.items() if value is not None and not isinstance(value, Mapping)]


def account_for_fields(config: Config, family: Family) -> None:
    """Reports the config's unread fields.

    Training tools leave fields of their own, which only a model that brings its own code could depend on.
    """
    config.only("is_causal", not family.is_encoder)
    if not family.is_encoder and "Bidirectional" in str(config.values.get("architectures")):
        config.only("architectures")  # LFM2's encoders differ from its decoders in nothing else
    config.refuse(*(name for name in ("use_bidirectional_attention", "per_layer_config") if name not in config.asked))
    in_rope = {name for block in ("rope_scaling", "rope_parameters") for name in _rope_names(config.values.get(block))}
    if unknown := unknown_among(in_rope, (*ROPE_FIELDS, *family.rope_fields)):
        config.warn(
            f"{config.origin} has unknown RoPE settings, which are ignored: {listed(unknown)}. "
            "If the model depends on them, its answers will be wrong."
        )
    if unknown := unknown_among(_unread(config), (*HARMLESS_FIELDS, *family.harmless_fields)):
        ignored = f"{config.origin} has fields that a {family.name} model does not use: {listed(unknown)}."
        if config.has("auto_map"):
            config.warn(f"{ignored} If its own code (auto_map) uses them, its answers here will be wrong.")
        else:
            config.note(ignored)


def account_for_keys(fields: GgufFields, family: Family) -> None:
    """Reports the GGUF's unread keys, and refuses those that llama.cpp would obey."""
    fields.only("attention.causal", not family.is_encoder)
    fields.only("rope.scaling.yarn_ext_factor", 1)
    # llama.cpp applies these to every architecture.
    for key, plain in (("expert_count", (0,)), ("expert_group_count", (0, 1)), ("expert_group_used_count", (0, 1))):
        if key not in fields.asked:
            fields.only(key, *plain)
    if unknown := unknown_among(_unread(fields), (*HARMLESS_KEYS, *family.harmless_keys)):
        fields.warn(
            f"{fields.origin} has keys that are unknown for its architecture, and are ignored: {listed(unknown)}. "
            "If the model depends on them, its answers will be wrong; backend='llama.cpp' may know them."
        )
