"""Writes a GGUF with the layer shapes of a large model and random weights, to measure speed on.

    python benchmarks/shapes.py qwen3-30b-a3b FILE.gguf [--layers 8]

It has Q4_K_M's types. Its embedding outweighs its layers, so each token is routed on its own, and routing is spread.
"""

import argparse
import ctypes
import math
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from hybridload.checkpoint.identity import Identity, from_config
from hybridload.formats.types import TYPES
from hybridload.schema.metadata import gguf_from_config
from hybridload.schema.table import Convention, Entry

_DEEPSEEK = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 32_768,
}
CONFIGS = {
    "deepseek-v2-lite": {
        **_DEEPSEEK,
        "model_type": "deepseek_v2",
        "num_hidden_layers": 27,
        "vocab_size": 102_400,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    },
    "deepseek-v3": {
        **_DEEPSEEK,
        "model_type": "deepseek_v3",
        "num_hidden_layers": 61,
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 32_768,
    },
}
generator = np.random.default_rng(0)


def entries_of(identity: Identity, convention: Convention) -> list[Entry]:
    table = identity.family.table(identity.spec, identity.family.naming)
    return list(dict.fromkeys(table.usual(convention, part) for part in table.parts))


@cache
def block_pool(type_name: str, deviation: float) -> np.ndarray:
    """Valid blocks to draw from, made of normal values by ggml's quantizer."""
    from llama_cpp.llama_cpp import _lib

    kind, count = TYPES[type_name], 2**14
    values = generator.normal(0, deviation, (count, kind.block_values)).astype(np.float32)
    blocks = np.empty((count, kind.block_bytes), np.uint8)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (values, blocks))
    _lib.ggml_quantize_chunk(kind.ggml_id, *pointers, *map(ctypes.c_int64, (0, count, kind.block_values)), None)
    return blocks


def add_tensor(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...]) -> None:
    if len(shape) == 1 or "gate_inp" in name:
        writer.add_tensor(name, (generator.normal(0, 0.02, shape) if shape[1:] else np.ones(shape)).astype(np.float32))
        return
    finer = name == "output.weight" or (("ffn_down" in name or "attn_v." in name) and int(name.split(".")[1]) % 2)
    type_name = [["Q4_K", "Q6_K"], ["Q5_0", "Q8_0"]][shape[-1] % 256 > 0][finer]
    pool = block_pool(type_name, 1.0 if name == "token_embd.weight" else 0.005)
    blocks = pool[generator.integers(len(pool), size=math.prod(shape) // TYPES[type_name].block_values)]
    writer.add_tensor(name, blocks.reshape(*shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType[type_name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    arguments = parser.parse_args()
    identity = from_config(CONFIGS[arguments.name] | {"num_hidden_layers": arguments.layers}, arguments.name)
    writer = gguf.GGUFWriter(arguments.path, identity.family.architecture, use_temp_file=True)
    for key, value in gguf_from_config(identity.family, identity.config(), identity.spec)[0].items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}[type(value)]
        add(f"{identity.family.architecture}.{key}", value)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"w{index}" for index in range(len(tokens), identity.spec.vocabulary)])
    for entry in entries_of(identity, "gguf"):
        add_tensor(writer, entry.name, entry.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
