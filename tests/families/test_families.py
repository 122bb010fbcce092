"""Every family against transformers, from both formats, however the tokens are fed."""

import json

import numpy as np
import pytest
from support.feeding import backend_of, fed, logits_of
from support.tiny import (
    DISTINCT_FAMILIES,
    FAMILIES,
    LLAMA3,
    LONG_IDS,
    STRETCHED,
    TOKEN_IDS,
    UNROUNDED,
    YARN,
    assert_close,
    edit_json,
    errors,
)
from support.variety import LONGROPE, every_family

import hybridload
from hybridload import _native
from hybridload.families import all_families

distinct_families = pytest.mark.parametrize("family", DISTINCT_FAMILIES)


def test_every_family_has_a_tiny_model():
    assert {family.name for family in all_families()} == (
        {*FAMILIES, "eagle3", "gemma4_assistant", "bert", "xlm_roberta"} - {"gemma4_e2b"}  # which is a gemma4
    )


@every_family
def test_logits_agree_with_transformers_from_both_formats(tiny, family):
    model = tiny(family)
    assert_close(logits_of(model.folder), model.logits())
    assert_close(logits_of(model.gguf), model.logits())


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@distinct_families
def test_every_instruction_set_runs_every_family(tiny, monkeypatch, family, instruction_set):
    monkeypatch.setenv("HYBRIDLOAD_ISA", instruction_set)
    bound = 0.04 if instruction_set in ("amx", "avx512_bf16") else UNROUNDED  # they round every activation
    assert_close(logits_of(tiny(family).folder), tiny(family).logits(), bound)


@pytest.mark.skipif("avx512" not in _native.instruction_sets(), reason="only there are kernels chosen by timing")
@distinct_families
def test_instruction_sets_that_are_chosen_by_timing_give_the_same_bits(tiny, monkeypatch, family):
    logits = []
    for instruction_set in {"avx2", "avx512", "avx512_vnni"} & set(_native.instruction_sets()):
        monkeypatch.setenv("HYBRIDLOAD_ISA", instruction_set)
        logits.append(logits_of(tiny(family).folder, quant="Q8_0", kv_type="Q8_0"))
    for each in logits[1:]:
        np.testing.assert_array_equal(each, logits[0])


@distinct_families
def test_any_way_of_feeding_tokens_gives_the_bits_of_one_full_pass(tiny, family):
    with hybridload.load(tiny(family).folder, threads=1) as model:
        whole = model.logits(TOKEN_IDS)
        for sizes in ([1] * 48, [5, 1, 17, 2, 23]):
            np.testing.assert_array_equal(fed(model, TOKEN_IDS, sizes), whole)


@distinct_families
def test_reusing_or_rolling_back_a_prefix_changes_nothing(tiny, family):
    prompts = [TOKEN_IDS[:40], TOKEN_IDS, [*TOKEN_IDS[:36], 7, 8, 9], TOKEN_IDS[:10], TOKEN_IDS[::-1]]
    with hybridload.load(tiny(family).folder, threads=1) as model:
        expected = [model.logits(prompt)[-1] for prompt in prompts]
        for prompt, logits in zip(prompts, expected):
            np.testing.assert_array_equal(fed(model, prompt, [1], skipped=len(prompt) - 1)[0], logits)
    with hybridload.load(tiny(family).folder, threads=1) as model:
        replies = [model.generate(prompt, max_new_tokens=1) for prompt in prompts]
    assert [reply.token_ids for reply in replies] == [[logits[:300].argmax()] for logits in expected]
    assert replies[1].stats.cached_tokens == 40
    assert replies[2].stats.cached_tokens >= 24  # linear attention goes back to a saved state


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {}),
        ("gpt_oss", {}),
        ("mistral", {"sliding_window": 300}),
        ("deepseek_v2", {}),
        ("qwen3_5", {}),
        ("step3p5", {}),
    ],
)
def test_long_texts_agree_with_transformers_also_after_going_far_back(tiny, family, changes):
    reference = tiny(family, max_position_embeddings=2048, **changes)
    expected = reference.logits(LONG_IDS)
    with hybridload.load(reference.folder, threads=2) as model:
        logits = model.logits(LONG_IDS)
        assert_close(logits, expected)
        for length in (1400, 700, 1500, 100):
            assert model.generate(LONG_IDS[:length], max_new_tokens=1).token_ids == [logits[length - 1, :300].argmax()]


@pytest.mark.parametrize("kv_type", ["F16", "Q8_0"])
def test_a_few_tokens_with_many_heads_may_straddle_two_segments_of_the_cache(tiny, kv_type):
    path = tiny("llama", num_attention_heads=32, num_key_value_heads=1, max_position_embeddings=512).folder
    with hybridload.load(path, threads=1, context=512, kv_type=kv_type) as model:
        logits = fed(model, LONG_IDS[:258], [250, 8])[250:]
        np.testing.assert_array_equal(logits, model.logits(LONG_IDS[:258])[250:])


