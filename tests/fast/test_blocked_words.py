"""Blocked words in text, however it is cut into pieces."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.text.blocked import BlockedWords, WordFilter
from foretype.text.words import gist, is_inside_word, without_accents_or_case


def shown(words, before, pieces):
    """What has been cleared after each piece, and whether a word was found."""
    reader, answer, cleared = WordFilter([BlockedWords(words)], before), b"", []
    for number, piece in enumerate(pieces, start=1):
        answer += piece
        reader.read(answer, is_whole=number == len(pieces))
        cleared.append(answer[: reader.cleared].decode(errors="ignore"))
        if reader.has_found:
            break
    return cleared, reader.has_found


@pytest.mark.parametrize(
    ("word", "before", "answer", "is_blocked"),
    [
        ("ass", "a", " class assumes", False),
        ("ass", "an", " ASS.", True),
        ("ass", "an a", "ss", True),
        ("ass", "a cl", "ass", False),
        ("ass", "my", "_ass_", True),
        ("ass", "an ass", " is", True),
        ("ass", "an ass", "ortment", False),
        ("ass", "an ass is", " a donkey", False),
        ("kill me", "how to kill m", "e", True),
        ("kill me", "how to Kill \n ", " me now", True),
        ("kill me", "how to kill m", "eadow grass", False),
        ("straße", "die", " STRASSE", True),
        ("ano", "un", " año", False),
        ("cafe", "a", " cafe\u0301", False),
        ("café", "a", " CAFE\u0301!", True),
        ("don't", "I", " don’t", True),
        ("darn", "oh", " ｄａｒｎ", True),
        ("ばか", "この", "ばかもの", True),
        ("कम", "यह", " कमी", False),
        ("c++", "in", " C++17", True),
    ],
)
def test_a_word_counts_whole_in_any_case_and_in_any_pieces(word, before, answer, is_blocked):
    data = answer.encode()
    for pieces in ([data], [bytes([byte]) for byte in data]):
        cleared, has_found = shown([word], before, pieces)
        assert has_found == is_blocked and (cleared[-1] == answer) != is_blocked


TEXT = st.text("abAB .\n", max_size=8)


@given(st.lists(st.from_regex(r"[ab]{1,2}( [ab]{1,2})?", fullmatch=True), min_size=1, max_size=3), TEXT, st.lists(TEXT))
def test_nothing_that_is_cleared_holds_a_word_and_a_clean_answer_comes_whole(words, before, pieces):
    def holds_one(text):
        patterns = (re.compile(r"\b" + word.replace(" ", r"\s+") + r"\b", re.IGNORECASE) for word in words)
        matches = (each.match(before + text, start) for each in patterns for start in range(len(before + text)))
        return any(match and match.end() >= len(before) for match in matches)

    cleared, has_found = shown(words, before, [piece.encode() for piece in [*pieces, ""]])
    assert has_found == holds_one("".join(pieces))
    assert not any(holds_one(text) for text in cleared if text) and cleared == sorted(cleared)
    assert has_found or cleared[-1] == "".join(pieces)


@pytest.mark.parametrize("text", ["sho|e", "don|'t", "don'|t", "e|-mail", "e-|mail", "3|.14", "3.|14", "1|,000", "3|."])
def test_places_inside_a_word_or_a_number(text):
    assert is_inside_word(*text.split("|"))


@pytest.mark.parametrize("text", ["shoe| ", "shoe|.", "end.|Next", "3|. ", "3.| ", "dogs|' ", "a |-b", "日|本", "|a"])
def test_places_between_them(text):
    assert not is_inside_word(*text.split("|"))


def test_what_counts_as_the_same():
    assert len({gist(text) for text in ("a Cake", "a cake.", 'a cake?!"', "a cake, ")}) == 1
    assert len({gist(text) for text in ("a cake", "a cakes", "a cake (", "a, cake")}) == 4
    assert without_accents_or_case("Crème  BRÛLÉE Øl Łódź İzmir Straße") == "creme brulee ol lodz izmir strasse"
    assert without_accents_or_case("कमी") != without_accents_or_case("कम")
