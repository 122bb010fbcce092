"""The layers are divided by the machines' memory, each machine reads its own from the same files, or is refused."""

import json
import shutil
import sys

import pytest
from click.testing import CliRunner
from support.adapters import adapted
from support.machines import FakeMachine
from support.mock_hub import serving_hub
from support.rewriting import edited_safetensors
from support.streaming import WIDE
from support.tiny import TOKEN_IDS, assert_close, edit_json

import hybridload
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.scan import scan
from hybridload.cli import inspect
from hybridload.cli.flags import with_disk_cache
from hybridload.cli.model_choices import from_argument
from hybridload.cli.model_listings import Flags, listings_of
from hybridload.cluster import same_weights
from hybridload.errors import BudgetError, OptionError, SourceNotFoundError, UnavailableError, ValidationError
from hybridload.loading import machine_worker
from hybridload.loading.forecast import USUAL_BANDWIDTHS, Forecaster
from hybridload.options import LoadOptions
from hybridload.planning.budgets import FREE_SHARE, GpuMemory
from hybridload.planning.machine_shares import Hardware

OPTIONS = {"threads": 1, "device": "cpu", "cluster": "auto"}
GIB = 2**30


@pytest.fixture
def plan_on(tiny):
    """Plans 12 layers on described machines."""
    assembly = scan(tiny("qwen3_moe", num_hidden_layers=12, **WIDE).folder, LoadOptions())

    def plan(*machines, **options):
        hardware = [Hardware(name=f"pc{number}", **each) for number, each in enumerate(machines)]
        forecaster = Forecaster(
            LoadOptions(cluster="auto", context=256, **options), USUAL_BANDWIDTHS, machines=hardware
        )
        return forecaster.forecast(assembly).plan

    return plan


def counts(plan):
    return [len(plan.layers_of(name)) for name in plan.machines]


def test_layers_go_by_each_machines_ram(plan_on):
    plan = plan_on({"free_ram": 8 * GIB}, {"free_ram": 24 * GIB}, {"free_ram": 16 * GIB})
    assert counts(plan) == [2, 6, 4]
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(12))
    assert plan.ram.experts == 12 * 8 * 3 * 64 * 256 * 2  # layers, experts, matrices, their values in BF16


def test_a_gpu_draws_layers_to_its_machine(plan_on):
    plan = plan_on({"free_ram": 8 * GIB, "gpus": (GpuMemory("cuda:0", GIB),)}, {"free_ram": 8 * GIB})
    assert counts(plan) == [11, 1]
    assert (plan.gpu_layers, plan.gpu) == (11, plan.machines["pc0"].gpu)


def test_layers_leave_a_machine_that_would_stream_them(plan_on):
    """What a machine needs whatever its layers outweighs them here, so shares in proportion would not do."""
    even = plan_on({"free_ram": GIB}, {"free_ram": GIB}, parallel=1, conversations=1).machines["pc0"].ram
    free = [int(size / FREE_SHARE) for size in (even.total - even.experts // 2, even.total + 2 * even.experts)]
    runtime = 128 * 2**20  # which a process has taken already
    plan = plan_on(*({"free_ram": size - int(runtime / FREE_SHARE)} for size in free), parallel=1, conversations=1)
    assert counts(plan)[0] < 6
    assert not plan.disk.experts


def test_a_machine_without_room_is_named(plan_on):
    with pytest.raises(BudgetError, match="On pc0, for 1 of 12 layers: This model needs at least"):
        plan_on({"free_ram": 0}, {"free_ram": 8 * GIB})


def test_the_machine_with_the_least_room_sets_the_limits(tiny, machines, monkeypatch):
    plan_stages = machine_worker.plan_stages

    def with_less(parts, options, *arguments, **keywords):
        return plan_stages(parts, LoadOptions(threads=1, context=300, conversations=2), *arguments, **keywords)

    monkeypatch.setattr(machine_worker, "plan_stages", with_less)
    folder = tiny(max_position_embeddings=2048).folder
    with hybridload.load(folder, **OPTIONS) as model, hybridload.load(folder, threads=1, device="cpu") as alone:
        assert (model.plan.context, model.plan.sequences, model.plan.machines["desk"].context) == (300, 2, 2048)
        assert (model.logits(range(290)) == alone.logits(range(290))).all()


@pytest.mark.parametrize("quant", [None, "Q8_0"])
def test_each_machine_reads_only_its_own_layers(tiny, machines, monkeypatch, quant):
    read, view = set(), Parts.view

    def watched(parts, name, item=0):
        if parts.share:
            read.add((parts.share, parts.table.parts[name].layer))
        return view(parts, name, item)

    monkeypatch.setattr(Parts, "view", watched)
    with hybridload.load(tiny("qwen3_moe", num_hidden_layers=4).folder, quant=quant, ram="1G", **OPTIONS) as model:
        attic, desk = (plan.weights for plan in model.plan.machines.values())
        quantized = {name for name, _ in machines[0].worker._stage._pipeline.stages[0]._weights.parts.replaced}
    assert {name.split(".")[1] for name in attic} == {"0", "1"}
    assert {"token_embd.weight", "output.weight"} <= desk.keys() and not attic.keys() & desk.keys()
    assert quantized <= attic.keys() and bool(quantized) == bool(quant)
    assert {layer for share, layer in read if share == range(2)} <= {0, 1, *[None] * bool(quant)}
    assert {layer for share, layer in read if share == range(2, 4)} <= {2, 3, None}


def test_inspect_shows_each_machines_plan(tiny, machines):
    arguments = [
        str(tiny("qwen3_moe", num_hidden_layers=4).folder),
        "--cluster=auto",
        "--ram=1G",
        "--threads=1",
        "--device=cpu",
    ]
    text = CliRunner().invoke(inspect.command, arguments).output
    assert "attic runs layers 0 to 1 on cpu, 1 threads" in text and "desk runs layers 2 to 3" in text
    plan = json.loads(CliRunner().invoke(inspect.command, [*arguments, "--json"]).output)["plan"]
    assert [(each["machine"], each["layers"]) for each in plan["stages"]] == [("attic", [0, 1]), ("desk", [2, 3])]
    assert machines[0].worker is None
    with hybridload.load(arguments[0], ram="1G", **OPTIONS) as model:
        assert json.loads(json.dumps(model.plan.as_dict()))["stages"] == plan["stages"]


def other_weights(copy):
    with edited_safetensors(copy) as weights:
        weights["model.layers.0.self_attn.q_proj.weight"][7, 7] += 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (other_weights, "weights differ from this machine's in blk.0.attn_q.weight"),
        (
            lambda copy: edit_json(copy / "config.json", rms_norm_eps=0.1),
            "config differs from this machine's in epsilon",
        ),
    ],
)
def test_another_copy_is_refused(tiny, machines, tmp_path, change, problem):
    machines[0].files = {str(tiny().folder): tiny().copy(tmp_path / "copy")}
    hybridload.load(tiny().folder, **OPTIONS).close()
    change(tmp_path / "copy")
    with pytest.raises(ValidationError, match=f"copy on attic cannot be loaded:\n.*{problem}"):
        hybridload.load(tiny().folder, **OPTIONS)
    assert machines[0].worker is None


