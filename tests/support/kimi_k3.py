"""Kimi-K3 and K3.1, which transformers lacks: its Kimi-Linear, with what they add.

The tests against llama.cpp hold this class against that implementation, and so both against ours.
"""

import copy
import math

import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.kimi_linear import modeling_kimi_linear as linear

SETTINGS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_shared_experts": 2,
    "moe_renormalize": True,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "routed_expert_hidden_size": 32,
    "latent_moe_use_norm": True,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "moe_router_activation_func": "sigmoid",
    "hidden_act": "situ",
    "activation_situ_beta": 0.75,  # the release's 4 and 25 would hardly bend such small values
    "activation_situ_linear_beta": 1.5,
    "attn_res_block_size": 2,
    "embedding_gain": 16,
}
LINEAR = {"gate_lower_bound": -0.5, "use_full_rank_gate": True}
INDEXER = {"index_num_heads": 16, "index_head_dim": 64, "index_topk": 16}


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _situ(config, gates, values):
    gate_cap, value_cap = config.activation_situ_beta, config.activation_situ_linear_beta
    return gate_cap * (gates / gate_cap).tanh() * gates.sigmoid() * value_cap * (values / value_cap).tanh()


class _Mlp(linear.KimiLinearMLP):
    def forward(self, x):
        return self.down_proj(_situ(self.config, self.gate_proj(x), self.up_proj(x)))


class _Moe(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, narrow, latent = config, copy.copy(config), config.routed_expert_hidden_size
        narrow.hidden_size = latent
        self.gate, self.experts = linear.KimiLinearTopkRouter(config), linear.KimiLinearExperts(narrow)
        self.shared_experts = _Mlp(config, config.moe_intermediate_size * config.n_shared_experts)
        self.routed_expert_down_proj = _linear(config.hidden_size, latent)
        self.routed_expert_norm = linear.KimiLinearRMSNorm(latent, config.rms_norm_eps)
        self.routed_expert_up_proj = _linear(latent, config.hidden_size)

    def forward(self, x):
        _, weights, chosen = self.gate(x)
        both = torch.einsum("eoi,ti->teo", self.experts.gate_up_proj, self.routed_expert_down_proj(x[0]))
        results = torch.einsum("eoi,tei->teo", self.experts.down_proj, _situ(self.config, *both.chunk(2, -1)))
        mixed = (results.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)
        return self.routed_expert_up_proj(self.routed_expert_norm(mixed)) + self.shared_experts(x)


class _ForgetGate(linear.KimiLinearForgetGate):
    def __init__(self, config):
        super().__init__(config)
        self.A_log = nn.Parameter(torch.empty(self.num_heads))
        self.bound = config.linear_attn_config["gate_lower_bound"]

    def forward(self, x):
        logits = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).unflatten(-1, (self.num_heads, -1))
        return self.bound * (self.A_log.exp()[:, None] * logits).sigmoid()


class _DeltaAttention(linear.KimiLinearDeltaAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.forget_gate, self.g_proj = _ForgetGate(config), _linear(config.hidden_size, self.qkv_dim)
        del self._modules["g_a_proj"]
        self.g_b_proj = nn.Identity()

    def g_a_proj(self, x):
        return self.g_proj(x)


class _Indexer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, width, self.top_k = (config.dsa_config[name] for name in INDEXER)
        self.wq_b, self.wk = _linear(config.q_lora_rank, self.heads * width), _linear(config.hidden_size, width)
        self.k_norm = nn.LayerNorm(width, config.rms_norm_eps)
        self.weights_proj = _linear(config.hidden_size, self.heads)

    def forward(self, x, compressed_queries, mask):
        queries = self.wq_b(compressed_queries).unflatten(-1, (self.heads, -1))
        products = torch.einsum("bqhd,bkd->bqhk", queries, self.k_norm(self.wk(x))).relu()
        scores = torch.einsum("bqhk,bqh->bqk", products, self.weights_proj(x)) + mask
        best = scores.topk(min(self.top_k, len(mask))).indices
        return mask + torch.full_like(scores, -math.inf).scatter(-1, best, 0)[0]


class _LatentAttention(linear.KimiLinearAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.g_proj = _linear(config.hidden_size, self.num_heads * self.v_head_dim)
        self.indexer = _Indexer(config) if hasattr(config, "dsa_config") else None
        self.q_a_layernorm.variance_epsilon = self.kv_a_layernorm.variance_epsilon = config.rms_norm_eps

    def forward(self, x):
        mask = torch.full((x.shape[1], x.shape[1]), -math.inf).triu(1)
        if self.indexer:
            mask = self.indexer(x, self.q_a_layernorm(self.q_a_proj(x)), mask)
        with self.o_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * self.g_proj(x).sigmoid()):
            return super().forward(x, mask[None, None])[0]


def _add_residual_weights(module, name, config):
    module.add_module(f"{name}_norm", linear.KimiLinearRMSNorm(config.hidden_size, config.rms_norm_eps))
    module.add_module(f"{name}_proj", _linear(config.hidden_size, 1))


def _attend_to_sums(module, name, sums):
    stacked = torch.stack(sums)
    scores = module.get_submodule(f"{name}_proj")(module.get_submodule(f"{name}_norm")(stacked))
    return (functional.softmax(scores, 0) * stacked).sum(0)


class KimiK3ForCausalLM(linear.KimiLinearForCausalLM):
    """It takes one whole text at a time, and has no cache."""

    def __init__(self, config):
        activation, config.hidden_act = config.hidden_act, "silu"  # that of the convolutions
        config.model_type = "kimi_linear"  # by which transformers renames the tensors that it loads
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            is_full = config.layer_types[index] == "full_attention"
            layer.self_attn = (_LatentAttention if is_full else _DeltaAttention)(config, index)
            layer.mlp = (_Moe if config.mlp_layer_types[index] == "sparse" else _Mlp)(config)
            _add_residual_weights(layer, "self_attention_res", config)
            _add_residual_weights(layer, "mlp_res", config)
        _add_residual_weights(self.model, "output_attn_res", config)
        config.hidden_act = activation

    @classmethod
    def from_config(cls, config, **options):
        return cls._from_config(config, **options)

    def forward(self, input_ids):
        sums = [self.model.embed_tokens(input_ids)]
        for index, layer in enumerate(self.model.layers):
            result = layer.self_attn(layer.input_layernorm(_attend_to_sums(layer, "self_attention_res", sums)))
            sums.append(result + (sums.pop() if index % self.config.attn_res_block_size else 0))
            sums[-1] = sums[-1] + layer.mlp(layer.post_attention_layernorm(_attend_to_sums(layer, "mlp_res", sums)))
        hidden = self.model.norm(_attend_to_sums(self.model, "output_attn_res", sums))
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(hidden))


def with_queries_folded(tensors):
    """As a GGUF has them: each query of the attention residuals times its norm's weights, which leaves those 1."""
    folded = dict(tensors)
    for norm in (name for name in tensors if name.endswith("_res_norm.weight")):
        query = norm.replace("_norm.", "_proj.")
        folded[query], folded[norm] = tensors[query].float() * tensors[norm].float(), torch.ones_like(tensors[norm])
    return folded
