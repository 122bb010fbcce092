"""Lays a checkpoint out as a folder: for transformers, or in ktransformers' merged layout."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridload.architecture.pooling import DENSE_MODULES, POOLING_FIELDS, pooling_fields
from hybridload.architecture.tensors import HEAD
from hybridload.architecture.tower_family import Wrapper
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.tower import Tower
from hybridload.checkpoint.weight import Weight
from hybridload.conversion.choices import ConvertSettings, GgufOutputs
from hybridload.conversion.gguf_tokenizer import padding_token
from hybridload.conversion.kept_tower import processor_files, tower_weights, wrapper_fields
from hybridload.conversion.module_files import module_files
from hybridload.conversion.writing import File, json_file, safetensors_file, shards
from hybridload.errors import OptionError, UnsupportedError
from hybridload.formats.stored import LoadedBytes, StoredTensor
from hybridload.formats.tensor_types import FLOATS, TYPES, TensorType
from hybridload.formats.text_files import read_stored
from hybridload.quantization.quantizers import OutputTensor, constant, quantize
from hybridload.quantization.recipes import is_quantizable
from hybridload.schema.table import Entry
from hybridload.sources.hub import TOKENIZER_FILES, TOKENIZER_SUBSTITUTES
from hybridload.text.tokenizer import Tokenizer
from hybridload.text.tokenizer_files import TextFolder, templates_in

_SHARD_BYTES = 5 * 2**30
_TORCH_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
INDEX_FILE = "model.safetensors.index.json"


def tokenizer_paths(folder: Path) -> list[Path]:
    """The tokenizer's files in a folder."""
    patterns = (*TOKENIZER_FILES, *TOKENIZER_SUBSTITUTES, "vocab.json", "merges.txt")
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _float_type(checkpoint: Checkpoint, options: ConvertSettings) -> TensorType:
    if options.recipe:
        if options.recipe.base not in FLOATS:
            raise OptionError(
                f"Safetensors cannot hold {options.type}. Choose from {', '.join(FLOATS)}. For a GGUF, end the "
                "destination in .gguf; for the experts of ktransformers' layout, use `experts_type`.",
                option="type",
            )
        return TYPES[options.recipe.base]
    sizes = Counter[str]()
    for tensor in (tensor for source in checkpoint.assembly.sources for tensor in source.tensors.values()):
        sizes[tensor.type.name if tensor.type.name in FLOATS else "BF16"] += math.prod(tensor.shape)
    return TYPES[sizes.most_common(1)[0][0]]


def _holds_exactly(target: TensorType, weight: Weight) -> bool:
    values = weight.numpy().reshape(1, -1)
    stored = StoredTensor("", LoadedBytes(quantize(values, target), Path()), 0, values.shape, target)
    # What is computed back, as A_log is from its exponential, is off by the last bits of a float32.
    slack = 2**-21 if weight.view_of(0).functions else 0
    return bool(np.allclose(stored.values(), values, rtol=slack, atol=slack))


def _float_output(name: str, entry: Entry, weight: Weight, usual: TensorType, options: ConvertSettings) -> OutputTensor:
    """A tensor in a float type.

    Small ones, which GGUF widens to F32, go back to the model's type if nothing is lost.
    """
    if entry.parts[0].holds_indices:
        return OutputTensor(name, weight, TYPES["I64"])
    if is_quantizable(entry.parts[0]):
        return OutputTensor(name, weight, TYPES[weight.type] if weight.type in FLOATS and not options.recipe else usual)
    return OutputTensor(name, weight, usual if _holds_exactly(usual, weight) else TYPES["F32"])


def _tokenizer_file(tokenizer: Tokenizer) -> File:
    """tokenizer.json, without the tokens that a GGUF lists for the padding at the end, which must never be sampled."""
    document, last = tokenizer.standalone(), tokenizer.size - 1
    ids = document["model"]["vocab"]  # a Unigram model's is a list
    while isinstance(ids, dict) and ids.get(padding_token(last)) == last:
        del ids[padding_token(last)]
        last -= 1
    return File("tokenizer.json", json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode())


def _is_adapters(folder: Path, checkpoint: Checkpoint) -> bool:
    return checkpoint.assembly.adapter is not None and checkpoint.assembly.adapter.path.parent == folder