def test_a_window_keeps_only_itself_and_latent_attention_only_the_latent(tiny):
    def cache_bytes(family, context, **changes):
        path = tiny(family, max_position_embeddings=2**16, **changes).folder
        with hybridload.load(path, context=context, parallel=1, conversations=1) as model:
            return sum(buffer.bytes.size for buffer in backend_of(model).stages[0].states.buffers.values())

    assert cache_bytes("mistral", 2**16, sliding_window=8) == cache_bytes("mistral", 2**13, sliding_window=8)
    layers, latent = 3, 64  # 32 and 16 rotary values, padded; 8 heads' keys and values would be 640
    assert cache_bytes("deepseek_v2", 2**12) == 2**12 * layers * latent * 2


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0},
        LLAMA3,
        {**LLAMA3, "low_freq_factor": 2.0, "high_freq_factor": 3.0},
        YARN,
        {**YARN, "beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.4, "truncate": False},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_holds_past_the_original_context(tiny, rope):
    model, ids = tiny("llama", rope_parameters=rope), LONG_IDS[:220]
    for path in (model.folder, model.gguf):
        assert_close(logits_of(path, ids), model.logits(ids))
    unscaled = logits_of(model.folder, ids, overrides={"rope_scaling": None})
    assert np.median(errors(unscaled[200:], model.logits(ids)[200:])) > 0.05


@pytest.mark.parametrize("factor", [{}, {"factor": 8.0}], ids=["without factor", "with factor"])
def test_longrope_is_short_until_a_longer_context_is_asked_for(tiny, factor):
    model = tiny("phi3", original_max_position_embeddings=32, rope_parameters=LONGROPE | factor)
    short, long = LONG_IDS[:32], LONG_IDS[:200]
    for path in (model.folder, model.gguf):
        with hybridload.load(path) as automatic:
            assert automatic.plan.context == 32
            assert_close(automatic.logits(short), model.logits(short))
        assert_close(logits_of(path, long, context=256), model.logits(long))


def test_an_unknown_kind_of_rope_is_refused(tiny, tmp_path):
    edit_json(tiny().copy(tmp_path) / "config.json", rope_parameters={"rope_type": "dynamic", **STRETCHED})
    with pytest.raises(hybridload.HybridLoadError, match=r"config\.json has rope_type = 'dynamic'.*yarn"):
        hybridload.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 100}),
        ("mistral", {"sliding_window": 8}),
        ("phi3", {"sliding_window": 8, "partial_rotary_factor": 0.5}),
        ("qwen2_moe", {"norm_topk_prob": False, "num_experts_per_tok": 4}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1, "q_lora_rank": 32}),
        ("deepseek_v2", {"routed_scaling_factor": 4.0}),
        ("mistral4", {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 2.0}),
        ("mistral_large4", {"indexer_types": ["full", "full", "shared", "shared"], "n_group": 4, "topk_group": 2}),
        ("ministral3", {"sliding_window": 8, "tie_word_embeddings": True}),
        ("ministral3", {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0}}),
        ("gpt_oss", {"rope_parameters": {**YARN, "truncate": False}}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.3, "conv_L_cache": 4, "norm_eps": 0.1, "rms_norm_eps": None}),
        ("lfm2_moe", {"routed_scaling_factor": 2.0, "num_dense_layers": 0}),
        ("gemma3", {"rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }}),
    ],
)  # fmt: skip
def test_settings_of_real_checkpoints(tiny, family, changes):
    model = tiny(family, **changes)
    assert_close(logits_of(model.folder), model.logits())
    assert_close(logits_of(model.gguf), model.logits())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
        ("olmoe", {"norm_topk_prob": True}),
        ("lfm2_moe", {"conv_bias": True, "use_expert_bias": False, "norm_topk_prob": False}),
    ],
)
def test_settings_that_only_a_config_can_hold(tiny, family, changes):
    assert_close(logits_of(tiny(family, **changes).folder), tiny(family, **changes).logits())


def test_kimi_k2_runs_as_deepseek_v3(tiny, tmp_path):
    model = tiny("deepseek_v3", n_group=1, topk_group=1)
    config = model.copy(tmp_path) / "config.json"
    rope = json.loads(config.read_text())["rope_parameters"]
    old_spelling = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    remote_code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(config, drop=["rope_parameters"], model_type="kimi_k2", auto_map=remote_code, **old_spelling)
    (tmp_path / "modeling_deepseek.py").write_text("raise SystemExit('code from a checkpoint was run')")
    assert_close(logits_of(tmp_path), model.logits())
