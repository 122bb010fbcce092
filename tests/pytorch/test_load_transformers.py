import copy
import io

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import hyper_connected
from support.gpus import vram_for
from support.tiny import ROUNDED, RUN_BY_TRANSFORMERS, TOKEN_IDS, TinyModel, assert_close, edit_json

import hybridload
from hybridload import HybridLoadError
from hybridload.formats.stored import StoredTensor
from hybridload.integrations.torch_modules import PackedWeight

IDS = torch.tensor([TOKEN_IDS])
IN_TRANSFORMERS = [
    family
    for family in RUN_BY_TRANSFORMERS
    if family not in ("minicpm", "kimi_k3", "kimi_k31", "step3p5", "mistral_large4", *hyper_connected.SETTINGS)
]
# Nothing in these files tells the families apart.
CLASS_OF_GGUF = {("mistral", "gguf"): "LlamaForCausalLM", ("glm4_moe_lite", "gguf"): "DeepseekV3ForCausalLM"}
ONE = {"parallel": 1, "conversations": 1}  # as transformers keeps the cache


def load(path, **options):
    return hybridload.load_transformers(path, threads=1, device="cpu", **options)


def logits(model):
    with torch.inference_mode():
        return model(IDS.to(model.device)).logits[0].float().cpu().numpy()


@pytest.fixture
def never_unpacked(monkeypatch):
    monkeypatch.setattr(PackedWeight, "unpacked", lambda weight: pytest.fail(f"{weight!r} was unpacked"))


@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_every_family_gives_transformers_logits_from_packed_weights(tiny, family, source, never_unpacked):
    model, reference = load(getattr(tiny(family), source)), tiny(family).reference
    assert type(model).__name__ == CLASS_OF_GGUF.get((family, source), type(reference).__name__)
    assert model.num_parameters() == reference.num_parameters()
    assert_close(logits(model), tiny(family).logits())
    assert model.generate(IDS[:, :4], min_new_tokens=2, max_new_tokens=2).shape == (1, 6)


def test_a_hybrid_takes_each_weight_from_its_own_source(tiny):
    first, second = tiny("mixtral"), tiny("mixtral", seed=1)
    reference = copy.deepcopy(first.reference)
    reference.load_state_dict({n: x for n, x in second.reference.state_dict().items() if "experts" in n}, strict=False)
    assert_close(logits(load(first.folder, experts=second.gguf)), TinyModel(None, reference).logits())


@pytest.mark.parametrize("family", ["phi3", "deepseek_v3"])
def test_weights_can_be_quantized_while_loading(tiny, family):
    model = load(tiny(family).folder, quant="Q8_0")
    assert "packed=Q8_0" in repr(model.model.layers[0].self_attn.o_proj)
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            x = torch.randn(5, layer.in_features, generator=torch.Generator().manual_seed(0))
            assert_close(layer(x).numpy(), tiny(family).reference.get_submodule(path)(x).detach().numpy(), ROUNDED)


def test_experts_beyond_the_ram_budget_come_from_disk(tiny):
    source = tiny("mixtral", intermediate_size=2048)
    with pytest.raises(HybridLoadError) as refusal:
        load(source.folder, ram=1)
    model = load(source.folder, ram=refusal.value.needed + 2**20)
    assert_close(logits(model), source.logits())
    assert model.model.layers[0].mlp.experts.down_proj.packed.mix.cpu.expert_counts().disk_reads > 0


def test_a_gpu_takes_the_dense_weights_and_the_experts_that_fit(tiny, gpu, never_unpacked):
    source, options = tiny("mixtral", intermediate_size=512), {"device": "cuda", "context": 48, "threads": 1}
    model = hybridload.load_transformers(
        source.gguf, vram=vram_for(source.gguf, experts=0.6, **ONE, **options), **options
    )
    assert_close(logits(model), source.logits())
    model.generate(IDS[:, :2].to(model.device), max_new_tokens=4, min_new_tokens=4, do_sample=False)
    experts = model.model.layers[0].mlp.experts.down_proj.packed.mix.cache
    assert experts.expert_counts().gpu_hits > 0 < experts.cpu.expert_counts().ram_hits


@pytest.mark.parametrize(("family", "layers"), [("deepseek_v3", 2), ("qwen3_next", 4), ("gemma3", 3)])
def test_layers_that_do_not_fit_the_gpu_stay_on_the_cpu(tiny, gpu, never_unpacked, family, layers):
    source, options = tiny(family), {"device": "cuda", "context": 48, "threads": 1}
    model = hybridload.load_transformers(
        source.gguf, vram=vram_for(source.gguf, layers=layers, **ONE, **options), **options
    )
    assert_close(logits(model), source.logits())


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_the_rest_of_the_model_may_be_in_bfloat16(tiny, family, never_unpacked):
    with torch.inference_mode():
        cast = load(tiny(family).gguf).to(torch.bfloat16)
    for model in (load(tiny(family).gguf, dtype="bfloat16"), cast):
        assert model.dtype == model.model.norm.weight.dtype == torch.bfloat16
        assert_close(logits(model), tiny(family).logits(), 0.09)


