"""A lost machine fails the running requests by name, and the model works again when it is back."""

import openai
import pytest
from support.drafting import GREEDY
from support.machines import FakeMachine
from support.rewriting import edited_safetensors
from support.serving import serving, user

import hybridload
from hybridload.errors import DeviceLostError, MachineLostError, UnavailableError, ValidationError

OPTIONS = {"threads": 1, "device": "cpu", "draft": "none", "cluster": "auto"}
PROMPTS = [[5, 6, 7], [8, 9]]


def switch_off_at(machine, call):
    """It goes off as its stage gets the call of that number, counted from now."""
    machine.calls.clear()
    machine.before_call = lambda *_: len(machine.calls) == call and machine.switch_off()


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["alone", "overlapped"])
def test_running_requests_fail_and_later_ones_work(tiny, machines, prompts):
    machines.append(cellar := FakeMachine("cellar"))
    with hybridload.load(tiny("qwen3_5").folder, **OPTIONS) as model:
        replies = model.generate_many(prompts, **GREEDY)
        longer = [[*prompt, *reply.token_ids, 5] for prompt, reply in zip(prompts, replies)]
        expected = [each.token_ids for each in model.generate_many(longer, **GREEDY)]
        switch_off_at(cellar, 6)
        errors = [each for _, each in model.generate_as_completed(prompts, **GREEDY)]
        assert [(type(each), each.machine) for each in errors] == len(prompts) * [(MachineLostError, "cellar")]
        with pytest.raises(MachineLostError, match=r"cellar is lost. It is still off"):
            model.generate([5], **GREEDY)
        cellar.switch_on()
        replies = model.generate_many(longer, **GREEDY)
    assert [(each.token_ids, each.stats.cached_tokens) for each in replies] == [(each, 0) for each in expected]


def test_a_machine_that_came_back_unnoticed_fails_no_request(tiny, machines):
    prompt = list(range(5, 45))
    with hybridload.load(tiny().folder, **OPTIONS) as model:
        expected = model.generate(prompt, **GREEDY).token_ids
        machines[0].switch_off()
        machines[0].switch_on()
        reply = model.generate(prompt, **GREEDY)
        assert (reply.token_ids, reply.stats.cached_tokens) == (expected, 0)
        assert model.generate(prompt, **GREEDY).stats.cached_tokens == 39


def test_a_copy_that_changed_meanwhile_is_refused(tiny, machines, tmp_path):
    machines[0].files = {str(tiny().folder): tiny().copy(tmp_path / "copy")}
    with hybridload.load(tiny().folder, **OPTIONS) as model:
        machines[0].switch_off()
        with edited_safetensors(tmp_path / "copy") as weights:
            weights["model.layers.0.mlp.up_proj.weight"][3, 3] += 1
        machines[0].switch_on()
        for _ in range(2):
            with pytest.raises(ValidationError, match=r"blk.0.ffn_up.weight"):
                model.generate([5], **GREEDY)


def test_a_gpu_that_fails_there_gets_a_new_process(tiny, machines):
    def fail(name, *_):
        if name == "forward":
            machines[0].before_call = lambda *_: None
            raise DeviceLostError("cuda:0 failed.")

    with hybridload.load(tiny().folder, **OPTIONS) as model:
        expected, worker = model.generate([5], **GREEDY).token_ids, machines[0].worker
        machines[0].before_call = fail
        with pytest.raises(MachineLostError, match=r"attic is lost. cuda:0 failed"):
            model.generate([5], **GREEDY)
        assert model.generate([5], **GREEDY).token_ids == expected
        assert machines[0].worker is not worker


def test_any_other_error_there_names_the_machine_too(tiny, machines):
    def fail(name, *_):
        if name == "forward":
            raise MemoryError("no room")

    with hybridload.load(tiny().folder, **OPTIONS) as model:
        machines[0].before_call = fail
        with pytest.raises(UnavailableError, match="On attic: MemoryError: no room"):
            model.generate([5], **GREEDY)


def test_a_server_answers_503_meanwhile(tiny, machines):
    with hybridload.load(tiny().folder, **OPTIONS) as model, serving(model) as endpoint:

        def ask():
            return endpoint.client.chat.completions.create(model="tiny", messages=user("hello"), max_tokens=4)

        machines[0].switch_off()
        with pytest.raises(openai.InternalServerError, match="attic is lost") as refusal:
            ask()
        assert refusal.value.status_code == 503
        machines[0].switch_on()
        assert ask().usage.completion_tokens
