"""Divides prompts into passes, and follows those that run a layer at a time."""

from collections.abc import Sequence

from hybridload.backends.interface import Span
from hybridload.backends.layerwise import LayerwisePasses, PassesInProgress, PassResult
from hybridload.backends.pipeline import Pipeline
from hybridload.backends.scratch import LOGIT_ROWS
from hybridload.cluster.overlap import ClusterPipeline, OverlappedPasses
from hybridload.generation.lanes import Lane
from hybridload.generation.request import PrefixRequest, Request
from hybridload.generation.running import RunningRequest

Spans = dict[RunningRequest, Span]  # of one pass


def shared_pass(batch: Sequence[RunningRequest], tokens: int) -> Spans:
    """Divides that many tokens among a batch, in its order."""
    spans, logits = {}, LOGIT_ROWS
    for each in batch:
        if span := each.span_at(each.position, tokens, max(logits, 1)):
            spans[each] = span
            tokens, logits = tokens - len(span.token_ids), logits - span.n_logits
    return spans


def own_passes(running: RunningRequest, tokens: int, chunk: int) -> list[Spans]:
    """Cuts up to that many of one request's next tokens into passes."""
    position, end, passes = running.position, running.position + min(running.backlog, tokens), []
    while span := running.span_at(position, min(chunk, end - position), LOGIT_ROWS):
        passes.append({running: span})
        position += len(span.token_ids)
    return passes


class Prefill:
    """Passes that run a layer at a time, over many turns: one of a batch, or several of one long prompt.

    On a cluster, any pass may take several turns, as it waits for the other machines. It need not run `by_layer`.
    """

    def __init__(self, pipeline: Pipeline, lane: Lane, passes: Sequence[Spans], *, by_layer: bool) -> None:
        self.lane, self.batch, self.is_long = lane, list(passes[0]), len(passes) > 1
        self._passes, self._ended = passes, 0
        self.starts = {each: span.position for each, span in passes[0].items()}
        self.ends = {each: span.end for each, span in passes[-1].items()}
        # After the last pass, the cache can read the states by itself.
        checkpoints = self.batch[0].entry.checkpoints if self.batch[0].entry.sequence.needs_checkpoints else ()
        saved = [number for number, spans in enumerate(passes[:-1]) if spans[self.batch[0]].end in checkpoints]
        work = [list(spans.values()) for spans in passes]
        self._work: PassesInProgress = (
            OverlappedPasses(pipeline, work, saved, by_layer=by_layer)
            if isinstance(pipeline, ClusterPipeline)
            else LayerwisePasses(pipeline, work, saved)
        )

    @property
    def spans(self) -> Spans:
        """Those of the pass that will end next."""
        return self._passes[self._ended]

    @property
    def is_done(self) -> bool:
        return self._ended == len(self._passes)

    @property
    def is_waiting(self) -> bool:
        """Whether a turn could only wait for another machine."""
        return self._work.is_waiting

    @property
    def tokens_left(self) -> float:
        """The work that is left, counted in tokens that go through all layers."""
        return (1 - self._work.progress) * sum(self.ends[each] - start for each, start in self.starts.items())

    def step(self) -> PassResult | None:
        """Runs one layer of one pass. Returns the result of `spans`, if they have now been through all layers."""
        result = self._work.step()
        self._ended += result is not None
        return result

    def show_progress(self) -> None:
        """Counts the work so far as if it had been whole tokens, for progress bars and logs."""
        for each, start in self.starts.items():
            each.request.computed = max(each.position, start + int(self._work.progress * (self.ends[each] - start)))

    def disown(self) -> Request:
        """Detaches this prefill from its request, and returns that. Any further pass only fills the prefix cache."""
        (each,) = self.batch
        request = each.request
        request.computed = each.position
        each.request = each.entry.request = PrefixRequest(request, self.ends[each])
        return request

    def close(self) -> None:
        """Ends it. Whatever has not been through all layers is lost."""
        for each in self.batch:
            each.request.computed = each.position
        self._work.close()
