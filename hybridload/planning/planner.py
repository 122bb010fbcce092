"""Makes the plan: chooses the context, each device's layers, and the size of the KV cache.

Memory is spent in this order, so that more of it never gives a worse plan:

1. Dense weights and scratch space, with those of a vision tower.
2. A KV cache of 32,768 tokens, which agents need, or of the `context` that was asked for.
3. State slots for the `parallel` or `conversations` that were asked for.
4. Layers on the GPU, from the last one back, and then a longer prefill chunk.
5. A few conversations, or a whole context for each of those that were asked for, within a share of the experts' room.
6. Experts.
7. What copies of the weights take beyond the mapped pages that they free, which is little.
8. A larger KV cache, and with it a longer context and more conversations.

Several GPUs each take a run of layers. Each step may move the cuts between them, as far as the earlier steps allow.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from hybridload._native import PAGE
from hybridload.architecture.spec import Spec
from hybridload.backends.kv_cache import Capacity, StateLayout, pages_for, saved_states_for
from hybridload.backends.scratch import CHUNK, GPU_EXPERTS_CHUNKS
from hybridload.errors import BudgetError, ContextError
from hybridload.options import LoadOptions
from hybridload.planning.budgets import Needs, PlanRequest, RamBudget, VramBudget
from hybridload.planning.copying import extra_bytes, with_copies
from hybridload.planning.long_prompts import with_prefill
from hybridload.planning.plan import Plan, Stage, Tier, gpu_list
from hybridload.utils import format_size

AGENT_CONTEXT = 32768  # what an automatic context aims at
PARALLEL = 8  # sequences; a GPU replays no larger pass as a graph
CONVERSATIONS = 16  # without a limit, unrelated prompts would in time fill all the memory that the plan allows
_FEW_CONVERSATIONS = 4  # that get state slots before the KV cache grows
_POOLED_TOKENS = 2**17  # in the KV cache, unless one context is longer or more was asked for
_SHORTEST_GPU_CONTEXT = 4096  # a GPU that cannot hold one layer with this is of no use
_NEGLIGIBLE = 2**24  # bytes of KV cache that are not worth saving
_STEPS = 2**12  # from one size of the KV cache to the next
_RATIO_STEPS = 2**8  # from one ratio of a GPU's room to its wants, to twice that


def longest_context(spec: Spec, asked: int | None) -> int:
    """Returns the context that was asked for, or else the longest that may be chosen.

    An automatic context stays short of LongRoPE's long factors, so that free memory never changes the logits.
    """
    if asked is None:
        return min(filter(None, [spec.context_limit, spec.usual_context, *(rope.short_context for rope in spec.ropes)]))
    if asked > spec.context_limit:
        stretch = "To stretch it, pass `overrides` with a rope_scaling block, or with a larger max_position_embeddings."
        remedy = "It has no position embeddings beyond that, so split longer texts." if spec.stem else stretch
        raise ContextError(
            f"context={asked:,} is past this model's limit of {spec.context_limit:,} tokens. {remedy}",
            tokens=asked,
            limit=spec.context_limit,
        )
    return asked


def _largest_fitting(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count from 1 to `limit` that fits, given that all smaller ones then do; 0 if none does."""
    if limit < 1 or fits(limit):
        return limit
    return bisect.bisect_left(range(1, limit), True, key=lambda count: not fits(count))


def whole_contexts(options: LoadOptions) -> int:
    """How many conversations the user wants room for, each at the full context."""
    return max(options.parallel or 1, options.conversations or 1)


def wished_capacity(options: LoadOptions, context: int) -> Capacity:
    """The KV cache that a model gets where memory is plentiful. One that shares it leaves the rest to the others."""
    if options.shared_budget:
        context = options.context or min(context, AGENT_CONTEXT)
    parallel = options.parallel or PARALLEL
    sequences = max(parallel, options.conversations or CONVERSATIONS)
    pooled = min(parallel * pages_for(context), pages_for(AGENT_CONTEXT if options.shared_budget else _POOLED_TOKENS))
    return Capacity(sequences, max(sequences, pooled, whole_contexts(options) * pages_for(context)))


