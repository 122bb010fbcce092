"""The bytes that the weights of a model or a draft take, from their headers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybridload.backends.layout import bytes_of, is_reordered, repacked_bytes_of
from hybridload.checkpoint.parts import Parts
from hybridload.formats.stored import MappedFile
from hybridload.program.operations import Program
from hybridload.schema.table import Part
from hybridload.views import View

SizesOf = Callable[[Part, Sequence[View]], list[int]]  # the bytes of each of a part's items


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of a model's weights, as they lie on one kind of device."""

    dense_by_layer: tuple[int, ...]
    embedding: int  # or an encoder's stem; 0 if it is the head too
    head: int
    experts: int  # the routed experts' matrices
    largest_expert: int
    expert_count: int  # over all layers
    experts_per_token: int  # the bytes of them that decoding one token reads
    can_stream: bool = True  # whether the experts lie in files that the cache can read
    loaded: int = 0  # of all these bytes, the copies that loading has already made
    repacked: int = 0  # and those that cannot be used as the files have them
    repacks_experts: bool = False
    reorders: bool = True  # whether a dense matrix is stored with its rows or columns in another order
    expert_tensors: int = 3  # the most that are read to stream one expert
    mixed: frozenset[int] = frozenset()  # the layers whose experts differ in type, and so cannot move to a GPU

    @property
    def dense(self) -> int:
        return sum(self.dense_by_layer) + self.embedding + self.head

    @property
    def read_per_token(self) -> int:
        return self.dense - self.embedding + self.experts_per_token


@dataclass(frozen=True, kw_only=True)
class DraftMemory:
    """What a draft's memory follows from. Weights that it borrows from the model are not counted."""

    weights: WeightSizes
    gpu_weights: WeightSizes | None  # as they would lie there
    is_tied: bool
    lookup: Program  # which runs on the CPU
    programs: Sequence[Program]  # which run on the model's device, one at a time, and have the same states
    waiting: int  # bytes of RAM for the hidden states that wait between passes
    model_layers: int = 0  # how many of the model's last layers must be on its device, as it reads their KV caches


def is_mapped(view: View) -> bool:
    """Whether all of a view's tensors lie in files that we have mapped."""
    return all(isinstance(tensor.storage, MappedFile) for tensor in view.tensors())


def _streamed_tensors(view: View) -> int:
    tensor = next(view.tensors())
    return 1 + len(tensor.companions) if tensor.has_many_scales else 1


def ram_bytes_of(part: Part, views: Sequence[View]) -> list[int]:
    """The bytes in RAM of each of a part's items."""
    return [bytes_of(view) for view in views]


def weight_sizes(parts: Parts, sizes_of: SizesOf = ram_bytes_of) -> WeightSizes:
    """Adds up a model's weights. Tables that are only looked up stay on disk, and are left out."""
    spec, dense, outside = parts.spec, [0] * len(parts.spec.layers), {}
    by_expert: dict[tuple[int, int], int] = {}
    can_stream, repacked, repacks_experts, per_matrix = True, 0, False, 1
    mixed, reorders = set(), False
    for part in (each for each in parts if not each.is_looked_up):
        views = parts.views_as_used(part.name)
        sizes = sizes_of(part, views)
        own_repacked = sum(map(repacked_bytes_of, views)) if part.columns else 0
        repacked += own_repacked
        reorders |= bool(part.columns) and not part.is_expert and any(map(is_reordered, views))
        if part.layer is None:
            outside[part.name] = sum(sizes)
        elif part.is_expert and part.columns:
            can_stream &= all(map(is_mapped, views))
            repacks_experts |= own_repacked > 0
            per_matrix = max(per_matrix, *map(_streamed_tensors, views))
            if len({(next(view.tensors()).type.name, size) for view, size in zip(views, sizes)}) > 1:
                mixed.add(part.layer)
            for item, size in enumerate(sizes):
                by_expert[part.layer, item] = by_expert.get((part.layer, item), 0) + size
        else:
            dense[part.layer] += sum(sizes)
    stem = sum(size for name, size in outside.items() if name in parts.table.stem)
    shares = {layer: block.router.top_k / block.count for layer, block in spec.experts.items()}
    return WeightSizes(
        dense_by_layer=tuple(dense),
        embedding=0 if parts.tied else stem,
        head=sum(outside.values()) - stem,
        experts=sum(by_expert.values()),
        largest_expert=max(by_expert.values(), default=0),
        expert_count=len(by_expert),
        experts_per_token=round(sum(size * shares[layer] for (layer, _), size in by_expert.items())),
        can_stream=can_stream,
        loaded=sum(bytes_of(view) for view in set(parts.replaced.values()) if not is_mapped(view)),
        repacked=repacked,
        repacks_experts=repacks_experts,
        reorders=reorders,
        expert_tensors=3 * per_matrix,
        mixed=frozenset(mixed),
    )
