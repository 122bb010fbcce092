"""4-bit copies of tiny models, with the values that they stand for.

compressed-tensors writes and reads its own formats. No library for AWQ, GPTQ or ModelOpt installs without a GPU, and
compressed-tensors has dropped act-order, so those layouts are restated here from their writers' sources.
"""

import json
from dataclasses import dataclass, field

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from support.rewriting import edited_safetensors
from support.tiny import TinyModel, edit_json


def _grouped(weight, size):
    return weight.unflatten(1, (-1, size if size > 0 else weight.shape[1]))


@dataclass
class Compressed:
    preset: str
    changes: dict = field(default_factory=dict)
    scale_type: torch.dtype = torch.bfloat16

    @property
    def scheme(self):
        scheme = quantization.preset_name_to_scheme(self.preset, ["Linear"])
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | self.changes)
        return scheme

    @property
    def format(self):
        return "nvfp4-pack-quantized" if self.preset.startswith("NVFP4") else "pack-quantized"

    def settings(self):
        config = quantization.QuantizationConfig(config_groups={"group_0": self.scheme}, format=self.format)
        return json.loads(config.model_dump_json())

    def pack(self, weight):
        scheme, compressor = self.scheme, BaseCompressor.get_value_from_registry(self.format)
        low, high = _grouped(weight, scheme.weights.group_size or 0).aminmax(dim=2)
        if self.format == "pack-quantized":
            scales, zeros = calculate_qparams(low, high, scheme.weights)
            scales = scales.to(self.scale_type)
            state = {"weight": weight, "weight_scale": scales.float(), "weight_zero_point": zeros}
            packed = compressor.compress(state, scheme)
            return packed | {"weight_scale": scales}, compressor.decompress(packed, scheme)["weight"]
        factor = generate_gparam(weight.min(), weight.max())
        scales, _ = calculate_qparams(low, high, scheme.weights, global_scale=factor)
        packed = compressor.compress({"weight": weight, "weight_scale": scales, "weight_global_scale": factor}, scheme)
        levels = unpack_fp4_from_uint8(packed["weight_packed"], *weight.shape, dtype=torch.float32)
        values = dequantize(levels, packed["weight_scale"].float(), args=scheme.weights, global_scale=factor)
        return packed | ({"input_global_scale": torch.ones(1)} if scheme.input_activations else {}), values