def test_so_is_another_adapter(tiny, machines, tmp_path):
    adapter = adapted(tiny(), tmp_path / "adapter", target_modules=["q_proj"]).folder
    machines[0].files = {str(adapter): shutil.copytree(adapter, tmp_path / "copy")}
    edit_json(tmp_path / "copy/adapter_config.json", lora_alpha=7)
    with pytest.raises(ValidationError, match=r"blk.0.attn_q.weight"):
        hybridload.load(tiny().folder, lora=adapter, **OPTIONS)


def test_a_hole_in_a_large_matrix_shows(tiny, machines, tmp_path, monkeypatch):
    for name, size in (("_WHOLE", 0), ("_SAMPLE", 16), ("_EVERY", 1024)):
        monkeypatch.setattr(same_weights, name, size)
    machines[0].files = {str(tiny().folder): tiny().copy(tmp_path / "copy")}
    with edited_safetensors(tmp_path / "copy") as weights:
        weights["model.layers.0.self_attn.q_proj.weight"][-8:] = 0
    with pytest.raises(ValidationError, match=r"blk.0.attn_q.weight"):
        hybridload.load(tiny().folder, **OPTIONS)


def test_a_missing_copy_is_named(tiny, machines, tmp_path):
    machines[0].files = {str(tiny().folder): tmp_path / "absent"}
    with pytest.raises(SourceNotFoundError, match=r"On attic: There is no .*absent. Each machine needs a copy"):
        hybridload.load(tiny().folder, **OPTIONS)


def test_a_hub_id_is_resolved_by_each_machine(tiny, machines, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        shutil.copy(tiny().gguf, hub.repo)
        with hybridload.load("org/repo", quant="F32", **OPTIONS) as model:
            assert machines[0].worker._assignment.places == {"org/repo": ["org/repo"]}
            assert_close(model.logits(TOKEN_IDS), tiny().logits())


def test_a_path_is_also_looked_for_under_the_other_machines_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    places = machine_worker.places_of("model:Q8_0", LoadOptions(lora="org/adapter"))
    assert places == {"model:Q8_0": [f"{tmp_path}/model:Q8_0", "~/model:Q8_0"], "org/adapter": ["org/adapter"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "local"}, "should be 'auto' or the address of Ray's head"),
        ({"cluster": "ray://desk:10001"}, "should be 'auto' or the address of Ray's head"),
        ({"cache_dir": "cache"}, "Leave out `cache_dir`"),
        ({"backend": "llama.cpp"}, "cannot honour cluster"),
    ],
)
def test_options_that_cannot_work_there_are_refused(tiny, machines, options, message):
    with pytest.raises(OptionError, match=message):
        hybridload.load(tiny().folder, **OPTIONS | options)


def test_so_are_uses_that_cannot(tiny, tiny_encoder, machines):
    with pytest.raises(OptionError, match="only one machine can do"):
        hybridload.load(tiny_encoder("bert").folder, **OPTIONS)
    with pytest.raises(OptionError, match="cannot honour cluster"):
        hybridload.load_transformers(tiny().folder, **OPTIONS)
    with pytest.raises(OptionError, match="A server on a cluster has one model"):
        listings_of([from_argument(str(tiny().folder), name) for name in "ab"], Flags(OPTIONS, {}, {}))
    machines += [FakeMachine("cellar"), FakeMachine("shed")]
    with pytest.raises(OptionError, match="each machine needs one"):
        hybridload.load(tiny().folder, **OPTIONS)
    assert not any(each.worker for each in machines)


def test_chat_and_serve_keep_no_cache_on_disk_there():
    assert not with_disk_cache({"cluster": "auto"}).has_disk_cache


def test_without_ray_the_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UnavailableError, match=r"pip install \"\.\[ray\]\""):
        hybridload.load(tiny().folder, **OPTIONS)
