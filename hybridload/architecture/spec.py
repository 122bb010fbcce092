"""A whole model as layers of blocks, and the differences between two such descriptions."""

import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from hybridload.blocks.attention import Attention
from hybridload.blocks.base import Block, Component, Head, Norm, Stem, Sublayer
from hybridload.blocks.feed_forward import Experts
from hybridload.blocks.streams import Streams
from hybridload.schema.rope import Rope
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import State

Kind = TypeVar("Kind", bound=Component)


@dataclass(frozen=True)
class Layer:
    """A layer: each sublayer in turn adds its result to the hidden state.

    No two of its blocks may have the same tensors.
    """

    sublayers: tuple[Sublayer, ...]
    scaled: bool = False  # at its end, the hidden state is multiplied by a weight

    @classmethod
    def of(cls, mixer: Block, feed_forward: Block) -> "Layer":
        """Makes the usual layer: attention or its like, then a feed-forward block, with a norm before each."""
        first = Sublayer(mixer, Norm("attn_norm", "input_layernorm"))
        return cls((first, Sublayer(feed_forward, Norm("ffn_norm", "post_attention_layernorm"))))

    @property
    def blocks(self) -> list[Component]:
        """All its blocks and their parts, in order."""
        return [block for each in self.sublayers for block in each.block.with_inner()]

    @property
    def ropes(self) -> list[Rope]:
        """The RoPEs of all its blocks."""
        return [rope for block in self.blocks for rope in block.ropes]

    def states(self, index: int) -> list[State]:
        """The KV caches and recurrent states that it uses as the layer of that index."""
        return list(dict.fromkeys(state for block in self.blocks for state in block.states(index)))

    def add_tensors(self, rows: LayerRows) -> None:
        """Adds its weights to the tensor table."""
        for sublayer in self.sublayers:
            sublayer.add_tensors(rows)
        if self.scaled:
            rows.row("layer_output_scale.weight", "layer_scalar", 1)

    def find(self, kind: type[Kind]) -> Kind | None:
        """Finds its first block of a kind."""
        return next((block for block in self.blocks if isinstance(block, kind)), None)


@dataclass(frozen=True)
class Eagle:
    """The settings of an Eagle3 draft head, beside those of its one layer."""

    target_hidden: int
    vocabulary: int  # of its own head, which may be a subset of the target's
    aux_layers: tuple[int, ...]  # the target's layers whose inputs it reads; empty for the usual three
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over the three hidden states together
    fc_norm: bool  # Eagle 3.1's: a norm for each of the three
    norm_output: bool  # Eagle 3.1's: the next draft token starts from the hidden state after the final norm


@dataclass(frozen=True)
class ImageInputs:
    """How a language model treats the tokens of an image, beside taking their features."""

    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many pairs follow time, rows and columns
    bidirectional: Literal["all_layers", "sliding_layers"] | None = None  # where an image's tokens see each other
    token_id: int | None = None  # whose per-layer embeddings they get

    def rope_axes(self, pairs: int) -> tuple[int, ...]:
        """The axis that each pair follows. They take turns until an axis has its section, and time has the rest."""
        return tuple(pair % 3 if pair < 3 * self.rope_sections[pair % 3] else 0 for pair in range(pairs))


@dataclass(frozen=True)
class Spec:
    """All that decides what a model computes, apart from its weights."""

    vocabulary: int
    hidden: int
    context: int
    epsilon: float
    tied: bool
    layers: tuple[Layer, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float = 0.0  # unless it is 0, the logits become cap * tanh(logits / cap)
    merge: Streams | None = None  # makes one hidden state of several streams, after the last layer
    has_final_norm: bool = True
    norm_offset: float = 0.0  # added to the norms' weights
    eagle: Eagle | None = None  # if it is an Eagle3 head, which runs only as another model's draft
    backbone_hidden: int = 0  # the hidden size of that other model, if it is an assistant, which likewise is a draft
    usual_context: int = 0  # the longest that it was trained for, if that may be less than its positions allow
    stem: Stem | None = None  # None for a plain token embedding
    head: Head | None = None  # None for logits; a model with any other head is an encoder, and generates nothing
    images: ImageInputs | None = None  # loading sets it, if the model has a vision tower

    def add_layer_tensors(self, index: int, rows: LayerRows) -> None:
        """Adds one layer's weights to the tensor table."""
        self.layers[index].add_tensors(rows)

    @property
    def draft_kind(self) -> str | None:
        """What it is, in words, if it cannot run without the model whose draft it is."""
        return "an Eagle3 head" if self.eagle else "an assistant" if self.backbone_hidden else None

    @property
    def is_causal(self) -> bool:
        """Whether no token sees a later one, so that a sequence may be run piece by piece."""
        return all(block.causal for layer in self.layers for block in layer.blocks if isinstance(block, Attention))

    @property
    def streams(self) -> int:
        """How many residual streams it has; more than one with hyper-connections."""
        return self.merge.count if self.merge else 1

    @property
    def state_width(self) -> int:
        """The width of the hidden state between two layers."""
        return self.streams * self.hidden

    @property
    def ropes(self) -> list[Rope]:
        """The distinct RoPEs of all its layers."""
        return list(dict.fromkeys(rope for layer in self.layers for rope in layer.ropes))

    @property
    def experts(self) -> dict[int, Experts]:
        """The mixtures of experts, by the index of their layer."""
        return {index: block for index, layer in enumerate(self.layers) if (block := layer.find(Experts))}

    @property
    def expert_count(self) -> int:
        """The most routed experts that a layer has."""
        return max((block.count for block in self.experts.values()), default=0)

    @property
    def context_limit(self) -> int:
        """The longest context that the model or its RoPE scaling was made for."""
        return max([self.context, *(rope.reach for rope in self.ropes)])


_CLOSE = 1e-5  # GGUF keeps a config's numbers as float32


def _differences(path: str, first: Any, second: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(first) and type(first) is type(second):
        path = re.sub(r"sublayers\[\d+\]\.block$", type(first).__name__, path)
        for field in (each for each in dataclasses.fields(first) if each.compare):
            yield from _differences(
                f"{path}.{field.name}".lstrip("."), getattr(first, field.name), getattr(second, field.name)
            )
    elif isinstance(first, tuple) and isinstance(second, tuple):
        if len(first) != len(second):
            yield f"{path}: {len(first)} against {len(second)}"
        else:
            for index, pair in enumerate(zip(first, second)):
                yield from _differences(f"{path}[{index}]", *pair)
    elif not (math.isclose(first, second, rel_tol=_CLOSE) if isinstance(first, float) else first == second):
        names = [type(each).__name__ if dataclasses.is_dataclass(each) else each for each in (first, second)]
        yield f"{path}: {names[0]} against {names[1]}"


def spec_differences(first: Spec, second: Spec) -> list[str]:
    """Lists how two models differ in what they compute, with one line for each kind of difference.

    Tied embeddings and a padded vocabulary do not count, since they show in the tensors.
    """
    second = replace(second, tied=first.tied, vocabulary=first.vocabulary)
    # An Eagle3 head that lists no layers implies the usual ones.
    if first.eagle and second.eagle and not (first.eagle.aux_layers and second.eagle.aux_layers):
        second = replace(second, eagle=replace(second.eagle, aux_layers=first.eagle.aux_layers))
    by_kind: dict[str, str] = {}
    for line in _differences("", first, second):
        by_kind.setdefault(re.sub(r"\[\d+\]|:.*", "", line), line)
    return [line for kind, line in by_kind.items() if not kind.endswith(".reach")]
