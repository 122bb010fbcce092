"""Blocks with a recurrent state: Gated DeltaNet, Kimi Delta Attention (KDA) and Mamba-2.

All three run the same `Scan` operation, on different inputs.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hybridload.blocks.base import Block, LayerScope
from hybridload.program.operations import Vector
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows, interleaved, joined, negative_exponential
from hybridload.schema.states import RecurrentState, convolution_state
from hybridload.schema.table import Transform


def _unit_lengths(scope: LayerScope, queries: Slot, keys: Slot) -> tuple[Slot, Slot]:
    """Scales keys to length 1, and queries to 1 / sqrt(width)."""
    width, epsilon = keys.width, 1e-6 / keys.width
    queries = scope.ops.rms_norm(queries, None, epsilon, scale=1 / width)
    return queries, scope.ops.rms_norm(keys, None, epsilon, scale=width**-0.5)


def _time_steps(scope: LayerScope, x: Slot) -> None:
    scope.ops.affine(x, shifts=scope.vector("ssm_dt.bias"))
    scope.ops.map(x, "softplus")


def _decays_over(scope: LayerScope, time_steps: Slot) -> None:
    scope.ops.affine(time_steps, Vector(scope.prefix + "ssm_a", exponential=True, factor=-1))
    scope.ops.map(time_steps, "exp")


def _gated_norm(scope: LayerScope, x: Slot, gates: Slot, activation: Literal["sigmoid", "silu"]) -> Slot:
    x = scope.ops.rms_norm(x, scope.prefix + "ssm_norm", scope.epsilon)
    scope.ops.gate(x, gates.split(x.heads), activation)
    return x


@dataclass(frozen=True)
class DeltaNet(Block):
    """Gated DeltaNet: linear attention, whose state has a fixed size."""

    key_heads: int
    key_head_dim: int
    value_heads: int
    value_head_dim: int
    conv_kernel: int
    output_gate: Literal["sigmoid", "silu"] = field(default="silu", kw_only=True)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_head_dim + self.value_heads * self.value_head_dim

    @property
    def table_size(self) -> int:
        return 4 * self.channels

    def states(self, layer: int) -> tuple[RecurrentState, RecurrentState]:
        matrices = RecurrentState(layer, self.value_heads * self.value_head_dim * self.key_head_dim)
        return convolution_state(layer, self.channels, self.conv_kernel), matrices

    def add_tensors(self, rows: LayerRows) -> None:
        keys, values, heads = (
            self.key_heads * self.key_head_dim,
            self.value_heads * self.value_head_dim,
            self.value_heads,
        )
        separate = not rows.naming.grouped_delta_net
        # With separate projections, GGUF deals the value heads out to the key heads instead of grouping them.
        head_order = np.arange(heads).reshape(self.key_heads, -1).T.ravel() if separate else np.arange(heads)
        value_order = (head_order[:, None] * self.value_head_dim + np.arange(self.value_head_dim)).ravel()
        by_head, by_value = Transform(head_order), Transform(value_order)
        by_channel = Transform(np.concatenate([np.arange(2 * keys), 2 * keys + value_order]))

        mixed = rows.row("attn_qkv.weight", "linear_attn.in_proj_qkv.weight", self.channels, rows.hidden, by_channel)
        gate = rows.row("attn_gate.weight", "linear_attn.in_proj_z.weight", values, rows.hidden, by_value)
        rates = rows.row("ssm_beta.weight", "linear_attn.in_proj_b.weight", heads, rows.hidden, by_head)
        decays = rows.row("ssm_alpha.weight", "linear_attn.in_proj_a.weight", heads, rows.hidden, by_head)
        if separate:
            for name, parts, orders in (
                ("attn_qkv_gate.weight", [mixed, gate], [by_channel, by_value]),
                ("ssm_beta_alpha.weight", [rates, decays], [by_head, by_head]),
            ):
                rows.store("gguf", name, parts, joined(parts, orders), usual=False)
        else:
            all_four = interleaved([keys, keys, values, values], self.key_heads)
            rows.store("hf", "linear_attn.in_proj_qkvz.weight", [mixed, gate], all_four)
            rows.store("gguf", "ssm_in.weight", [mixed, gate], all_four, usual=False)
            both = interleaved([heads, heads], self.key_heads)
            rows.store("hf", "linear_attn.in_proj_ba.weight", [rates, decays], both)
            rows.store("gguf", "ssm_ba.weight", [rates, decays], both)

        rows.convolution("ssm_conv1d", "linear_attn.conv1d", self.channels, self.conv_kernel, to_gguf=by_channel)
        rows.row("ssm_a", "linear_attn.A_log", heads, to_gguf=negative_exponential(head_order))
        rows.row("ssm_dt.bias", "linear_attn.dt_bias", heads, to_gguf=by_head)
        rows.row("ssm_norm.weight", "linear_attn.norm.weight", self.value_head_dim)
        rows.row("ssm_out.weight", "linear_attn.out_proj.weight", rows.hidden, values, Transform(columns=value_order))

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, heads, (history, matrices) = scope.ops, self.value_heads, self.states(scope.layer)
        mixed, gates, rates, decays = scope.linear(x, "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
        ops.convolve(history, mixed, scope.prefix + "ssm_conv1d")
        key_width = self.key_heads * self.key_head_dim
        queries, keys, values = mixed.cut(key_width, key_width, heads * self.value_head_dim)
        queries, keys = _unit_lengths(scope, queries.split(self.key_heads), keys.split(self.key_heads))
        _time_steps(scope, decays)
        _decays_over(scope, decays)
        ops.map(rates, "sigmoid")
        recalled = ops.scan(matrices, queries, keys, values.split(heads), decays.split(heads), rates, corrects=True)
        return scope.linear(_gated_norm(scope, recalled, gates, self.output_gate), "ssm_out")[0]


@dataclass(frozen=True, kw_only=True)
class KimiDelta(Block):
    """Kimi Delta Attention: a DeltaNet with a decay for each value of a key."""

    heads: int
    head_dim: int
    conv_kernel: int
    least_log_decay: float | None = None  # with it, a sigmoid takes the place of the softplus
    low_rank_decay: bool = True  # it comes from two matrices, through head_dim values, and otherwise from one
    low_rank_gate: bool = True  # likewise the output gate

    def states(self, layer: int) -> tuple[RecurrentState, ...]:
        """The histories of the convolutions of queries, keys and values, and then the heads' matrices."""
        width = self.heads * self.head_dim
        histories = (convolution_state(layer, width, self.conv_kernel, f"convolution of {x}") for x in "qkv")
        return *histories, RecurrentState(layer, width * self.head_dim)

    def add_tensors(self, rows: LayerRows) -> None:
        width, kernel = self.heads * self.head_dim, self.conv_kernel
        inputs, kernels, matrices = [], [], {}
        for x in "qkv":
            inputs.append(rows.linear(f"attn_{x}", f"self_attn.{x}_proj", width, rows.hidden))
            names = f"ssm_conv1d_{x}", f"self_attn.{x}_conv1d"
            kernels.append(rows.convolution(*names, width, kernel, (1, width, 1, kernel)))
        for x, is_low_rank in (("f", self.low_rank_decay), ("g", self.low_rank_gate)):
            low_rank = {f"{x}_a": (self.head_dim, rows.hidden), f"{x}_b": (width, self.head_dim)}
            for name, shape in (low_rank if is_low_rank else {x: (width, rows.hidden)}).items():
                matrices[name] = rows.linear(f"ssm_{name}", f"self_attn.{name}_proj", *shape)
        rows.linear("ssm_beta", "self_attn.b_proj", self.heads, rows.hidden)
        forget_gate = {f"{x}_proj.weight": part for x, part in matrices.items() if x.startswith("f")}
        forget_gate["A_log"] = rates = rows.part("ssm_a", self.heads, may_be_padded=True)  # as Kimi-K3's is
        rows.store("hf", "self_attn.A_log", [rates])
        rows.store("gguf", "ssm_a", [rates], negative_exponential())
        forget_gate["dt_bias"] = rows.row("ssm_dt.bias", "self_attn.dt_bias", width)
        rows.row("ssm_norm.weight", "self_attn.o_norm.weight", self.head_dim)
        rows.linear("attn_output", "self_attn.o_proj", rows.hidden, width)
        rows.store("gguf", "attn_qkv.weight", inputs, usual=False)
        # As transformers holds them in memory.
        rows.store("hf", "self_attn.conv1d.weight", kernels, usual=False, shape=(3 * width, 1, kernel))
        for name, part in forget_gate.items():
            rows.store("hf", f"self_attn.forget_gate.{name}", [part], usual=False)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, heads, (*histories, matrices) = scope.ops, self.heads, self.states(scope.layer)
        of_decay, of_gate = "ssm_f_a" if self.low_rank_decay else "ssm_f", "ssm_g_a" if self.low_rank_gate else "ssm_g"
        *inputs, rates, decays, gates = scope.linear(x, "attn_q", "attn_k", "attn_v", "ssm_beta", of_decay, of_gate)
        for name, history, each in zip("qkv", histories, inputs):
            ops.convolve(history, each, f"{scope.prefix}ssm_conv1d_{name}")
        decays = (scope.linear(decays, "ssm_f_b")[0] if self.low_rank_decay else decays).split(heads)
        gates = scope.linear(gates, "ssm_g_b")[0] if self.low_rank_gate else gates
        queries, keys, values = (each.split(heads) for each in inputs)
        queries, keys = _unit_lengths(scope, queries, keys)
        if self.least_log_decay is None:
            _time_steps(scope, decays)
            _decays_over(scope, decays)
        else:
            ops.affine(decays, shifts=scope.vector("ssm_dt.bias"))
            ops.affine(decays, Vector(scope.prefix + "ssm_a", exponential=True))
            ops.map(decays, "sigmoid")
            ops.affine(decays, self.least_log_decay)
            ops.map(decays, "exp")
        ops.map(rates, "sigmoid")
        recalled = ops.scan(matrices, queries, keys, values, decays, rates, corrects=True)
        return scope.linear(_gated_norm(scope, recalled, gates, "sigmoid"), "attn_output")[0]


