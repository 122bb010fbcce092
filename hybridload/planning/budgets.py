"""Each device's memory budget, and what a run of layers costs there. The planner decides what to spend it on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from hybridload import system
from hybridload._native import GPU_ALIGNMENT, GPU_FEW_TOKENS
from hybridload.architecture.spec import Spec
from hybridload.backends.micro_batches import micro_batches_for
from hybridload.backends.scratch import (
    CHUNK,
    LOGIT_ROWS,
    PREFILL_TOKENS,
    TOWER_CHUNK,
    GpuSizes,
    cpu_pass_bytes,
    expert_slot_bytes,
    gpu_constant_bytes,
    gpu_scratch,
    head_rows,
    machine_scratch_bytes,
)
from hybridload.backends.weight_copies import copying_bytes
from hybridload.options import LoadOptions
from hybridload.planning.copying import PlannedMatrix, made_for_gpus
from hybridload.planning.footprint import DraftMemory, WeightSizes
from hybridload.planning.plan import Stage, Tier, TowerMemory
from hybridload.program.operations import Program
from hybridload.program.segments import carried_width
from hybridload.program.slots import Slot
from hybridload.schema.states import State
from hybridload.utils import parse_size

FREE_SHARE = 0.92  # of the memory that is free; the rest keeps the system from evicting our dense weights
_BRIEF_SHARE = 0.04  # and what may be taken beyond that for as long as an image is encoded
RUNTIME_BYTES = 64 * 2**20  # of Python with our libraries
_RAY_BYTES = 64 * 2**20  # that Ray adds to a process
_FEWEST_SLOTS = 2  # one expert being read while another is computed
_REPACKING_ROOM = 3  # in experts: each of the cache's eight readers may hold a matrix
_COPIES_OF_HIDDEN = 4  # places in which hidden states lie on their way from one program to the next
_COPIES_OF_GIVEN = 2  # for the pieces of which a tile's input is made, before the tower runs
_CUDA_ROUNDING = 2 * 2**21  # CUDA rounds each of our two allocations up to 2 MiB


@dataclass(frozen=True)
class GpuMemory:
    """A GPU as the planner sees it, which need not be in this machine."""

    name: str
    free: int
    taken: int = 0  # by CUDA's own context, and by other programs
    margin: int = 0  # of the free bytes, those that no budget may take

    def budget(self, asked: int | None) -> int:
        """The bytes that plans may take here, given the user's `vram`."""
        return max(0, min(int(self.free * FREE_SHARE) if asked is None else asked, self.free - self.margin))


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """All that a plan follows from."""

    spec: Spec
    share: range | None = None  # on a cluster, the layers of this machine, which are all that `program` has
    program: Program
    stem: Program | None = None  # an encoder's, which is also the beginning of `program`
    head: Program | None = None  # an encoder's second program, whose passes have at most CHUNK rows
    weights: WeightSizes
    options: LoadOptions
    threads: int
    numa_nodes: int = 1
    matrices: Sequence[PlannedMatrix] = ()
    gpus: Sequence[GpuMemory] = ()
    gpu_weights: WeightSizes | None = None  # as they would lie there
    draft: DraftMemory | None = None
    towers: Sequence[TowerMemory] = ()  # a vision tower on the CPU, and perhaps on a GPU; the planner chooses one
    tower: TowerMemory | None = None  # its choice
    free_ram: int | None = None  # by default, what the system says
    with_torch: bool = False  # which takes RAM of its own

    @cached_property
    def _states_by_layer(self) -> list[list[State]]:
        """Without the states of the lookups, which belong to no layer."""
        by_layer = (layer.states(index) for index, layer in enumerate(self.spec.layers))
        return [[each for each in states if each.layer >= 0] for states in by_layer]

    @cached_property
    def states_of_all_stages(self) -> list[State]:
        """At most, as each GPU may keep a copy of a KV cache that several layers use."""
        uses = Counter(state for layer in self.layers for state in self._states_by_layer[layer])
        return [state for state in self.program.states for _ in range(min(uses[state] or 1, 1 + len(self.gpus)))]

    def states_of(self, layers: range) -> list[State]:
        """The KV caches and recurrent states that a stage with these layers keeps."""
        return list(dict.fromkeys(state for layer in layers for state in self._states_by_layer[layer]))

    @property
    def layers(self) -> range:
        """The layers to place."""
        return self.share or range(len(self.spec.layers))

    @property
    def last_layers(self) -> int:
        """The fewest layers that the last GPU may have."""
        return max(1, self.draft.model_layers if self.draft else 0)

    def waiting_bytes(self, tokens: int) -> int:
        """The RAM in which that many tokens of a prompt wait between two layers, with what a draft needs of them."""
        aux = sum(each.size for each in self.program.outputs) if self.gpus else 0  # from the earlier stages
        return 0 if self.with_torch else 4 * tokens * (carried_width(self.program) + aux)


