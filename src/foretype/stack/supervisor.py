"""Starts again the children of `foretype up` that die."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.stack.processes import Child
from foretype.stack.stack import Stack

_CHECK_S = 0.25
_RESTART_PAUSE_S = 1.0  # from a child's last start, so that one which cannot start does not spin


@contextmanager
def supervised(stack: Stack, say: Callable[[str], None]) -> Iterator[None]:
    """On a thread, so that it goes on while the start waits for the other services, or for Redis."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_CHECK_S):
            for child in list(stack.group.children):
                has_died = child.has_joined and not child.is_running
                if not has_died or time.monotonic() - child.started <= _RESTART_PAUSE_S:
                    continue
                if _was_replaced(stack, child):
                    say(f"The {child.name} was stopped, and others serve its model; not starting it again.")
                    stack.group.children.remove(child)
                else:
                    say(f"The {child.name} {child.how_it_ended}; starting it again.")
                    child.start()

    thread = threading.Thread(target=watch, name="supervisor")
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _was_replaced(stack: Stack, child: Child) -> bool:
    """Whether it is a worker that was drained after its owner had started others, as in a change of weights.

    Those count only if every gateway would send them requests now.
    """
    if child.process.returncode != 0 or not child.name.endswith("worker"):
        return False
    model = parse_model(child.variables["FORETYPE_MODEL"]).name
    own = {(socket.gethostname(), each.process.pid) for each in stack.group.children}
    with suppress(StartupError):
        cluster = stack.snapshot(patience_s=0).cluster
        roles = {Role.DECODE, Role(child.name.removesuffix("-worker"))}
        gateways = [gateway for gateway in cluster.gateways.values() if model in gateway.models]
        return any(
            worker.role in roles
            and (worker.host, worker.pid) not in own
            and all(gateway.can_use(worker) for gateway in gateways)
            for workers in cluster.revisions(model).values()
            for worker in workers
        )
    return False
