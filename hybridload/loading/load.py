"""What `hybridload.load` does."""

import os
from pathlib import Path

from hybridload.checkpoint.checkpoint import Checkpoint, open_whole
from hybridload.checkpoint.parts import Parts
from hybridload.errors import UnsupportedError
from hybridload.formats.text_files import read_text
from hybridload.generation.model import Model
from hybridload.generation.sequence import SequencePool
from hybridload.generation.stream import Engine, Runner
from hybridload.loading.devices import Placement, place
from hybridload.loading.drafts import draft_source
from hybridload.loading.runtime import start
from hybridload.options import LoadOptions
from hybridload.sources.resolve import PathLike


def template_text(template: PathLike | None) -> str | None:
    """A template is given as its text, which has Jinja's braces, or as its file."""
    if template is None or (isinstance(template, str) and ("{%" in template or "{{" in template)):
        return template
    return read_text(Path(os.fspath(template)).expanduser())


def open_to_run(path: PathLike, options: LoadOptions) -> tuple[Checkpoint, Parts]:
    checkpoint = open_whole(path, options)
    name = checkpoint._assembly.name
    parts = checkpoint._parts
    if parts.spec.eagle:
        raise UnsupportedError(f"{name} is an Eagle3 head, not a model. Pass it as `draft` (--draft).", path=name)
    if options.quant:
        from hybridload.conversion.in_memory import quantized

        parts = quantized(parts, options)
    return checkpoint, parts


def load_model(path: PathLike, options: LoadOptions, *, sequences: int = 1) -> Model:
    """`sequences` is how many conversations may keep their caches, if the plan has room."""
    template = template_text(options.chat_template)
    if options.backend == "llama.cpp":
        from hybridload.loading.fallback import load_with_llama_cpp

        return load_with_llama_cpp(path, options, template)
    placement = place(options)
    return model_of(*open_to_run(path, options), options, placement, template, sequences)


def model_of(
    checkpoint: Checkpoint,
    parts: Parts,
    options: LoadOptions,
    placement: Placement,
    template: str | None = None,
    sequences: int = 1,
) -> Model:
    draft = draft_source(checkpoint, options)
    tapped = draft.tapped
    runtime = start(parts, options, placement, 1 if tapped else sequences, draft.guest)  # a head follows one sequence
    plan = runtime.plan
    runtime.read_ahead()
    backend = runtime.decoder(tapped)
    runner = Runner(backend, SequencePool(backend, plan.sequences), draft.start(runtime))
    return Model(checkpoint, plan, Engine(runner, plan.context), parts.spec.vocabulary, template)
