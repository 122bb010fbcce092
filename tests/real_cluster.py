"""Real Ray nodes, set up as the manual says. They need network namespaces, so `make test-cluster` runs this."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT
from support.drafting import GREEDY, fix_draft_length
from support.mtp import with_mtp
from support.rewriting import edited_safetensors
from support.serving import PATIENCE, serve_command, user

import hybridload
from hybridload.cluster.machine import AFTER_FORK
from hybridload.errors import MachineLostError, SourceNotFoundError, UnavailableError, ValidationError

sys.path.insert(0, str(ROOT))
from benchmarks.ray_nodes import HEAD, OTHER, two_nodes

ATTIC, DESK = f"attic ({OTHER})", f"desk ({HEAD})"
OPTIONS = {"threads": 1, "device": "cpu"}
DEEP = {"num_hidden_layers": 4, "max_position_embeddings": 2048}


@pytest.fixture(scope="module")
def attic():
    with two_nodes() as other:
        yield other


@pytest.fixture
def on_both(attic, tmp_path):
    """Gives each machine a copy of a folder, at the same path."""

    def copy(folder):
        shutil.copytree(folder, attic.home / tmp_path.name)
        return shutil.copytree(folder, Path.home() / tmp_path.name)

    return copy


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(5, 300, count).tolist()


def test_a_batch_has_the_tokens_of_one_machine_and_reuses_its_prefixes(tiny, on_both):
    path, prompts = on_both(tiny("qwen3_5", **DEEP).folder), [tokens(1300), *(tokens(20, seed) for seed in range(1, 5))]
    with hybridload.load(path, **OPTIONS) as alone, hybridload.load(path, cluster=f"{HEAD}:6379", **OPTIONS) as split:
        assert [each.machine for each in split.plan.stages] == [ATTIC, DESK]
        np.testing.assert_array_equal(split.logits(prompts[1]), alone.logits(prompts[1]))
        for _ in range(2):
            ours, theirs = (each.generate_many(prompts, **GREEDY) for each in (split, alone))
            assert [each.token_ids for each in ours] == [each.token_ids for each in theirs]
            prompts = [[*prompt, *reply.token_ids, 5] for prompt, reply in zip(prompts, ours)]
        assert ours[0].stats.cached_tokens >= 1300


def test_drafts_change_no_token(tiny, on_both, tmp_path, monkeypatch):
    path = on_both(with_mtp(tiny, "qwen3_5", tmp_path / "model"))
    fix_draft_length(monkeypatch, 3)
    with (
        hybridload.load(path, draft="none", **OPTIONS) as alone,
        hybridload.load(path, cluster="auto", draft="mtp", **OPTIONS) as split,
    ):
        reply = split.generate(tokens(20), **GREEDY)
        assert reply.token_ids == alone.generate(tokens(20), **GREEDY).token_ids
    assert reply.stats.drafted_tokens


def test_inspect_chat_and_serve_take_the_flag(tiny, on_both, cli):
    path, flags = on_both(tiny("qwen3_moe", **DEEP).folder), ["--cluster=auto", "--ram=1G", "--device=cpu"]
    plan = json.loads(cli("inspect", path, "--json", *flags).stdout)["plan"]
    assert [(each["machine"], each["layers"]) for each in plan["stages"]] == [(ATTIC, [0, 1]), (DESK, [2, 3])]
    chat = cli("chat", path, "-n", 8, "--temperature=0", "--threads=1", *flags, input="hello\n")
    assert chat.returncode == 0, chat.stderr
    with serve_command(path, *flags) as endpoint:
        reply = endpoint.client.chat.completions.create(
            model=path.name, messages=user("hello"), max_tokens=8, temperature=0
        )
    with hybridload.load(path, **OPTIONS) as alone:
        expected = alone.chat(user("hello"), max_new_tokens=8, temperature=0).text
    assert (reply.choices[0].message.content, chat.stdout.strip()) == (expected, expected.strip())


@pytest.mark.parametrize("secret", [{"RAY_AUTH_TOKEN": 64 * "0"}, {"RAY_AUTH_MODE": "disabled"}], ids=["wrong", "none"])
def test_the_token_is_needed(tiny, attic, cli, secret):
    result = cli("chat", tiny().folder, "--cluster=auto", input="hello\n", env=os.environ | secret)
    assert result.returncode == 1
    assert "does not accept this process" in result.stderr


def test_a_missing_or_different_copy_is_refused(tiny, attic, on_both):
    path = on_both(tiny().folder)
    with edited_safetensors(attic.home / path.name) as weights:
        weights["model.layers.0.mlp.up_proj.weight"][3, 3] += 1
    with pytest.raises(ValidationError, match=r"(?s)copy on attic.*blk\.0\.ffn_up\.weight"):
        hybridload.load(path, cluster="auto", **OPTIONS)
    shutil.rmtree(attic.home / path.name)
    with pytest.raises(SourceNotFoundError, match=r"On attic .*: There is no"):
        hybridload.load(path, cluster="auto", **OPTIONS)


def test_another_version_is_refused(tiny, attic, tmp_path):
    module = ROOT / "hybridload/errors.py"
    (changed := tmp_path / "errors.py").write_text(f"{module.read_text()}\n# changed\n")
    attic.run(f"mount --bind {changed} {module}")
    try:
        with pytest.raises(UnavailableError, match=r"attic .* has another version of hybridload"):
            hybridload.load(tiny().folder, cluster="auto", **OPTIONS)
    finally:
        attic.run(f"umount {module}")


def test_a_checkout_in_the_working_folder_does_not_hide_the_installed_package(tiny, attic, cli):
    """As after `pip install .` in a folder that both machines have."""
    (attic.home / "checkout/hybridload").mkdir(parents=True)
    (attic.home / "checkout/hybridload/__init__.py").touch()
    (folder := Path.home() / "checkout").mkdir()
    result = cli("inspect", tiny().folder, "--cluster=auto", "--device=cpu", cwd=folder)
    assert f"{ATTIC} runs layers" in result.stdout


def kill_actors(machine):
    import ray

    for actor in ray._private.state.actors(actor_state_name="ALIVE").values():
        machine.run(f"kill -9 {actor['Pid']}")


def plug_in(machine):
    """Returns once Ray's connections have caught up, whose retries have by now become rare."""
    import ray

    machine.set_cable(plugged=True)
    ray.get(ray.remote(resources={f"node:{OTHER}": 0.01})(lambda: None).remote(), timeout=PATIENCE)


