"""A pipeline in this process, with a thread for each earlier stage."""

import threading
from functools import partial
from queue import SimpleQueue

from foretype.engine.batcher import Features
from foretype.engine.engine import Engine
from foretype.kernels.backend import Capacity
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.step_timer import StepTimer
from foretype.runner.host import HostRunner
from foretype.runner.host_tier import add_host_tier
from foretype.runner.parallel import PipelineRunner, follow
from foretype.runner.team import Team
from foretype.text.vocabulary import Vocabulary
from support.engines import make_backend


class Threads:
    def __init__(self, runners):
        self._orders, self._collected = [SimpleQueue() for _ in runners], [SimpleQueue() for _ in runners]
        for runner, orders, collected in zip(runners, self._orders, self._collected, strict=True):
            threading.Thread(target=follow, args=(runner, orders.get, partial(collected.put, 0)), daemon=True).start()

    def order(self, order):
        for orders in self._orders:
            orders.put(order)

    def wait_for_step(self):
        for collected in self._collected:
            collected.get(timeout=60)

    def abandon(self, reason):
        raise AssertionError(reason)


def make_pipeline(model, stages, blocks=64, step_tokens=48, max_running=16, kind="cpu", host_blocks=0, **features):
    """An engine like that of `make_engine`. Its `backends` are in the order of their layers."""
    capacity = Capacity(512, step_tokens, max_running, blocks)

    def pass_on(sender, residual):
        teams[(sender + 1) % stages].deliver(residual)

    teams = [Team(number, 1, stages, post=partial(pass_on, number)) for number in range(stages)]
    backends = [make_backend(kind, model, capacity, threads=1, stage=stage, stages=stages) for stage in range(stages)]
    own, *others = (HostRunner(backends[team.shard.stage], capacity, team, team.is_last_stage) for team in teams)
    for runner in (own, *others) if host_blocks else ():
        add_host_tier(runner, host_blocks)
    timer = StepTimer(step_s=1.0, token_s=0.1)
    engine = Engine(Vocabulary(Checkpoint(str(model))), own.capacity, Features(**features), timer, stages=stages)
    engine.runner, engine.backends = PipelineRunner(own, Threads(others), stages), backends
    return engine