@dataclass(frozen=True, kw_only=True, eq=False)
class Needs:
    """What some layers need of one device, in bytes. The KV cache and the experts share the `room` that is left."""

    budget: "RamBudget | VramBudget"
    layers: range
    has_draft: bool
    chunk: int
    dense: int
    copies: int = 0  # in RAM, of the GPUs' dense weights
    scratch: int
    long_prompt: int = 0  # of the scratch space, for more than one chunk; given up if the model cannot run otherwise
    states: Sequence[State]
    experts: int  # to keep all of them
    least_experts: int  # to run at all
    useful_experts: int = 0  # which an automatic context leaves, as a smaller cache is hardly ever hit

    @property
    def room(self) -> int:
        return self.budget.size - self.dense - self.copies - self.scratch

    @property
    def most_kv_cache(self) -> int:
        """The bytes of the largest KV cache with which the layers run at all."""
        return self.room + self.long_prompt - self.least_experts


def _width(slots: Sequence[Slot]) -> int:
    return sum(each.size for each in slots)


def _within_shared_budget(size: int, options: LoadOptions, device: str) -> int:
    return min(size, (options.shared_budget or {}).get(device, size))


class RamBudget:
    """The RAM that a model may take."""

    option = "ram"

    def __init__(self, request: PlanRequest, context: int) -> None:
        """`context` is the longest that may be chosen."""
        self._request, self._context, asked = request, context, request.options.ram
        # Python with our libraries, the tokenizer, and perhaps torch; from measurements on Linux, without CUDA.
        for_token = 1800 if request.spec.stem else 900  # an encoder's may be a Unigram tokenizer, with a large trie
        tokenizer = for_token * request.spec.vocabulary if request.layers.stop == len(request.spec.layers) else 0
        self._runtime = RUNTIME_BYTES + request.with_torch * 256 * 2**20 + tokenizer + bool(request.share) * _RAY_BYTES
        self.is_asked = asked is not None
        if asked is None:  # what this load has taken so far is no longer free
            free = system.available_memory() if request.free_ram is None else request.free_ram
            self.size = int(free * FREE_SHARE) + self._runtime + request.weights.loaded
            self.size += min(request.tower.brief, int(free * _BRIEF_SHARE)) if request.tower else 0
        else:
            self.size = parse_size(asked, "ram")
        self.size = _within_shared_budget(self.size, request.options, "cpu")
        self._slot_bytes = expert_slot_bytes(request.weights.largest_expert, request.weights.expert_tensors)
        self._scratch_for = cache(self._scratch)

    def _scratch(self, chunk: int, has_layers: bool, has_draft: bool) -> int:
        """Without layers, the CPU only hands hidden states on, and runs the experts that the GPUs lack."""
        request, draft = self._request, self._request.draft
        if request.spec.head and request.spec.head.pooled_rows:
            return self._tower_scratch(chunk, request.spec.head.pooled_rows, has_layers)
        programs = [request.program] if has_layers else [request.stem] if request.stem else []
        experts = [*request.program.experts]
        handovers = len(request.gpus) - has_layers if request.gpus else 0  # a CPU with layers has room for its own
        copies = handovers * _COPIES_OF_HIDDEN * request.spec.state_width
        if draft:
            programs += draft.programs if has_draft else ()
            experts += draft.programs[0].experts
            aux = micro_batches_for(len(request.gpus)) * sum(each.size for each in request.program.outputs)
            copies += draft.lookup.row_width + _COPIES_OF_HIDDEN * aux
        waiting = request.waiting_bytes(2 * chunk)  # a pass of long prompts, and one of short ones
        if request.spec.head:  # its input, one pass between layers, and its output as given and as pooled
            program, waiting = request.program, 0
            copies += sum(each.size for each in (*program.inputs, *program.outputs * 2)) + carried_width(program)
        head = request.head
        of_head = (
            cpu_pass_bytes(head, CHUNK) + machine_scratch_bytes(head.operations, request.threads, CHUNK, 0)
            if head
            else 0
        )
        copying = copying_bytes(sum(each.copy for each in request.matrices), request.numa_nodes)
        operations = [*experts, *(each for program in programs for each in program.operations)]
        return (
            machine_scratch_bytes(operations, request.threads, chunk, self._context)
            + sum(cpu_pass_bytes(each, chunk) for each in programs)
            + 4 * chunk * copies
            + of_head
            + waiting
            + (copying if has_layers else 4 * LOGIT_ROWS * request.program.vocabulary)
        )

    def _travelling_bytes(self, chunk: int) -> int:
        """On a cluster, the hidden states on their way between machines. A prompt travels in groups of passes."""
        program = self._request.program
        tokens = max(chunk, min(self._context, *PREFILL_TOKENS)) if program.experts else chunk
        width = max(_width(program.outputs), carried_width(program), self._request.spec.state_width)
        return 4 * tokens * width * _COPIES_OF_HIDDEN if self._request.share else 0

    def _tower_scratch(self, patches: int, pooled_rows: int, has_layers: bool) -> int:
        """What `Encoder.run_in_pieces` takes for a tile of that many patches."""
        request, chunk, rows = self._request, min(patches, TOWER_CHUNK), head_rows(pooled_rows)
        stem, head = request.stem, request.head
        assert stem and head
        operations = [*(request.program if has_layers else stem).operations, *head.operations]
        pooling = 2 * (pooled_rows * _width(request.program.outputs) + _width([*head.inputs, *head.outputs]))
        return (
            machine_scratch_bytes(operations, request.threads, chunk, patches)
            + self._tile_bytes(patches, has_layers)
            + (0 if has_layers else cpu_pass_bytes(stem, chunk) + 4 * chunk * _width(stem.inputs))
            + cpu_pass_bytes(head, rows)
            + 4 * rows * pooling
            + copying_bytes(sum(each.copy for each in request.matrices), request.numa_nodes)
        )

    def _tile_bytes(self, patches: int, has_layers: bool) -> int:
        """Of a vision tower's scratch space, the arrays that last only while it works on a tile."""
        request, stem, head = self._request, self._request.stem, self._request.spec.head
        if not (stem and head and head.pooled_rows):
            return 0
        given, rows = _width(stem.inputs), cpu_pass_bytes(request.program, patches, reorders=request.weights.reorders)
        # What is handed to a GPU, and what comes back, is copied once on its way.
        copies = 0 if has_layers and not request.gpus else 2 * _width([*stem.outputs, *request.program.outputs])
        running = (rows if has_layers else 0) + 4 * patches * copies
        return 4 * patches * given + max(running, 4 * patches * _COPIES_OF_GIVEN * given)

    def needs(self, layers: range, chunk: int, *, has_draft: bool, pinned: int) -> Needs:
        """What the first `layers` need. RAM also has the embedding, all experts, and the GPUs' `pinned` buffers."""
        request, weights = self._request, self._request.weights
        has_head = layers.stop == len(request.spec.layers)
        dense = sum(weights.dense_by_layer[: layers.stop]) + weights.embedding
        dense += weights.head if has_head or not weights.embedding else 0
        scratch = self._runtime + self._scratch_for(chunk, bool(layers), has_draft) + pinned
        scratch += self._travelling_bytes(chunk)
        scratch += _REPACKING_ROOM * weights.largest_expert if weights.repacks_experts else 0
        further_tokens = max(0, min(self._context, *PREFILL_TOKENS) - chunk) if request.program.experts else 0
        long_prompt = request.waiting_bytes(further_tokens)
        states = request.states_of(layers)
        if tower := request.tower:
            dense, scratch = dense + tower.ram.dense, scratch + tower.ram.scratch
        if draft := request.draft:
            dense += draft.weights.experts + draft.waiting
            states += draft.lookup.states
            if has_draft:
                dense += draft.weights.dense
                states += draft.programs[0].states
            else:
                dense += draft.weights.head if draft.is_tied else draft.weights.embedding
        least = min(weights.experts, _FEWEST_SLOTS * self._slot_bytes) if weights.can_stream else weights.experts
        return Needs(
            budget=self,
            layers=layers,
            has_draft=has_draft,
            chunk=chunk,
            dense=dense,
            copies=made_for_gpus(request.matrices, layers, has_head=has_head),
            scratch=scratch + long_prompt,
            long_prompt=long_prompt,
            states=states,
            experts=weights.experts,
            least_experts=least,
            useful_experts=weights.experts_per_token,
        )

    def stage(self, needs: Needs, kv_cache: int) -> Stage:
        """Gives the experts what the KV cache leaves. Unless that holds them all, it is a cache for those on disk."""
        experts = min(needs.experts, needs.room - kv_cache)
        return Stage(
            device="cpu",
            layers=needs.layers,
            memory=Tier(needs.dense, experts, kv_cache, needs.scratch, needs.copies),
            has_draft=needs.has_draft,
            cache_slots=experts // self._slot_bytes if experts < needs.experts else 0,
            slot_bytes=self._slot_bytes,
            tile_bytes=self._tile_bytes(needs.chunk, bool(needs.layers)),
        )


