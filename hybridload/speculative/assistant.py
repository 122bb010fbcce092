"""Gemma 4's assistant models as drafts.

An assistant has no KV cache of its own, and so never reads a prompt. Each step takes the latest token and the hidden
state that gave it, attends to the model's KV cache, and gives a token and a hidden state for the next step. All steps
stand at the position that the model will run next.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hybridload.architecture.decoder import Decoder, logit_rows_aux_layer
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import EMBEDDING
from hybridload.backends.interface import Span, States
from hybridload.backends.pipeline import Network
from hybridload.blocks.attention import Attention
from hybridload.blocks.shared_attention import SharedAttention
from hybridload.checkpoint.assembly import Assembly, assemble
from hybridload.checkpoint.parts import Parts
from hybridload.errors import SourceNotFoundError, ValidationError
from hybridload.generation.cached_sequence import CachedSequence
from hybridload.program.operations import Program
from hybridload.schema.table import Table
from hybridload.speculative.draft import Draft, DraftStep, Steps, Target, tokens_in_use
from hybridload.speculative.draft_heads import record_lookup
from hybridload.speculative.mtp import side_files
from hybridload.speculative.policy import LONGEST_DRAFT
from hybridload.utils import Floats


class AssistantDraft(Draft):
    """Proposes the greedy continuation of an assistant model."""

    borrowed = (EMBEDDING,)  # its own is only its output matrix

    def __init__(self, name: str, parts: Parts, target: Target) -> None:
        super().__init__()
        model = target.parts.spec
        if problems := _problems(parts.spec, model):
            raise ValidationError.of(f"The draft {name}", problems, path=name)
        read = [_layer_to_read(_attention(layer), model) or 0 for layer in parts.spec.layers]
        layers = (_reading(layer, model, index) for layer, index in zip(parts.spec.layers, read))
        table = replace(parts.table, parts={**parts.table.parts, EMBEDDING: target.parts.table.parts[EMBEDDING]})
        parts = replace(parts, spec=replace(parts.spec, layers=tuple(layers)), table=table)
        parts = parts.without(EMBEDDING).with_view(EMBEDDING, target.parts.views(EMBEDDING)[0])
        parts, self.token_ids = target.only_frequent(
            parts, np.arange(tokens_in_use(model.vocabulary, target.checkpoint))
        )
        programs = record_lookup(parts.table, model.hidden), record_assistant(parts.spec, parts.table, model)
        self.network = Network(parts, [programs], model_layers=len(model.layers) - min(read))
        self.aux_layers = (logit_rows_aux_layer(model),)
        self.waiting_bytes = 4 * target.sequences * (LONGEST_DRAFT + 1) * model.hidden
        self._hidden: dict[CachedSequence, dict[int, Floats]] = {}  # of the latest pass, by position

    @property
    def states(self) -> Sequence[States]:
        return ()

    def resume(self, sequence: CachedSequence, held: int) -> None:
        self._hidden.pop(sequence, None)

    def observe(self, sequence: CachedSequence, position: int, hidden: Floats) -> None:
        """It is given only the rows with logits. Any of them may be the last that is accepted."""
        rows, end = hidden[-LONGEST_DRAFT - 1 :].copy(), len(sequence.tokens)
        self._hidden[sequence] = dict(enumerate(rows, end - len(rows)))

    def propose(self, sequence: CachedSequence, tokens: Sequence[int], count: int) -> Steps[list[int]]:
        last_cached = len(tokens) - 2
        if (row := self._hidden.get(sequence, {}).get(last_cached)) is None:
            return []
        hidden: Floats | None = row[None]
        proposal = [tokens[-1]]
        for _ in range(count):
            span = Span(sequence.number, sequence.pages, proposal[-1:], last_cached, 1, hidden)
            output = yield DraftStep(self.pipelines[0], span)
            proposal.append(self.likeliest(output))
            hidden = output.hidden
        return proposal[1:]


def _attention(layer: Layer) -> Attention:
    block = layer.find(Attention)
    assert block is not None
    return block


def _layer_to_read(own: Attention, model: Spec) -> int | None:
    """The model's last layer of the same kind, with or without a window, if its heads have the same shape."""
    for index, layer in reversed(list(enumerate(model.layers))):
        if (block := layer.find(Attention)) and bool(block.window) == bool(own.window):
            return index if (block.kv_heads, block.head_dim) == (own.kv_heads, own.head_dim) else None
    return None


def _reading(layer: Layer, model: Spec, index: int) -> Layer:
    """An assistant's layer that reads the cache of that layer of the model.

    Its span is at the last cached position, so that it sees no later one, and its queries are rotated for the next.
    """
    first, *others = layer.sublayers
    assert isinstance(first.block, SharedAttention)
    cache = _attention(model.layers[index]).cache(index)
    block = replace(first.block, source=cache.layer, window=cache.window, rope_delay=-1)
    return replace(layer, sublayers=(replace(first, block=block), *others))


def _problems(spec: Spec, model: Spec) -> list[str]:
    facts = {
        "It reads hidden states {} wide, and the target's are {}": (spec.backbone_hidden, model.hidden),
        "Its vocabulary has {} tokens, and the target's {}": (spec.vocabulary, model.vocabulary),
    }
    problems = [text.format(*values) for text, values in facts.items() if values[0] != values[1]]
    for block in dict.fromkeys(map(_attention, spec.layers)):
        if _layer_to_read(block, model) is None:
            cache = f"{'a sliding window' if block.window else 'a KV cache'} of {block.kv_heads} heads"
            problems.append(f"It reads {cache} that are {block.head_dim} wide, which the target lacks")
    return [f"{problem}. Use the assistant that was trained for this model." for problem in problems]


def record_assistant(spec: Spec, table: Table, model: Spec) -> Program:
    """Records one step, from a token's embedding beside a hidden state to the logits and the next hidden state."""
    decoder = Decoder(spec, table, range(len(spec.layers)))
    ops, given = decoder.ops, decoder.ops.input(2 * model.hidden)
    ops.stored |= {_attention(layer).cache(index) for index, layer in enumerate(spec.layers)}
    ops.affine(given.columns(0, model.hidden), model.embedding_scale)
    x, _ = decoder.run_layers(ops.linear(given, "nextn.pre_projection")[0], (), keeps_all=True)
    normalized = decoder.for_head(ops.keep_logit_rows(x))
    (hidden,) = ops.linear(normalized, "nextn.post_projection")
    decoder.logits(normalized)
    return ops.program(hidden, logit_rows=True)


def find_assistant(model: Assembly, revision: str | None, *, headers_only: bool) -> Assembly:
    """Finds the model's assistant among the MTP side files that lie beside it, or in its repository."""
    assert model.identity.spec
    for source in side_files(model, revision, headers_only):
        source.findings.raise_unreadable()
        found = assemble(source.label, source)
        if found.identity.spec and found.identity.spec.backbone_hidden == model.identity.spec.hidden:
            return found
    raise SourceNotFoundError(
        f"{model.name} predicts several tokens with an assistant model, and no side file (mtp-*.gguf) has one for it. "
        "Give `draft` the assistant's path or Hub id, such as google/gemma-4-E2B-it-assistant.",
        option="draft",
    )
