"""A tiny DeepSeek-V4.1, which llama.cpp runs."""

import torch

from support import hyper_connected
from support.llama_cpp_model import LlamaCppModel

# Layer 0 has only a window. 1 and 3 are sources, and 3 picks the candidates. 4 has an indexer, and 2 and 5 have none.
SETTINGS = {
    **{name: value for name, value in hyper_connected.SETTINGS["deepseek_v4"].items() if name != "num_hash_layers"},
    "model_type": "deepseek_v41",
    "architectures": ["DeepseekV41ForCausalLM"],
    "vocab_size": 300,  # llama.cpp's converter takes no padding
    "embedding_gain": 24,
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "index_topk": 6,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [660, 864],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 100,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 72,  # "f", which is hashed as "F"
    "engram_compressed_vocab_size": 264,
    "rope_theta": 100.0,
    "compress_rope_theta": 1000.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
}


def _attention(config, layer):
    hidden, heads, width, rank = config.hidden_size, config.num_attention_heads, config.head_dim, config.q_lora_rank
    grouped = config.o_groups * config.o_lora_rank
    yield from {"wq_a": (rank, hidden), "q_norm": (rank,), "wq_b": (heads * width, rank)}.items()
    yield from {"wkv": (width, hidden), "kv_norm": (width,)}.items()
    yield from {"wo_a": (grouped, heads * width // config.o_groups), "wo_b": (hidden, grouped)}.items()
    if layer in config.kv_source_layer_ids:
        yield from {"compressor.wkv": (width, hidden), "compressor.norm": (width,)}.items()
        yield from {"indexer.wk": (config.index_head_dim, width), "indexer.k_norm": (config.index_head_dim,)}.items()
        if config.compress_ratios[layer] > 1:
            yield "compressor.wgate", (width, hidden)
    if layer in config.index_source_layer_ids:
        yield "indexer.wq_b", (config.index_n_heads * config.index_head_dim, rank)
        yield "indexer.weights_proj", (config.index_n_heads, hidden)


def _layer(config, layer):
    hidden, streams, width = config.hidden_size, config.hc_mult, config.moe_intermediate_size
    yield from ((f"attn.{name}.weight", shape) for name, shape in _attention(config, layer))
    yield "attn.attn_sink", (config.num_attention_heads,)
    for kind in ("attn", "ffn"):
        mixes = (streams + 2) * streams
        yield from {f"{kind}_norm.weight": (hidden,), f"hc_{kind}_fn": (mixes, streams * hidden)}.items()
        yield from {f"hc_{kind}_base": (mixes,), f"hc_{kind}_scale": (3,)}.items()
    yield "ffn.gate.weight", (config.n_routed_experts, hidden)
    yield "ffn.gate.bias", (config.n_routed_experts,)
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(config.n_routed_experts))):
        for matrix, shape in {"w1": (width, hidden), "w2": (hidden, width), "w3": (width, hidden)}.items():
            yield f"ffn.{expert}.{matrix}.weight", shape
    if layer in config.engram_layer_ids:
        rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
        looked_up = (config.engram_max_ngram_size - 1) * config.engram_n_heads * config.engram_head_dim
        yield "engram.embed.weight", (rows, config.engram_head_dim)
        yield "engram.wkv.weight", ((streams + 1) * hidden, looked_up)
        yield from dict.fromkeys(("engram.q_weight", "engram.k_weight"), (streams, hidden)).items()


class DeepseekV41(LlamaCppModel):
    def __init__(self, config):
        """A model with fewer layers is the beginning of this one."""
        if isinstance(config, dict):
            count = config["num_hidden_layers"]
            config = config | {
                name: [each for each in config[name] if each < count]
                for name in ("kv_source_layer_ids", "index_source_layer_ids")
            }
            config.pop("intermediate_size", None)  # another name for moe_intermediate_size
        super().__init__(config)

    @staticmethod
    def shapes(config):
        yield from dict.fromkeys(("embed.weight", "head.weight"), (config.vocab_size, config.hidden_size)).items()
        yield "norm.weight", (config.hidden_size,)
        for layer in range(config.num_hidden_layers):
            yield from ((f"layers.{layer}.{name}", shape) for name, shape in _layer(config, layer))

    def finish_weights(self, embedding_gain):
        """The experts and Engram's tables are exact in the release's FP4 and FP8.

        A GGUF has only the product of Engram's two norms, so the second is 1, which the way back can restore.
        """
        for name, tensor in self.state_dict().items():
            if name == "embed.weight":
                tensor.copy_((tensor * embedding_gain).bfloat16())
            elif name.endswith("_scale"):
                tensor.copy_((tensor + 1.5).bfloat16())
            elif ".experts." in name:
                tensor.copy_(hyper_connected.rounded_to_fp4(tensor))
            elif name.endswith("engram.embed.weight"):
                tensor.copy_((4 * tensor).to(torch.float8_e4m3fn))
            elif name.endswith("engram.q_weight"):
                tensor.copy_((1 + 4 * tensor).bfloat16())
            elif name.endswith("engram.k_weight"):
                tensor.fill_(1)

    @staticmethod
    def as_released(folder):
        """Packs the experts as FP4 and the tables as FP8, with an exponent for each 32 values, and nests the config."""

        def packed(tensors):
            for name in [name for name in tensors if name.endswith("engram.embed.weight")]:
                groups = tensors[name].float().unflatten(-1, (-1, 32))
                scales = 2 ** (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
                tensors[name] = (groups / scales).flatten(1).to(torch.float8_e4m3fn)
                tensors[name.replace(".weight", ".scale")] = scales[..., 0].to(torch.float8_e8m0fnu)
            return tensors

        def nested(config):
            outer = {name: config.pop(name) for name in ("architectures", "model_type")}
            return outer | {"text_config": config | {"model_type": "deepseek_v41_text"}}

        hyper_connected.edit(hyper_connected.pack_experts(folder), packed, nested)
        return folder