def test_a_padded_batch_and_a_pipeline_generate_what_transformers_does(tiny, never_unpacked):
    source = tiny("qwen3_moe")
    model, tokenizer = load(source.gguf), hybridload.load_tokenizer(source.gguf).to_transformers()
    texts, greedy = ["hello", "the user and the assistant think"], {"max_new_tokens": 4, "do_sample": False}
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert not batch.attention_mask.all()
    assert torch.equal(model.generate(**batch, **greedy), source.reference.generate(**batch, **greedy))
    ours, theirs = (
        transformers.pipeline("text-generation", model=each, tokenizer=tokenizer, device="cpu")(texts[1], **greedy)
        for each in (model, copy.deepcopy(source.reference))
    )
    assert ours == theirs


def test_generation_defaults_come_from_the_files(tiny, tmp_path):
    edit_json(tiny().copy(tmp_path) / "generation_config.json", do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    config = load(tmp_path).generation_config
    assert (config.do_sample, config.temperature) == (True, 0.6)
    assert {2, 7} <= set(config.eos_token_id)
    (tmp_path / "tokenizer.json").unlink()
    assert load(tmp_path).generation_config.eos_token_id == 2


def test_hooks_hidden_states_and_attentions_work(tiny):
    model, seen = load(tiny("mixtral").gguf, attn_implementation="eager"), []
    for module in (model.model.layers[1].self_attn.q_proj, model.model.layers[1].mlp.experts):
        module.register_forward_hook(lambda _, inputs, output: seen.append(output.shape))
    with torch.no_grad():
        output = model(IDS, output_hidden_states=True, output_attentions=True)
        expected = tiny("mixtral").reference(IDS, output_hidden_states=True).hidden_states
    assert (seen, len(output.attentions)) == ([(1, 48, 64), (48, 64)], 2)
    assert_close(torch.cat(output.hidden_states).numpy(), torch.cat(expected).numpy())


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral", "gpt_oss", "deepseek_v2", "qwen3_next"])
def test_gradients_flow_through_the_frozen_leaves(tiny, family, never_unpacked):
    def gradient(model):
        inputs = model.get_input_embeddings()(IDS).detach().requires_grad_()
        return torch.autograd.grad(model(inputs_embeds=inputs, labels=IDS).loss, inputs)[0][0, :-1].numpy()

    assert_close(gradient(load(tiny(family).gguf)), gradient(tiny(family).reference))


@pytest.mark.filterwarnings("ignore:Could not find a config file")  # PEFT looks for one inside a GGUF
def test_an_adapter_is_trained_on_top_and_saved(tiny, tmp_path, never_unpacked):
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "o_proj"])
    model = peft.get_peft_model(load(tiny("qwen2_moe").gguf), lora)
    optimizer, losses = torch.optim.Adam(model.train().parameters(), lr=0.02), []
    for _ in range(12):
        loss = model(IDS, labels=IDS).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.75 * losses[0]
    model.eval().save_pretrained(tmp_path)
    on_floats = peft.PeftModel.from_pretrained(copy.deepcopy(tiny("qwen2_moe").reference), tmp_path)
    assert_close(logits(model), logits(on_floats))


def test_packed_weights_can_be_read_copied_and_pickled_but_not_changed(tiny, tmp_path):
    model, file = copy.deepcopy(load(tiny("granitemoe").gguf)), io.BytesIO()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(logits(model), tiny("granitemoe").logits())
    torch.save(model.state_dict(), file)
    file.seek(0)
    expected = tiny("granitemoe").reference.state_dict()
    torch.testing.assert_close(torch.load(file), expected, rtol=0, atol=0)
    weight = model.lm_head.weight
    assert (
        weight[3].tolist() == weight.tolist()[3] == weight.numpy()[3].tolist() == expected["lm_head.weight"][3].tolist()
    )
    with pytest.raises(HybridLoadError, match="clone"):
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    in_place = (weight.zero_, lambda: weight.data.add_(1), lambda: weight.__setitem__(0, 1.0))
    for change in (*in_place, lambda: setattr(weight, "data", torch.zeros(weight.shape))):
        with pytest.raises(HybridLoadError, match="cannot be changed"):
            change()


def test_a_layer_may_be_given_an_ordinary_weight(tiny):
    model = load(tiny().gguf)
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
    assert_close(logits(model), 2 * tiny().logits())


def test_save_pretrained_points_to_convert_and_writes_nothing(tiny, tmp_path):
    model = load(tiny().gguf)
    for each in (model, model.model):
        with pytest.raises(HybridLoadError, match=r"hybridload\.convert"):
            each.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("attn_implementation", each) for each in ("flash_attention_9", "some/kernel", "sdap")),
        *{"draft": "ngram", "kv_type": "Q8_0", "chat_template": "{{ x }}", "backend": "llama.cpp"}.items(),
        ("dtype", torch.int8),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_weight_is_read(tiny, monkeypatch, name, value):
    folder = tiny().folder
    monkeypatch.setattr(StoredTensor, "data", lambda tensor: pytest.fail(f"{tensor.name} was read"))
    with pytest.raises(HybridLoadError, match=name):
        load(folder, quant="Q8_0", **{name: value})


def test_a_config_cannot_choose_the_attention_code(tiny, tmp_path):
    edit_json(tiny().copy(tmp_path) / "config.json", _attn_implementation="eager", attn_implementation="eager")
    assert load(tmp_path).config._attn_implementation == "sdpa"


def test_a_family_that_transformers_lacks_is_sent_to_load(tiny):
    with pytest.raises(HybridLoadError, match=r"minicpm.*no class.*hybridload\.load"):
        load(tiny("minicpm").folder)
