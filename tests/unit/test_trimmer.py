"""A suggestion fits its place, ends on a word boundary, and never takes back what it has streamed."""

import math
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.messages import Logprob, StopConditions
from foretype.text.transcript import Transcript
from foretype.text.trimmer import fit_at


def suggest(place, pieces, probabilities=None, *, ends=True, stops=(), replaces_closers=False):
    """`place` has the cursor as ▮. The model says `pieces`, and then its end token if it `ends`."""
    prefix, suffix = place.split("▮")
    pieces = [*pieces, *[b""] * ends]
    fit = fit_at(prefix, suffix, 0.3, replaces_closers)
    stopping = StopConditions(len(pieces), 10**6, stops, (len(pieces) - 1,) if ends else (), fit=fit)
    transcript, streamed = Transcript(SimpleNamespace(pieces=pieces), stopping), b""
    for token, probability in zip(range(len(pieces)), [*(probabilities or ()), *[1] * len(pieces)], strict=False):
        transcript.push(token, Logprob(math.log(probability), []))
        settled = bytes(transcript.text[: transcript.settled()])
        assert settled.startswith(streamed)
        streamed = settled
        if transcript.finish:
            return streamed.decode()
    raise AssertionError("it never finished")


def in_bytes(text):
    return [bytes([byte]) for byte in text.encode()]


@pytest.mark.parametrize(
    ("place", "said", "shown"),
    [
        # What already follows the cursor.
        ("print(len(items▮))", "))", ""),
        ("print(len(items▮))", ".keys()))", ".keys()"),
        ("print(len(items▮)", "))", ")"),
        ("print(▮)", "len(items))", "len(items)"),
        ("return json.load(▮file)", "file)", ""),
        ("return json.lo▮file)", "ad(file)", "ad("),
        ("f(▮a)", "g(a), a)", "g(a),"),
        ("return json.l▮ad(file)", "oad(file)", "o"),
        ("f(▮, b)", "g(a, c), b)", "g(a, c)"),
        ("f(a▮, b)", ")", ""),
        ('print("hel▮")', 'lo, world")', "lo, world"),
        ("let x = f(a▮;", ", b);", ", b)"),
        ("x = ▮ + 1", "y\nz = 2", "y"),
        ("call(\n    a,▮\n)", " b)", " b"),
        # Whole lines below.
        ("a = 1\n▮\n\nreturn a\n", "b = 2\nreturn a\n", "b = 2"),
        ("a = 1\n▮\nreturn a\n", "return a\nmore", ""),
        ("a = 1\n▮\nreturn a\n", "return", "return"),
        ("a = 1\n▮\nreturn a\n", "b = 2\nreturn", "b = 2"),
        ("if (x) {▮\n}\n", "\n    y();\n}\n", "\n    y();"),
        # Whitespace.
        ("x = 1▮", "\n\n   ", ""),
        ("x =▮", " 1  \n", " 1"),
        # Loops.
        ("▮", "I am a student. " * 5, "I am a student."),
        ("x = [▮", "a, " * 30, "a,"),
        ("x = [▮", "0, 0, 0]", "0, 0, 0]"),
        ("▮", "f(1)\ng(1)\ng(1)\ng(1)\n", "f(1)\ng(1)"),
        ("print(x)\n▮", "print(x)\nprint(x)\n", ""),
        ("self.a = a\n▮", "self.b = b\nself.c = c", "self.b = b\nself.c = c"),
        # Blocks.
        ("def f():\n    a = ▮", "1\n    return a\n\ndef g():", "1\n    return a"),
        ("def f():▮", "\n    if a:\n        b()\n    c()\nprint(f())", "\n    if a:\n        b()\n    c()"),
        ("fn f() {\n    if a {▮", "\n        b();\n    } else {\n", "\n        b();\n    }"),
        ("fn f() {\n\tlet a▮", " = 1;\n\tb(a);\n}\n", " = 1;\n\tb(a);"),
        ("class A:\n▮", "    x = 1\n    y = 2\nz = 3", "    x = 1\n    y = 2"),
    ],
)
def test_a_suggestion_fits_its_place_however_it_is_split_into_tokens(place, said, shown):
    assert suggest(place, in_bytes(said)) == suggest(place, [said.encode()]) == shown


@pytest.mark.parametrize(
    ("pieces", "probabilities", "shown"),
    [
        ([" to", " the", " end"], [0.8, 0.5, 0.5], " to the"),
        ([" to", " under", "stand"], [0.8, 0.5, 0.5], " to"),
        ([" a", "_b", "(", "c"], [0.9, 0.9, 0.9, 0.1], " a_b("),
        ([" I", " don", "'t"], [0.9, 0.9, 0.1], " I"),
        ([" a", " ", "b"], [0.9, 0.9, 0.1], " a"),
        ([" a", " ==", "= b"], [0.9, 0.9, 0.1], " a"),
        ([" à", " vé", "lo"], [0.9, 0.9, 0.1], " à"),
        (["今日", "は", "晴れ"], [0.9, 0.9, 0.1], "今日は"),
        ([" to"], [0.29], ""),
        ([" a", " b", "\n"], [0.6, 0.6, 0.01], " a b"),
    ],
)
def test_it_ends_at_the_last_word_boundary_that_is_likely_enough(pieces, probabilities, shown):
    assert suggest("x▮", [piece.encode() for piece in pieces], probabilities, stops=(b"\n",)) == shown


def test_the_token_limit_leaves_no_half_word_and_no_endless_run():
    assert suggest("x▮", in_bytes(" to underst"), ends=False) == " to"
    assert suggest("x▮", in_bytes(" f(a)"), ends=False) == " f(a)"
    assert suggest("#▮", in_bytes(" " + "=" * 99), ends=False) == ""


@pytest.mark.parametrize(
    ("place", "said", "shown"),
    [
        ("print(len(it▮", "ems)", ""),
        ("print(len(it▮", "ems)) # x", "ems)) # x"),
        ('name = "a▮', "bc", ""),
        ('name = "a▮', 'bc"', 'bc"'),
        ("x = a▮", "bc", "bc"),
        ("print(it▮, x)", "ems", "ems"),
    ],
)
def test_where_a_plug_in_overwrites_the_lines_closers_a_suggestion_brings_them_back(place, said, shown):
    assert suggest(place, in_bytes(said), replaces_closers=True) == shown


texts = st.lists(st.sampled_from(["a", "bc", "é", "索", " ", "\n", "\n  ", "(", ")", '"', ";", "'", "\t"]), max_size=30)


@given(texts, texts, texts, st.integers(0, 40), st.booleans(), st.booleans(), st.sampled_from([(), (b"\n\n", b";a")]))
def test_any_suggestion_is_a_trimmed_beginning_of_what_the_model_said(
    before, after, said, unlikely, ends, replaces_closers, stops
):
    place, pieces = f"{''.join(before)}▮{''.join(after)}", [each.encode() for each in said] or [b"a"]
    probabilities = [0.1 if index == unlikely else 1 for index in range(len(pieces))]
    shown = suggest(place, pieces, probabilities, ends=ends, stops=stops, replaces_closers=replaces_closers)
    assert b"".join(pieces[:unlikely]).decode().startswith(shown) and shown == shown.rstrip()
    following = b"".join(pieces).decode()[len(shown) :]
    if shown and not re.match(r"\w", place.partition("▮")[2]):  # else it may end where the rest of its word stands
        assert not re.fullmatch("[a-zé]{2}", shown[-1] + following[:1])
