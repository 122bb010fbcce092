"""Feed-forward blocks: dense, and a mixture of experts (MoE)."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hybridload.blocks.base import Block, Component, LayerScope
from hybridload.program.operations import LookUpChoices, ScaleChoices
from hybridload.program.recorder import Recorder
from hybridload.program.settings import Gating, Router
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows
from hybridload.schema.table import Part


@dataclass(frozen=True)
class FeedForward(Block):
    """A dense MLP: down(activation(gate(x)) * up(x)), or down(activation(up(x)))."""

    width: int
    gating: Gating = field(default_factory=Gating)
    bias: bool = False

    @property
    def matrices(self) -> tuple[str, ...]:
        """Which of gate, up and down it has."""
        return ("gate", "up", "down") if self.gating.gated else ("up", "down")

    def names(self, layer: int, suffix: str = "") -> tuple[str, ...]:
        """The names of its matrices. Routed experts have the suffix "_exps", and shared ones "_shexp"."""
        return tuple(f"blk.{layer}.ffn_{matrix}{suffix}" for matrix in self.matrices)

    def add_tensors(self, rows: LayerRows, suffix: str = "", module: str = "mlp") -> None:
        widening = [
            rows.linear(f"ffn_{x}{suffix}", f"{module}.{x}_proj", self.width, rows.hidden, self.bias)
            for x in self.matrices[:-1]
        ]
        rows.linear(f"ffn_down{suffix}", f"{module}.down_proj", rows.hidden, self.width, self.bias)
        if "gate" in self.matrices:
            rows.store("hf", f"{module}.gate_up_proj.weight", widening, usual=rows.naming.fused)
        if rows.naming.fused:
            rows.store("gguf", f"ffn_up{suffix}.weight", widening)

    def forward(self, scope: LayerScope, x: Slot, suffix: str = "") -> Slot:
        return scope.ops.mlp(x, self.names(scope.layer, suffix), self.width, self.gating)


@dataclass(frozen=True)
class Experts(Block):
    """A mixture of experts: a router, the routed experts, and perhaps a shared expert that every token uses."""

    count: int
    expert: FeedForward
    router: Router
    shared: FeedForward | None = None
    shared_gate: bool = False
    latent: int = 0  # the width of a narrower space that the routed experts work in; 0 for none
    latent_norm: bool = False  # of their mix, before it leaves that space

    def names(self, layer: int) -> tuple[str, ...]:
        """The names of the routed experts' stacked matrices."""
        return self.expert.names(layer, "_exps")

    def carried(self, layer: int) -> dict[str, int]:
        return {f"blk.{layer}.ffn_gate_tid2eid": self.router.top_k} if self.router.by_token_id else {}

    @property
    def table_size(self) -> int:
        return 3 * self.count + 2 * self.expert.width

    def add_tensors(self, rows: LayerRows) -> None:
        scores = rows.linear("ffn_gate_inp", "mlp.gate", self.count, rows.hidden, self.router.bias)
        rows.in_memory("mlp.gate.weight", [scores])
        rows.in_memory("mlp.router.weight", [scores])
        if self.router.choice_bias:
            rows.row("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", self.count)
        if self.router.by_token_id:
            table = rows.part(
                "ffn_gate_tid2eid.weight", rows.vocabulary, self.router.top_k, is_looked_up=True, holds_indices=True
            )
            rows.store("hf", "mlp.gate.tid2eid", [table])
            rows.store("gguf", "ffn_gate_tid2eid.weight", [table])
        if self.latent:
            rows.linear("ffn_latent_down", "mlp.fc1_latent_proj", self.latent, rows.hidden)
            rows.linear("ffn_latent_up", "mlp.fc2_latent_proj", rows.hidden, self.latent)
        if self.latent_norm:
            rows.norm("ffn_latent_norm", "mlp.latent_norm", self.latent)
        self._add_routed(rows)
        if self.shared:
            self.shared.add_tensors(rows, "_shexp", "mlp.shared_experts")
        if self.shared_gate:
            rows.linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, rows.hidden)

    def _add_routed(self, rows: LayerRows) -> None:
        hidden, width, parts = self.latent or rows.hidden, self.expert.width, {}
        shapes = {x: (hidden, width) if x == "down" else (width, hidden) for x in self.expert.matrices}
        for matrix, shape in shapes.items():
            part = parts[f"{matrix}.weight"] = rows.part(f"ffn_{matrix}_exps.weight", *shape, self.count)
            rows.store("gguf", f"ffn_{matrix}_exps.weight", [part])
            rows.store("gguf", f"ffn_{matrix}.{{}}.weight", [part], usual=False)
        if "gate" in shapes:
            gate_and_up = [parts["gate.weight"], parts["up.weight"]]
            rows.store("gguf", "ffn_gate_up_exps.weight", gate_and_up, usual=False)
            rows.in_memory("mlp.experts.gate_up_proj", gate_and_up)
        else:
            rows.in_memory("mlp.experts.up_proj", [parts["up.weight"]])
        rows.in_memory("mlp.experts.down_proj", [parts["down.weight"]])
        if self.expert.bias:
            for matrix, (outputs, _) in shapes.items():
                part = parts[f"{matrix}.bias"] = rows.part(f"ffn_{matrix}_exps.bias", outputs, 0, self.count)
                rows.store("gguf", f"ffn_{matrix}_exps.bias", [part])
        (rows.naming.expert_rows or _one_by_one)(rows, parts)

    def look_up(self, scope: LayerScope) -> None:
        for name in self.carried(scope.layer):
            scope.ops.emit(LookUpChoices(name, self.count, scope.carried[name]))

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, layer = scope.ops, scope.layer
        names = ["ffn_gate_inp"]
        names += ["ffn_gate_inp_shexp"] if self.shared_gate else []
        names += ["ffn_latent_down"] if self.latent else []
        products = dict(zip(names, scope.linear(x, *names)))
        choices = self.choose(scope, products["ffn_gate_inp"])
        mixed = self.start(ops, layer, products.get("ffn_latent_down", x), choices)
        shared = self.shared.forward(scope, x, "_shexp") if self.shared else None
        if shared and self.shared_gate:
            ops.gate(shared, products["ffn_gate_inp_shexp"], "sigmoid")
        ops.finish_experts()
        if self.latent_norm:
            mixed = scope.norm(mixed, "ffn_latent_norm")
        if self.latent:
            (mixed,) = scope.linear(mixed, "ffn_latent_up")
        if shared:
            ops.add(mixed, shared)
        return mixed

    def choose(self, scope: LayerScope, logits: Slot) -> Slot:
        """Records the choice of a token's experts, and their weights, from the router's logits."""
        ops, router = scope.ops, self.router
        if router.scoring == "sqrtsoftplus":
            ops.map(logits, "softplus")
            ops.map(logits, "signed_sqrt")
        if router.by_token_id:
            (name,) = self.carried(scope.layer)
            return ops.weigh_choices(scope.carried[name], logits, router.scale)
        return ops.route(logits, router, scope.prefix + "exp_probs_b.bias" if router.choice_bias else None)

    def start(self, ops: Recorder, layer: int, x: Slot, choices: Slot) -> Slot:
        """Starts the chosen experts. Their mix is in the slot that it returns after `ops.finish_experts`."""
        return ops.start_experts(
            layer, x, choices, self.names(layer), self.count, self.expert.width, self.expert.gating
        )


