"""Times steps on an idle runner. They overwrite the first slot and the first blocks of the pool."""

import time

from foretype.kv import blocks_for
from foretype.protocol.request import SamplingParams
from foretype.protocol.step_timer import StepTimer
from foretype.runner.base import Capacity, Runner
from foretype.runner.plan import BlockUpdate, SlotSetup, SlotSpan, StepPlan


def lone_sequence(capacity: Capacity, tokens: int) -> StepPlan:
    """Without spans yet. It sets the first slot up for a greedy prompt, in the first blocks of the pool."""
    blocks = blocks_for(tokens)
    state_blocks = list(range(blocks, blocks + capacity.working_state_blocks))
    return StepPlan(
        setups=[SlotSetup(0, SamplingParams(), tokens, None, state_blocks=state_blocks)],
        block_updates=[BlockUpdate(0, 0, list(range(blocks)))],
    )


def _time_step(runner: Runner, tokens: int, runs: int) -> float:
    """The seconds of the fastest run of one greedy step, from the start of a sequence."""
    plan = lone_sequence(runner.capacity, tokens)
    plan.spans = [SlotSpan(0, 0, [0] * tokens, wanted=1)]
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        runner.submit(plan)
        runner.collect()
        times.append(time.perf_counter() - began)
    runner.rest()
    return min(times)


def measure_step_timer(runner: Runner) -> StepTimer:
    """This also brings the weights into memory before the first request."""
    large = min(max(runner.capacity.step_tokens // 2, 1), runner.capacity.context)
    return StepTimer(step_s=_time_step(runner, 1, runs=4), token_s=_time_step(runner, large, runs=2) / large)
