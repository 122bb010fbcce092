"""The plan, for the shapes of Granite 3.1 1B-A400M and some variants. It needs no weights, so the tests make none."""

import re
from dataclasses import astuple, replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hybridload
from hybridload import system
from hybridload.architecture.decoder import record_decoder
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.backends.kv_cache import Capacity, StateLayout
from hybridload.blocks.attention import Attention
from hybridload.blocks.feed_forward import Experts, FeedForward
from hybridload.blocks.recurrent import DeltaNet
from hybridload.errors import BudgetError
from hybridload.formats.stored import MappedFile
from hybridload.loading.load import open_to_run
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import plan_for, plan_with_gpus
from hybridload.planning.budgets import GpuMemory, PlanRequest
from hybridload.planning.footprint import WeightSizes
from hybridload.program.settings import Router
from hybridload.schema.rope import Rope
from hybridload.schema.rows import Naming
from hybridload.schema.states import KvState
from hybridload.utils import parse_size

MIB, GIB = 2**20, 2**30
FULL, EXPERTS = Attention(16, 8, 64, 1 / 64, Rope((1.0,) * 32)), Experts(32, FeedForward(512), Router(8, True))
# Three of four layers have this kind of attention.
KINDS = {"full": FULL, "window": replace(FULL, window=1024), "linear": DeltaNet(16, 128, 32, 128, 4)}
EXPERT, KV_PER_TOKEN = 3 * 512 * 1024 * 2, 24 * 2 * 8 * 64 * 2
WEIGHTS = WeightSizes((6 * MIB,) * 24, 0, 96 * MIB, 768 * EXPERT, EXPERT, 768, 24 * 8 * EXPERT)


@cache
def model(kind, aux_layers):
    layers = [Layer.of(attention, EXPERTS) for attention in (KINDS[kind],) * 3 + (FULL,)]
    spec = Spec(49155, 1024, 131072, 1e-6, True, tuple(layers) * 6)
    return spec, record_decoder(spec, build_table(spec, Naming()), aux_layers)


def plan(kind="full", *, weights=WEIGHTS, free_vram=(), aux_layers=(), **options):
    """`free_vram` has the bytes of each GPU."""
    spec, program = model(kind, aux_layers)
    gpus = [GpuMemory(f"cuda:{index}", free) for index, free in enumerate(free_vram)]
    options = LoadOptions(**options)
    request = PlanRequest(spec=spec, program=program, weights=weights, gpu_weights=weights, threads=2, options=options)
    return plan_with_gpus(request, gpus)


def on_gpu(vram, kind="full", ram=16 * GIB, **options):
    """A list in `vram` stands for several GPUs."""
    return plan(kind, ram=ram, vram=vram, free_vram=[24 * GIB] * (len(vram) if type(vram) is list else 1), **options)


def test_a_model_that_fits_stays_mapped_with_its_whole_context():
    roomy = plan(ram=16 * GIB)
    assert (roomy.context, roomy.ram.kv_cache, roomy.advice) == (131072, 131072 * KV_PER_TOKEN, [])
    assert (roomy.ram.dense, roomy.ram.experts, roomy.disk.total, roomy.gpu.total) == (240 * MIB, 768 * EXPERT, 0, 0)


def test_an_agents_context_comes_before_the_experts_and_a_longer_one_after_them():
    streamed, resident = plan(ram=3 * GIB), plan(ram=5 * GIB)
    assert (streamed.context, streamed.kv_tokens) == (32768, 32768)
    assert streamed.disk.experts > 0 == resident.disk.experts
    assert 32768 < resident.context < 131072
    shared = on_gpu(2 * GIB)
    assert (shared.gpu_layers, shared.context) == (24, 32768)
    assert on_gpu(16 * GIB).context == 131072


def test_the_advice_on_a_short_context_is_right():
    short = plan(ram=1500 * MIB)
    (longer,) = re.findall(rf"context to {short.context:,} tokens.* kv_type='Q8_0' would give ([\d,]+)", str(short))
    assert plan(ram=1500 * MIB, kv_type="Q8_0").context == int(longer.replace(",", "")) > short.context