@dataclass(frozen=True, kw_only=True)
class Mamba2(Block):
    """Mamba-2: a state space whose input and output matrices, B and C, are shared by each group of heads."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int
    conv_bias: bool = True
    bias: bool = False  # on the two projections

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.state_size

    def states(self, layer: int) -> tuple[RecurrentState, RecurrentState]:
        history = convolution_state(layer, self.channels, self.conv_kernel)
        return history, RecurrentState(layer, self.width * self.state_size)

    def add_tensors(self, rows: LayerRows) -> None:
        rows.linear("ssm_in", "mixer.in_proj", self.width + self.channels + self.heads, rows.hidden, self.bias)
        rows.convolution("ssm_conv1d", "mixer.conv1d", self.channels, self.conv_kernel)
        if self.conv_bias:
            rows.row("ssm_conv1d.bias", "mixer.conv1d.bias", self.channels)
        rows.row("ssm_dt.bias", "mixer.dt_bias", self.heads)
        rows.row("ssm_a", "mixer.A_log", self.heads, to_gguf=negative_exponential(), gguf_shape=(self.heads, 1))
        rows.row("ssm_d", "mixer.D", self.heads, gguf_shape=(self.heads, 1))
        by_group = (self.groups, self.width // self.groups)
        rows.row("ssm_norm.weight", "mixer.norm.weight", self.width, gguf_shape=by_group)
        rows.linear("ssm_out", "mixer.out_proj", rows.hidden, self.width, self.bias)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        """B and C are the scan's keys and queries."""
        ops, heads, (history, matrices) = scope.ops, self.heads, self.states(scope.layer)
        gates, mixed, rates = scope.linear(x, "ssm_in")[0].cut(self.width, self.channels, heads)
        ops.convolve(history, mixed, scope.prefix + "ssm_conv1d")
        values, keys, queries = mixed.cut(self.width, *[self.groups * self.state_size] * 2)
        queries, keys, values = queries.split(self.groups), keys.split(self.groups), values.split(heads)
        _time_steps(scope, rates)
        _decays_over(scope, decays := ops.concatenate(rates))
        result = ops.scan(matrices, queries, keys, values, decays.split(heads), rates, corrects=False)
        ops.affine(values, scope.vector("ssm_d"))
        ops.add(result, values)
        ops.gate(result, gates.split(heads), "silu")
        return scope.linear(scope.grouped_norm(result, self.groups, "ssm_norm"), "ssm_out")[0]
