"""How a pipeline's stages find their worker, and what the connections between them refuse."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from queue import SimpleQueue

import pytest
import torch

from foretype.handoff import wire
from foretype.handoff.config import cluster_secret
from foretype.kv import BLOCK_TOKENS
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner import sizing
from foretype.runner.team import Team
from foretype.runner.torch_team import HostNeighbors
from foretype.startup.loading import load
from foretype.startup.settings import WorkerSettings
from foretype.worker import joining
from foretype.worker.joining import admit_stages, join_worker, terms_of
from foretype.worker.loading import load_model
from foretype.worker.rank_link import MAX_MESSAGE_BYTES, Collected, Failed, RankLink, framed


@pytest.fixture
def settings_with(reserve_port, monkeypatch):
    monkeypatch.setattr(joining, "JOIN_PATIENCE_S", 60)
    usual = {"backend": "cpu", "pipeline_parallel": 3, "pipeline_leader": str(reserve_port()), "cluster_secret": "s"}
    return lambda **given: WorkerSettings(**usual | given)


def test_the_worker_names_what_is_wrong_with_a_stage_and_waits_for_the_right_ones(settings_with, tiny, opinionated):
    def join(number, role=Role.DECODE, model=tiny, **given):
        settings = settings_with(**given)
        return join_worker(settings, terms_of(settings, role, Checkpoint(str(model))), number)

    settings = settings_with()
    assert settings.leader_address[0] == "127.0.0.1"
    with ThreadPoolExecutor() as pool:
        admitting = pool.submit(admit_stages, settings, terms_of(settings, Role.DECODE, Checkpoint(str(tiny))))
        for wrong, message in [
            ({"cluster_secret": "other", "quantize": "int8"}, ": they have different cluster secrets$"),
            ({"model": opinionated}, "the model's fingerprint is [0-9a-f]{16} at the worker and"),
            ({"role": Role.PREFILL}, "the kind of worker is decode at the worker and prefill at this stage"),
            ({"precision": "exact", "pipeline_parallel": 2}, "--pipeline-parallel is 3 .*; --precision is fast"),
        ]:
            with pytest.raises(StartupError, match=message):
                join(1, **wrong)
        with socket.create_connection(settings.leader_address) as browser:
            browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        twins = as_completed([pool.submit(join, 1), pool.submit(join, 1)])
        assert "the same --node-rank" in str(next(twins).exception())
        stages = {2: join(2), 1: next(twins).result()}
        for number, connection in admitting.result().items():
            with connection, stages.pop(number) as stage:
                assert connection.getpeername() == stage.getsockname()
    assert not stages
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(settings.leader_address)


def test_a_stage_does_not_follow_a_worker_that_lacks_the_secret(settings_with):
    settings = settings_with()
    with socket.create_server(settings.leader_address) as listener, ThreadPoolExecutor() as pool:
        joined = pool.submit(join_worker, settings, {}, 1)
        with listener.accept()[0] as connection:
            wire.send_frame(connection, wire.Challenge(b"nonce"))
            wire.send_frame(connection, wire.Joined(wire.receive_frame(connection, wire.Join).proof))
            assert "does not know the cluster secret" in str(joined.exception())


def test_both_sides_give_up_in_the_end(settings_with, monkeypatch):
    monkeypatch.setattr(joining, "JOIN_PATIENCE_S", 0.1)
    with pytest.raises(StartupError, match="no stage with --node-rank 1 joined"):
        admit_stages(settings_with(), {})
    with pytest.raises(StartupError, match=r"no worker took this stage .* refused"):
        join_worker(settings_with(), {}, 1)


@pytest.mark.parametrize(
    ("sent", "loss"),
    [
        (struct.pack(">I", MAX_MESSAGE_BYTES + 1), "exceed the limit"),
        (struct.pack(">I", 2) + b"\x80\x04", "sent a bad message"),
        (framed(Failed("no memory")), "failed (no memory)"),
        (framed(Collected())[:-1], "is gone"),
    ],
)
def test_a_link_ends_at_what_it_cannot_take(sent, loss):
    ours, theirs = socket.socketpair()
    events, link = SimpleQueue(), RankLink(ours, lease_s=2)
    with theirs:
        theirs.sendall(framed(Collected()) + sent)
    link.start(events.put, events.put)
    assert events.get(timeout=60) == Collected() and loss in events.get(timeout=60)
    link.close()


def test_a_residual_crosses_the_host_unchanged():
    later = Team(0, stages=2)
    ends = partial(HostNeighbors, hidden=5, device=torch.device("cpu"))
    sent, received = torch.randn(3, 5).bfloat16(), torch.zeros(3, 5).bfloat16()
    ends(Team(1, stages=2, post=later.deliver)).send_from(sent)
    ends(later).receive_into(received)
    assert torch.equal(sent, received)


def test_a_stage_with_a_host_of_its_own_counts_only_its_layers(settings_with, tiny, monkeypatch):
    monkeypatch.setattr(sizing, "usable_memory", lambda: 100 << 20)
    config = Checkpoint(str(tiny)).config
    together, apart = (
        sizing.plan_capacity(settings_with(pipeline_parallel=2, **given), Role.DECODE, config, "cpu", False).blocks
        for given in ({"pipeline_leader": ""}, {"node_rank": 1})
    )
    assert apart == 2 * together


def test_fp8_kv_is_planned_at_its_real_size(tiny):
    settings = WorkerSettings(model=str(tiny), backend="reference", kv_dtype="fp8", kv_cache_tokens=64, threads=1)
    planned = sizing.host_token_bytes(settings, Checkpoint(str(tiny)).config, "reference")
    assert load_model(settings, Role.DECODE).block_bytes == BLOCK_TOKENS * planned


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pipeline_parallel": 0}, "--pipeline-parallel"),
        ({"pipeline_parallel": 3}, "--pipeline-parallel 3 is more than the model's 2 layers"),
        ({"pipeline_parallel": 2, "node_rank": 1}, "--node-rank needs --pipeline-leader"),
        ({"pipeline_parallel": 2, "node_rank": 2, "pipeline_leader": "7"}, "--node-rank must be less than"),
        ({"pipeline_leader": "7"}, "needs --pipeline-parallel 2"),
        ({"pipeline_parallel": 2, "pipeline_leader": "localhost"}, "must be HOST:PORT"),
        ({"pipeline_parallel": 2, "pipeline_leader": "localhost:70000"}, "must be HOST:PORT"),
        ({"kv_dtype": "fp8"}, "--kv-dtype fp8 is not for the cpu back end"),
    ],
)
def test_bad_values_are_named(tiny, given, message):
    with pytest.raises(StartupError, match=message):
        load_model(load(WorkerSettings, {"model": str(tiny), "backend": "cpu"} | given).settings, Role.DECODE)


def test_a_pipeline_beyond_loopback_needs_a_secret():
    with pytest.raises(StartupError, match="FORETYPE_CLUSTER_SECRET on every stage"):
        cluster_secret(WorkerSettings(pipeline_parallel=2, pipeline_leader="[2001:db8::1]:7100"))
