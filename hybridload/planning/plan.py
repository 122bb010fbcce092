"""The plan: which layers run on which device, and where a model's weights, KV cache and scratch space go."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Literal

from hybridload._native import PAGE
from hybridload.backends.kv_cache import Capacity, StateLayout, saved_states_for
from hybridload.backends.scratch import CHUNK, PREFILL_TOKENS, GpuSizes
from hybridload.schema.states import State
from hybridload.utils import format_size

# Where a matrix lies. "copied" is mapped at first, or made by `quant`; "loaded" is in our own memory from the start;
# "streamed" experts go through a cache there, from disk. A GPU also caches experts that are "loaded" or "streamed".
Storage = Literal["mapped", "copied", "loaded", "streamed", "gpu"]


def gpu_list(names: Sequence[str]) -> str:
    """Writes some GPUs' names as `device` takes them, such as "cuda:0,1"."""
    return ",".join([names[0], *(name.partition(":")[2] for name in names[1:])])


@dataclass(frozen=True)
class Tier:
    """Bytes in one kind of memory."""

    dense: int = 0
    experts: int = 0
    kv_cache: int = 0  # for all sequences; on the CPU it is committed only as it fills
    scratch: int = 0
    copies: int = 0  # in RAM, of weights that `dense` or `experts` count already, on a GPU or as mapped

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @classmethod
    def sum_of(cls, tiers: Iterable["Tier"]) -> "Tier":
        """The bytes of several devices together."""
        return cls(*map(sum, zip(*map(astuple, tiers))))


@dataclass(frozen=True)
class TowerMemory:
    """What a vision tower and its images' features take, from the first image on."""

    ram: Tier
    gpu: Tier  # on the last GPU; nothing if it runs on the CPU
    brief: int  # of its scratch space in RAM, the bytes that go back to the system after each image


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Some consecutive layers on one device, and the memory that they take there."""

    device: str  # "cpu", or a GPU such as "cuda:0"
    machine: str | None = None  # on a cluster, the name of the one that has the device
    layers: range
    memory: Tier
    has_draft: bool = False  # whether the draft's layers run on this device too
    cache_slots: int = 0  # on the CPU, for experts that it reads into memory of its own; 0 if they stay mapped
    slot_bytes: int = 0  # of each of those
    spare_kv_cache: int = 0  # on the CPU, the bytes that no option asked for, which other models may plan with too
    tile_bytes: int = 0  # on the CPU, of a vision tower's scratch space, what lasts only while it works on a tile
    gpu: GpuSizes | None = None  # what a GPU allocates

    @property
    def place(self) -> str:
        """Its device, and on a cluster its machine."""
        return f"{self.device} of {self.machine}" if self.machine else self.device


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Where a model's bytes go, and how many tokens and conversations there is room for."""

    backend: str
    device: str
    threads: int
    context: int
    kv_type: str
    stages: Sequence[Stage]  # the first is the CPU's, which looks up the embedding even if it has no layers
    capacity: Capacity  # of the KV cache, which is the same on every stage
    disk: Tier  # the experts that have no room in VRAM or RAM at any one time
    bytes_per_token: int  # of weights, read in decoding
    chunk: int = CHUNK  # the most tokens in one pass
    prefill_tokens: int = 0  # the most of a prompt that share one fetch of each missing expert; 0 if none is missing
    sequences: int = 1  # the conversations that there is room for
    parallel: int = 1  # the most sequences in one pass
    cuda_context: int = 0  # VRAM that was taken before loading: by CUDA's own context, and by any other programs
    repacked: int = 0  # bytes that are rearranged for the kernels: while loading, or each time that they come from disk
    weights: Mapping[str, Storage] = field(default_factory=dict, repr=False)  # for each matrix, by its GGUF name
    copied: int = 0  # the bytes of the interleaved copies
    numa_nodes: int = 1  # among which the threads and the copies are divided
    tower: TowerMemory | None = None  # which the stages' memory includes
    advice: Sequence[str] = ()  # what would give a longer context, or more layers on the GPU
    left_out: list[str] = field(default_factory=list)  # GPUs with too little memory to help a model that needs more

    @property
    def ram(self) -> Tier:
        """The bytes in RAM."""
        return Tier.sum_of(stage.memory for stage in self.stages if stage.device == "cpu")

    @property
    def gpu(self) -> Tier:
        """The bytes in VRAM, on all GPUs together."""
        return Tier.sum_of(stage.memory for stage in self.stages if stage.device != "cpu")

    @property
    def gpu_layers(self) -> int:
        """How many layers, the last ones, have their dense weights and their KV cache on a GPU."""
        return sum(len(stage.layers) for stage in self.stages if stage.device != "cpu")

    @property
    def kv_tokens(self) -> int:
        """The tokens that the KV cache holds, for all conversations together."""
        return self.capacity.pages * PAGE

    @property
    def left_out_remark(self) -> str:
        """A sentence on the GPUs that are `left_out`."""
        return f"Too little memory is free on {gpu_list(self.left_out)} to help, so the model runs on {self.device}."

    def state_layout(self, states: Sequence[State]) -> StateLayout:
        """How a program's KV cache and recurrent states lie in memory, on any stage."""
        return StateLayout(states, self.context, self.kv_type, self.chunk, self.capacity)

    def as_dict(self) -> dict[str, Any]:
        """Its fields and totals as plain values, for JSON."""
        stages = [
            {"device": each.device, "layers": list(each.layers), "memory": asdict(each.memory)}
            | ({"machine": each.machine} if each.machine else {})
            for each in self.stages
        ]
        tiers = {"gpu": asdict(self.gpu), "ram": asdict(self.ram)}
        return asdict(self) | tiers | {"stages": stages, "gpu_layers": self.gpu_layers, "kv_tokens": self.kv_tokens}

    def _table(self) -> Iterator[str]:
        """With several GPUs, each has a row, which ends with its number of layers."""
        gpus = [(each.device, each.memory, f"  {len(each.layers)} layers") for each in self.stages[1:]]
        rows = [*(gpus if len(gpus) > 1 else [("GPU", self.gpu, "")]), ("RAM", self.ram, ""), ("disk", self.disk, "")]
        width = 1 + max(len(name) for name, _, _ in rows)
        titles = ["dense", "experts", "KV cache", "scratch", *(["copies"] if self.ram.copies else [])]
        yield " " * width + "".join(f"{title:>11}" for title in (*titles, "total"))
        for name, tier, layers in rows:
            if tier.total:
                sizes = (format_size(size) if size else "-" for size in (*astuple(tier)[: len(titles)], tier.total))
                yield name.ljust(width) + "".join(f"{size:>11}" for size in sizes) + layers

    def _remarks(self) -> Iterator[str]:
        if self.cuda_context:
            yield f"Beside this plan, CUDA's context and other programs take {format_size(self.cuda_context)} of VRAM."
        if self.repacked:
            when = "while loading" + (", and experts each time that they come from disk" if self.disk.experts else "")
            yield f"{format_size(self.repacked)} of weights are repacked {when}. `hybridload convert` does that once."
        if self.copied:
            nodes = f", and divided among {self.numa_nodes} NUMA nodes" if self.numa_nodes > 1 else ""
            yield f"{format_size(self.copied)} of weights are copied into a faster layout{nodes}."
        if tower := self.tower:
            where, size = ("a GPU", tower.gpu.total) if tower.gpu.total else ("the CPU", tower.ram.total)
            yield f"{format_size(size)} are set aside for the vision tower, on {where}. mmproj='none' would free them."
        if self.left_out:
            yield self.left_out_remark
        yield from self.advice

    def _devices(self) -> str:
        where = f"{self.device} (last {self.gpu_layers} layers)" if self.gpu_layers else self.device
        return f"{where}, {self.threads} threads"

    def __str__(self) -> str:
        limits = f"context {self.context:,} ({self.kv_type}), parallel {self.parallel}"
        lines = [f"{self.backend} back end on {self._devices()}, {limits}", *self._table()]
        if self.sequences > 1 and (self.ram.kv_cache or self.gpu.kv_cache):
            lines += [
                f"The KV cache holds {self.kv_tokens:,} tokens, which up to {self.sequences} conversations share."
            ]
        return "\n".join([*lines, *self._remarks()])


