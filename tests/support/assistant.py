"""A tiny assistant for a tiny Gemma 4, made by transformers, which also gives the expected logits."""

import copy

import numpy as np
import torch
import transformers

from support.tiny import COMMON, TinyModel, randomize


def build_assistant(target, folder, model_type="gemma4_assistant", **changes):
    """It is narrower than its target, and has other queries, layers and RoPE. Only the caches' shapes are alike."""
    sizes = target.reference.config.per_layer_config[-1]
    text = COMMON | {"model_type": model_type.replace("assistant", "text"), "hidden_size": 32, "head_dim": 16}
    text |= {"num_hidden_layers": 3, "num_attention_heads": 4, "sliding_window": 8, "tie_word_embeddings": True}
    text |= {"attention_k_eq_v": True, "global_head_dim": 32, "num_global_key_value_heads": sizes.num_key_value_heads}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **{"backbone_hidden_size": 64} | changes)
    model = TinyModel(folder, transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).float().eval())
    randomize(model.reference, seed=1)
    model.save(folder)
    return model


@torch.no_grad()
def assistant_logits(assistant, target, tokens, draft_tokens):
    """For each of the draft tokens that follow `tokens`, in the steps of transformers' assisted generation."""
    run = target.reference.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
    caches, hidden, logits = dict(run.shared_kv_states), run.last_hidden_state[:, -1:], []
    caches["sliding_attention"] = [each[:, :, -8:] for each in caches["sliding_attention"]]
    for token in [tokens[-1], *draft_tokens[:-1]]:
        given = torch.cat([target.reference.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1)
        step = assistant(inputs_embeds=given, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=caches)
        hidden = step.last_hidden_state
        logits.append(step.logits[0, 0].numpy())
    return np.array(logits)
