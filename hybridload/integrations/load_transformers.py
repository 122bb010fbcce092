"""What `hybridload.load_transformers` does: builds transformers' own model, with packed layers in it."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hybridload.backends.gpu import Gpu
from hybridload.checkpoint.lora.adapter_files import lone_adapter_at
from hybridload.checkpoint.opened import Checkpoint, open_whole
from hybridload.errors import HybridLoadError, OptionError, SourceNotFoundError, UnavailableError, UnsupportedError
from hybridload.integrations.load_into import fill
from hybridload.integrations.placement import PlacedLayers, packable_names, placed_layers, replace_layers
from hybridload.integrations.torch_modules import PackedWeight
from hybridload.integrations.torch_threads import limit_threads_in_small_steps
from hybridload.loading.devices import choose_gpus, start_or_fall_back
from hybridload.loading.load import parts_to_run
from hybridload.options import LoadOptions
from hybridload.sources.resolve import parse
from hybridload.utils import PathLike

log = logging.getLogger(__name__)

OLDEST_TRANSFORMERS = (5, 15)  # before it, DeepSeek-V2 lacks part of its YaRN scaling
_DTYPES = {"auto": torch.float32, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Fields that tell how a model was stored, or what code to run for it. That is not for a file to say.
_DROPPED = re.compile("model_type|quantization_config|auto_map|(torch_)?dtype|_name_or_path|.*_implementation.*")
_HONOURED = (
    *("experts", "overlay", "config", "select", "overrides", "revision"),
    *("device", "backend", "threads", "context", "ram", "vram", "quant", "sparse"),
)
_REMEDIES = {
    "lora": "Load the base model, and give it to peft.PeftModel.from_pretrained.",
    "parallel": "Pass a batch to the model.",
    "draft": "Pass `assistant_model` to generate().",
    "kv_type": "The cache is transformers' own, in the model's `dtype`.",
    "chat_template": "Set it on the tokenizer.",
}


def _check_options(options: LoadOptions) -> None:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
        raise UnavailableError(
            f"load_transformers needs transformers {'.'.join(map(str, OLDEST_TRANSFORMERS))} or later, "
            f"not {transformers.__version__}. Run: pip install --upgrade transformers",
            extra="torch",
        )
    options.refuse_all_but(_HONOURED, "load_transformers", _REMEDIES)
    if options.backend == "llama.cpp":
        raise OptionError("load_transformers cannot honour backend='llama.cpp'. Use hybridload.load.", option="backend")


def _float_type(dtype: object) -> torch.dtype:
    """The default is the kernels' float32, as any other type costs a conversion on each side of every layer."""
    if (name := str(dtype or "auto").removeprefix("torch.")) not in _DTYPES:
        raise OptionError(f"dtype={dtype!r} should be one of: {', '.join(_DTYPES)}.", option="dtype")
    return _DTYPES[name]


def _check_attention(name: str | None) -> None:
    """Refuses an attention kernel that is not installed, which transformers would try to download."""
    if flash := re.search(r"flash_attention_(\d)", str(name)):
        is_installed = getattr(transformers.utils, f"is_flash_attn_{flash[1]}_available", lambda: False)()
    else:
        is_installed = name in (None, "eager", *ALL_ATTENTION_FUNCTIONS.valid_keys())
    if not is_installed:
        raise UnavailableError(
            f"attn_implementation={name!r} is not installed, or cannot run here. Leave it out, or pass 'eager'.",
            option="attn_implementation",
        )


def with_floats(fields: dict[str, Any]) -> Any:
    """transformers saves an infinity as {"__float__": "Infinity"}, and decodes that only from a file."""
    return json.loads(re.sub(r'\{"__float__": "(-?Infinity|NaN)"\}', r"\1", json.dumps(fields)))


def _auto_class(config: transformers.PreTrainedConfig) -> Any:
    """transformers lists Mistral4ForCausalLM only among the models for pretraining."""
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_listed else transformers.AutoModelForPreTraining


def _name_or_path(path: PathLike, checkpoint: Checkpoint, options: LoadOptions) -> str:
    """What PEFT saves as an adapter's base model. It is empty where that name alone would load another model."""
    if options.experts or options.overlay or options.overrides or options.config or options.revision:
        return ""
    if checkpoint.assembly.modelfile:
        return checkpoint.name
    found, selector = parse(path, options.select)
    name = str(found.absolute()) if isinstance(found, Path) else found
    return f"{name}:{selector}" if selector else name


