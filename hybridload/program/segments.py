"""A program's segments: the operations from one `Cut` to the next, which are one layer's as a rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hybridload.program.operations import AddFeatures, Cut, KeepLogitRows, Program, StartExperts
from hybridload.program.slots import Slot
from hybridload.schema.states import State


@dataclass(frozen=True, kw_only=True)
class Segment:
    """Consecutive operations that can run without the others. A program's first also has what precedes its layers."""

    begin: int  # the number of cuts before its first operation
    end: int  # and one more than those before its last
    taken: Slot | None  # what it needs of the segment before; None if it takes the program's inputs
    given: Slot | None  # what it leaves for the next; None if it gives the program's outputs and logits
    states: Sequence[State]
    expert_layers: Sequence[int]  # those with routed experts, from its own to the program's end
    features: Sequence[AddFeatures]  # where a pass with images may have to stop


def segments_of(program: Program, *, whole: bool = False) -> list[Segment]:
    """Divides a program at its cuts, or else returns the `whole` of it as one segment."""
    cuts = [(index, each.carried) for index, each in enumerate(program.operations) if isinstance(each, Cut)]
    edges = list(enumerate([(0, None), *cuts, (len(program.operations), None)]))
    segments = []
    for (begin, (start, taken)), (end, (stop, given)) in pairwise([edges[0], edges[-1]] if whole else edges):
        states = replace(program, operations=program.operations[start:stop]).states
        layers = [each.layer for each in program.operations[start:] if isinstance(each, StartExperts)]
        features = [each for each in program.operations[start:stop] if isinstance(each, AddFeatures)]
        segments.append(
            Segment(
                begin=begin, end=end, taken=taken, given=given, states=states, expert_layers=layers, features=features
            )
        )
    return segments


def carried_width(program: Program) -> int:
    """The most floats that a token keeps between two segments."""
    return max((each.carried.width for each in program.operations if isinstance(each, Cut)), default=0)


def tokens_per_expert(program: Program, tokens: int, n_logits: int) -> dict[int, float]:
    """By layer, how many of that many tokens an average expert gets. Only those with logits may reach the last."""
    uses = {}
    for each in program.operations:
        if isinstance(each, KeepLogitRows):
            tokens = n_logits
        elif isinstance(each, StartExperts):
            uses[each.layer] = tokens * each.choices.width / each.count
    return uses
