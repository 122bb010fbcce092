"""What `hybridload.load` does: opens a checkpoint, prepares its weights, and starts an engine on the best device."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from hybridload.backends.gpu import Gpu
from hybridload.backends.pipeline import Network
from hybridload.blocks.indexers import Indexer
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.opened import Checkpoint, open_whole
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.scan import scan
from hybridload.checkpoint.tower_files import find_tower, open_tower
from hybridload.embedding.embedder import Embedder, wrong_use
from hybridload.errors import BudgetError, OptionError, TemplateError, UnsupportedError
from hybridload.formats.text_files import read_text
from hybridload.generation.engine import Engine
from hybridload.generation.image_features import ImageFeatures
from hybridload.generation.modelfile import with_modelfile
from hybridload.generation.scheduler import Scheduler
from hybridload.generation.worker import close_first_at_exit
from hybridload.loading.devices import choose_gpus, start_or_fall_back
from hybridload.loading.lazy_tower import LazyTower, with_tower
from hybridload.loading.other_machines import OtherMachines
from hybridload.loading.preparing import as_it_runs, quantized_with_lora
from hybridload.loading.stages import plan_stages, start, start_encoder
from hybridload.options import LoadOptions
from hybridload.planning.plan import ClusterPlan, Plan, TowerMemory
from hybridload.planning.planner import longest_context
from hybridload.speculative.draft import Draft
from hybridload.speculative.opening import drafter_for, if_worth_its_room, open_draft
from hybridload.utils import PathLike, format_size, user_path

log = logging.getLogger(__name__)


def load_model(path: PathLike, options: LoadOptions) -> Engine:
    """Loads the language model at `path`, with its draft, and returns the engine that runs it."""
    if isinstance(loaded := load_any(path, options), Embedder):
        with loaded:
            raise wrong_use(loaded.checkpoint, "generate text")
    return loaded


def load_any(path: PathLike, options: LoadOptions) -> Engine | Embedder:
    """Loads the model at `path`, whether it generates text, embeds it or reranks it."""
    template = _template_text(options.chat_template)
    if options.backend == "llama.cpp":
        from hybridload.loading.fallback import load_with_llama_cpp

        return load_with_llama_cpp(path, options, template)
    if options.cluster:
        return _load_on_cluster(path, options, template)
    gpus = choose_gpus(options)
    checkpoint = open_whole(path, as_it_runs(options))
    if checkpoint.base_parts.spec.head:
        return _start_embedder(checkpoint, with_modelfile(options, checkpoint.assembly), gpus)
    parts = parts_to_run(checkpoint, options)
    return start_engine(checkpoint, parts, with_modelfile(options, checkpoint.assembly), gpus, template)


def _load_on_cluster(path: PathLike, options: LoadOptions, template: str | None) -> Engine:
    """A forecast divides the layers. Each machine then plans and starts its own, all at the same time."""
    from hybridload.loading.forecast import USUAL_BANDWIDTHS, Forecaster  # which imports the quantizers

    with contextlib.ExitStack() as on_failure:
        others = on_failure.enter_context(contextlib.closing(OtherMachines(options)))
        close_first_at_exit()  # before Ray's own handler
        checkpoint = open_whole(path, as_it_runs(options))
        _check_use(checkpoint, options)
        forecast = Forecaster(options, USUAL_BANDWIDTHS, machines=others.hardware()).forecast(checkpoint.assembly)
        assert forecast and isinstance(forecast.plan, ClusterPlan)
        options, parts = with_modelfile(options, checkpoint.assembly), checkpoint.base_parts
        layers = others.begin_loading(
            path, options, replace(parts, spec=forecast.spec), forecast.plan, forecast.aux_layers
        )
        own = quantized_with_lora(parts.only(layers), options)
        engine = start_engine(checkpoint, own, options, choose_gpus(options), template, others)
        on_failure.pop_all()
        return engine


def _start_embedder(checkpoint: Checkpoint, options: LoadOptions, gpus: Sequence[Gpu]) -> Embedder:
    parts, options = quantized_with_lora(checkpoint.base_parts, options), replace(options, cache_size=0)
    plan, encoder = start_or_fall_back(gpus, options, lambda gpus: start_encoder(parts, options, gpus))
    return Embedder(checkpoint, plan, encoder, longest_context(parts.spec, options.context))


def pull(path: PathLike, options: LoadOptions) -> Assembly:
    """Downloads what `load_any` would, and refuses a model whose headers show that it cannot run."""
    if options.backend == "llama.cpp":
        from hybridload.loading.fallback import scan_gguf

        return scan_gguf(path, options)
    assembly = scan(path, as_it_runs(options), to_run=True)
    if assembly.findings.refusals:
        raise assembly.error()
    if options.draft not in ("auto", "none", "ngram"):
        checkpoint = Checkpoint(assembly)
        open_draft(checkpoint, checkpoint.base_parts, replace(options, quant=None))
    if find_tower(assembly):  # which a loaded model would download at its first image
        open_tower(assembly)
    return assembly


def start_engine(
    checkpoint: Checkpoint,
    parts: Parts,
    options: LoadOptions,
    gpus: Sequence[Gpu] = (),
    template: str | None = None,
    others: OtherMachines | None = None,
) -> Engine:
    """Starts a model that is already open, and its draft. Without `gpus` it runs on the CPU.

    On a cluster, `parts` are this machine's share, and the `others` are loading theirs.
    """
    draft = open_draft(checkpoint, parts, options)
    parts, towers = with_tower(parts, checkpoint.assembly, options, has_gpu=bool(gpus))
    plan, scheduler = start_or_fall_back(
        gpus, options, lambda gpus: _start_scheduler(parts, options, gpus, draft, towers, others)
    )
    scheduler.images = ImageFeatures(LazyTower(checkpoint.assembly, parts, options, plan))
    return Engine(checkpoint, plan, scheduler, parts.spec.vocabulary, template)


def _start_scheduler(
    parts: Parts,
    options: LoadOptions,
    gpus: Sequence[Gpu],
    draft: Draft | None,
    towers: Sequence[TowerMemory],
    others: OtherMachines | None = None,
) -> tuple[Plan, Scheduler]:
    try:
        draft = if_worth_its_room(
            draft, options, lambda each: plan_stages(parts, options, gpus, each, towers=towers)[0]
        )
        plan, network = plan_stages(parts, options, gpus, draft, towers=towers)
    except BudgetError as error:
        if not options.has_disk_cache or vars(error).get("option") != "ram":
            raise
        without_cache = _start_scheduler(parts, replace(options, cache_size=0), gpus, draft, towers)
        needed = format_size(vars(error)["needed"])
        log.warning("The prompt cache on disk is off, as the model would need %s of RAM with it.", needed)
        return without_cache
    with start(plan, network, gpus, draft.network if draft else None) as started:
        pipeline, *draft_pipelines = (pipeline for each in started for pipeline in each.pipelines())
        if others:
            plan, pipeline = others.join(started[0], pipeline, draft.aux_layers if draft else ())
        if draft:
            draft.start(draft_pipelines)
        scheduler = Scheduler(pipeline, plan, draft, drafter_for(draft, options, plan, pipeline.states))
        _add_disk_cache(scheduler, [each.network for each in started], plan, gpus, options)
        return plan, scheduler


def _add_disk_cache(
    scheduler: Scheduler, networks: Sequence[Network], plan: Plan, gpus: Sequence[Gpu], options: LoadOptions
) -> None:
    if not options.has_disk_cache:
        return
    # These import the cipher's library, which is slow to load.
    from hybridload.disk_cache.cache_folder import CacheFolder
    from hybridload.disk_cache.model_key import ModelKey
    from hybridload.generation.disk_prefixes import DiskPrefixes

    assert options.cache_dir is not None
    folder = CacheFolder(user_path(options.cache_dir), options.cache_cap)
    scheduler.disk = DiskPrefixes(scheduler.cache, folder, ModelKey(networks, plan, gpus, folder), plan.threads)


def open_to_run(path: PathLike, options: LoadOptions) -> tuple[Checkpoint, Parts]:
    """Opens a language model, and returns it with its weights as they are to run."""
    checkpoint = open_whole(path, as_it_runs(options))
    return checkpoint, parts_to_run(checkpoint, options)


def parts_to_run(checkpoint: Checkpoint, options: LoadOptions) -> Parts:
    """Returns a language model's weights after `quant`, with a LoRA's matrices beside them. Both are read here."""
    if checkpoint.base_parts.spec.head:
        raise wrong_use(checkpoint, "generate text")
    _check_use(checkpoint, options)
    return quantized_with_lora(checkpoint.base_parts, options)


def _check_use(checkpoint: Checkpoint, options: LoadOptions) -> None:
    name, parts = checkpoint.name, checkpoint.base_parts
    if kind := parts.spec.draft_kind:
        raise UnsupportedError(f"{name} is {kind}, not a model. Pass it as `draft` (--draft).", path=name)
    if not options.sparse and any(isinstance(block, Indexer) for layer in parts.spec.layers for block in layer.blocks):
        raise OptionError(
            f"{name} was trained to attend to what its indexer selects, so sparse=False would change its answers. "
            "Leave that out.",
            option="sparse",
        )


def _template_text(template: PathLike | None) -> str | None:
    """A template is given as its text, which has Jinja's braces, or as its file."""
    if template is None or (isinstance(template, str) and ("{%" in template or "{{" in template)):
        return template
    if not (text := read_text(path := user_path(template))):
        raise TemplateError(f"{path} is empty. Put the chat template in it first.", path=path)
    return text