def _text_files(checkpoint: Checkpoint) -> Iterator[File]:
    """The tokenizer's files. They are copied if one folder has them all, and otherwise written anew."""
    tokenizer = checkpoint.tokenizer
    settings, origin = tokenizer.settings, Path(tokenizer.settings.origin)
    if (folder := TextFolder.at(origin)) and templates_in(folder) == settings.templates:
        paths = [*tokenizer_paths(origin), *sorted(origin.glob("tokenization_*.py"))]
        yield from (File(str(path.relative_to(origin)), read_stored(path)) for path in paths)
        # An adapter's generation config lacks what comes from its base.
        if (generation := origin / "generation_config.json").exists() and not _is_adapters(origin, checkpoint):
            yield File(generation.name, read_stored(generation))
            return
    else:
        fields = {**tokenizer.transformers_settings(), "tokenizer_class": "PreTrainedTokenizerFast"}
        del fields["padding_side"], fields["chat_template"]
        if (spec := checkpoint.parts.spec).head:
            inputs = ["input_ids", *(["token_type_ids"] if spec.stem else []), "attention_mask"]
            fields |= {"model_max_length": spec.usual_context, "model_input_names": inputs}
        if settings.templates.keys() - {"default"}:
            fields["chat_template"] = [{"name": name, "template": text} for name, text in settings.templates.items()]
        elif settings.templates:
            yield File("chat_template.jinja", settings.templates["default"].encode())
        yield _tokenizer_file(tokenizer)
        yield json_file("tokenizer_config.json", fields)
    if not checkpoint.parts.spec.head:
        yield json_file("generation_config.json", checkpoint.generation_config())


def _wrapper(checkpoint: Checkpoint, tower: Tower | None) -> Wrapper | None:
    """The multimodal model to write: if there is a tower, or if transformers has no class for the text model alone."""
    family = checkpoint.assembly.identity.family
    assert family is not None
    if tower:
        return tower.config.family.wrappers[family.name]
    if not family.wrapper_type:
        return None
    wrapper = Wrapper(family.wrapper_type, family.class_name)
    return wrapper if family.is_nested_in_wrapper else replace(wrapper, text_names={})


def _entries(checkpoint: Checkpoint, wrapper: Wrapper | None) -> list[Entry]:
    """The entries to write: the usual ones, but for the experts of a wrapper that wants them stacked."""
    entries, table = checkpoint.entries("hf"), checkpoint.parts.table
    if not (wrapper and wrapper.stacks_experts):
        return entries
    stacks = [table.entries[name][0] for name in sorted(table.maybe_transposed)]
    return [*(each for each in entries if not each.parts[0].is_expert), *stacks]


def _config_files(
    checkpoint: Checkpoint, usual: TensorType, *, keep_fp8: bool, has_mtp: bool = False, tower: Tower | None = None
) -> Iterator[File]:
    identity, parts = checkpoint.assembly.identity, checkpoint.parts
    assert identity.family is not None
    dropped = {"torch_dtype", "transformers_version", "_name_or_path"}
    dropped |= set() if keep_fp8 else {"quantization_config", "compression_config"}
    implied = {name: of(checkpoint.tokenizer.pipeline) for name, of in identity.family.from_tokenizer.items()}
    dropped |= {name for name, value in implied.items() if identity.values.get(name) == value}
    config: dict[str, Any] = {name: value for name, value in identity.values.items() if name not in dropped}
    if pooling := pooling_fields(parts.spec):  # files of their own have all but a reranker's activation
        config = {name: value for name, value in config.items() if name not in POOLING_FIELDS and value is not None}
    if activation := pooling.get("activation_fn"):
        config["sentence_transformers"] = {"activation_fn": activation}
    else:  # a reranker's class is not its family's usual one
        config["architectures"] = [identity.family.class_name]
    config |= {
        "dtype": _TORCH_NAMES[usual.name],
        "tie_word_embeddings": parts.tied,
    }
    if has_mtp and identity.family.mtp:
        config[identity.family.mtp.count_field] = 1
    config["model_type"] = identity.family.model_types[0]
    if identity.family.name != "minicpm":  # transformers has a class for every other family
        config.pop("auto_map", None)
    if "auto_map" in config:  # the model's own code is copied, and never run
        folder = checkpoint.assembly.sources[0].path.parent
        code = sorted([*folder.glob("configuration_*.py"), *folder.glob("modeling_*.py")])
        yield from (File(path.name, read_stored(path)) for path in code)
    if wrapper := _wrapper(checkpoint, tower):
        del config["architectures"]
        config = {
            "architectures": [wrapper.class_name],
            "model_type": wrapper.model_type,
            **{name: config[name] for name in ("dtype", "tie_word_embeddings")},
            "text_config": config | {"model_type": wrapper.text_type or config["model_type"]},
            **(wrapper_fields(tower, checkpoint) if tower else {}),
        }
    yield from processor_files(tower) if tower else ()
    yield json_file("config.json", identity.family.to_config(config))


