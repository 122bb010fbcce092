"""A back end's interface: the spans that go into a pass, what comes out, and the states that it keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from hybridload import _native
from hybridload.program.operations import Program
from hybridload.utils import Bytes, Floats
from hybridload.vision.image_runs import ImageRun

PageTable = npt.NDArray[np.int32]  # one sequence's pages in order, and then -1
Rows = Any  # contiguous float32 with a row for each token: a NumPy array, or anything with DLPack on a GPU


@dataclass(frozen=True)
class ExpertCounts:
    """Uses of routed experts by where they were found, and the bytes moved to serve them."""

    gpu_hits: int = 0
    ram_hits: int = 0
    disk_reads: int = 0
    bytes_from_disk: int = 0
    bytes_to_gpu: int = 0

    def since(self, earlier: "ExpertCounts") -> "ExpertCounts":
        """Returns what has been counted after `earlier` was taken."""
        return ExpertCounts(*(now - then for now, then in zip(vars(self).values(), vars(earlier).values())))


class StateSlot(NamedTuple):
    """The place of one copy of a sequence's recurrent and sliding-window states."""

    sequence: int
    copy: int | None = None  # 0 is the one to go back to after a draft; None is the one that passes use


class States(Protocol):
    """The KV cache and recurrent states of all sequences. The caller keeps track of who holds which page."""

    @property
    def rewind_limit(self) -> float:
        """How many of the latest positions can be written again without a saved copy."""

    def clear(self, sequence: int) -> None:
        """Resets a sequence's recurrent states, so that it can start at position 0."""

    def copy_state_slot(self, to: StateSlot, source: StateSlot) -> None:
        """Copies recurrent and sliding-window states, to save them or to go back to them."""

    def copy_page(self, to: int, source: int) -> None:
        """Copies one page of the KV cache, in every layer."""

    @property
    def page_bytes(self) -> int:
        """The size of what `read_page` returns."""

    @property
    def state_bytes(self) -> int:
        """The size of what `read_state` returns."""

    def read_page(self, page: int, positions: int) -> Bytes:
        """Returns a copy of a page, in its devices' own layout. All but its first `positions` are zeros."""

    def write_page(self, page: int, data: Bytes) -> None:
        """Fills a page with what `read_page` gave."""

    def read_state(self, sequence: int, position: int, written: int) -> Bytes:
        """Returns a copy of a sequence's live state slot, which stands for `position` tokens.

        `written` tokens have been run into it, which is more after a rewind. A sliding window's ring has zeros
        wherever it holds none of the first `position`.
        """

    def write_state(self, sequence: int, data: Bytes) -> None:
        """Fills a sequence's live state slot with what `read_state` gave."""


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever it held from `position` on."""

    sequence: int
    pages: PageTable
    token_ids: Sequence[int]
    position: int
    n_logits: int  # how many of the last tokens need logits
    hidden: Floats | None = None  # [tokens, width], for a program that takes hidden states
    keeps_logits: bool = False  # whether a GPU may give `rows_on_gpu` in place of `logits`
    images: Sequence[ImageRun] = ()  # of the whole sequence
    features: Mapping[bytes, Floats] = {}  # by name, of the images among its tokens; see `AddFeatures`

    @property
    def end(self) -> int:
        """The position after its last token."""
        return self.position + len(self.token_ids)


class Draw(NamedTuple):
    """How one token is sampled. By default it is the likeliest."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0


class RowOnGpu(Protocol):
    """One position's logits, which stay on the GPU until the next pass of their back end."""

    def __array__(self) -> Floats: ...

    def sample(self, draw: Draw, adjustments: Floats, allowed: Bytes | None) -> int:
        """Draws a token as `_native.sample` does, and overwrites the row in doing so."""


LogitRow = Floats | RowOnGpu
LogitRows = Floats | Sequence[RowOnGpu]


class Output(NamedTuple):
    """What a pass gives for one span."""

    logits: Floats  # [n_logits, vocabulary]
    hidden: Floats | None = None  # the program's outputs side by side, if it has any
    rows_on_gpu: Sequence[RowOnGpu] = ()

    @property
    def rows(self) -> LogitRows:
        """The logits, wherever they lie."""
        return self.rows_on_gpu or self.logits


class Backend(Protocol):
    """Runs one stage of a `Pipeline`: some of a model's layers, on one device."""

    chunk: int  # the most tokens in one pass

    @property
    def states(self) -> States: ...

    def forward(self, spans: Sequence[Span]) -> list[Output]:
        """Runs one pass over several sequences. If it raises, the spans' positions may hold anything."""

    def expert_counts(self) -> ExpertCounts:
        """Returns where routed experts were found so far."""

    def close(self) -> None:
        """Frees at once what must not wait for the last reference to go, such as VRAM."""


def place_spans(spans: Sequence[Span], page_tables: PageTable) -> list[_native.Span]:
    """Returns the spans as the kernels take them, and writes their pages into `page_tables`, [sequence, page]."""
    for span in spans:
        if len(span.pages):  # without a KV cache, a pass may have any number of sequences
            page_tables[span.sequence, : len(span.pages)] = span.pages  # another machine may limit the context
    return [_native.Span(span.sequence, span.position, len(span.token_ids), span.n_logits) for span in spans]


def joined_hidden(spans: Sequence[Span]) -> Floats:
    """Returns the hidden states of all spans, one after another."""
    return np.concatenate([span.hidden for span in spans if span.hidden is not None], dtype=np.float32)


def capped(logits: Floats, program: Program) -> Floats:
    """Applies the program's logit soft cap, if it has one."""
    cap = np.float32(program.logit_cap)
    return cap * np.tanh(logits / cap) if cap else logits


def outputs_by_span(spans: Sequence[Span], program: Program, logits: Floats, hidden: Sequence[Floats]) -> list[Output]:
    """Cuts a pass's results into each span's. `hidden` has the rows of the program's outputs, which are copied."""
    logits = capped(logits, program)
    outputs, first_logits, first_row = [], 0, 0
    for span in spans:
        count = span.n_logits if program.outputs_logit_rows else len(span.token_ids)
        own = np.hstack([each[first_row : first_row + count] for each in hidden]) if hidden else None
        outputs.append(Output(logits[first_logits : first_logits + span.n_logits], own))
        first_logits += span.n_logits
        first_row += count
    return outputs