class CompressedActOrder(Compressed):
    def settings(self):
        settings = super().settings()
        settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return settings

    def pack(self, weight):
        """The columns are quantized in another order, and stored in their own."""
        order = torch.randperm(weight.shape[1], generator=_generator_for(weight))
        packed, values = super().pack(weight[:, order])
        back = order.argsort()
        codes = (packed["weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
        groups = (back // self.scheme.weights.group_size).int()
        return packed | {"weight_packed": words(codes[:, back]), "weight_g_idx": groups}, values[:, back]


class ModelOpt(Compressed):
    """The same bytes under other names, with the reciprocal of the global scale."""

    def settings(self):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    def pack(self, weight):
        packed, values = super().pack(weight)
        return {
            "weight": packed["weight_packed"],
            "weight_scale": packed["weight_scale"],
            "weight_scale_2": 1 / packed["weight_global_scale"][0],
            "input_scale": torch.tensor(1.0),
        }, values


def _generator_for(weight):
    return torch.Generator().manual_seed(int(weight.abs().sum() * 1000))


def words(nibbles, order=range(8)):
    """Eight along the last axis, in that order from the low end."""
    return (nibbles.long().unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def _rounded(weight, groups, symmetric):
    """Codes, and F16 scales and zero points as [rows, groups]. Two rows have the extreme zero points."""
    peaks = torch.stack([weight[:, groups == each].abs().amax(1) for each in range(groups.max() + 1)], 1)
    scales = (peaks / 7).half()
    zeros = torch.full(scales.shape, 8)
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape, generator=_generator_for(weight))
        zeros[1], zeros[2] = 0, 15
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _groups_in_order(columns, size):
    return torch.arange(columns) // (size if size > 0 else columns)


@dataclass
class Awq:
    group_size: int

    def settings(self):
        return {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": self.group_size, "zero_point": True}

    def pack(self, weight):
        codes, scales, zeros, values = _rounded(weight, _groups_in_order(weight.shape[1], self.group_size), False)
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, values


@dataclass
class Gptq:
    group_size: int
    sym: bool = False
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    meta: dict | None = None

    def settings(self):
        return {"quant_method": "gptq", "bits": 4, **vars(self)}

    def pack(self, weight):
        groups = _groups_in_order(weight.shape[1], self.group_size)
        if self.desc_act:
            groups = groups[torch.randperm(len(groups), generator=_generator_for(weight))]
        codes, scales, zeros, values = _rounded(weight, groups, self.sym)
        if self.checkpoint_format == "gptq_v2":
            stored = words(zeros.T)
        else:  # each less one, which GPTQModel takes from the whole word
            stored = words(zeros.T) - 0x11111111 if self.meta else words((zeros.T - 1) & 15)
        return {"qweight": words(codes).T, "qzeros": stored, "scales": scales.T, "g_idx": groups.int()}, values


_WHOLE_ROWS = {"strategy": "channel", "group_size": None}
SCHEMES = {
    "int4-32": Compressed("W4A16", {"group_size": 32}),
    "int4-128": Compressed("W4A16", scale_type=torch.float16),
    "int4-rows": Compressed("W4A16", _WHOLE_ROWS),
    "int4-64-zeros": Compressed("W4A16_ASYM", {"group_size": 64}),
    "int4-rows-zeros": Compressed("W4A16_ASYM", _WHOLE_ROWS),
    "int4-32-f32": Compressed("W4A16", {"group_size": 32}, torch.float32),
    "int4-32-act-order": CompressedActOrder("W4A16", {"group_size": 32}),
    "nvfp4": Compressed("NVFP4"),
    "nvfp4-modelopt": ModelOpt("NVFP4A16"),
    "awq-32": Awq(32),
    "awq-128": Awq(128),
    "awq-rows": Awq(-1),
    "gptq-64": Gptq(64),
    "gptq-128-symmetric": Gptq(128, sym=True),
    "gptq-rows": Gptq(-1, desc_act=True),
    "gptq-32-v2": Gptq(32, checkpoint_format="gptq_v2"),
    "gptq-32-gptqmodel": Gptq(32, meta={"quantizer": ["gptqmodel:2.2.0"]}),
    "gptq-32-act-order": Gptq(32, desc_act=True),
    "gptq-128-act-order": Gptq(128, sym=True, desc_act=True),
}


def _pack_stack(scheme, weights):
    """Each expert is packed alone, and all its tensors are stacked again, as in Step's."""
    packed, values = zip(*map(scheme.pack, weights))
    return {ending: torch.stack([each[ending] for each in packed]) for ending in packed[0]}, torch.stack(values)


def quantize(model, root, scheme, only="_proj"):
    """A `TinyModel` whose folder is packed, and whose reference has the same values as floats."""
    with (
        edited_safetensors(model.copy(root / "packed")) as packed,
        edited_safetensors(model.copy(root / "plain")) as plain,
    ):
        for name in [name for name in packed if only in name and name.endswith(".weight") and packed[name].ndim > 1]:
            weight = packed.pop(name).float()
            tensors, plain[name] = scheme.pack(weight) if weight.ndim == 2 else _pack_stack(scheme, weight)
            packed |= {name.removesuffix("weight") + ending: tensor.clone() for ending, tensor in tensors.items()}
        plain |= {name: tensor.float() for name, tensor in plain.items()}
    edit_json(root / "packed/config.json", quantization_config=scheme.settings())
    return TinyModel(root / "packed", type(model.reference).from_pretrained(root / "plain", dtype=torch.float32))