@dataclass(frozen=True, kw_only=True)
class ClusterPlan(Plan):
    """A model's plan on several machines, with all their stages and the limits of the one with the least room."""

    machines: Mapping[str, Plan]  # each one's own, by its name and in the order of the layers; the last is this one

    @classmethod
    def of(cls, machines: Mapping[str, Plan]) -> "ClusterPlan":
        """Joins the machines' own plans."""
        *_, last = plans = list(machines.values())
        sequences = min(each.capacity.sequences for each in plans)
        extra_states = min(each.capacity.saved_states for each in plans) - saved_states_for(sequences)
        prefills = [each.prefill_tokens for each in plans if each.prefill_tokens]
        return cls(
            machines=machines,
            backend="cuda" if any(each.gpu_layers for each in plans) else "native",
            device=f"{len(plans)} machines",
            threads=last.threads,
            context=min(each.context for each in plans),
            kv_type=last.kv_type,
            stages=[replace(stage, machine=name) for name, plan in machines.items() for stage in plan.stages],
            capacity=Capacity(sequences, min(each.capacity.pages for each in plans), extra_states=extra_states),
            disk=Tier.sum_of(each.disk for each in plans),
            bytes_per_token=sum(each.bytes_per_token for each in plans),
            chunk=min(each.chunk for each in plans),
            prefill_tokens=min(*prefills, *PREFILL_TOKENS) if prefills else 0,  # more would leave less to overlap
            sequences=min(each.sequences for each in plans),
            parallel=min(each.parallel for each in plans),
            cuda_context=sum(each.cuda_context for each in plans),
            repacked=sum(each.repacked for each in plans),
            weights={name: storage for each in plans for name, storage in each.weights.items()},
            copied=sum(each.copied for each in plans),
            tower=last.tower,
        )

    def layers_of(self, machine: str) -> range:
        """The layers that one machine runs."""
        stages = self.machines[machine].stages
        return range(stages[0].layers.start, stages[-1].layers.stop)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"machines": {name: plan.as_dict() for name, plan in self.machines.items()}}

    def _devices(self) -> str:
        return self.device

    def _table(self) -> Iterator[str]:
        for name, plan in self.machines.items():
            layers = self.layers_of(name)
            yield f"{name} runs layers {layers[0]} to {layers[-1]} on {plan._devices()}"
            yield from (f"  {line}" for line in (*plan._table(), *plan._remarks()))

    def _remarks(self) -> Iterator[str]:
        yield "The last machine is this one. It also looks up the embedding, and gives the logits."
