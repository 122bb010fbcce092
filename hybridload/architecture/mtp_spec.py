"""A family's multi-token prediction (MTP) layer, described as a model of one layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention import Attention, LatentAttention
from hybridload.blocks.base import LayerScope
from hybridload.blocks.feed_forward import Experts, FeedForward
from hybridload.program.slots import Slot
from hybridload.schema.config import Config
from hybridload.schema.rows import LayerRows, Naming, interleaved

# The beginnings of names in a model of one layer, and in the files. {} is the number of the model's own layers.
HF_NAMES = {
    "model.layers.0.": "model.layers.{}.",
    "model.embed_tokens.": "model.layers.{}.embed_tokens.",
    "model.norm.": "model.layers.{}.shared_head.norm.",
    "lm_head.": "model.layers.{}.shared_head.head.",
}
GGUF_NAMES = {
    "blk.0.": "blk.{}.",
    "token_embd.": "blk.{}.nextn.embed_tokens.",
    "output_hc_": "blk.{}.nextn.hc_head_",
    "output_norm.": "blk.{}.nextn.shared_head_norm.",
    "output.": "blk.{}.nextn.shared_head_head.",
}


@dataclass(frozen=True)
class Fusion:
    """How an MTP layer begins: it projects a hidden state and the next token's embedding to one hidden state."""

    streams: int = 1  # each is projected on its own, and gets the same embedding
    norm_by_stream: bool = False  # they have weights of their own

    def add_tensors(self, rows: LayerRows) -> None:
        """Adds its weights to the tensor table."""
        hidden = rows.hidden
        rows.norm("nextn.enorm", "enorm", hidden)
        rows.norm("nextn.hnorm", "hnorm", hidden * (self.streams if self.norm_by_stream else 1))
        if self.streams == 1:
            rows.linear("nextn.eh_proj", "eh_proj", hidden, 2 * hidden)
            return
        halves = {x: rows.part(f"nextn.{x}_proj.weight", hidden, hidden) for x in "eh"}
        for x, part in halves.items():
            rows.store("hf", f"{x}_proj.weight", [part])
        # Side by side, they have the same bytes as when their rows take turns.
        in_turn = interleaved([hidden, hidden], hidden)
        rows.store("gguf", "nextn.eh_proj.weight", list(halves.values()), in_turn, shape=(hidden, 2 * hidden))

    def forward(self, scope: LayerScope, embedded: Slot, x: Slot) -> Slot:
        """Records the projection of the next token's embedding and the model's hidden state x."""
        ops, count, embedded = scope.ops, self.streams, scope.norm(embedded, "nextn.enorm")
        if count == 1:
            return scope.linear(ops.concatenate(embedded, scope.norm(x, "nextn.hnorm")), "nextn.eh_proj")[0]
        if self.norm_by_stream:
            normalized = scope.grouped_norm(x, count, "nextn.hnorm").split(count)
        else:
            normalized = scope.norm(x.split(count), "nextn.hnorm")
        (projected,) = scope.linear(embedded, "nextn.e_proj")
        streams = [scope.linear(normalized.head(index), "nextn.h_proj")[0] for index in range(count)]
        for stream in streams:
            ops.add(stream, projected)
        return ops.concatenate(*streams)


@dataclass(frozen=True, kw_only=True)
class MtpModel(Spec):
    """An MTP layer as a model of its own: a fusion, one layer, a final norm and a head."""

    fusion: Fusion
    reads_normalized: bool  # it takes, and gives, the hidden state after the final norm rather than before

    def add_layer_tensors(self, index: int, rows: LayerRows) -> None:
        self.fusion.add_tensors(rows)
        super().add_layer_tensors(index, rows)


def _plain_layer(_: Config, spec: Spec) -> Layer | None:
    """Pairs the model's last attention that depends on no other layer with its last experts, or else its MLP."""
    blocks = [block for layer in reversed(spec.layers) for block in layer.blocks]
    mixers = [each for each in blocks if isinstance(each, Attention | LatentAttention) and not each.carried(0)]
    seconds = [each for kind in (Experts, FeedForward) for each in blocks if isinstance(each, kind)]
    return Layer.of(mixers[0], seconds[0]) if mixers and seconds else None


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """How a family's MTP layer is built and named. The defaults are DeepSeek-V3's."""

    layer: Callable[[Config, Spec], Layer | None] = _plain_layer
    hf: Mapping[str, str] = field(default_factory=lambda: HF_NAMES)
    gguf: Mapping[str, str] = field(default_factory=lambda: GGUF_NAMES)
    naming: Naming | None = None  # if not the family's
    count_field: str = "num_nextn_predict_layers"  # in a config
    keeps_streams: bool = False  # it reads the model's streams before they are merged, and has as many
    norm_by_stream: bool = False
    reads_normalized: bool = True  # see `MtpModel`; streams never are
    has_own_head: bool = False  # its output matrix was trained apart, and is no copy of the model's
    needs_side_file: bool = False  # one of its GGUF names is also the model's

    def spec(self, config: Config, model: Spec) -> MtpModel | None:
        """Describes the MTP layer of that model, or gives None if the model has no blocks to make one of."""
        if not (layer := self.layer(config, model)):
            return None
        spec = replace(model, layers=(layer,), tied=False, merge=model.merge if self.keeps_streams else None)
        fusion = Fusion(spec.streams, self.norm_by_stream)
        return MtpModel(**vars(spec), fusion=fusion, reads_normalized=self.reads_normalized and not spec.merge)
