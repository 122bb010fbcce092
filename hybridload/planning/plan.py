"""Places weights, sequence state and scratch space in the GPU, in RAM and on disk."""

import bisect
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

from hybridload import system
from hybridload.errors import BudgetError, ContextError
from hybridload.planning import footprint
from hybridload.planning.footprint import Weights
from hybridload.schema.blocks import Spec
from hybridload.sizes import format_size

SHORT_CONTEXT = 4096  # an automatic context gives way to weights down to this, and further only if memory is very short
SHORTEST_CONTEXT = 256
FEWEST_SLOTS = 2  # one expert being read while another is computed
TRANSIT_SLOTS = 2  # on the GPU, for experts that pass through without being cached
SLOT_PADDING = 7 * 4096  # direct reads of an expert's three matrices start and end on page boundaries
# Beside an expert cache, an automatic context takes an eighth of the room, or up to a third to reach SHORT_CONTEXT.
_CONTEXT_SHARE, _MOST_CONTEXT_SHARE = 8, 3
_NOT_STREAMED = " Experts are streamed only from GGUF and safetensors files, which `hybridload convert` writes."
_FREE_SHARE = 0.92  # of the memory that is free; the rest keeps the system from evicting our dense weights


@dataclass(frozen=True)
class Tier:
    """Bytes in one kind of memory."""

    dense: int = 0
    experts: int = 0
    kv_cache: int = 0  # at the full context; on the CPU it is committed only as it fills
    scratch: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Plan:
    """Where a model's bytes go. `disk` holds the experts that have no room in RAM at any one time."""

    backend: str
    device: str
    threads: int
    context: int
    kv_type: str
    gpu: Tier
    ram: Tier
    disk: Tier
    bytes_per_token: int  # of weights, read in decoding
    gpu_layers: int = 0  # the last so many layers have their dense weights and their state on the GPU
    sequences: int = 1  # conversations whose caches are kept

    def __str__(self) -> str:
        rows = [f"{'':5}" + "".join(f"{title:>11}" for title in ("dense", "experts", "KV cache", "scratch", "total"))]
        for name, tier in (("GPU", self.gpu), ("RAM", self.ram), ("disk", self.disk)):
            if tier.total:
                rows.append(
                    f"{name:5}"
                    + "".join(f"{format_size(size) if size else '-':>11}" for size in (*astuple(tier), tier.total))
                )
        where = f"{self.device} (last {self.gpu_layers} layers)" if self.gpu_layers else self.device
        heading = (
            f"{self.backend} back end on {where}, {self.threads} threads, context {self.context:,} ({self.kv_type})"
        )
        return "\n".join([heading, *rows])


@dataclass(frozen=True)
class Guest:
    """Something else that takes RAM, such as a draft."""

    fixed: int
    state_at: Callable[[int], int]  # of the context


NO_GUEST = Guest(0, lambda context: 0)


@dataclass(frozen=True)
class Request:
    backend: str
    device: str
    threads: int
    kv_type: str
    context: int | None = None
    ram: int | None = None
    vram: int | None = None
    free_vram: int | None = None  # None where the model does not use a GPU
    most_sequences: int = 1
    guest: Guest = NO_GUEST


def longest_context(spec: Spec, asked: int | None) -> int:
    """An automatic context stays short of longrope's long factors, so that free memory never changes the logits."""
    if asked is None:
        return min([spec.context_limit, *(rope.short_context for rope in spec.ropes if rope.short_context)])
    if asked > spec.context_limit:
        raise ContextError(
            f"context={asked:,} is past this model's limit of {spec.context_limit:,} tokens. To stretch it, pass "
            "`overrides` with a rope_scaling block, or with a larger max_position_embeddings.",
            tokens=asked,
            limit=spec.context_limit,
        )
    return asked


def largest_fitting(limit: int, size_at: Callable[[int], int], room: float) -> int:
    """The longest context up to `limit` whose state fits; 0 if none does."""
    return bisect.bisect_right(range(1, limit + 1), room, key=size_at)


def slot_bytes(weights: Weights) -> int:
    return weights.largest_expert + SLOT_PADDING


def refusal(
    option: str, asked: int | None, budget: int, fixed: int, state: int, context: int, fitting: int, note: str = ""
) -> BudgetError:
    source = f"{option}={format_size(budget)} allows" if asked is not None else "the free memory is"
    remedies = [f"context={fitting:,} would fit"] if fitting >= SHORTEST_CONTEXT else ["a smaller quant may fit"]
    remedies.append(
        f"so would {option}='{-(-(fixed + state) // 2**20)}M'"
        + ("" if asked is not None else ", at the risk of swapping")
    )
    return BudgetError(
        f"This model needs at least {format_size(fixed + state)} of {option.upper()}: {format_size(fixed)} for weights "
        f"and scratch space, and {format_size(state)} for a context of {context:,} tokens. But {source} only "
        f"{format_size(budget)}. Instead, {'; '.join(remedies)}.{note}",
        needed=fixed + state,
        budget=budget,
        context=fitting,
        option=option,
    )