def _skeleton(checkpoint: Checkpoint, name_or_path: str, dtype: torch.dtype, attention: str | None) -> Any:
    """Builds the model on the meta device, without weights."""
    name, family = checkpoint.name, checkpoint.assembly.identity.family
    assert family is not None
    if family.model_types[0] not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{name} is a {family.name}, for which transformers {transformers.__version__} has no class. "
            "Use hybridload.load.",
            path=name,
        )
    if checkpoint.parts.spec.merge:
        raise UnsupportedError(
            f"{name} is a {family.name}, and load_transformers takes no model with several residual streams. "
            "Use hybridload.load, or load_into.",
            path=name,
        )
    if family.wrapper_type:
        raise UnsupportedError(
            f"{name} is a {family.name}, for which transformers has no class without the vision model. "
            "Use hybridload.load.",
            path=name,
        )
    fields = {field: value for field, value in checkpoint.config.items() if not _DROPPED.fullmatch(field)}
    fields |= {"architectures": [family.class_name], "tie_word_embeddings": checkpoint.parts.tied}
    try:
        config = transformers.AutoConfig.for_model(family.model_types[0], **with_floats(fields))
        config.name_or_path = name_or_path
        with torch.device("meta"):
            model = _auto_class(config).from_config(config, dtype=dtype, attn_implementation=attention)
    except Exception as error:  # transformers raises errors of many kinds
        raise UnsupportedError(f"transformers cannot build a model for {name}: {error}", path=name) from error
    for tensor_name, tensor in model.state_dict(keep_vars=True).items():
        if any(each in tensor_name for each in model._keep_in_fp32_modules_strict or ()):
            tensor.data = tensor.data.float()
    return model


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "This model's weights are packed in the files that it was loaded from. For a folder that transformers reads, "
        "use hybridload.convert(source, folder). An adapter is saved by its own save_pretrained."
    )


def _leave_out_of_adapter(layer: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Drops the packed embedding or head from the state dict of a PEFT model.

    PEFT saves those two beside an adapter that targets them, in case they were resized. Packed ones cannot have
    changed, and have no storage to save.
    """
    if "base_model.model." in prefix and isinstance(layer.weight, PackedWeight) and not layer.weight.requires_grad:
        del state[f"{prefix}weight"]


def _set_generation_defaults(model: Any, checkpoint: Checkpoint) -> None:
    try:
        settings = checkpoint.generation_config()
    except HybridLoadError as error:  # the model itself needs no tokenizer
        level = logging.INFO if isinstance(error, SourceNotFoundError) else logging.WARNING
        log.log(level, "generate() takes its end token from the config alone, and no sampling defaults. %s", error)
    else:
        model.generation_config.update(**{name: value for name, value in settings.items() if value is not None})


def _filled(model: Any, checkpoint: Checkpoint, layers: PlacedLayers) -> transformers.PreTrainedModel:
    fill(model, checkpoint, layers.device, spared=packable_names(model))
    replace_layers(model, layers)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.register_state_dict_post_hook(_leave_out_of_adapter)
    limit_threads_in_small_steps(model)
    _set_generation_defaults(model, checkpoint)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            vars(module)["save_pretrained"] = _refuse_to_save
    ready: transformers.PreTrainedModel = model.eval()
    return ready


def _refuse_adapter(path: PathLike) -> NoReturn:
    message = f"load_transformers cannot apply the LoRA adapter of {path}. {_REMEDIES['lora']}"
    raise OptionError(message, option="lora")


def load_pretrained(
    path: PathLike, options: LoadOptions, dtype: torch.dtype | str | None, attention: str | None
) -> transformers.PreTrainedModel:
    """Returns a transformers model whose linear layers, embedding and experts run on our kernels."""
    float_type = _float_type(dtype)
    _check_options(options)
    _check_attention(attention)
    if lone_adapter_at(path, options.select, options.revision):  # before its base is downloaded
        _refuse_adapter(path)
    gpus = choose_gpus(options)
    checkpoint = open_whole(path, options)
    if checkpoint.assembly.adapter:  # from an Ollama Modelfile
        _refuse_adapter(path)
    parts, name = parts_to_run(checkpoint, options), _name_or_path(path, checkpoint, options)

    def start(gpus: Sequence[Gpu]) -> transformers.PreTrainedModel:
        model = _skeleton(checkpoint, name, float_type, attention)
        with placed_layers(parts, options, gpus) as layers:
            return _filled(model, checkpoint, layers)

    return start_or_fall_back(gpus, options, start)