def test_the_advice_on_layers_that_the_context_keeps_off_the_gpu_is_right():
    advice = r"runs (\d+) of 24 layers, and would run (\d+) with kv_type='Q8_0', or none with context=(\d+)"
    now, quantized, context = map(int, re.search(advice, str(on_gpu(GIB))).groups())
    changes = ({}, {"kv_type": "Q8_0"}, {"context": context})
    assert [24 - on_gpu(GIB, **each).gpu_layers for each in changes] == [now, quantized, 0]


@pytest.mark.parametrize("ram", [450 * MIB, 600 * MIB, GIB, 2 * GIB])
def test_experts_that_do_not_fit_go_to_disk(ram):
    short = plan(ram=ram)
    assert 0.99 * ram < short.ram.total <= ram
    assert short.ram.dense == 240 * MIB
    assert short.ram.experts + short.disk.experts == WEIGHTS.experts
    assert short.ram.experts >= min(short.ram.kv_cache, WEIGHTS.experts_per_token) or short.context <= 2048


def test_a_refusal_says_what_would_fit_and_is_right(monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 2 * GIB)
    with pytest.raises(BudgetError, match=r"6\.0 GiB for a context of 131,072 tokens.*free memory") as refusal:
        plan(context=131072)
    context, ram = re.search(r"context=([\d,]+) would fit; so would ram='(\w+)'", str(refusal.value)).groups()
    fitting = int(context.replace(",", ""))
    assert plan(context=fitting).context == refusal.value.context
    assert plan(context=131072, ram=ram).context == 131072
    for request in ({"context": fitting + 1}, {"context": 131072, "ram": parse_size(ram, "ram") - MIB}):
        with pytest.raises(BudgetError):
            plan(**request)


def test_copies_that_loading_has_made_are_not_counted_twice(monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: GIB)
    copied = replace(WEIGHTS, can_stream=False, loaded=WEIGHTS.experts)
    assert plan(weights=copied).ram.experts == WEIGHTS.experts


def test_layers_that_a_gpu_has_no_room_for_go_to_the_device_before_it():
    split = on_gpu(GIB)
    assert 0 < split.gpu_layers < 24
    assert 0.97 * GIB < split.gpu.total <= GIB
    assert split.gpu.dense + split.ram.dense == 240 * MIB
    assert split.ram.copies >= 96 * MIB  # the tied head is the host's embedding too
    stages = plan(ram=16 * GIB, free_vram=[600 * MIB, GIB]).stages
    assert [stage.device for stage in stages if stage.layers] == ["cpu", "cuda:0", "cuda:1"]
    assert [layer for stage in stages for layer in stage.layers] == list(range(24))


@pytest.mark.parametrize("free_vram", [[2 * GIB], [GIB, 1200 * MIB]], ids=len)
def test_vram_adds_to_ram(free_vram):
    """2.25 GiB of experts fit in neither."""
    roomy, short, streamed = (plan(ram=ram * MIB, free_vram=free_vram, context=4096) for ram in (4000, 1900, 1300))
    assert roomy.ram.copies == 96 * MIB + roomy.gpu.experts  # so nothing needs to be copied back
    assert (short.disk.total, short.gpu.experts + short.ram.experts) == (0, WEIGHTS.experts)
    assert short.stages[0].cache_slots + sum(stage.gpu.exclusive for stage in short.stages[1:]) == 768
    assert all(0 < stage.gpu.exclusive < stage.gpu.lasting_slots for stage in short.stages[1:])
    assert 0 < streamed.disk.experts < WEIGHTS.experts - streamed.stages[0].cache_slots * EXPERT


def test_a_gpu_that_keeps_all_experts_leaves_none_to_ram():
    resident = on_gpu(16 * GIB, ram=600 * MIB)
    assert (resident.gpu.experts, resident.ram.experts, resident.disk.total) == (WEIGHTS.experts, 0, 0)