class VramBudget:
    """The memory that a model may take on one GPU.

    Experts and scratch space share one pool. Decoding needs only its very end, and a prompt borrows experts' slots.
    """

    option = "vram"

    def __init__(self, request: PlanRequest, gpu: GpuMemory, sequences: int, context: int, *, has_draft: bool) -> None:
        """`sequences` and `context` are the most that a pass's page tables may have to cover."""
        assert request.gpu_weights is not None
        self._request, self._weights, self._name, self.has_draft = request, request.gpu_weights, gpu.name, has_draft
        asked = request.options.vram_of(gpu.name)
        self.size = _within_shared_budget(gpu.budget(asked), request.options, gpu.name)
        self.is_asked = self.size == asked

        draft = request.draft if has_draft else None
        self._draft_programs = draft.programs if draft else ()
        self._programs = [request.program, *self._draft_programs, *filter(None, [request.head])]
        self._scratches = [gpu_scratch(each, sequences, context) for each in self._programs]
        self._constants = sum(map(gpu_constant_bytes, self._programs))
        self._tower = request.tower.gpu if request.tower and gpu is request.gpus[-1] else Tier()
        self._slot_bytes, self._draft_dense = self._weights.largest_expert, 0
        if draft and draft.gpu_weights:
            self._draft_dense = draft.gpu_weights.dense - draft.gpu_weights.embedding
            self._slot_bytes = self._slot_bytes or draft.gpu_weights.largest_expert
        self._experts_by_layer = {each.layer: each.count for each in request.program.experts}
        self._draft_experts = sum(each.count for program in self._draft_programs[:1] for each in program.experts)

    def _scratch_for(self, tokens: int) -> int:
        """The model and its draft, or an encoder and its head, take turns in the same space."""
        rows = (min(tokens, CHUNK) if each is self._request.head else tokens for each in self._programs)
        return max(scratch.size(count) for scratch, count in zip(self._scratches, rows))

    def _expert_count(self, layers: range) -> int:
        return sum(self._experts_by_layer.get(layer, 0) for layer in layers) + self._draft_experts

    def pinned(self, chunk: int) -> int:
        """The most RAM that its buffers on the host take."""
        return sum(
            scratch.host_size(tokens=chunk, expert_layers=len(program.experts), hidden=self._request.spec.hidden)
            for scratch, program in zip(self._scratches, self._programs)
        )

    def needs(self, layers: range, chunk: int) -> Needs:
        """What `layers` need, with the head if they are the last."""
        weights, scratch = self._weights, self._scratch_for(chunk)
        head = weights.head if layers.stop == len(weights.dense_by_layer) else 0
        states = self._request.states_of(layers)
        experts = self._expert_count(layers) * self._slot_bytes
        return Needs(
            budget=self,
            layers=layers,
            has_draft=self.has_draft,
            chunk=chunk,
            dense=sum(weights.dense_by_layer[layers.start : layers.stop])
            + head
            + self._draft_dense
            + self._tower.dense,
            scratch=scratch + self._constants + _CUDA_ROUNDING + self._tower.scratch,
            states=states + [state for program in self._draft_programs[:1] for state in program.states],
            experts=experts,
            least_experts=min(experts, scratch) if chunk > CHUNK else 0,  # a long chunk borrows half the pool at most
        )

    def stage(self, needs: Needs, kv_cache: int) -> Stage:
        """Gives the pool what the KV cache leaves, up to what keeps every expert beside a whole chunk."""
        scratch, experts = self._scratch_for(needs.chunk), self._expert_count(needs.layers)
        pool = scratch + min(needs.experts, (needs.room - kv_cache) // GPU_ALIGNMENT * GPU_ALIGNMENT)
        for_decoding = self._scratch_for(min(GPU_FEW_TOKENS, needs.chunk))
        slots = min(experts, (pool - for_decoding) // max(self._slot_bytes, 1))
        kept = slots * self._slot_bytes
        return Stage(
            device=self._name,
            layers=needs.layers,
            memory=Tier(
                needs.dense, kept, kv_cache, pool - kept + self._constants + _CUDA_ROUNDING + self._tower.scratch
            ),
            has_draft=self.has_draft,
            gpu=GpuSizes(
                reserved=needs.dense - self._tower.dense + kv_cache + self._constants,  # the tower allocates its own
                pool=pool,
                scratch=scratch,
                slot_bytes=self._slot_bytes,
                slots=slots,
                experts=experts,
                chunk=needs.chunk,
            ),
        )
