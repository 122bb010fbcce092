"""What the options change of a model before it is planned: sparse attention, `quant` and a LoRA."""

from dataclasses import replace

from hybridload.checkpoint.lora.lora_parts import with_lora_parts
from hybridload.checkpoint.parts import Parts
from hybridload.options import LoadOptions


def as_it_runs(options: LoadOptions) -> LoadOptions:
    """The options with which to open a model that is to run."""
    if options.sparse:
        return options
    return replace(options, overrides={**(options.overrides or {}), "sparse_config": None})


def quantized_with_lora(parts: Parts, options: LoadOptions) -> Parts:
    """Returns the weights after `quant`, with a LoRA's matrices beside them. Both are read here."""
    if options.quant:
        from hybridload.quantization.in_memory import quantized

        parts = quantized(parts, options)
    return with_lora_parts(parts)