SILENT = "It has not answered for 5 seconds"
LOSSES = {
    "process": (kill_actors, "Ray reports its process as gone", None),
    "cable": (lambda machine: machine.set_cable(plugged=False), SILENT, plug_in),
    "power": (lambda machine: machine.switch_off(), SILENT, lambda machine: machine.switch_on()),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_machine_is_named_and_the_model_works_when_it_is_back(tiny, attic, on_both, loss):
    lose, reason, bring_back = LOSSES[loss]
    folder = on_both(tiny("qwen3_5", **DEEP).folder)
    with hybridload.load(folder, cluster="auto", **OPTIONS) as model:
        expected = model.generate(tokens(20), **GREEDY).token_ids
        streams = [iter(model.stream(tokens(20, seed), max_new_tokens=2000, ignore_eos=True)) for seed in range(2)]
        for stream in streams:
            next(stream)
        lose(attic)
        for stream in streams:
            with pytest.raises(MachineLostError, match=re.escape(f"The machine {ATTIC} is lost. {reason}")):
                list(stream)
        if bring_back:
            with pytest.raises(MachineLostError, match="attic"):
                model.generate(tokens(20), **GREEDY)
            bring_back(attic)
        assert model.generate(tokens(20), **GREEDY).token_ids == expected
    with hybridload.load(folder, cluster="auto", **OPTIONS) as model:  # Ray may still list its old node
        assert len(model.plan.machines) == 2


def test_a_program_may_end_in_the_middle_of_replies(tiny, on_both, python):
    program = """if True:
        import sys, hybridload
        model = hybridload.load(sys.argv[1], cluster="auto", threads=1, device="cpu")
        streams = [iter(model.stream([first], max_new_tokens=2000, ignore_eos=True)) for first in (5, 6)]
        [next(each) for each in streams]
    """
    result = python("-c", program, on_both(tiny(**DEEP).folder))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_child_of_fork_is_refused_and_leaves_its_parent_working(tiny, on_both, python):
    program = """if True:
        import os, sys, hybridload
        load = lambda: hybridload.load(sys.argv[1], cluster="auto", threads=1, device="cpu")
        model = load()
        if not os.fork():
            for use in (lambda: model.generate([5], max_new_tokens=2), load):
                try:
                    use()
                except hybridload.HybridLoadError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        print(len(model.generate([5], max_new_tokens=2, ignore_eos=True).token_ids))
    """
    result = python("-c", program, on_both(tiny().folder))
    assert result.stdout.splitlines() == [AFTER_FORK, AFTER_FORK, "2"], result.stderr


def test_an_address_without_a_cluster_is_refused(tiny, attic, cli):
    result = cli("inspect", tiny().folder, f"--cluster={HEAD}:6400")
    assert result.returncode == 1
    assert "leads to no Ray cluster" in result.stdout
