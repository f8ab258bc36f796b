"""What fits on a card, by `foretype inspect`, `foretype up` and a worker. The cards are stand-ins."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from foretype.cli import inspection, up
from foretype.cli.main import app
from foretype.kernels.backend import Capacity
from foretype.kernels.card import INTERPRETER
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import shard_config, stage_config
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner import torch_loading
from foretype.runner.fit import estimate_ranks, fit_on_gpus
from foretype.runner.gpu_capacity import BATCHES, Batch, RankMemory, Wishes, Workspace, fit_capacity
from foretype.runner.sizing import plan_capacity
from foretype.runner.team import Team
from foretype.stack.stack import Stack
from foretype.startup.gpus import GpuMemory
from foretype.startup.loading import load
from foretype.startup.settings import StackSettings, WorkerSettings
from support import weightless_models
from support.real_shapes import CONFIGS, model_without_weights
from support.stand_in_nvml import GIB, Nvml
from support.weightless_models import Q4_K_M

SMALL, MEDIUM, LARGE = "Qwen2.5-Coder-1.5B", "Qwen2.5-Coder-7B", "Qwen3-Coder-30B-A3B"
L4 = 23_034 << 20
MIB = 1 << 20

# The least editors of 3,500 tokens: of a worker alone, and of `foretype up`. 0 is for what must not be said to fit.
MODELS = (SMALL, MEDIUM, Q4_K_M, "CodeGemma-2B", "CodeGemma-7B", LARGE)
EDITORS = {
    "A10G": ((150, 50), (21, 21), (60, 60), (210, 55), (1, 1), (0, 0)),
    "L4": ((150, 50), (21, 21), (60, 60), (210, 55), (1, 1), (0, 0)),
    "RTX-3090": ((165, 60), (26, 26), (68, 68), (215, 65), (2, 2), (0, 0)),
    "RTX-4090": ((165, 60), (26, 26), (68, 68), (215, 65), (2, 2), (0, 0)),
    "RTX-5090": ((240, 90), (59, 59), (105, 33), (330, 115), (6, 6), (0, 0)),
    "L40S": ((365, 150), (120, 120), (168, 60), (525, 210), (13, 13), (0, 0)),
    "A100-40GB": ((315, 128), (97, 97), (143, 49), (450, 175), (10, 10), (0, 0)),
    "A100-80GB": ((695, 315), (285, 97), (330, 143), (1040, 450), (33, 33), (35, 35)),
    "H100": ((695, 315), (285, 96), (330, 143), (1040, 450), (33, 33), (35, 35)),
    "H200": ((1270, 600), (570, 240), (620, 285), (1930, 895), (70, 70), (200, 200)),
    "1g.10gb": ((37, 37), (0, 0), (5, 5), (30, 30), (0, 0), (0, 0)),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, byte_tokenizer):
    return weightless_models.save_all(tmp_path_factory.mktemp("weightless"), byte_tokenizer)


def report(model, *flags):
    arguments = ["inspect", *map(str, (model, *flags)), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def as_settings(flags):
    return {name[2:].replace("-", "_"): value for name, value in zip(flags[::2], flags[1::2], strict=True)}


def advice_in(message):
    """For each piece: its settings, whether it takes another download, and the editors that it promises."""
    pieces = re.findall(r"(?:try|, or) (a 4-bit AWQ or GPTQ download)?(?: with )?(.*?) \((\d+) editor", str(message))
    return [(as_settings(flags.split()), "-AWQ" * bool(download), int(editors)) for download, flags, editors in pieces]


@pytest.mark.parametrize("number", range(len(MODELS)), ids=MODELS)
def test_what_fits_on_each_known_card(models, monkeypatch, number):
    assert EDITORS.keys() >= inspection._CARDS_MIB.keys()
    for slow in ("find_advice", "advise_stack"):
        monkeypatch.setattr(inspection, slow, lambda *_: [])
    for card, row in EDITORS.items():
        found = report(models / MODELS[number], "--gpu", card)
        for editors, least in zip((found["editors"], found["up"]["editors"]), row[number], strict=True):
            assert least <= editors <= 1.2 * least, card
        fit = found["fit"]
        assert found["up"]["starts"] == bool(row[number][1])
        if found["editors"]:
            assert found["up"]["prefill"] == (row[number][0] > row[number][1]), card
            used = fit["weight_bytes"] + fit["kv_tokens"] * fit["token_bytes"]
            assert used <= 0.9 * found["memory_bytes"] - 1.5 * GIB and fit["sampled_rows"] == 4 * fit["sequences"]


WISHES = st.builds(
    Wishes,
    st.floats(0.1, 1),
    st.none() | st.integers(1, 1024),
    st.none() | st.integers(1, 8192),
    st.none() | st.integers(2, 500_000),
)
WORKSPACES = st.builds(
    Workspace, st.just(GIB), st.integers(1, MIB), st.integers(0, 2 * MIB), st.integers(0, MIB), st.integers(0, 2 * GIB)
)


@st.composite
def rank_memories(draw):
    total = draw(st.integers(2, 140)) * GIB
    weights = draw(st.integers(0, total))
    free = draw(st.integers(0, total - weights))
    return RankMemory(total, free, weights, draw(st.integers(MIB // 8, 8 * MIB)), draw(WORKSPACES), draw(WISHES))


PLANNED = Capacity(32_768, 2048, 256, 1)


@given(st.lists(rank_memories(), min_size=1, max_size=3))
def test_every_rank_keeps_to_its_share_and_to_what_is_free(ranks):
    capacity = fit_capacity(PLANNED, ranks)
    assert capacity.sequences <= capacity.sampled_rows == capacity.sampled_limit <= capacity.step_tokens
    assert capacity.context == min(PLANNED.context, capacity.blocks * BLOCK_TOKENS)
    batch = Batch(capacity.sequences, capacity.step_tokens, capacity.sampled_rows)
    for rank in ranks if capacity.blocks else []:
        used = rank.workspace.bytes_for(batch) + (capacity.blocks + 1) * rank.block_bytes
        assert used <= rank.free
        assert rank.wishes.kv_cache_tokens or used + rank.weights <= rank.total * rank.wishes.gpu_memory_fraction


@given(rank_memories())
def test_sizes_that_were_given_are_kept_and_the_others_shrink_before_the_pool_is_refused(rank):
    capacity, wishes = fit_capacity(PLANNED, [rank]), rank.wishes
    assert wishes.max_running in (None, capacity.sequences)
    assert not wishes.step_tokens or capacity.step_tokens == max(wishes.step_tokens, wishes.max_running or 0)
    assert not wishes.kv_cache_tokens or capacity.blocks in (0, blocks_for(wishes.kv_cache_tokens))
    if not capacity.blocks and not wishes.max_running and not wishes.step_tokens:
        least = wishes._replace(max_running=BATCHES[-1].sequences, step_tokens=BATCHES[-1].step_tokens)
        assert not fit_capacity(PLANNED, [rank._replace(wishes=least)]).blocks


@pytest.mark.parametrize(
    ("model", "flags", "offered", "not_offered"),
    [
        (MEDIUM, "--gpu L4 --gpu-memory-fraction 0.5", "--gpu-memory-fraction 0.9", "--kv-dtype"),
        (MEDIUM, "--gpu L4 --kv-cache-tokens 500000", "--kv-cache-tokens", "--quantize"),
        (MEDIUM, "--gpu L4 --step-tokens 32768", "--step-tokens 256", "--max-running"),
        (MEDIUM, "--gpu L4 --dtype float32", "--dtype bfloat16", "--gpu-memory-fraction"),
        (MEDIUM, "--gpu 1g.10gb", "--pipeline-parallel", "--tensor-parallel"),
        (MEDIUM, "--host 8GiB", "--quantize int4", "-parallel"),
        (Q4_K_M, "--gpu 7GiB", "--tensor-parallel 2", "--quantize"),
        ("CodeGemma-7B", "--gpu 10GiB --editor-tokens 8000", "--pipeline-parallel", "--quantize"),
        (LARGE, "--gpu L4", "--pipeline-parallel 4", "--quantize"),
    ],
)
def test_following_inspects_advice_gives_the_editors_that_it_promises(models, model, flags, offered, not_offered):
    refused = report(models / model, *flags.split())
    every_flag = " ".join(flag for advice in refused["advice"] for flag in advice["flags"])
    assert not refused["editors"] and offered in every_flag and not_offered not in every_flag
    for advice in refused["advice"]:
        followed = report(models / (model + "-AWQ" * advice["in_4_bits"]), *flags.split(), *advice["flags"])
        assert followed["editors"] == advice["editors"] > 0


def test_inspect_says_what_up_does_and_what_to_do_where_it_cannot(models):
    def shown(*flags):
        arguments = ["inspect", str(models / MEDIUM), "--gpu", *flags]
        return " ".join(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.split())

    assert "foretype up Starts 1 decode worker and no prefill worker" in shown("L4")
    assert "foretype up Starts 2 decode workers and 1 prefill worker" in shown("H200", "--decode", "2")
    assert "no room for 1 decode worker and 1 prefill worker; try --prefill 0 (" in shown("L4", "--prefill", "1")
    assert "None; no setting makes it fit" in shown("1GiB")


@pytest.fixture
def start(models, monkeypatch, capsys):
    """Runs `foretype up` until it would wait for its services. It gives each worker's settings, and what it said."""

    def stop(_stack):
        raise KeyboardInterrupt

    def run(model, cards=1, nvml=None, **given):
        nvml = nvml or Nvml({f"GPU-{number}": None for number in range(cards)}, L4, used=0, reserved=500 * MIB)
        nvml.install(monkeypatch)
        spawned = []
        monkeypatch.setattr(Stack, "spawn", lambda _, service, *__, **own: spawned.append(own | {"service": service}))
        model = ",".join(str(models / each) for each in model.split(","))
        up.run_stack(
            load(StackSettings, {"model": model, "workers_only": True, "redis_url": "unused"} | given).settings
        )
        return spawned, capsys.readouterr().out

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(Stack, "start_redis", lambda _: None)
    monkeypatch.setattr(up, "_wait_until_ready", stop)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("`up` has started CUDA"))
    return run