@dataclass(frozen=True)
class DenseAndExperts(Block):
    """Gemma 4's dense MLP and experts side by side, each between norms of its own.

    The router has a norm, and scales each expert.
    """

    dense: FeedForward
    experts: Experts

    @property
    def inner(self) -> tuple[Component, ...]:
        return self.dense, self.experts

    def add_tensors(self, rows: LayerRows) -> None:
        rows.norm("ffn_norm", "pre_feedforward_layernorm", rows.hidden)
        self.dense.add_tensors(rows)
        rows.norm("post_ffw_norm_1", "post_feedforward_layernorm_1", rows.hidden)
        rows.row("ffn_gate_inp.scale", "router.scale", rows.hidden)
        rows.row("ffn_down_exps.scale", "router.per_expert_scale", self.experts.count)
        rows.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2", rows.hidden)
        self.experts.add_tensors(rows)
        rows.norm("post_ffw_norm_2", "post_feedforward_layernorm_2", rows.hidden)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops = scope.ops
        for_router = ops.rms_norm(x, None, scope.epsilon, scale=scope.hidden**-0.5)
        ops.affine(for_router, scope.vector("ffn_gate_inp.scale"))
        for_experts = scope.norm(x, "pre_ffw_norm_2")
        choices = self.experts.choose(scope, scope.linear(for_router, "ffn_gate_inp")[0])
        ops.emit(ScaleChoices(choices, scope.vector("ffn_down_exps.scale")))
        mixed = self.experts.start(ops, scope.layer, for_experts, choices)
        result = scope.norm(self.dense.forward(scope, scope.norm(x, "ffn_norm")), "post_ffw_norm_1")
        ops.finish_experts()
        ops.add(result, scope.norm(mixed, "post_ffw_norm_2"))
        return result


def stacked_experts(rows: LayerRows, parts: Mapping[str, Part]) -> None:
    """Names the experts as two stacks, which is all that transformers reads of some families.

    It is for `Naming.expert_rows`. Quantizers still store such experts one by one.
    """
    _one_by_one(rows, parts)
    rows.store("hf", "mlp.experts.gate_up_proj", [parts["gate.weight"], parts["up.weight"]])
    rows.store("hf", "mlp.experts.down_proj", [parts["down.weight"]])


def stacked_by_matrix(rows: LayerRows, parts: Mapping[str, Part]) -> None:
    """Names the experts as a stack each for gate, up and down. It is for `Naming.expert_rows`."""
    _one_by_one(rows, parts)
    for name, part in parts.items():
        rows.store("hf", "mlp.experts." + name.replace(".", "_proj."), [part])


def _one_by_one(rows: LayerRows, parts: Mapping[str, Part]) -> None:
    for name, part in parts.items():
        rows.store("hf", "mlp.experts.{}." + name.replace(".", "_proj."), [part])
        rows.store("hf", "mlp.experts." + name.replace(".", "_proj.{}."), [part], usual=False)  # ModelOpt's
