"""The figures of `foretype bench compare`, and their intervals."""

import random

from foretype.bench.runner import Outcome
from foretype.bench.usefulness import Tally, estimate, tally_blocks
from foretype.bench.workloads import Ask, EditFacts, Plan


def test_a_suggestion_is_right_if_it_is_then_typed_and_saves_each_keystroke_once():
    said = ["items))", "tems", "x", " ", "s"]
    asks = [Ask("", 1, edit=EditFacts(True, "))", "items"[typed:])) for typed in range(5)]
    outcomes = [Outcome(ask, 0, ended=1, text=text) for ask, text in zip(asks, said, strict=True)]
    outcomes[-1].status = "failed"
    assert tally_blocks(Plan([asks]), reversed(outcomes)) == [Tally(5, 3, 2, 5, 4, [1] * 4)]


def test_pairing_shows_a_small_difference_that_the_separate_intervals_hide():
    chance = random.Random(0)
    first = [Tally(20, 20, chance.randint(1, 15), 20, 0, [1.0]) for _ in range(40)]
    second = [Tally(20, 20, block.right + 1, 20, 0, [2.0]) for block in first]
    (own, nothing), (other, ratios) = estimate([first, second])
    assert own["right"].low < own["right"].value < other["right"].value < own["right"].high and not nothing
    assert 1 < ratios["right"].low < ratios["right"].value < ratios["right"].high
    assert ratios["p50_ms"].value == 2 and "saved" not in ratios  # it would be a multiple of 0
