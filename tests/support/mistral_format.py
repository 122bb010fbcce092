"""Mistral Large 4 as Mistral publishes it, which alone llama.cpp's converter reads."""

import json


def in_mistrals_format(model, folder):
    """A copy of the tiny model, with consolidated.safetensors and a params.json beside its config."""
    (model.copy(folder) / "model.safetensors").rename(folder / "consolidated.safetensors")
    config, rope = model.reference.config, model.reference.config.rope_parameters
    same = ("vocab_size", "max_position_embeddings", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
    params = {name: getattr(config, name) for name in (*same, "v_head_dim")} | {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "head_dim": config.qk_head_dim,
        "q_lora_rank": None,
        "norm_eps": config.rms_norm_eps,
        "softmax_tanh_gating": config.final_logit_softcapping,
        "rope_theta": rope["rope_theta"],
        "yarn": {name: rope[name] for name in ("factor", "original_max_position_embeddings")}
        | {"beta": 32, "alpha": 1, "apply_scale": False},
        "nope": ",".join("rope" if each else "nope" for each in config.no_rope_layers),
        "kv_sharing": {"source_layers_str": ",".join(map(str, config.kv_source_layers))},
        "dsa": {"topk": config.index_topk, "n_heads": config.index_n_heads, "head_dim": config.index_head_dim}
        | {"match_nope": True, "ssmax_scaling": True, "sharing": ",".join(config.indexer_types)},
        "moe": {
            "num_experts": config.n_routed_experts,
            "num_experts_per_tok": config.num_experts_per_tok,
            "num_shared_experts": config.n_shared_experts,
            "expert_hidden_dim": config.moe_intermediate_size,
            "first_k_dense_replace": config.first_k_dense_replace,
            "routed_scale": config.routed_scaling_factor,
            "num_expert_groups": config.n_group,
            "num_expert_groups_per_tok": config.topk_group,
        },
    }
    (folder / "params.json").write_text(json.dumps(params))
    return folder
