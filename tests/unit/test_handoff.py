"""The one protocol, over every transport, between real sockets."""

import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.handoff import receiver as receiving
from foretype.handoff import wire
from foretype.handoff.config import HandoffConfig, make_handoff_config
from foretype.handoff.peers import Peers
from foretype.handoff.receiver import Receiver
from foretype.handoff.sender import Sender
from foretype.handoff.transports import TRANSPORTS
from foretype.kv import device_memory
from foretype.protocol.messages import Address
from foretype.startup.settings import WorkerSettings
from support.cluster import eventually
from support.devices import needs_gpus
from support.doomed_sender import BLOCK_BYTES, make_memory

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
WAYS = [  # transport, and the devices of the sender's and the receiver's pools
    ("shm", "host", "host"),
    ("tcp", "host", "host"),
    ("gloo", "host", "host"),
    ("tcp", "cpu", "cpu"),
    ("gloo", "cpu", "cpu"),
    pytest.param(("tcp", "cuda:0", "cuda:0"), marks=needs_gpus()),
    pytest.param(("nccl", "cuda:0", "cuda:1"), marks=needs_gpus(2)),
]
BETWEEN_PROCESSES = [
    ("shm", "host", "host"),
    ("tcp", "host", "host"),
    ("gloo", "host", "host"),
    pytest.param(("cuda-ipc", "cuda:0", "cuda:0"), marks=needs_gpus()),
    pytest.param(("cuda-ipc", "cuda:0", "cuda:1"), marks=needs_gpus(2)),
    pytest.param(("nccl", "cuda:0", "cuda:0"), marks=needs_gpus()),
    pytest.param(("nccl", "cuda:0", "cuda:1"), marks=needs_gpus(2)),
]


def fill(memory, blocks, make=os.urandom):
    for index in blocks:
        with memory.writing(index) as block:
            block[:] = make(BLOCK_BYTES)


class Pair:
    def __init__(self, transports, devices, folder):
        self.source, self.target = map(make_memory, devices)
        fill(self.source, range(8))
        self.config, self.taken = HandoffConfig(b"secret", "layout", self.target, transports), []
        self.sender = Sender(replace(self.config, memory=self.source), "127.0.0.1", 0, Path(folder), self.taken.append)
        self.address = self.sender.address
        self.receiver = Receiver(self.config, self.address)

    def assert_works(self):
        fill(self.target, range(8), bytes)
        transfer = self.sender.offer([5, 0, 7])
        name = self.receiver.pull(transfer, 1, [2, 6])
        assert [self.target.read(i) for i in (2, 6)] == [self.source.read(i) for i in (0, 7)]
        assert not any(self.target.read(5)) and self.taken[-1] == transfer
        return name


def paired(transports, devices):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long a path for a socket on some systems
        pair = Pair(transports, devices, folder)
        yield pair
        pair.receiver.close()
        pair.sender.close()
        assert not os.listdir(folder)


@pytest.fixture(scope="module", params=WAYS, ids="-".join)
def pair(request):
    yield from paired([request.param[0]], request.param[1:])


@pytest.fixture
def flexible_pair():
    yield from paired(["shm", "gloo", "tcp"], ["host", "host"])


@pytest.mark.parametrize(
    ("given", "transports"),
    [
        ({}, ["cuda-ipc", "nccl", "tcp"]),
        ({"tensor_parallel": 2}, ["cuda-ipc", "tcp"]),
        ({"pipeline_parallel": 2}, ["cuda-ipc", "tcp"]),
        ({"pipeline_parallel": 2, "pipeline_leader": "7100", "node_rank": 1}, ["cuda-ipc", "tcp"]),
        ({"tensor_parallel": 2, "transport": "nccl,tcp"}, ["nccl", "tcp"]),
    ],
)
def test_a_worker_whose_steps_use_nccl_hands_off_over_it_only_when_told_to(given, transports):
    memory = make_memory("cpu")
    memory.device = "cuda:0"
    settings = WorkerSettings(cluster_secret="secret", **given)
    assert make_handoff_config(settings, "revision", "rows", memory).transports == transports


def test_only_the_missing_blocks_move(pair):
    assert pair.assert_works() == pair.config.transports[0]
    pair.receiver.pull(pair.sender.offer([1]), 1, [])
    pair.assert_works()


def test_an_offer_can_be_taken_once_and_not_after_it_is_withdrawn(pair):
    taken, withdrawn = pair.sender.offer([1]), pair.sender.offer([1])
    pair.receiver.pull(taken, 0, [0])
    pair.sender.withdraw(withdrawn)
    for transfer in (taken, withdrawn, "never offered"):
        with pytest.raises(wire.HandoffError, match="expired"):
            pair.receiver.pull(transfer, 0, [0])
    pair.assert_works()


