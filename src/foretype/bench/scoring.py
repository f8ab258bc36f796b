"""The log-probabilities that a back end gives to chosen tokens, along a passage."""

from collections.abc import Sequence

import numpy as np

from foretype.protocol.errors import StartupError
from foretype.protocol.request import Logprob
from foretype.runner.base import Runner
from foretype.runner.plan import SampleRule, SlotSpan, StepPlan
from foretype.runner.timing import lone_sequence


def score(runner: Runner, tokens: list[int], candidates: Sequence[Sequence[int]]) -> list[list[Logprob]]:
    """`candidates` has, for each of the last positions, up to MAX_RULES tokens that might follow it.

    A mask of one token makes the back end's own sampler score it. A position's first score also has the likeliest
    token, as its one alternative.
    """
    capacity = runner.capacity
    if len(tokens) > capacity.context:
        raise StartupError(f"this study needs a context of {len(tokens)} tokens")
    plan = lone_sequence(capacity, len(tokens))
    unscored = len(tokens) - len(candidates)
    scores: list[list[Logprob]] = []
    for start in range(0, len(tokens), capacity.step_tokens):
        chunk = tokens[start : start + capacity.step_tokens]
        rows = candidates[len(scores) : max(start + len(chunk) - unscored, 0)]
        rules = [[SampleRule(np.array([token]), int(rank == 0)) for rank, token in enumerate(row)] for row in rows]
        plan.spans = [SlotSpan(0, start, chunk, len(rows), rules)]
        runner.submit(plan)
        result = runner.collect()
        assert result
        logprobs = (result.logprobs[number] for number in range(len(result.tokens)))
        scores += [[next(logprobs) for _ in row] for row in rows]
        plan = StepPlan()
    runner.rest()
    return scores
