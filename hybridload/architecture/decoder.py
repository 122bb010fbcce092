"""A model's forward pass, written once for every family, and recorded as programs that any device can run."""

from collections.abc import Callable, Sequence

from hybridload.architecture.spec import Spec
from hybridload.blocks.attention import Attention
from hybridload.blocks.base import LayerScope, Sublayer
from hybridload.blocks.indexers import Indexer
from hybridload.program.operations import ImagePositions, Program
from hybridload.program.recorder import Recorder
from hybridload.program.slots import Row, Slot
from hybridload.schema.rope import Rope
from hybridload.schema.states import KvState, State
from hybridload.schema.table import Table

_ROPE_OFFSETS, _AHEAD = "rope offsets", "ahead"  # the carried values of `ImagePositions`
_AXES = 3  # of M-RoPE


def record_stages(
    spec: Spec, table: Table, layer_ranges: Sequence[range], aux_layers: Sequence[int] = ()
) -> list[Program]:
    """Records the forward pass as one program for each range of layers. The ranges cover all layers, in order.

    The first program also looks up the embedding, and the last also gives the logits. Any range may be empty.
    A program's outputs are the aux hidden states: those that enter its own layers among `aux_layers`, in that order,
    and in the last program any `final_aux_layer`. All programs but the last have one more output, the next one's input.
    An encoder gives no logits.
    """
    programs = []
    for index, layers in enumerate(layer_ranges):
        decoder = Decoder(spec, table, layers)
        x = decoder.take_over() if index else decoder.embed()
        if index == len(layer_ranges) - 1:
            outputs = decoder.run_to_logits(x, aux_layers)
        else:
            outputs = [*decoder.run_layers(x, aux_layers, keeps_all=True)[1], decoder.between_stages]
        only_logit_rows = index == len(layer_ranges) - 1 and logit_rows_aux_layer(spec) in aux_layers
        programs.append(decoder.ops.program(*outputs, logit_rows=only_logit_rows))
    return programs


def record_decoder(spec: Spec, table: Table, aux_layers: Sequence[int] = ()) -> Program:
    """Records the whole forward pass as one program."""
    return record_stages(spec, table, [range(len(spec.layers))], aux_layers)[0]


def record_share(spec: Spec, table: Table, layers: range, aux_layers: Sequence[int] = ()) -> Program:
    """Records all that one machine does as one program. That with the last layer also looks up the embedding."""
    if layers.stop == len(spec.layers):
        return record_stages(spec, table, [layers], aux_layers)[0]
    return record_stages(spec, table, [range(0), layers, range(0)], aux_layers)[1]


def record_stem(spec: Spec, table: Table) -> Program | None:
    """Records an encoder's stem alone, as the CPU runs it when all layers are on a GPU."""
    if not spec.stem:
        return None
    decoder = Decoder(spec, table, range(0))
    decoder.embed()
    return decoder.ops.program(decoder.between_stages)


def record_head(spec: Spec, table: Table) -> Program | None:
    """Records what an encoder's head does to the pooled rows, if it does anything."""
    if not (spec.head and spec.head.pooled_width):
        return None
    decoder = Decoder(spec, table, range(0))
    pooled = decoder.ops.input(spec.head.pooled_width)
    return decoder.ops.program(spec.head.forward(decoder.scope(len(spec.layers)), pooled))


def encoder_outputs(spec: Spec) -> tuple[int, ...]:
    """The `aux_layers` whose hidden states an encoder gives for pooling. Any other model has none."""
    return (*spec.head.aux_layers, final_aux_layer(spec, normalized=True)) if spec.head else ()


def record_experts(spec: Spec, layer: int, top_k: int) -> Program:
    """Records a layer's routed experts alone. The program's inputs are the hidden states and the choices."""
    ops, block = Recorder({}), spec.experts[layer]
    output = block.start(ops, layer, ops.input(block.latent or spec.hidden), ops.input(top_k, heads=2))
    ops.finish_experts()
    return ops.program(output)


def final_aux_layer(spec: Spec, *, normalized: bool) -> int:
    """The number in `aux_layers` for the hidden states as they leave the last layer, or as the head takes them."""
    return len(spec.layers) + normalized


def logit_rows_aux_layer(spec: Spec) -> int:
    """The number for the hidden states that the head takes, of only the tokens with logits. It goes with no other."""
    return len(spec.layers) + 2


