"""A tiny MiMo-V2 as its releases have it: with their fields, and with attention that was quantized shard by shard."""

import json

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

from support.releases import RELEASES
from support.rewriting import edited_safetensors


def as_released(model, folder):
    own, release = model.reference.config, RELEASES["mimo_v2"]
    fields = {name: getattr(own, name, value) for name, value in release.items() if name != "quantization_config"}
    fields |= {name: release[name] for name in ("model_type", "architectures")}
    fields["rope_scaling"] = {"rope_type": "default", "type": "default"}
    fields |= {f"swa_{name}": fields[name] for name in ("num_attention_heads", "head_dim", "v_head_dim")}
    full, sliding = (own.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    fields |= {
        "attention_projection_layout": "split",
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in own.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in own.mlp_layer_types],
        "layernorm_epsilon": own.rms_norm_eps,
        "swa_num_key_value_heads": 2 * own.num_key_value_heads,
        "sliding_window_size": own.sliding_window - 1,
        "partial_rotary_factor": full["partial_rotary_factor"],
        "rope_theta": full["rope_theta"],
        "swa_rope_theta": sliding["rope_theta"],
    }
    (model.copy(folder) / "config.json").write_text(json.dumps(fields))
    return folder


def in_fp8(shards, block=128):
    """The codes, the scales and the values of a matrix whose shards of rows were each quantized on their own."""
    codes, grids, values = [], [], []
    for shard in shards:
        grid = torch.nn.functional.max_pool2d(shard.float().abs()[None], block, ceil_mode=True)[0] / 448
        grid *= 1 + 3 * torch.rand(grid.shape, generator=torch.Generator().manual_seed(len(grids)))  # unlike the next
        spread = grid.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(shard), : shard.shape[1]]
        codes.append((shard / spread).to(torch.float8_e4m3fn))
        grids.append(grid)
        values.append(codes[-1].float() * spread)
    return torch.cat(codes), torch.cat(grids), values


def quantize_attention(packed, plain, count, *, fused):
    """Stores Q, K and V of one folder in FP8, as `count` shards had them, and gives the other folder their values."""
    with edited_safetensors(packed) as tensors, edited_safetensors(plain) as unpacked:
        for at in [name.removesuffix("q_proj.weight") for name in tensors if name.endswith("q_proj.weight")]:
            for letters in ["qkv"] if fused else "qkv":
                names = [f"{at}{x}_proj.weight" for x in letters]
                shards = list(zip(*(tensors.pop(name).chunk(count) for name in names)))
                codes, grid, values = in_fp8([torch.cat(each) for each in shards])
                tensors |= {f"{at}{letters}_proj.weight": codes, f"{at}{letters}_proj.weight_scale_inv": grid}
                pieces = zip(*(each.split([len(part) for part in shards[0]]) for each in values))
                unpacked |= dict(zip(names, map(torch.cat, pieces)))


def in_mxfp4(weight):
    """The codes, two in a byte, the exponent for each 32 of them, and the values that they stand for."""
    groups = weight.float().unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    codes = pack_fp4_to_uint8(FP4_E2M1_DATA.cast_to_fp4(groups / exponents.exp2()).flatten(1))
    values = unpack_fp4_from_uint8(codes, *weight.shape, dtype=torch.float32).view_as(groups) * exponents.exp2()
    return codes, (exponents[..., 0] + 127).to(torch.uint8), values.flatten(1)
