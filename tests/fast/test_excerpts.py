"""What an excerpt of a window may be, and where an answer may be ended for time."""

from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.request import Fit, Logprob, StopConditions
from foretype.text.transcript import Transcript
from foretype_gateway.editors.excerpts import LEAST_AFTER, LEAST_BEFORE, Excerpt, Excerpter
from foretype_gateway.prompt.excerpt_prompts import checksums_of, shared_tokens
from support import tokenizing

CODE = tokenizing.source("argparse")[3000:9000]
TEXTS = [CODE, CODE.replace("\n", " ", 60), "same line\n" * 600, "x" * 2000 + "\n" + "y" * 2000 + "\n" + "z" * 2000]


def excerpter_at(text, cursor):
    prefix, suffix = text[:cursor][-2500:], text[cursor:][:800]
    return Excerpter(prefix, suffix, Excerpt(0, 0, prefix.rfind("\n") + 1, len(suffix), frozenset({1, 2})))


@given(st.sampled_from(TEXTS), st.integers(0, 6000), st.lists(st.integers(-400, 400), max_size=6), st.integers(0, 900))
def test_every_excerpt_has_the_cursors_whole_line_and_a_new_one_has_the_floor(text, cursor, moves, spare):
    served = ()
    for move in (0, *moves):
        cursor = max(cursor + move, 0)
        excerpter = excerpter_at(text, cursor)
        prefix, suffix = excerpter.prefix, excerpter.suffix
        candidates = excerpter.candidates(served)
        assert candidates[0].excerpt == excerpter.whole
        for candidate in candidates:
            grown = excerpter.grown(candidate, spare) if candidate.has_new_end else candidate.excerpt
            assert not grown.lacks_part_of(candidate.excerpt)
            for excerpt in (candidate.excerpt, grown):
                assert 0 <= excerpt.start <= excerpt.start + excerpt.split <= prefix.rfind("\n") + 1
                assert len(suffix.partition("\n")[0]) <= excerpt.end <= len(suffix)
            assert len(prefix) - grown.start >= min(LEAST_BEFORE, len(prefix)) or not candidate.has_new_start
            assert grown.end >= min(LEAST_AFTER, len(suffix)) or not candidate.has_new_end
        served = excerpter.remember(grown, served)


@given(st.sampled_from(TEXTS[:3]), st.integers(2600, 5000), st.text("ab (\n", max_size=30))
def test_an_excerpt_stands_still_while_its_editor_types(text, cursor, typed):
    first = excerpter_at(text, cursor)
    excerpt = first.grown(first.candidates(())[-1], 200)
    [served] = first.remember(excerpt, ())
    later = excerpter_at(text[:cursor] + typed + text[cursor:], cursor + len(typed))
    held = later.same_as(served)
    assert (held.end, held.files) == (excerpt.end, excerpt.files)
    if text is not TEXTS[2]:  # there, the same text is as near at other places
        assert later.kept_prefix(held) == first.kept_prefix(excerpt) + typed and held.split == excerpt.split


@given(st.lists(st.integers(0, 200_000), max_size=80), st.integers(0, 80), st.integers(0, 9))
def test_checksums_tell_how_far_two_prompts_agree(tokens, same, more):
    assert 0 <= len(tokens[:same]) - shared_tokens(checksums_of(tokens), tokens[:same] + [200_001] * more) < 4


class Pieces:
    pieces = (b"fo", b"o", b" ba", b"r", b"(", b")", b" ", b"\n", b"\xc3", b"\xa9", b";")


@given(st.lists(st.integers(0, 10), min_size=1, max_size=20), st.integers(0, 20), st.sampled_from([None, "", ") + 1"]))
def test_an_answer_that_is_ended_early_is_the_start_of_the_whole_and_ends_with_a_word(tokens, heard, rest_of_line):
    fit = None if rest_of_line is None else Fit(1e-9, "x = f(", rest_of_line)
    whole, early = (Transcript(Pieces, StopConditions(20, 99, (b");",), fit=fit)) for _ in range(2))
    shown = 0
    for number, token in enumerate([*tokens, *[6] * 20]):
        if not whole.finish:
            whole.push(token, Logprob(-0.1, []))
        if number < heard and not early.finish:
            early.push(token, Logprob(-0.1, []))
            assert early.settled_words() >= shown
            shown = early.settled_words()
    if not early.finish:
        early.end_early()
        assert len(early.text) == shown and whole.text.startswith(early.text)
        assert not (early.text[-1:].isalpha() and whole.text[shown : shown + 1].isalpha())
