"""Tensor parallelism: every rank's runner gets the same plans, and the same calls in the same order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec

from foretype.runner.base import Runner
from foretype.runner.plan import StepPlan, StepResult

_COLLECT = b""  # in place of a plan, and as the answer once the step is collected

# Only rank 0's samples count, so healing masks and the prefix index, which msgpack cannot hold, are sent as None.
_encode = msgspec.msgpack.Encoder(enc_hook=lambda _value: None).encode
_decode = msgspec.msgpack.Decoder(StepPlan).decode


class ParallelRunner(Runner):
    """Rank 0's runner. It cannot be interrupted, as ranks cannot leave a step one by one."""

    def __init__(self, own: Runner, followers: Sequence[Connection], abandon: Callable[[str], NoReturn]) -> None:
        self._own = own
        self._followers = followers
        self._abandon = abandon
        self.name = own.name
        self.layout = own.layout
        self.memory = own.memory
        self.capacity = own.capacity
        self.max_in_flight = own.max_in_flight
        self.padded_sizes = own.padded_sizes

    def submit(self, plan: StepPlan) -> None:
        with self._fatal_on_failure():
            self._send(_encode(plan))
            self._own.submit(plan)

    def collect(self) -> StepResult | None:
        with self._fatal_on_failure():
            self._send(_COLLECT)
            result = self._own.collect()
            for follower in self._followers:
                follower.recv_bytes()  # its part of the KV may be offered only once it is in place
            return result

    def _send(self, message: bytes) -> None:
        for follower in self._followers:
            follower.send_bytes(message)

    @contextmanager
    def _fatal_on_failure(self) -> Iterator[None]:
        """After a failure the ranks are out of step, and would wait for each other for ever."""
        try:
            yield
        except (MemoryError, RuntimeError, OSError, EOFError) as error:
            self._abandon(f"a step failed ({type(error).__name__}: {error})")


def follow(runner: Runner, leader: Connection) -> NoReturn:
    """The other ranks' side. Raises EOFError when rank 0 is gone."""
    while True:
        message = leader.recv_bytes()
        if message == _COLLECT:
            runner.collect()
            leader.send_bytes(_COLLECT)
        else:
            runner.submit(_decode(message))
