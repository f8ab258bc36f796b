"""Where a mixed suggestion ends, and the tokens that spell it."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.protocol.request import Logprob, StopConditions
from foretype.text.trimmer import fit_at
from foretype.text.vocabulary import Vocabulary
from foretype_gateway.workspace.cutting import CutTranscript


def streamed(pieces, confidence, suffix=""):
    """What may be shown after each of the (text, probability), which a line break follows."""
    pieces = [*pieces, ("\n", 1)]
    vocabulary = SimpleNamespace(pieces=[text.encode() for text, _ in pieces])
    transcript = CutTranscript(vocabulary, StopConditions(99, 99, (b"\n",), fit=fit_at("x = f(", suffix, confidence)))
    shown = []
    for token, (_, probability) in enumerate(pieces):
        if not transcript.finish:
            transcript.push(token, Logprob(math.log(probability), []))
            shown.append(transcript.text[: transcript.settled()].decode())
    assert transcript.finish
    return shown


@pytest.mark.parametrize(
    ("pieces", "confidence", "expected"),
    [
        ([("total", 0.9), (" +", 0.4), (" a", 0.9)], 0.3, "total"),
        ([("total", 0.9), (" +", 0.9), (" amount", 0.9)], 0.3, "total + amount"),
        ([("total", 0.9), (" +", 0.4), (" a", 0.9)], 1e-9, "total + a"),
        ([("a", 0.1)], 0.3, ""),
        ([("a_long_name", 0.1)], 0.3, "a_long_name"),
        ([("a_long_name", 0.1)], 0.5, ""),
        ([("tot", 0.9), ("al", 0.01)], 0.3, ""),
    ],
)
def test_length_is_weighed_against_doubt(pieces, confidence, expected):
    assert streamed(pieces, confidence)[-1] == expected


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.sampled_from(["ab", "c", " d", " ", "(", ")", ",", '"']), st.floats(0.2, 1)), max_size=14),
    st.sampled_from([1e-9, 0.1, 0.3]),
    st.sampled_from(["", ")", "ab, c)", "\nab"]),
)
def test_nothing_that_was_streamed_is_taken_back(pieces, confidence, suffix):
    *earlier, last = streamed(pieces, confidence, suffix)
    assert all(map(last.startswith, earlier)) and "".join(text for text, _ in pieces).startswith(last)


@given(st.lists(st.text("abc", max_size=3), min_size=1, max_size=12), st.text("abc", max_size=8))
def test_a_spelling_takes_the_longest_token_at_each_place(pieces, text):
    vocabulary = Vocabulary.__new__(Vocabulary)
    vocabulary.pieces = [piece.encode() for piece in pieces]
    expected, left = [], text
    while left and (longest := max(filter(left.startswith, pieces), key=len, default="")):
        expected.append(longest)
        left = left[len(longest) :]
    assert [pieces[token] for token in vocabulary.spelling_of(text.encode())] == ([] if left else expected)