def places(workers):
    return " ".join(f"{each['service'][0]}{each['device']}:{each['gpu_memory_fraction']:.2f}" for each in workers)


@pytest.mark.parametrize(
    ("model", "given", "expected", "reason"),
    [
        (SMALL, {}, "d0:0.45 p0:0.45", None),
        (MEDIUM, {}, "d0:0.90", "would not fit"),
        (Q4_K_M, {}, "d0:0.90", "would leave room for only 1"),
        (Q4_K_M, {"prefill": 1}, "d0:0.45 p0:0.45", None),
        (Q4_K_M, {"disaggregation": "always"}, "d0:0.45 p0:0.45", None),
        (Q4_K_M, {"kv_cache_tokens": 8192}, "d0:0.45 p0:0.45", None),
        (MEDIUM, {"cards": 2}, "d0:0.90 p1:0.90", None),
        (MEDIUM, {"cards": 2, "decode": 2}, "d0:0.90 d1:0.90", "would not fit"),
        (MEDIUM, {"cards": 2, "device": 1}, "d1:0.90", "would not fit"),
        (MEDIUM, {"cards": 2, "tensor_parallel": 2}, "d0:0.90", "would leave room"),
        (f"{SMALL},{MEDIUM}", {"cards": 2}, "d0:0.90 d1:0.90", "would not fit"),
        (f"{SMALL}-AWQ,{MEDIUM}", {}, "d0:0.15 d0:0.75", "would not fit"),
    ],
)
def test_up_starts_prefill_workers_where_they_are_asked_for_or_have_room(start, model, given, expected, reason):
    workers, said = start(model, **given)
    assert places(workers) == expected
    assert f"Starting no prefill worker, as it {reason}" in said if reason else "no prefill worker" not in said


