"""How stages that were started by themselves join their worker, at --pipeline-leader.

    worker  Challenge        Joined, at once for a refusal, and otherwise when all have come
    stage              Join

Both prove that they know the cluster secret, as in a hand-off. The worker stops listening once all have joined.
"""

import hmac
import logging
import secrets
import select
import socket
import time
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

from foretype.handoff import wire
from foretype.handoff.config import cluster_secret
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.sizing import choose_backend
from foretype.startup.network import join_address, listen
from foretype.startup.settings import WorkerSettings

log = logging.getLogger(__name__)

JOIN_PATIENCE_S = 1800.0  # another host may still be downloading the weights
_RETRY_S = 0.25
_ALIKE = ("pipeline_parallel", "tensor_parallel", "precision", "quantize", "dtype", "kv_dtype", "cuda_graphs")

Terms = dict[str, str]


class _Applicant(NamedTuple):
    connection: socket.socket
    proof: bytes  # the worker's


def terms_of(settings: WorkerSettings, role: Role, checkpoint: Checkpoint) -> Terms:
    """What all stages must have in common. For sizes, such as the pool's, they take the least."""
    backend, on_gpu = choose_backend(settings)
    return {
        "Foretype's version": version("foretype"),
        "the kind of worker": role.value,
        "the model's fingerprint": checkpoint.fingerprint(settings.cache_dir),
        "--backend": f"{backend} on a GPU" if on_gpu else backend,
    } | {f"--{name.replace('_', '-')}": str(getattr(settings, name)) for name in _ALIKE}


def admit_stages(settings: WorkerSettings, terms: Terms) -> dict[int, socket.socket]:
    """The connection to every process of the other nodes, by its number."""
    secret, expected = cluster_secret(settings), range(settings.tensor_parallel, settings.ranks)
    waiting: dict[int, _Applicant] = {}
    deadline = time.monotonic() + JOIN_PATIENCE_S
    with listen(*settings.leader_address, "--pipeline-leader") as listener:
        log.info("waiting at %s for the other stages", join_address(*settings.leader_address))
        while missing := {number // settings.tensor_parallel for number in expected if number not in waiting}:
            watched = [listener, *(each.connection for each in waiting.values())]
            readable, _, _ = select.select(watched, [], [], max(deadline - time.monotonic(), 0))
            if time.monotonic() > deadline:
                raise StartupError(f"no stage with --node-rank {min(missing)} joined in {JOIN_PATIENCE_S:g} s")
            for number in [number for number, each in waiting.items() if each.connection in readable]:
                waiting.pop(number).connection.close()  # it says nothing while it waits, so it has left
            if listener in readable:
                connection, (peer, *_) = listener.accept()
                try:
                    number, proof = _examine(connection, secret, terms, set(expected) - waiting.keys())
                    waiting[number] = _Applicant(connection, proof)
                except (wire.HandoffError, OSError) as error:
                    log.warning("turned a stage from %s away: %s", peer, error)
                    connection.close()
    for connection, proof in waiting.values():
        with suppress(OSError):  # its link will tell
            wire.send_frame(connection, wire.Joined(proof))
    return {number: each.connection for number, each in waiting.items()}


def _examine(connection: socket.socket, secret: bytes, terms: Terms, vacant: set[int]) -> tuple[int, bytes]:
    wire.prepare(connection)
    challenge = secrets.token_bytes(wire.NONCE_BYTES)
    wire.send_frame(connection, wire.Challenge(challenge))
    join = wire.receive_frame(connection, wire.Join)
    differences = [
        f"{name} is {value} at the worker and {join.terms.get(name)} at this stage"
        for name, value in terms.items()
        if join.terms.get(name) != value
    ]
    if not hmac.compare_digest(join.proof, wire.prove(secret, "stage", challenge, join.nonce)):
        refusal = "they have different cluster secrets"
    elif differences:
        refusal = "; ".join(differences)
    elif join.number not in vacant:
        refusal = "another stage has the same --node-rank"
    else:
        return join.number, wire.prove(secret, "leader", challenge, join.nonce)
    wire.send_frame(connection, wire.Joined(b"", refusal))
    raise wire.HandoffError(refusal)


def join_worker(settings: WorkerSettings, terms: Terms, number: int) -> socket.socket:
    """It keeps trying, as the worker may start later."""
    address, secret = join_address(*settings.leader_address), cluster_secret(settings)
    log.info("joining the worker at %s", address)
    deadline = time.monotonic() + JOIN_PATIENCE_S
    problem = ""
    while time.monotonic() < deadline:
        try:
            with socket.create_connection(settings.leader_address, wire.TIMEOUT_S) as connection:
                if refusal := _apply(connection, secret, terms, number):
                    raise StartupError(f"this stage cannot join the worker at {address}: {refusal}")
                return connection.dup()
        except (wire.HandoffError, OSError) as error:
            if str(error) != problem:
                log.info("still waiting for the worker at %s (%s)", address, error)
            problem = str(error)
        time.sleep(_RETRY_S)
    raise StartupError(f"no worker took this stage at --pipeline-leader {address} in {JOIN_PATIENCE_S:g} s: {problem}")


def _apply(connection: socket.socket, secret: bytes, terms: Terms, number: int) -> str:
    """Why it did not join, if so."""
    wire.prepare(connection)
    challenge = wire.receive_frame(connection, wire.Challenge).nonce
    nonce = secrets.token_bytes(wire.NONCE_BYTES)
    wire.send_frame(connection, wire.Join(nonce, wire.prove(secret, "stage", challenge, nonce), number, terms))
    connection.settimeout(JOIN_PATIENCE_S)
    joined = wire.receive_frame(connection, wire.Joined)
    is_proven = hmac.compare_digest(joined.proof, wire.prove(secret, "leader", challenge, nonce))
    return joined.refusal or ("" if is_proven else "it does not know the cluster secret")