def test_a_longer_context_pushes_no_expert_to_disk():
    large = replace(WEIGHTS, experts=8 * WEIGHTS.experts, largest_expert=8 * EXPERT)
    roomy, short = (on_gpu(10 * GIB, "linear", ram * GIB, weights=large, conversations=1) for ram in (24, 8))
    assert roomy.context > short.context == 32768
    assert roomy.disk.total == 0 < short.disk.total


def test_a_long_prompt_takes_ram_from_copies_or_from_a_cache_but_sends_no_model_to_disk():
    large = replace(WEIGHTS, experts=8 * WEIGHTS.experts, largest_expert=8 * EXPERT)
    plans = [on_gpu(8 * GIB, ram=ram * MIB, weights=large, context=32768) for ram in range(12000, 20000, 100)]
    streaming = [each.prefill_tokens for each in plans if each.disk.experts]
    fitting = [each.prefill_tokens for each in plans[len(streaming) :] if not each.disk.experts]
    assert set(streaming) == {32768}
    assert (len(streaming) + len(fitting), fitting) == (len(plans), sorted(fitting))
    assert fitting[0] < fitting[10] == 32768


def test_the_advice_on_a_gpu_without_room_for_a_layers_experts_is_right():
    tight, quantized = (on_gpu(1900 * MIB, kv_type=kv_type) for kv_type in ("F16", "Q8_0"))
    assert tight.stages[1].gpu.lasting_slots < 32 <= quantized.stages[1].gpu.lasting_slots
    assert re.search("experts do not fit on the GPU.*kv_type='Q8_0' would make room", str(tight))
    assert quantized.advice == []


def test_decoding_has_the_room_that_a_prompt_borrows():
    short = on_gpu(1500 * MIB, context=4096)
    assert short.chunk == 2048
    assert short.stages[1].gpu.scratch > 200 * MIB > 10 * short.gpu.scratch
    roomy = on_gpu(16 * GIB)
    assert roomy.gpu.scratch >= roomy.stages[1].gpu.scratch  # no expert has to make way
    assert on_gpu(560 * MIB, context=4096).chunk == 512


def test_hidden_states_for_a_draft_do_not_shorten_the_chunk():
    assert on_gpu(4 * GIB, aux_layers=(2, 12, 21)).chunk == 2048


def test_a_tiny_budget_for_a_gpu_is_refused():
    with pytest.raises(BudgetError, match=r"vram=50\.0 MiB allows.*vram='(\d+)M'") as refusal:
        on_gpu(50 * MIB)
    assert on_gpu(refusal.value.needed).gpu_layers == 1
    with pytest.raises(BudgetError, match=r"free memory, less a margin, is only 50\.0 MiB.*close other programs"):
        plan(ram=16 * GIB, vram=GIB, free_vram=[50 * MIB])


@pytest.mark.parametrize("vram", [None, "1G", "8G"])
def test_a_real_card_keeps_a_margin(tiny, vram):
    """Its KV cache could take all of the card."""
    parts = open_to_run(tiny(max_position_embeddings=2**17).folder, LoadOptions())[1]
    card = MagicMock(margin=512 * MIB, native=SimpleNamespace(memory=lambda: (GIB, 2 * GIB)))
    card.name = "cuda:0"
    options = LoadOptions(vram=vram, parallel=256)
    assert 500 * MIB < plan_for(parts, record_decoder(parts.spec, parts.table), options, [card]).gpu.total <= 512 * MIB