def test_up_gives_a_slice_that_is_too_small_no_worker(start):
    slices = Nvml({"GPU-aa": {0: ("MIG-a0", 40), 1: ("MIG-a1", 10)}}, used=0)
    assert places(start(MEDIUM, nvml=slices)[0]) == "d0:0.90"
    assert places(start(SMALL, nvml=slices)[0]) == "d0:0.90 p1:0.90"


def test_up_divides_only_what_other_programs_have_left(start):
    workers, _ = start(SMALL, nvml=Nvml({"GPU-aa": None}, 80 * GIB, used=int(39.5 * GIB)))
    assert places(workers) == "d0:0.25 p0:0.25"


def test_up_does_not_guess_at_memory_that_it_cannot_tell(start):
    unlike = Nvml({"GPU-aa": None, "GPU-bb": None}, L4)
    unlike.names["GPU-bb"] = "another kind"
    for nvml in (unlike, Nvml({"GPU-aa": None}, card_bytes=None)):
        workers, said = start(LARGE, nvml=nvml)
        assert len(workers) == 2 and "without checking that they fit" in said
    with pytest.raises(StartupError, match="does not fit"):
        start(LARGE, nvml=unlike, device="GPU-bb")


@pytest.mark.parametrize(
    ("model", "given", "offered"),
    [
        (MEDIUM, {"prefill": 1}, {"prefill": "0"}),
        (MEDIUM, {"disaggregation": "always"}, {"prefill": "0", "disaggregation": "auto"}),
        (Q4_K_M, {"decode": 4}, {"decode": "2"}),
        (MEDIUM, {"decode": 2, "prefill": 2}, {"prefill": "0", "decode": "1"}),
        (LARGE, {"cards": 4}, {"tensor_parallel": "4"}),
        (f"{MEDIUM},CodeGemma-2B", {}, {"quantize": "int8"}),
    ],
)
def test_up_refuses_before_any_download_and_following_its_advice_works(start, capsys, model, given, offered):
    with pytest.raises(StartupError, match="not fit") as refusal:
        start(model, **given)
    advice = advice_in(refusal.value)
    assert "MB of weights" not in capsys.readouterr().out and offered in [change for change, *_ in advice]
    for change, ending, _ in advice:
        named = ",".join(each + ending for each in model.split(","))
        assert start(change.pop("model", named), **given | change)[0]


