"""Where a hybrid model's states are kept."""

import random
from itertools import pairwise

from foretype.kv.state_places import StatePlaces

PLACES = StatePlaces("\n", map(ord, "[]^"))


def test_states_go_before_the_markers_the_line_and_the_word():
    prompt = "f" * 60 + "[" + "a" * 60 + "]" + "b" * 60 + "^" + "one\ntwo three"
    before = [len(prompt), prompt.index("\n"), prompt.index("^"), prompt.index("]"), prompt.index("[")]
    assert PLACES.choose(prompt, (), 0) == [at - 1 for at in before]


def test_one_state_serves_markers_that_are_close():
    prompt = "a" * 60 + "[name]" + "one\ntwo"
    assert PLACES.choose(prompt, (), 0) == [len(prompt) - 1, prompt.index("\n") - 1, 59]


def test_only_states_that_exist_or_will_be_passed_are_chosen():
    rng = random.Random(0)
    for _ in range(300):
        prompt = "".join(rng.choices("a\n[", [200, 20, 1], k=rng.randrange(1, 3000)))
        saved = {rng.randrange(1, len(prompt) + 1) for _ in range(rng.randrange(20))}
        resumed = rng.choice([0, *saved])
        chosen = PLACES.choose(prompt, saved, resumed)
        assert all(0 < at < len(prompt) and (at in saved or at > resumed) for at in chosen)
        assert chosen == sorted(set(chosen), reverse=True)


def test_few_states_bound_what_any_edit_computes_again():
    for length in (100, 1000, 3500, 30_000, 250_000):
        chosen = PLACES.choose("a" * length, (), 0)
        assert len(chosen) <= 2 * length.bit_length()
        for later, earlier in pairwise([*chosen, 0]):
            assert later - earlier <= 1.5 * max(length - later, 256)
