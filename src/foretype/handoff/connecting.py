"""How a receiver connects to a sender: it tries each transport, with a handshake and a trial block."""

import hashlib
import hmac
import logging
import secrets
import socket
from typing import NamedTuple

from foretype.handoff import wire
from foretype.handoff.config import HandoffConfig
from foretype.handoff.transports import TRANSPORTS, Transport
from foretype.kv.memory import BlockMemory
from foretype.protocol.messages import Address

log = logging.getLogger(__name__)


class Channel(NamedTuple):
    name: str  # the transport's
    connection: socket.socket
    transport: Transport


def connect(config: HandoffConfig, address: Address) -> Channel:
    """Over the first transport that works. It writes to no block but the pool's spare."""
    failures = []
    for name in config.transports:
        try:
            channel = _open(name, config, address)
        except Exception as error:  # such as a missing library; the next transport may still work
            failures.append(f"{name}: {error}")
        else:
            if failures:
                log.info("using %s with %s (%s)", name, address.worker, "; ".join(failures))
            return channel
    raise wire.HandoffError(f"no transport works ({'; '.join(failures)})")


def _open(name: str, config: HandoffConfig, address: Address) -> Channel:
    kind = TRANSPORTS[name]
    make_transport = kind.load()  # before the peer is kept waiting for an import
    if kind.local:
        connection = socket.socket(socket.AF_UNIX)
    else:
        connection = socket.create_connection((address.host, address.port), wire.TIMEOUT_S)
    channel = Channel(name, connection, make_transport(connection, config.memory))
    try:
        wire.prepare(connection)
        if kind.local:
            connection.connect(address.socket_path)
        welcome = _shake_hands(channel, config)
        channel.transport.open(sending=False)
        _check_trial_block(channel, config.memory, welcome)
    except BaseException:
        channel.transport.close()
        raise
    return channel


def _shake_hands(channel: Channel, config: HandoffConfig) -> wire.Welcome:
    challenge = wire.receive_frame(channel.connection, wire.Challenge).nonce
    nonce = secrets.token_bytes(wire.NONCE_BYTES)
    proof = wire.prove(config.secret, "receiver", challenge, nonce)
    wire.send_frame(channel.connection, wire.Hello(nonce, proof, config.layout, channel.name))
    welcome = wire.receive_frame(channel.connection, wire.Welcome)
    if not hmac.compare_digest(welcome.proof, wire.prove(config.secret, "sender", challenge, nonce)):
        raise wire.HandoffError("the sender does not know the cluster secret")
    return welcome


def _check_trial_block(channel: Channel, memory: BlockMemory, welcome: wire.Welcome) -> None:
    with memory.spare_lock:
        with memory.writing(memory.spare) as block:
            block[:] = bytes(len(block))
        channel.transport.receive([welcome.trial_block], [memory.spare])
        if hashlib.sha256(memory.read(memory.spare)).digest() != welcome.trial_digest:
            log.critical("SELF-CHECK FAILED for the %s transport, which damaged a block; not using it", channel.name)
            raise wire.HandoffError("it damaged the trial block")