def safetensors_files(
    checkpoint: Checkpoint, mtp: Checkpoint | None, tower: Tower | None, options: ConvertSettings
) -> list[File]:
    """Plans a folder for transformers: the shards and their index, the tokenizer and the config."""
    if options.experts_type or options.imatrix or options.pre_tokenizer:
        raise OptionError(
            "`experts_type`, `imatrix` and `pre_tokenizer` do not apply to plain safetensors.", option="experts_type"
        )
    usual, wrapper = _float_type(checkpoint, options), _wrapper(checkpoint, tower)
    outputs = [
        _float_output(name, entry, each[name], usual, options)
        for each in ([checkpoint] if mtp is None else [checkpoint, mtp])
        for entry in _entries(each, wrapper)
        for name in entry.names()
    ]
    outputs += [OutputTensor(name, checkpoint[name], TYPES["I64"]) for name in checkpoint.parts.table.constants]
    if wrapper:
        outputs = [replace(each, name=wrapper.wrapped(each.name)) for each in outputs]
        for entry, weight in tower_weights(tower, "hf") if tower else ():
            outputs.append(_float_output(wrapper.tower_prefix + entry.name, entry, weight, usual, options))
    dense = [each for each in outputs if each.name.startswith(DENSE_MODULES)]
    outputs = [each for each in outputs if not each.name.startswith(DENSE_MODULES)]
    groups = shards(outputs, options.shard_bytes or _SHARD_BYTES)
    files = [
        safetensors_file(f"model-{number + 1:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups)
    ]
    index = {
        "metadata": {"total_size": sum(output.size for output in outputs)},
        "weight_map": {output.name: file.name for file in files for output in file.tensors},
    }
    return [
        *files,
        json_file(INDEX_FILE, index),
        *_text_files(checkpoint),
        *module_files(checkpoint.parts.spec, dense),
        *_config_files(checkpoint, usual, keep_fp8=False, has_mtp=mtp is not None, tower=tower),
    ]


def _merged_outputs(
    checkpoint: Checkpoint, name: str, entry: Entry, usual: TensorType, options: ConvertSettings
) -> Iterator[OutputTensor]:
    """Yields the tensors of the merged layout for one weight.

    `name` is a GGUF name, and `entry` the Hugging Face layout that it gets.
    """
    weight = checkpoint[entry.name]
    stored = weight.whole
    if stored and stored.scales and stored.type.name == "F8_E4M3" and not options.recipe:
        for suffix, tensor in (("", stored), ("_scale_inv", stored.scales.tensor)):
            bare = StoredTensor(tensor.name, tensor.storage, tensor.offset, tensor.shape, tensor.type)
            yield OutputTensor(name + suffix, Weight.as_stored(name, bare), tensor.type)
    else:
        yield _float_output(name, entry, weight, usual, options)


def ktransformers_files(checkpoint: Checkpoint, options: ConvertSettings) -> list[File]:
    """Plans a folder in ktransformers' merged layout, with a file for each layer.

    Routed experts are GGUF's bytes. The rest is as in transformers, but under GGUF's names.
    """
    table, usual = checkpoint.parts.table, _float_type(checkpoint, options)
    if not checkpoint.parts.spec.expert_count or options.split_size:
        raise OptionError(
            "The ktransformers layout is for models with experts, and has a file for each layer.", option="format"
        )
    by_layer: dict[int, list[OutputTensor]] = defaultdict(list)
    gguf_outputs = GgufOutputs(checkpoint, options)
    for entry in [*checkpoint.entries("gguf"), *([table.usual("gguf", HEAD)] if checkpoint.parts.tied else [])]:
        part = entry.parts[0]
        outputs = by_layer[0 if part.layer is None else part.layer + 1]
        if part.is_expert and part.columns:
            packed = gguf_outputs.of(entry)
            if packed.global_scales is not None:
                message = f"The ktransformers layout has no place for the global scales of NVFP4, as in {entry.name}."
                raise OptionError(f"{message} Pass `experts_type`, or convert to a GGUF.", option="experts_type")
            type_name, type_id = entry.name.replace(".weight", ".ggml_type"), np.array(packed.type.ggml_id, np.int64)
            outputs += [replace(packed, flat=True), constant(type_name, type_id, "I64", packed.weight)]
        elif part.role != "attn_v_b":
            layout = table.usual("hf", part.name)
            if layout.parts != entry.parts and part.role != "attn_k_b":
                message = f"The ktransformers layout has no name for {layout.name}. Convert this model to a GGUF."
                raise UnsupportedError(message, name=layout.name)
            outputs += _merged_outputs(checkpoint, entry.name.replace("attn_k_b", "attn_kv_b"), layout, usual, options)
    files = [
        safetensors_file(f"model-{number:05}-of-{len(by_layer) - 1:05}.safetensors", by_layer[number])
        for number in sorted(by_layer)
    ]
    keep_fp8 = any(output.type.name == "F8_E4M3" for file in files for output in file.tensors)
    return [*files, *_text_files(checkpoint), *_config_files(checkpoint, usual, keep_fp8=keep_fp8)]