def _ram_tiers(
    spec: Spec, weights: Weights, request: Request, gpu_layers: int, limit: int
) -> tuple[int, int, Tier, Tier]:
    """Returns the context, the number of sequences, and the tiers of RAM and disk."""
    cpu_layers, dense = len(spec.layers) - gpu_layers, weights.dense
    on_cpu, eager_on_cpu = replace(spec, layers=spec.layers[:cpu_layers]), request.backend == "torch" and not gpu_layers
    if gpu_layers:  # the embedding is looked up on the host
        dense = sum(weights.dense_by_layer[:cpu_layers]) + (weights.embedding or weights.head)

    def state_at(context: int) -> int:
        own = footprint.sequence_bytes(on_cpu, context, request.kv_type) + eager_on_cpu * footprint.mask_bytes(context)
        return own + request.guest.state_at(context)

    runtime = footprint.runtime_bytes(spec, request.backend)
    taken = runtime + weights.loaded  # already, so it is no longer among the free memory
    budget = int(system.available_memory() * _FREE_SHARE) + taken if request.ram is None else request.ram
    scratch = footprint.scratch_bytes(spec, request.threads) + runtime
    if gpu_layers:
        scratch += footprint.pinned_bytes(spec)
    if eager_on_cpu:
        scratch += footprint.eager_scratch_bytes(spec)
    room = budget - dense - scratch - request.guest.fixed
    smallest_cache = min(weights.experts, FEWEST_SLOTS * slot_bytes(weights)) if weights.can_stream else weights.experts
    least = request.context or min(limit, SHORTEST_CONTEXT)
    if state_at(least) > room - smallest_cache:
        fitting = largest_fitting(limit, state_at, room - smallest_cache)
        fixed, note = budget - room + smallest_cache, "" if weights.can_stream else _NOT_STREAMED
        raise refusal("ram", request.ram, budget, fixed, state_at(least), least, fitting, note)

    short = request.context or min(limit, SHORT_CONTEXT)
    if smallest_cache == weights.experts or state_at(short) <= room - weights.experts:
        for_state = room - weights.experts
    else:
        automatic = min(room // _MOST_CONTEXT_SHARE, max(state_at(short), room // _CONTEXT_SHARE))
        for_state = min(room - smallest_cache, state_at(short) if request.context else automatic)
    context = request.context or max(
        least, largest_fitting(limit, lambda size: state_at(size) * request.most_sequences, for_state)
    )
    if not request.context and context < short:  # one useful conversation comes before several short ones
        context = max(least, min(short, largest_fitting(limit, state_at, for_state)))
    sequences = max(1, min(request.most_sequences, for_state // max(1, state_at(context))))
    state = sequences * state_at(context)
    experts = min(weights.experts, room - state)
    return (
        context,
        sequences,
        Tier(dense + request.guest.fixed, experts, state, scratch),
        Tier(experts=weights.experts - experts),
    )


def _gpu_tier(spec: Spec, weights: Weights, request: Request, budget: int, limit: int) -> tuple[int, int, Tier]:
    """Returns the context, the number of layers on the GPU, and its tier.

    The head comes first, then layers from the last one back, each with its state. Experts get what is left, as a cache.
    """
    scratch = footprint.eager_scratch_bytes(spec) + TRANSIT_SLOTS * slot_bytes(weights) * bool(weights.experts)
    short = request.context or min(limit, SHORT_CONTEXT)

    def state_at(context: int, layers: int) -> int:
        on_gpu = replace(spec, layers=spec.layers[-layers:])
        return footprint.sequence_bytes(on_gpu, context, request.kv_type) + footprint.mask_bytes(context)

    def dense(layers: int) -> int:
        return weights.head + sum(weights.dense_by_layer[-layers:])

    layers = largest_fitting(len(spec.layers), lambda count: dense(count) + state_at(short, count), budget - scratch)
    if not layers:
        fitting = largest_fitting(limit, lambda context: state_at(context, 1), budget - scratch - dense(1))
        raise refusal("vram", request.vram, budget, scratch + dense(1), state_at(short, 1), short, fitting)
    room = budget - scratch - dense(layers)
    for_state = max(room // _CONTEXT_SHARE, room - weights.experts) if layers == len(spec.layers) else 0
    context = request.context or max(short, largest_fitting(limit, lambda size: state_at(size, layers), for_state))
    state = state_at(context, layers)
    slots = min(weights.expert_count, (room - state) // slot_bytes(weights))
    return context, layers, Tier(dense(layers), slots * slot_bytes(weights), state, scratch)


def make_plan(spec: Spec, weights: Weights, request: Request) -> Plan:
    limit, layers, gpu = longest_context(spec, request.context), 0, Tier()
    if request.free_vram is not None:
        budget = min(request.free_vram, int(request.free_vram * _FREE_SHARE) if request.vram is None else request.vram)
        limit, layers, gpu = _gpu_tier(spec, weights, request, budget, limit)
        request = replace(request, most_sequences=1)
    context, sequences, ram, disk = _ram_tiers(spec, weights, request, layers, limit)
    return Plan(
        request.backend,
        request.device,
        request.threads,
        context,
        request.kv_type,
        gpu,
        ram,
        disk,
        weights.read_per_token,
        layers,
        sequences,
    )