def test_a_transfer_that_is_cancelled_in_mid_copy_is_not_trusted(pair, monkeypatch):
    pair.assert_works()
    transfer, kind = pair.sender.offer([1, 2]), TRANSPORTS[pair.config.transports[0]].load()
    receive = kind.receive

    def receive_during_reuse(self, sources, targets):
        pair.sender.withdraw(transfer)
        fill(pair.source, [2])
        receive(self, sources, targets)

    with monkeypatch.context() as patch, pytest.raises(wire.HandoffError, match="expired"):
        patch.setattr(kind, "receive", receive_during_reuse)
        pair.receiver.pull(transfer, 0, [0, 1])
    assert transfer not in pair.taken
    pair.assert_works()


@pytest.mark.parametrize(
    ("change", "reason"), [({"secret": b"guess"}, "secrets"), ({"layout": "other"}, "different weights")]
)
def test_a_stranger_gets_no_kv(pair, change, reason):
    memory, transfer = make_memory("host"), pair.sender.offer([1])
    with pytest.raises(wire.HandoffError, match=reason):
        Receiver(replace(pair.config, memory=memory, **change), pair.address).pull(transfer, 0, [0])
    assert not any(memory.read(0))
    pair.receiver.pull(transfer, 0, [0])


def test_a_pair_takes_the_best_transport_that_works(flexible_pair):
    assert flexible_pair.assert_works() == "shm"
    flexible_pair.receiver.close()
    elsewhere = msgspec.structs.replace(
        flexible_pair.address, socket_path=flexible_pair.address.socket_path + ".absent"
    )
    flexible_pair.receiver = Receiver(flexible_pair.config, elsewhere)
    assert flexible_pair.assert_works() == "gloo"


def test_a_sender_that_joins_again_under_a_new_id_is_not_mapped_twice(flexible_pair):
    peers = Peers(flexible_pair.config)
    for worker in ("before", "after"):
        address = msgspec.structs.replace(flexible_pair.address, worker=worker)
        peers.pull(address, flexible_pair.sender.offer([1]), 0, [0]).result()
    assert peers.transports() == {"after": "shm"}


@pytest.fixture
def stalled_set_up(monkeypatch):
    """Shared memory does not open on the receiver's side until the event is set."""
    kind, may_open = TRANSPORTS["shm"].load(), threading.Event()
    open_now = kind.open

    def open_late(self, sending):
        assert sending or may_open.wait(60)
        open_now(self, sending)

    monkeypatch.setattr(kind, "open", open_late)
    monkeypatch.setattr(receiving, "CONNECT_WAIT_S", 0.5)
    yield may_open
    may_open.set()


def test_pulls_give_up_on_a_stalled_set_up_together_and_later_ones_use_it(flexible_pair, stalled_set_up):
    pair, peers = flexible_pair, Peers(flexible_pair.config)
    began = time.monotonic()
    pulls = [peers.pull(pair.address, pair.sender.offer([1]), 0, [0]) for _ in range(40)]
    assert all("not ready within" in str(pull.exception()) for pull in pulls)
    assert time.monotonic() - began < 10  # one after another, they would take 20 s

    peers.forget_the_gone()
    stalled_set_up.set()
    eventually(peers.transports)
    assert peers.pull(pair.address, pair.sender.offer([2]), 0, [3]).result() == "shm"
    assert pair.target.read(3) == pair.source.read(2) and not any(pair.target.read(0))


def test_a_connection_that_forms_after_its_receiver_closed_is_closed(flexible_pair, stalled_set_up, monkeypatch):
    closed = []
    monkeypatch.setattr(TRANSPORTS["shm"].load(), "close", lambda self: closed.append(self._memory))
    with pytest.raises(wire.HandoffError, match="not ready"):
        flexible_pair.receiver.pull(flexible_pair.sender.offer([1]), 0, [0])
    flexible_pair.receiver.close()
    stalled_set_up.set()
    eventually(lambda: flexible_pair.target in closed)


def test_a_transfer_larger_than_the_staging_buffer_arrives_whole(pair, monkeypatch):
    monkeypatch.setattr(device_memory, "STAGING_BYTES", 2 * BLOCK_BYTES)
    sources, targets = [5, 0, 7, 3, 4], [1, 6, 2, 0, 7]
    fill(pair.target, targets, bytes)
    pair.receiver.pull(pair.sender.offer(sources), 0, targets)
    assert [pair.target.read(block) for block in targets] == [pair.source.read(block) for block in sources]