@pytest.fixture
def worker(models, monkeypatch):
    """The capacity that each rank of a worker settles on, given how much other programs hold of each one's L4."""
    own = threading.local()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (L4 - 400 * MIB - own.taken - own.weights, L4))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: own.weights)
    Nvml({"GPU-aa": None, "GPU-bb": None}, L4, used=0).install(monkeypatch)
    whole = model_without_weights(CONFIGS[MEDIUM], INTERPRETER)

    def run(taken=(0, 0), ending="", extra=0, **given):
        settings, checkpoint = load(WorkerSettings, given).settings, Checkpoint(str(models / (MEDIUM + ending)))
        planned = plan_capacity(settings, Role.DECODE, checkpoint.config, "cuda", True)
        estimates = estimate_ranks(settings, checkpoint, [GpuMemory(L4, L4)] * settings.ranks)

        def post(message):
            for team in teams:
                team.deliver(message)

        def settle(team):
            own.taken, own.weights = taken[team.number], estimates[team.number].weights + extra
            config = shard_config(stage_config(whole.config, *team.shard[2:]), team.shard.ranks)
            packed = {"any": None} if ending or settings.quantize != "none" else {}
            model = replace(whole, config=config, packed=packed, fp8_kv=settings.kv_dtype == "fp8")
            return torch_loading._capacity_that_fits(model, "cuda", planned, settings, checkpoint, team)

        shape = settings.tensor_parallel, settings.pipeline_parallel
        teams = [Team(number, *shape, post=post) for number in range(settings.ranks)]
        with ThreadPoolExecutor(len(teams)) as threads:
            return list(threads.map(settle, teams))

    return run


@pytest.mark.parametrize("given", [{}, {"kv_dtype": "fp8"}, {"tensor_parallel": 2}, {"pipeline_parallel": 2}])
def test_a_worker_takes_the_sizes_that_inspect_gives(models, worker, given):
    fit = fit_on_gpus(WorkerSettings(**given), Checkpoint(str(models / MEDIUM)), [GpuMemory(L4, L4)] * 2)
    for capacity in worker(**given):
        sizes = capacity.blocks * BLOCK_TOKENS, capacity.sequences, capacity.step_tokens, capacity.sampled_rows
        assert sizes == (fit.kv_tokens, fit.sequences, fit.step_tokens, fit.sampled_rows)


def test_ranks_agree_on_the_sizes_of_the_one_with_the_least_room(worker):
    roomy, _ = worker(tensor_parallel=2)
    first, second = worker(taken=(0, 10 * GIB), tensor_parallel=2)
    assert first == second and 0 < first.blocks < roomy.blocks and first.step_tokens < roomy.step_tokens


@pytest.mark.parametrize(
    ("given", "offered", "not_offered"),
    [
        ({"gpu_memory_fraction": 0.45}, "--gpu-memory-fraction 0.9", "--kv-dtype"),
        ({"taken": (8 * GIB, 0)}, "--quantize int8", "--gpu-memory-fraction 0.95"),
        ({"extra": 6 * GIB}, "--pipeline-parallel 2", "--gpu-memory-fraction 0.95"),
        ({"kv_cache_tokens": 400_000}, "try --kv-cache-tokens", "--quantize"),
    ],
)
def test_following_a_workers_advice_works(worker, given, offered, not_offered):
    with pytest.raises(StartupError, match="no GPU memory is left") as refusal:
        worker(**given)
    assert offered in str(refusal.value) and not_offered not in str(refusal.value)
    advice = advice_in(refusal.value)
    assert advice and all(worker(ending=ending, **given | change)[0].blocks >= 110 for change, ending, _ in advice)


@pytest.mark.parametrize(("free", "said"), [(12 * GIB, r"try --quantize int8 \("), (L4, "another process")])
def test_running_out_of_memory_while_loading_is_told_from_a_model_that_is_too_large(models, monkeypatch, free, said):
    def run_out(*_):
        raise torch.OutOfMemoryError

    Nvml({"GPU-aa": None}, L4).install(monkeypatch)
    card = type("Properties", (), {"name": "L4", "uuid": "aa", "major": 8, "minor": 9})
    answers = {
        "get_device_properties": card,
        "set_device": None,
        "memory_reserved": GIB,
        "mem_get_info": (free - GIB, L4),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    monkeypatch.setattr(torch_loading, "load_torch_model", run_out)
    settings = WorkerSettings(threads=torch.get_num_threads())
    with pytest.raises(StartupError, match=f"ran out of memory while loading.*{said}"):
        torch_loading.load_rank(settings, Checkpoint(str(models / MEDIUM)), PLANNED)