class _Growth(NamedTuple):
    """The sizes through which a KV cache grows as memory allows, smallest first."""

    least: Capacity
    few_sharing: Capacity  # a few conversations share one context's pages
    as_asked: Capacity  # with a context for each that was asked for; the most that comes before experts
    few_whole: Capacity  # each of the few has a whole context
    batch: Capacity  # and there are state slots for a whole batch
    wished: Capacity


class _Division(NamedTuple):
    """How the memory that the layers leave is divided among the KV cache, long prompts and experts."""

    capacity: Capacity
    prefill_tokens: int
    stages: list[Stage]
    disk: Tier


class Planner:
    """Plans one model. A *placement* is what each device would need, the CPU first."""

    def __init__(self, request: PlanRequest, *, draft_on_gpu: bool, allows_rings: bool) -> None:
        self.request, self.options = request, request.options
        self.draft_on_gpu, self.allows_rings = draft_on_gpu, allows_rings
        self.limit = longest_context(request.spec, self.options.context)
        self.aim = self.options.context or min(self.limit, AGENT_CONTEXT)  # the context that comes before all else
        self.wish = wished_capacity(self.options, self.limit)
        self.ram = RamBudget(request, self.limit)
        host = request.gpus[-1] if draft_on_gpu else None
        self.gpus = [
            VramBudget(request, gpu, self.wish.sequences, self.limit, has_draft=gpu is host) for gpu in request.gpus
        ]
        self.needs_on = cache(self._needs_on)

    def _needs_on(self, gpu: VramBudget, layers: range, chunk: int) -> Needs:
        needs = gpu.needs(layers, chunk)
        if self.request.with_torch and len(self.gpus) > 1:  # torch keeps its whole KV cache beside the head
            return replace(needs, states=self.request.program.states if gpu is self.gpus[-1] else ())
        return needs

    def layout(self, needs: Needs, capacity: Capacity) -> StateLayout:
        capacity = replace(capacity, allows_rings=self.allows_rings)
        return StateLayout(needs.states, self.limit, self.options.kv_type, needs.chunk, capacity)

    def kv_bytes(self, needs: Needs, capacity: Capacity) -> int:
        """The bytes of a device's KV cache. RAM also has the copies of every device's states and pages."""
        saved, draft = 0, self.request.draft
        if needs.budget is self.ram:
            states = [*self.request.states_of_all_stages, *(draft.programs[0].states if draft else ())]
            whole = replace(self.layout(needs, capacity), states=states)
            saved = whole.saved_bytes + (whole.in_transit_bytes if self.options.has_disk_cache else 0)
        return self.layout(needs, capacity).size + saved

    def least_kv_bytes(self, needs: Needs, least: Capacity) -> int:
        """The bytes of that KV cache, and of as much more as costs next to nothing."""
        if (size := self.kv_bytes(needs, least)) >= _NEGLIGIBLE:
            return size
        return max(size, min(self.kv_bytes(needs, wished_capacity(self.options, least.pages * PAGE)), _NEGLIGIBLE))

    def device_holds(self, needs: Needs, least: Capacity) -> bool:
        """Whether one device has room for its layers with that KV cache."""
        return self.least_kv_bytes(needs, least) <= needs.most_kv_cache

    def fill(self, holds: Callable[[Needs], bool], chunk: int, first: int) -> list[Needs]:
        """Gives each GPU, from the last one back, as many layers as it `holds` and at least one, down to `first`."""

        def layers_on(gpu: VramBudget, end: int, most: int) -> Needs:
            count = _largest_fitting(most, lambda count: holds(self.needs_on(gpu, range(end - count, end), chunk)))
            fewest = self.request.last_layers if gpu is self.gpus[-1] else 1
            return self.needs_on(gpu, range(end - max(count, fewest), end), chunk)

        end, on_gpus = self.request.layers.stop, list[Needs]()
        for gpus_before, gpu in reversed(list(enumerate(self.gpus))):
            on_gpus.insert(0, layers_on(gpu, end, end - first - gpus_before))
            end = on_gpus[0].layers.start
        return on_gpus

    def place(self, least: Capacity, chunk: int = CHUNK) -> list[Needs]:
        """Fills the GPUs with layers. The CPU gets the rest, whether or not they fit."""
        chunk = min(chunk, self.limit) if self.gpus else chunk
        chunk = chunk if self.request.spec.is_causal else max(CHUNK, self.limit)  # a pass holds whole sequences
        layers = self.request.layers
        on_gpus = self.fill(lambda needs: self.device_holds(needs, least), chunk, layers.start)
        on_cpu = range(layers.start, on_gpus[0].layers.start) if on_gpus else layers
        has_draft = self.request.draft is not None and not self.draft_on_gpu
        pinned = sum(gpu.pinned(chunk) for gpu in self.gpus)
        return [self.ram.needs(on_cpu, chunk, has_draft=has_draft, pinned=pinned), *on_gpus]

    def recut(self, placement: list[Needs], holds: Callable[[Needs], bool]) -> list[Needs] | None:
        """Divides the GPUs' layers among them anew, so that each device `holds` its own. None if that is impossible."""
        cpu, *on_gpus = placement
        if len(on_gpus) > 1:
            on_gpus = self.fill(holds, cpu.chunk, cpu.layers.stop)
            if on_gpus[0].layers.start > cpu.layers.stop:
                return None
        return [cpu, *on_gpus] if all(map(holds, [cpu, *on_gpus])) else None

    def fits(self, least: Capacity, chunk: int = CHUNK, *, all_on_gpus: bool = False) -> bool:
        """Whether all devices together have room for the model with that KV cache."""
        placement = self.place(least, chunk)
        return all(self.device_holds(each, least) for each in placement) and not (all_on_gpus and placement[0].layers)

    def is_comfortable(self, least: Capacity) -> bool:
        """Whether it fits, and leaves the experts a useful cache or else half of the room."""
        return all(
            self.least_kv_bytes(each, least)
            <= each.room - max(each.least_experts, min(each.useful_experts, each.room // 2))
            for each in self.place(least)
        )

    def least_capacity(self) -> Capacity:
        """Returns the KV cache that is reserved before layers and experts: for `context`, or up to 32,768 tokens."""
        pages = pages_for(self.aim)
        if not self.options.context and self.request.spec.is_causal:  # or else there is no KV cache to save
            pages = max(1, _largest_fitting(pages, lambda pages: self.is_comfortable(Capacity(1, pages))))
        asked = min(whole_contexts(self.options), pages) if pages == pages_for(self.aim) else 1
        sequences = _largest_fitting(asked, lambda count: self.is_comfortable(Capacity(count, pages)))
        return Capacity(max(1, sequences), pages)

    def longest_chunk(self, least: Capacity) -> int:
        """Returns the prefill chunk. Only an MoE whose layers are all on GPUs gains by a long one."""
        chunks = GPU_EXPERTS_CHUNKS if self.gpus and self.request.program.experts else ()
        return next((chunk for chunk in chunks if self.fits(least, chunk, all_on_gpus=True)), CHUNK)

    def growth(self, least: Capacity) -> _Growth:
        """Returns the sizes through which the KV cache grows from `least`."""
        asked, parallel = whole_contexts(self.options), self.options.parallel or PARALLEL
        few = min(self.wish.sequences, max(asked, self.options.conversations or _FEW_CONVERSATIONS))
        batch = min(self.wish.sequences, max(few, parallel))

        def room_for(sequences: int, contexts: int) -> Capacity:
            return Capacity(sequences, min(max(contexts * least.pages, batch), self.wish.pages))

        sizes = room_for(few, 1), room_for(few, asked), room_for(few, few), room_for(batch, few)
        return _Growth(least, *sizes, self.wish)

    def allowance(self, needs: Needs, growth: _Growth, *, has_spare_ram: bool) -> int:
        """Returns the most bytes that a device gives the KV cache: the largest that any one rule allows."""
        reserved, room = self.least_kv_bytes(needs, growth.least), needs.room - needs.least_experts

        def from_experts(capacity: Capacity, divisor: int) -> int:
            return min(self.kv_bytes(needs, capacity), reserved + (room - reserved) // divisor)

        matrices = self.request.matrices if needs.budget is self.ram else ()
        allowed = [reserved, needs.room - needs.experts - extra_bytes(matrices, needs.layers, has_head=not self.gpus)]
        if whole_contexts(self.options) > 1:
            allowed.append(from_experts(growth.as_asked, 2))
        else:  # without a second conversation, any side request of an agent would evict its main one
            two = Capacity(min(2, growth.as_asked.sequences), growth.least.pages)
            allowed += [from_experts(two, 2), from_experts(growth.as_asked, 8)]
        if isinstance(needs.budget, VramBudget) and has_spare_ram and not self.options.context:
            allowed.append(room // 8)  # for a longer context, as an expert that a GPU lacks is still in RAM
        return max(allowed)

    def capacity(self, placement: list[Needs], growth: _Growth, *, has_spare_ram: bool) -> tuple[Capacity, list[Needs]]:
        """Returns the largest KV cache along `growth` that every device allows, and the best placement with it."""

        @cache
        def allowance(needs: Needs) -> int:
            if not self.device_holds(needs, growth.least):
                return -1
            return self.allowance(needs, growth, has_spare_ram=has_spare_ram)

        def allows(capacity: Capacity, needs: Needs) -> bool:
            return self.kv_bytes(needs, capacity) <= allowance(needs)

        # Where sequences need only pages, there may as well be all of them.
        has_state_slots = any(self.layout(each, growth.least).has_state_slots for each in placement)

        def between(start: Capacity, goal: Capacity, step: int) -> Capacity:
            pages = start.pages + (goal.pages - start.pages) * step // _STEPS
            sequences = start.sequences + (goal.sequences - start.sequences) * step // _STEPS
            return Capacity(min(sequences if has_state_slots else self.wish.sequences, pages), pages)

        def fits(start: Capacity, goal: Capacity, step: int) -> bool:
            return bool(self.recut(placement, partial(allows, between(start, goal, step))))

        for start, goal in pairwise(growth):
            if (step := _largest_fitting(_STEPS, partial(fits, start, goal))) < _STEPS:
                break
        capacity = between(start, goal, step)
        return capacity, self.balanced(placement, capacity, partial(allows, capacity))

    def with_extra_states(self, cpu: Needs, capacity: Capacity, growth: _Growth) -> Capacity:
        """Adds saved states for a few conversations. They need only RAM, even where a GPU has state slots for one."""

        def with_extra(count: int) -> Capacity:
            return replace(capacity, extra_states=count)

        lacking = max(0, saved_states_for(growth.as_asked.sequences) - capacity.saved_states)
        most = self.allowance(cpu, growth._replace(as_asked=with_extra(lacking)), has_spare_ram=False)
        return with_extra(_largest_fitting(lacking, lambda count: self.kv_bytes(cpu, with_extra(count)) <= most))

    def balanced(self, placement: list[Needs], capacity: Capacity, holds: Callable[[Needs], bool]) -> list[Needs]:
        """Cuts the layers so that the GPU with the least room for its KV cache and experts, as a ratio, has the most.

        So all keep about the same share of their experts, and all of them if any cuts allow that.
        """
        if len(self.gpus) < 2:
            return placement

        def with_ratio(step: int) -> list[Needs] | None:
            ratio = 2 ** (step / _RATIO_STEPS - 32)

            def has_room(needs: Needs) -> bool:
                wants = self.kv_bytes(needs, capacity) + needs.experts
                room = needs.room + needs.scratch  # which experts have too, except during a prompt
                return holds(needs) and (needs.budget is self.ram or room >= ratio * wants)

            return self.recut(placement, has_room)

        return with_ratio(_largest_fitting(64 * _RATIO_STEPS, lambda step: bool(with_ratio(step)))) or placement

    def context(self, capacity: Capacity) -> int:
        """Returns the context for a KV cache: the aim as far as that holds it, and longer if it has room to spare."""
        spread = min(self.limit, capacity.pages // whole_contexts(self.options) * PAGE)
        return max(min(self.aim, capacity.pages * PAGE), spread)

    def spare_kv_bytes(self, needs: Needs, capacity: Capacity, growth: _Growth) -> int:
        """Returns the part of the CPU's KV cache that no option asked for. Most programs never fill that."""
        asked = self.kv_bytes(needs, growth.as_asked) if self.options.context else 0
        return max(0, self.kv_bytes(needs, capacity) - asked) if self.options.ram is None else 0

    def division(self, placement: list[Needs], growth: _Growth, *, has_spare_ram: bool, carries: bool) -> _Division:
        """Divides what the layers leave. With `carries`, a long prompt's hidden states may borrow a GPU's slots."""
        capacity, placement = self.capacity(placement, growth, has_spare_ram=has_spare_ram)
        capacity = self.with_extra_states(placement[0], capacity, growth)
        stages = [each.budget.stage(each, self.kv_bytes(each, capacity)) for each in placement]
        context = self.context(capacity)
        tokens, ram, stages, disk = with_prefill(self.request, placement[0], stages, context, carries=carries)
        stages[0] = replace(stages[0], spare_kv_cache=self.spare_kv_bytes(ram, capacity, growth))
        return _Division(capacity, tokens, stages, disk)

    def best_division(self, placement: list[Needs], growth: _Growth) -> _Division:
        """Spends VRAM on a longer context or on hidden states only where that does not make experts need the disk."""
        generous = self.division(placement, growth, has_spare_ram=True, carries=True)
        if not (generous.disk.experts and self.gpus):
            return generous
        shorter, frugal = (self.division(placement, growth, has_spare_ram=False, carries=x) for x in (True, False))
        return frugal if shorter.disk.experts and not frugal.disk.experts else shorter

    def plan(self) -> Plan:
        """Takes the steps in the order of the module's docstring."""
        request, options = self.request, self.options
        shortest = options.context or min(self.aim, _SHORTEST_GPU_CONTEXT)
        for needs in self.place(Capacity.of_one(shortest))[1:]:
            self.require(needs, shortest)
        least = self.least_capacity()
        placement, growth = self.place(least, self.longest_chunk(least)), self.growth(least)
        self.require(placement[0], self.context(least))
        capacity, prefill_tokens, stages, disk = self.best_division(placement, growth)
        context = self.context(capacity)
        plan = Plan(
            backend="cuda" if request.gpus else "native",
            device=gpu_list([gpu.name for gpu in request.gpus]) if request.gpus else "cpu",
            threads=request.threads,
            context=context,
            kv_type=options.kv_type,
            stages=stages,
            capacity=replace(capacity, allows_rings=self.allows_rings),
            disk=disk,
            bytes_per_token=request.weights.read_per_token,
            chunk=placement[0].chunk,
            prefill_tokens=prefill_tokens,
            sequences=min(capacity.sequences, options.conversations or capacity.sequences),
            parallel=min(capacity.sequences, options.parallel or PARALLEL),
            cuda_context=sum(gpu.taken for gpu in request.gpus),
            repacked=request.weights.repacked,
            numa_nodes=request.numa_nodes,
            tower=request.tower,
            advice=list(self.advice(context, least, stages)),
        )
        return with_copies(plan, request.matrices, self.ram.size)

    def fits_shorter(self, pages: int) -> bool:
        """Whether the model would fit with a `context` of so many pages. An encoder's passes then shrink too."""
        planner = self if self.request.spec.is_causal else self.with_options(context=min(pages * PAGE, self.limit))
        return planner.fits(Capacity(1, pages))

    def require(self, needs: Needs, context: int) -> None:
        """Refuses a budget that does not hold `needs`, and says what would fit."""
        if self.device_holds(needs, one := Capacity.of_one(context)):
            return
        option, budget, kv_cache = needs.budget.option, needs.budget.size, self.least_kv_bytes(needs, one)
        fixed = budget - needs.most_kv_cache
        needed = fixed + kv_cache
        fitting = PAGE * _largest_fitting(one.pages, self.fits_shorter)
        shorter = f"context={fitting:,} would fit" if fitting else "a smaller quant may fit"
        source, more = f"{option}={format_size(budget)} allows", f"so would {option}='{-(-needed // 2**20)}M'"
        if not needs.budget.is_asked:
            source = "the free memory is" if option == "ram" else "the free memory, less a margin, is"
            more = f"{more}, at the risk of swapping" if option == "ram" else "or close other programs on the GPU"
        names = {each: f" on {gpu.name}" for each, gpu in zip(self.gpus, self.request.gpus) if len(self.gpus) > 1}
        memory = option.upper() + (names.get(needs.budget, "") if isinstance(needs.budget, VramBudget) else "")
        uses = f": {format_size(fixed)} for weights and scratch space, and {format_size(kv_cache)}" if kv_cache else ""
        message = (
            f"This model needs at least {format_size(needed)} of {memory}{uses} for a context of {context:,} tokens. "
            f"But {source} only {format_size(budget)}. Instead, {shorter}; {more}."
        )
        if option == "ram" and not self.request.weights.can_stream:
            message += " Experts are streamed only from GGUF and safetensors files, which `hybridload convert` writes."
        raise BudgetError(message, needed=needed, budget=budget, context=fitting, option=option)

    def with_options(self, **changes: Any) -> "Planner":
        request = replace(self.request, options=replace(self.options, **changes))
        return Planner(request, draft_on_gpu=self.draft_on_gpu, allows_rings=self.allows_rings)

    def holds_a_layers_experts(self, stages: Sequence[Stage]) -> bool:
        """Whether each GPU has slots for all experts of a layer, while a prompt borrows the others."""
        most = max((each.count for each in self.request.program.experts), default=0)
        return all(each.gpu.lasting_slots >= min(most, each.gpu.experts) for each in stages if each.gpu)

    def advice(self, context: int, least: Capacity, stages: Sequence[Stage]) -> Iterator[str]:
        """Says what would help, if an automatic context is short, or keeps layers or a prompt's experts off the GPU."""
        if self.options.context:
            return
        cpu_layers = len(stages[0].layers)
        if context < self.aim:
            longer = min(self.aim, PAGE * self.with_options(kv_type="Q8_0").least_capacity().pages)
            remedy = f"kv_type='Q8_0' would give {longer:,}" if longer > context else "A smaller quant would give more"
            yield f"Memory limits the context to {context:,} tokens, and agents need {AGENT_CONTEXT:,}. {remedy}."
        elif self.gpus and cpu_layers:
            pages = _largest_fitting(
                least.pages, lambda pages: self.fits(replace(least, pages=pages), all_on_gpus=True)
            )
            shorter = replace(least, pages=max(pages, pages_for(min(self.aim, _SHORTEST_GPU_CONTEXT))))
            left = {
                "kv_type='Q8_0'": len(self.with_options(kv_type="Q8_0").place(least)[0].layers),
                f"context={PAGE * shorter.pages}": len(self.place(shorter)[0].layers),
            }
            if remedies := [f"{count or 'none'} with {option}" for option, count in left.items() if count < cpu_layers]:
                depth = len(self.request.layers)
                yield f"The CPU runs {cpu_layers} of {depth} layers, and would run {', or '.join(remedies)}."
        elif not self.holds_a_layers_experts(stages):
            is_enough = self.options.kv_type != "Q8_0" and self.holds_a_layers_experts(
                self.with_options(kv_type="Q8_0").plan().stages
            )
            remedy = "kv_type='Q8_0' would make room" if is_enough else "A shorter `context` would free some VRAM"
            yield f"A layer's experts do not fit on the GPU, so prompts run some on the CPU, which is slow. {remedy}."