@pytest.mark.parametrize("devices", [("cpu", "cpu"), pytest.param(("cuda:0", "cuda:1"), marks=needs_gpus(2))])
def test_blocks_are_gathered_from_another_pool_in_batches(devices, monkeypatch):
    monkeypatch.setattr(device_memory, "STAGING_BYTES", 2 * BLOCK_BYTES)
    source, target = map(make_memory, devices)
    fill(source, range(8))
    target.copy_from(source.tensor, [], [])
    target.copy_from(source.tensor, [5, 0, 2], [1, 3, 0])
    assert [target.read(block) for block in (1, 3, 0)] == [source.read(block) for block in (5, 0, 2)]
    assert not any(target.read(2))


def test_a_transport_that_damages_blocks_is_passed_over(flexible_pair, monkeypatch, caplog):
    monkeypatch.setattr(TRANSPORTS["shm"].load(), "receive", lambda *_: None)
    assert flexible_pair.assert_works() == "gloo" and "SELF-CHECK FAILED for the shm" in caplog.text


@pytest.mark.parametrize("way", BETWEEN_PROCESSES, ids="-".join)
def test_a_sender_is_killed_in_mid_transfer(way):
    transport, theirs, ours = way
    script = Path(__file__).parents[1] / "support/doomed_sender.py"
    command = [sys.executable, script, transport, theirs]
    # NCCL refuses two ranks on one card, unless it takes them for two hosts.
    variables = os.environ | ({"NCCL_HOSTID": "sender"} if theirs == ours else {})
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, folder], stdout=subprocess.PIPE, env=variables) as sender,
    ):
        try:
            config = HandoffConfig(b"secret", "layout", make_memory(ours), [transport])
            receiver = Receiver(config, msgspec.json.decode(sender.stdout.readline(), type=Address))
            assert receiver.pull("safe", 0, [0]) == transport
            with pytest.raises(wire.HandoffError):
                receiver.pull("fatal", 0, [1, 2, 3])
            assert sender.wait(60) == -9 and config.memory.read(0) == b"\7" * BLOCK_BYTES
        finally:
            sender.kill()


def test_a_receiver_that_vanishes_in_mid_transfer_disturbs_no_other(pair, monkeypatch):
    quitter, transfer = Receiver(pair.config, pair.address), pair.sender.offer([1, 2])
    quitter.pull(pair.sender.offer([1]), 0, [0])

    def vanish(*_):
        raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(wire.HandoffError):
        patch.setattr(TRANSPORTS[pair.config.transports[0]].load(), "receive", vanish)
        quitter.pull(transfer, 0, [0, 1])
    assert transfer not in pair.taken
    pair.assert_works()


def framed(body):
    return struct.pack(">I", len(body)) + body


values = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.binary(max_size=40) | st.text(max_size=8), st.lists, max_leaves=5
)
fields = st.dictionaries(
    st.sampled_from(["nonce", "proof", "layout", "transport", "transfer", "first_block", "blocks"]), values
)
kinds = st.sampled_from(["Hello", "Pull", "Grant", "Copied", "Denied", "Verdict", "Export", "Rendezvous", "Other"])
frames = st.builds(lambda kind, fields: framed(msgspec.msgpack.encode({"type": kind, **fields})), kinds, fields)
noise = st.lists(
    frames | st.binary(max_size=30) | st.binary(max_size=30).map(framed) | st.just(framed(b"\x91" * 50_000)), max_size=3
)


@given(noise)
def test_noise_before_the_handshake_gets_no_kv_and_disturbs_nobody(pair, parts):
    received = b""
    with socket.create_connection(("127.0.0.1", pair.address.port)) as connection, suppress(OSError):
        connection.sendall(b"".join(parts))
        connection.shutdown(socket.SHUT_WR)
        while data := connection.recv(1 << 20):
            received += data
    assert len(received) < 300
    pair.receiver.pull(pair.sender.offer([1]), 0, [0])


@given(noise, st.sampled_from([wire.Pull, wire.Grant, wire.Hello, wire.Verdict]))
def test_any_bytes_give_the_expected_frame_or_a_handoff_error(parts, expected):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        theirs.send(b"".join(parts) or b"\0")
        theirs.close()
        try:
            frame = wire.receive_frame(ours, expected)
        except wire.HandoffError as error:
            assert len(str(error)) < 200
        else:
            assert type(frame) is expected