@pytest.mark.parametrize("free_vram", [(), (24 * GIB,)])
def test_further_conversations_take_spare_memory(free_vram):
    roomy = plan(ram=16 * GIB, context=4096, free_vram=free_vram)
    assert (roomy.parallel, roomy.sequences, roomy.kv_tokens) == (8, 16, 8 * 4096)
    assert roomy.ram.kv_cache + roomy.gpu.kv_cache == roomy.kv_tokens * KV_PER_TOKEN
    four = plan(ram=16 * GIB, conversations=4, free_vram=free_vram)
    assert (four.sequences, four.kv_tokens // four.context) == (4, 4)


def test_only_conversations_that_were_asked_for_get_whole_contexts_from_the_experts():
    short, asked = (plan(ram=2 * GIB, context=2048, parallel=count) for count in (None, 8))
    assert [(each.parallel, each.kv_tokens) for each in (short, asked)] == [(8, 2048), (8, 8 * 2048)]


def test_a_short_context_takes_the_whole_kv_cache_before_other_conversations_do():
    short = plan(ram=1550 * MIB, conversations=3)
    assert short.context == short.kv_tokens < 32768


def test_a_side_request_need_not_evict_a_recurrent_state():
    for short in (plan("linear", ram=2 * GIB), on_gpu(2 * GIB, "linear")):
        assert (short.context, short.sequences) == (32768, 2)
    assert on_gpu(GIB, "linear", conversations=3).sequences == 3  # that comes before layers


def layers_by_gpu(each):
    return {stage.device: len(stage.layers) for stage in each.stages[1:]}


def expert_shares(each):
    return [stage.gpu.slots / stage.gpu.experts for stage in each.stages[1:]]


def test_gpus_take_layers_by_their_memory_and_keep_like_shares_of_the_experts():
    unequal = on_gpu([1800 * MIB, 700 * MIB], context=4096)
    assert (unequal.device, layers_by_gpu(unequal)) == ("cuda:0,1", {"cuda:0": 18, "cuda:1": 6})
    first, second = expert_shares(unequal)
    assert 0.5 < first < 1
    assert first == pytest.approx(second, abs=0.1)
    assert unequal.gpu.total == sum(stage.memory.total for stage in unequal.stages[1:]) > 2490 * MIB
    assert re.search(r"^cuda:0 .* 1\.8 GiB  18 layers\ncuda:1 .* MiB  6 layers\nRAM", str(unequal), re.MULTILINE)


def test_named_gpus_are_all_used_and_one_size_stands_for_each():
    named = plan(ram=16 * GIB, device="cuda:0,1", vram="8G", free_vram=[24 * GIB] * 2)
    assert layers_by_gpu(named) == {"cuda:0": 12, "cuda:1": 12}


@pytest.mark.parametrize(("vram", "used", "spare"), [((12, 16), 0, 1), ((8, 16), 1, 0), ((1, 1, 16), 2, "0,1")])
def test_a_model_that_fits_on_one_gpu_stays_on_the_first_such(vram, used, spare):
    alone = on_gpu([size * GIB for size in vram])
    assert (layers_by_gpu(alone), alone.left_out) == ({f"cuda:{used}": 24}, [])
    assert f"The model fits without cuda:{spare}. device='cuda:0,1" in str(alone)


def test_a_gpu_that_grows_to_hold_the_whole_model_does_not_shorten_the_context():
    less, more = (on_gpu([size * GIB, 3 * GIB]) for size in (3, 5))
    assert on_gpu(5 * GIB).context < less.context <= more.context
    assert on_gpu([5 * GIB, 3 * GIB], context=32768).device == "cuda:0"


@pytest.mark.parametrize(
    ("vram", "used", "small"), [((2000, 50), "cuda:0", 1), ((50, 2000), "cuda:1", 0), ((1500, 50, 1500), "cuda:0,2", 1)]
)
def test_a_gpu_that_is_too_small_is_left_out_unless_it_was_named(vram, used, small):
    vram = [size * MIB for size in vram]
    assert f"Too little memory is free on cuda:{small} to help, so the model runs on {used}." in str(on_gpu(vram))
    device = "cuda:0,1,2"[: 4 + 2 * len(vram)]
    with pytest.raises(BudgetError, match=rf"of VRAM on cuda:{small}.* vram=50\.0 MiB allows") as refusal:
        on_gpu(vram, device=device)
    vram[small] = refusal.value.needed
    assert layers_by_gpu(on_gpu(vram, device=device))[f"cuda:{small}"] == 1


def test_two_gpus_hold_a_model_that_ram_and_one_of_them_cannot():
    dense = {"weights": replace(WEIGHTS, dense_by_layer=(200 * MIB,) * 24), "ram": GIB, "context": 1024}
    with pytest.raises(BudgetError, match="of RAM"):
        on_gpu(3 * GIB, **dense)
    assert on_gpu([3 * GIB] * 2, **dense).gpu_layers == 24
    with pytest.raises(BudgetError, match="of RAM"):
        on_gpu([50 * MIB, 3 * GIB], **dense)


def _megabytes(least, most):
    return st.integers(least, most).map(MIB.__mul__)


WISHES = st.fixed_dictionaries(
    {
        "context": st.sampled_from([None, None, 1000, 20000]),
        "parallel": st.sampled_from([None, None, 1, 4]),
        "conversations": st.sampled_from([None, None, 1, 3]),
    }
)
MACHINES = st.tuples(_megabytes(400, 9000), st.just(0) | _megabytes(150, 9000))
GPUS = st.lists(st.tuples(_megabytes(150, 3000), _megabytes(0, 400)), min_size=2, max_size=3)  # VRAM, and more of it
quickly = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def plan_if_any(kind, ram, vram, wishes):
    try:
        return on_gpu(vram, kind, ram, **wishes) if vram else plan(kind, ram=ram, **wishes)
    except BudgetError:
        return None


def first_needs(each, wishes):
    asked = max(wishes["parallel"] or 1, wishes["conversations"] or 1)
    return min(each.context, 32768), min(each.capacity.sequences, asked), each.gpu_layers, each.chunk


@quickly
@given(st.sampled_from(list(KINDS)), MACHINES, _megabytes(0, 600), _megabytes(0, 600), WISHES)
def test_more_memory_never_gives_a_worse_plan(kind, machine, more_ram, more_vram, wishes):
    ram, vram = machine
    less = plan_if_any(kind, ram, vram, wishes)
    more = plan_if_any(kind, ram + more_ram, vram and vram + more_vram, wishes)
    if not less:
        return
    assert less.ram.total <= ram
    assert less.gpu.total <= vram
    assert less.context <= less.kv_tokens
    assert sum(tier.dense + tier.experts for tier in (less.gpu, less.ram, less.disk)) == WEIGHTS.dense + WEIGHTS.experts
    assert min(min(astuple(tier)) for tier in (less.gpu, less.ram, less.disk)) >= 0
    assert first_needs(more, wishes) >= first_needs(less, wishes)
    if first_needs(more, wishes) == first_needs(less, wishes):
        assert more.context >= less.context
        assert more.kv_tokens >= less.kv_tokens
        assert more.sequences >= less.sequences
        if more.capacity == less.capacity:
            assert more.disk.experts <= less.disk.experts
            assert more.gpu.experts >= less.gpu.experts


@quickly
@given(st.sampled_from(list(KINDS)), GPUS, WISHES)
def test_more_memory_on_several_gpus_never_gives_a_worse_plan(kind, gpus, wishes):
    wishes = wishes | {"device": "cuda:0,1,2"[: 4 + 2 * len(gpus)]}
    if not (less := plan_if_any(kind, 16 * GIB, [vram for vram, _ in gpus], wishes)):
        return
    more = plan_if_any(kind, 16 * GIB, [*map(sum, gpus)], wishes)
    assert all(stage.memory.total <= vram for stage, (vram, _) in zip(less.stages[1:], gpus, strict=True))
    assert [layer for stage in less.stages for layer in stage.layers] == list(range(24))
    assert first_needs(more, wishes) >= first_needs(less, wishes)
    if first_needs(more, wishes) == first_needs(less, wishes):
        assert more.context >= less.context
        assert more.kv_tokens >= less.kv_tokens
        assert more.sequences >= less.sequences
        if more.capacity == less.capacity:
            assert more.gpu.experts >= less.gpu.experts - len(gpus) * EXPERT  # each pool has whole slots


@settings(quickly, max_examples=25)  # each makes up to eight plans
@given(st.sampled_from(list(KINDS)), GPUS, WISHES)
def test_a_further_gpu_never_gives_a_worse_plan(kind, gpus, wishes):
    sizes = [vram for vram, _ in gpus]
    if less := plan_if_any(kind, 16 * GIB, sizes[:-1], wishes):
        more = plan_if_any(kind, 16 * GIB, sizes, wishes)
        assert first_needs(more, wishes)[:3] >= first_needs(less, wishes)[:3]
        if first_needs(more, wishes) == first_needs(less, wishes) and min(expert_shares(more)) < 1:
            assert more.gpu.experts + more.gpu.kv_cache >= less.gpu.experts + less.gpu.kv_cache


@quickly
@given(st.integers(1, 8192), st.sampled_from([512, 2048]), st.integers(1, 16), st.integers(16, 1024))
def test_a_window_never_takes_more_memory(window, chunk, sequences, pages):
    windowed, full = (
        StateLayout([KvState(0, 8, 64, 64, each)], 4096, "F16", chunk, Capacity(sequences, pages))
        for each in (window, 0)
    )
    assert windowed.size <= full.size == pages * 256 * 2 * 8 * 64 * 2


@quickly
@given(MACHINES, st.sampled_from([None, 1000, 4096, 20000]))
@example((460 * MIB, 4 * GIB), None)  # RAM has no room for the saved copies of the GPU's windows
@example((460 * MIB, 4 * GIB), 20000)
def test_a_window_never_costs_context_or_layers(machine, context):
    windowed, full = (plan_if_any(kind, *machine, {"context": context}) for kind in ("window", "full"))
    if full:
        assert (min(windowed.context, 32768), windowed.gpu_layers) >= (min(full.context, 32768), full.gpu_layers)


@pytest.mark.parametrize("kind", ["window", "linear"])
def test_ram_keeps_the_states_of_four_conversations_where_a_gpu_has_slots_for_one(kind):
    capacity = on_gpu(700 * MIB, kind).capacity
    assert (capacity.sequences, capacity.saved_states) == (1, 17)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "900",
         "sys/fs/cgroup/a/memory.current": "500", "sys/fs/cgroup/a/memory.stat": "anon 400\ninactive_file 100"},
        {"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": "max", "sys/fs/cgroup/a/memory.high": "500"},
        {"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": "900", "sys/fs/cgroup/a/memory.high": "500"},
        {"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": "500", "sys/fs/cgroup/a/memory.high": "900"},
        {"proc/self/cgroup": "3:cpu:/x\n4:memory:/docker/1", "sys/fs/cgroup/memory/memory.limit_in_bytes": "900",
         "sys/fs/cgroup/memory/memory.usage_in_bytes": "500",
         "sys/fs/cgroup/memory/memory.stat": "inactive_file 0\ntotal_inactive_file 100"},
    ],
    ids=["version 2", "only high", "high below max", "max below high", "version 1"],
)  # fmt: skip
def test_free_memory_stays_within_a_containers_limit(tmp_path, monkeypatch, files):
    monkeypatch.setattr("hybridload.system.linux.ROOT", tmp_path)
    for name, text in {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:   7 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.available_memory() == 500
    (tmp_path / "proc/self/cgroup").unlink()
    assert system.available_memory() == 7 * 1024


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_a_plan_counts_every_weight_and_reads_none(tiny, monkeypatch, family):
    reference = tiny(family)
    parts = open_to_run(reference.folder, LoadOptions())[1]
    monkeypatch.delattr(MappedFile, "read")
    ram = plan_for(parts, record_decoder(parts.spec, parts.table), LoadOptions()).ram
    weights = [*reference.reference.parameters()]
    weights += [each for name, each in reference.reference.named_buffers() if "correction_bias" in name]
    assert ram.dense + ram.experts == 2 * sum(each.numel() for each in weights)


def test_loading_refuses_a_budget_that_cannot_work(tiny):
    with pytest.raises(hybridload.HybridLoadError, match=r"ram=1\.0 MiB allows"):
        hybridload.load(tiny().folder, device="cpu", ram="1M")
