"""`Draft`, the base of every draft with weights, and the way in which a batch shares the draft's passes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from hybridload.backends.interface import Output, Span, States
from hybridload.backends.layout import gpu_bytes_of
from hybridload.backends.pipeline import Network, Pipeline
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.errors import OptionError, SourceNotFoundError
from hybridload.generation.cached_sequence import CachedSequence
from hybridload.planning.footprint import DraftMemory, SizesOf, WeightSizes, ram_bytes_of, weight_sizes
from hybridload.speculative.fr_spec import with_head_rows
from hybridload.utils import Floats, TokenIds

SHORT_BACKLOG = 16  # tokens; a draft that is no further behind catches up in the first pass of its proposal

Result = TypeVar("Result")


class DraftStep(NamedTuple):
    """A span that a draft needs run, and the pipeline to run it on."""

    pipeline: Pipeline
    span: Span


Steps = Generator[DraftStep, Output, Result]  # work that yields each span that it needs run, and is sent the output


def _next_pass(waiting: dict[int, DraftStep]) -> tuple[Pipeline, dict[int, Span]]:
    """The step that has waited longest, and the others that can share its pass."""
    pipeline = next(iter(waiting.values())).pipeline
    spans, room = {}, pipeline.chunk
    for index, step in waiting.items():
        if step.pipeline is pipeline and len(step.span.token_ids) <= room:
            spans[index] = step.span
            room -= len(step.span.token_ids)
    return pipeline, spans


def in_lockstep(works: Sequence[Steps[Result]]) -> list[Result]:
    """Runs several generators of steps to their results, with one pass for the steps that share a pipeline."""
    waiting: dict[int, DraftStep] = {}
    results: dict[int, Result] = {}

    def resume(index: int, output: Output | None) -> None:
        waiting.pop(index, None)
        try:
            waiting[index] = next(works[index]) if output is None else works[index].send(output)
        except StopIteration as end:
            results[index] = end.value

    for index in range(len(works)):
        resume(index, None)
    while waiting:
        pipeline, spans = _next_pass(waiting)
        for index, output in zip(spans, pipeline.forward(list(spans.values()))):
            resume(index, output)
    return [results[index] for index in range(len(works))]


@dataclass(frozen=True)
class Target:
    """The model that a draft is opened for."""

    checkpoint: Checkpoint
    parts: Parts  # as they will run
    frequent: Sequence[int] | None  # from `draft_vocab`: the only tokens to propose
    sequences: int  # the most that its prefix cache may get
    headers_only: bool  # the weights may not be here, as only a plan is wanted

    def only_frequent(self, draft: Parts, token_ids: TokenIds) -> tuple[Parts, TokenIds]:
        """Cuts a draft's output matrix down to the frequent tokens, if there is a list of them.

        `token_ids` has the token for each of the matrix's first rows, and so has the result.
        """
        if self.frequent is None:
            return draft, token_ids
        if not len(rows := np.flatnonzero(np.isin(token_ids, self.frequent))):
            message = "The draft has none of the tokens in `draft_vocab`. Use the file for this model."
            raise OptionError(message, option="draft_vocab")
        return with_head_rows(draft, rows), token_ids[rows]


def tokens_in_use(rows: int, *checkpoints: Checkpoint) -> int:
    """How many of a vocabulary's `rows` come before the padding, which is never sampled and so not worth proposing."""
    with contextlib.suppress(SourceNotFoundError):
        for tokenizer in [each.tokenizer for each in checkpoints]:
            rows = min(rows, max(set(range(tokenizer.size)).difference(tokenizer.settings.unused_ids)) + 1)
    return rows


class Draft(ABC):
    """Proposes the next tokens of every reply in a batch, so that the model can verify several in one pass.

    Loading plans with `memory` and then calls `start`. A `Drafter` asks `propose` for as many tokens as the policy
    allows. A `sequence` is always the model's. The draft's own KV cache uses that sequence's number and page table.
    """

    # Its weights and programs. Each of its pipelines has two programs: an embedding lookup for the CPU, and the
    # layers. Its experts are always kept in memory.
    network: Network
    token_ids: TokenIds  # the token for each of its logits that may be chosen
    aux_layers: tuple[int, ...] = ()  # the model's hidden states that it needs, as `record_decoder` takes them
    borrowed: Sequence[str] = ()  # those of its parts that are the model's own
    lookahead = 0  # how many tokens after a position its own keys and values there depend on
    waiting_bytes = 0  # of RAM, for the model's hidden states

    def __init__(self) -> None:
        self.pipelines: Sequence[Pipeline] = ()

    def memory(self, *, with_gpu: bool) -> DraftMemory:
        """What the planner needs to make room for it."""
        parts = self.network.parts

        def own_sizes(sizes_of: SizesOf) -> WeightSizes:
            return weight_sizes(parts, lambda part, views: [0] if part.name in self.borrowed else sizes_of(part, views))

        lookups, programs = zip(*self.network.programs)
        return DraftMemory(
            weights=own_sizes(ram_bytes_of),
            gpu_weights=own_sizes(gpu_bytes_of) if with_gpu else None,
            is_tied=parts.tied,
            lookup=lookups[0],
            programs=programs,
            waiting=self.waiting_bytes,
            model_layers=self.network.model_layers,
        )

    def start(self, pipelines: Sequence[Pipeline]) -> None:
        """Takes the pipelines that loading has started for its `network`."""
        self.pipelines = pipelines

    @abstractmethod
    def propose(self, sequence: CachedSequence, tokens: Sequence[int], count: int) -> Steps[list[int]]:
        """Up to `count` tokens that may follow `tokens`, of which the model has run all but the last."""

    def likeliest(self, output: Output) -> int:
        """The greedy choice from a pass of its own, as a token of the model."""
        return int(self.token_ids[output.logits[0, : len(self.token_ids)].argmax()])

    # A draft with a KV cache overrides these, to keep it in step with the model's.

    @property
    def states(self) -> Sequence[States]:
        """Its KV cache, if it has one, in which the prefix cache copies pages as it does in the model's."""
        return [pipeline.states for pipeline in self.pipelines[:1]]

    def settle(self, sequence: CachedSequence, tokens: Sequence[int]) -> int:
        """Readies its part of a sequence's pages and states for sharing. Returns how many positions that holds."""
        return 0

    def resume(self, sequence: CachedSequence, held: int) -> None:  # noqa: B027
        """Follows a sequence that begins anew with cached tokens. Its own KV cache holds the first `held` of them."""

    def observe(self, sequence: CachedSequence, position: int, hidden: Floats) -> None:  # noqa: B027
        """Takes the hidden states of `aux_layers`, of the tokens that the model has just run from `position` on."""

    def catch_up(self, sequence: CachedSequence, tokens: Sequence[int]) -> int:
        """Runs one chunk of the tokens that it is behind by, such as a prompt. Returns how many that was."""
        return 0