class Decoder:
    """Records a range of a model's layers, and what comes before or after them, into `ops`."""

    def __init__(self, spec: Spec, table: Table, layers: range) -> None:
        self.ops, self.spec, self.layers = Recorder(table.parts), spec, layers
        self._carried: dict[str, Slot] = {}
        self._positions, self._angles = ImagePositions(), dict[Rope, Slot]()
        if not spec.images:  # otherwise they may need the carried values
            self._record_shared_angles()

    def _record_shared_angles(self) -> None:
        ropes = dict.fromkeys(rope for layer in self.layers for rope in self.spec.layers[layer].ropes)
        self._angles = {}
        self._angles = {rope: self._angles_for(rope, 0) for rope in ropes}

    def _angles_for(self, rope: Rope, delay: int) -> Slot:
        """Those without a delay are computed once for all layers."""
        if not delay and rope in self._angles:
            return self._angles[rope]
        if self.spec.images and (offsets := self._positions.rope_offsets):
            return self.ops.rope_angles(
                rope, delay, offsets.head(delay), self.spec.images.rope_axes(len(rope.frequencies))
            )
        return self.ops.rope_angles(rope, delay)

    def _ahead_in(self, layer: int) -> Slot | None:
        if self.spec.images and self.spec.images.bidirectional == "sliding_layers":
            blocks = (each.find(Attention) for each in self.spec.layers[layer : layer + 1])
            return self._positions.ahead if any(each and each.window for each in blocks) else None
        return self._positions.ahead

    def _position_widths(self) -> dict[str, int]:
        """An indexer rotates a pooled key for the first of its tokens, and so needs the offsets of that many."""
        if not (images := self.spec.images):
            return {}
        blocks = (block for layer in self.spec.layers for block in layer.blocks)
        pooled = max((each.ratio for each in blocks if isinstance(each, Indexer)), default=1)
        widths = {
            _ROPE_OFFSETS: _AXES * pooled if images.rope_sections else 0,
            _AHEAD: 1 if images.bidirectional else 0,
        }
        return {name: width for name, width in widths.items() if width}

    def scope(self, layer: int) -> LayerScope:
        """Gives what the blocks of a layer record with."""
        spec = self.spec
        return LayerScope(
            ops=self.ops,
            layer=layer,
            prefix=f"blk.{layer}." if layer < len(spec.layers) else "",
            hidden=spec.hidden,
            epsilon=spec.epsilon,
            norm_offset=spec.norm_offset,
            angles=self._angles_for,
            carried=self._carried,
            ahead=self._ahead_in(layer),
        )

    def _lay_out(self, allocate: Callable[[int], Slot]) -> Slot:
        """Places the hidden state, which it returns, and all carried values in one slot that a stage can hand on."""
        widths = {"": self.spec.state_width, **self._position_widths()}
        for index, layer in enumerate(self.spec.layers):
            for block in layer.blocks:
                widths |= block.carried(index)
        row = Row()
        places = {name: row.allocate(1, width) for name, width in widths.items()}
        self.between_stages = allocate(max(each.offset + each.width for each in places.values()))
        for name, place in places.items():
            self._carried[name] = self.between_stages.columns(place.offset, place.offset + place.width).split(1)
        if self.spec.images:
            offsets = self._carried.get(_ROPE_OFFSETS)
            self._positions = ImagePositions(
                offsets and offsets.split(offsets.width // _AXES), self._carried.get(_AHEAD), self.spec.images.token_id
            )
            self._record_shared_angles()
        return self._carried.pop("")

    def take_over(self) -> Slot:
        """Takes the hidden state and the carried values as input, from the stage before."""
        return self._lay_out(self.ops.input)

    def embed(self) -> Slot:
        """Records all that depends on token ids alone, or an encoder's stem, and returns the hidden state."""
        x = self._lay_out(lambda width: self.ops.allocate(1, width))
        if stem := self.spec.stem:
            with self.ops.scope():
                stem.forward(self.scope(len(self.spec.layers)), self.ops.input(stem.input_width), x)
            return x
        first, *others = (x.split(self.spec.streams).head(index) for index in range(self.spec.streams))
        self.ops.embed("token_embd", self.spec.embedding_scale, first)
        if self.spec.images:
            self.ops.image_positions = self._positions
            self.ops.add_features(0, first)
        for stream in others:
            self.ops.copy(first, stream)
        for index, layer in enumerate(self.spec.layers):
            scope = self.scope(index)
            for block in layer.blocks:
                block.look_up(scope)
        return x

    def run_layers(self, x: Slot, aux_layers: Sequence[int], *, keeps_all: bool = False) -> tuple[Slot, list[Slot]]:
        """Records its layers, and returns the hidden state and the aux hidden states.

        Unless it `keeps_all`, only the tokens that need logits go on once all states have been written.
        """
        aux, uncut = {}, self._within_shared_windows()
        last_layer, last_sublayers = (self.layers.stop, 0) if keeps_all else self._end_of_writing(aux_layers)
        for layer in self.layers:
            if self.layers.start < layer <= last_layer and layer not in uncut:
                self.ops.cut()
            if self.spec.images and 0 < layer <= last_layer:
                self.ops.add_features(layer, x)
            if layer in aux_layers:
                aux[layer] = self.ops.concatenate(x)
            x = self._run_layer(layer, x, last_sublayers if layer == last_layer else None)
        return x, [aux[layer] for layer in aux_layers if layer in aux]

    def _uses_of_states(self) -> dict[State, list[tuple[int, int]]]:
        """For each state of its layers, the layer and the sublayer of each use, in order."""
        uses: dict[State, list[tuple[int, int]]] = {}
        for layer in self.layers:
            for index, sublayer in enumerate(self.spec.layers[layer].sublayers):
                for state in (each for block in sublayer.block.with_inner() for each in block.states(layer)):
                    uses.setdefault(state, []).append((layer, index))
        return uses

    def _within_shared_windows(self) -> set[int]:
        """The layers before which a pass must not stop, as later passes would overwrite a ring that it has to read."""
        windows = (
            uses for state, uses in self._uses_of_states().items() if isinstance(state, KvState) and state.window
        )
        return {layer for uses in windows for layer in range(uses[0][0] + 1, uses[-1][0] + 1)}

    def _end_of_writing(self, aux_layers: Sequence[int]) -> tuple[int, int]:
        """The last layer that needs all tokens, for a state or for its aux hidden states, and in how many sublayers."""
        ends = [(layer, 0) for layer in (self.layers.start, *aux_layers) if layer < self.layers.stop]
        for (layer, index), *_ in self._uses_of_states().values():
            ends_layer = index + 1 == len(self.spec.layers[layer].sublayers) and layer + 1 in self.layers
            ends.append((layer + 1, 0) if ends_layer else (layer, index + 1))
        return max(ends, default=(self.layers.stop, 0))

    def run_to_logits(self, x: Slot, aux_layers: Sequence[int]) -> list[Slot]:
        """Records its layers and the head, and returns the aux hidden states."""
        has_final_aux = any(len(self.spec.layers) <= each < logit_rows_aux_layer(self.spec) for each in aux_layers)
        x, aux = self.run_layers(x, aux_layers, keeps_all=has_final_aux)
        normalized = with_logits = self.for_head(x)
        if not self.spec.head:
            with_logits = self.ops.keep_logit_rows(normalized) if has_final_aux or not self.layers else normalized
            self.logits(with_logits)
        finals = {
            final_aux_layer(self.spec, normalized=False): x,
            final_aux_layer(self.spec, normalized=True): normalized,
            logit_rows_aux_layer(self.spec): with_logits,
        }
        return aux + [finals[each] for each in aux_layers if each in finals]

    def _run_layer(self, layer: int, x: Slot, for_all: int | None) -> Slot:
        """Records a layer. With `for_all`, only the tokens that need logits go on after that many sublayers."""
        sublayers = self.spec.layers[layer].sublayers
        for block in self.spec.layers[layer].blocks:
            with self.ops.scope():
                block.enter_layer(self.scope(layer), x)
        self._add(layer, sublayers[:for_all], x)
        if for_all is not None:
            x = self._keep_logit_rows(x, layer, sublayers[for_all:])
            self._add(layer, sublayers[for_all:], x)
        if self.spec.layers[layer].scaled:
            self.ops.affine(x, self.scope(layer).vector("layer_output_scale.weight"))
        return x

    def _keep_logit_rows(self, x: Slot, layer: int, rest: Sequence[Sublayer]) -> Slot:
        """The carried values and the angles go with x, if the `rest` of this layer or a later layer needs any."""
        later = [(layer, block) for each in rest for block in each.block.with_inner()]
        later += [(index, block) for index in self.layers if index > layer for block in self.spec.layers[index].blocks]
        if not any(block.carried(index) or block.states(index) for index, block in later):
            return self.ops.keep_logit_rows(x)
        x = self._lay_out(lambda _: self.ops.keep_logit_rows(self.between_stages))
        if not self.spec.images:
            self._record_shared_angles()
        return x

    def _add(self, layer: int, sublayers: Sequence[Sublayer], x: Slot) -> None:
        scope = self.scope(layer)
        for sublayer in sublayers:
            with self.ops.scope():
                self.ops.add(sublayer.block.adds_to(x), sublayer.forward(scope, x), self.spec.residual_scale)
            if sublayer.post_norm:
                sublayer.post_norm.forward(scope, x, in_place=True)

    def for_head(self, x: Slot) -> Slot:
        """Records the merge of the streams, the final norm, and what an encoder's head does to each token."""
        spec = self.spec
        if spec.merge:
            x = spec.merge.forward(self.scope(len(spec.layers)), x)
        if spec.has_final_norm:
            x = self.ops.rms_norm(x, "output_norm", spec.epsilon, spec.norm_offset, 1 / spec.logit_divisor)
        return spec.head.before_pooling(self.scope(len(spec.layers)), x) if spec.head else x

    def logits(self, normalized: Slot) -> None:
        """Records the output head."""
        self.ops.logits(normalized, "output", self.spec.logit_cap)
