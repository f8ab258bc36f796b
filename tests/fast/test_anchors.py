"""The rules of anchoring, for editors that type, delete and jump about in a real file."""

import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.text.infill import Infill
from foretype.text.line_endings import normalize_newlines
from foretype_gateway.editors import slides
from foretype_gateway.editors.recognition import Editors, WindowSignature
from support import tokenizing

FILE = "import first\n" + tokenizing.source("argparse")[3000:23_000]
SNIPPETS = [f"# from {name}.py\n{tokenizing.source(name)[1000:1500]}\n" for name in ("bisect", "heapq", "shlex")]


def by_lines(before, after):
    return "\n".join(before.split("\n")[-41:]), "\n".join(after.split("\n")[:16])


def by_characters(before, after):
    return before[-1500:], after[:500]


def by_budget(before, after):
    """Whole lines up to a limit, as with plug-ins that count tokens. Its size wavers in every unit."""
    return before if len(before) <= 1500 else before[-1500:].partition("\n")[2], after[:500].rpartition("\n")[0]


def whole_file(before, after):
    return before, after


SLIDING = [by_lines, by_characters, by_budget]
edits = st.lists(
    st.sampled_from(["x", "yz ", "\n", "\n    ", "\n\n", "pass\n"])
    | st.tuples(st.just("delete"), st.integers(1, 3))
    | st.tuples(st.just("move"), st.integers(-200, 200) | st.integers(-6000, 6000)),
    min_size=5,
    max_size=40,
)
cursors = st.integers(0, 2500) | st.integers(0, len(FILE))


def states(cursor, actions, text=FILE):
    """The text before and after the cursor. The first line is never edited."""
    first_line = text.find("\n") + 1
    cursor = max(cursor, first_line)
    yield text[:cursor], text[cursor:]
    for action in actions:
        if isinstance(action, str):
            text, cursor = text[:cursor] + action + text[cursor:], cursor + len(action)
        elif action[0] == "delete":
            start = max(cursor - action[1], first_line)
            text, cursor = text[:start] + text[cursor:], start
        else:
            cursor = min(max(cursor + action[1], first_line), len(text))
        yield text[:cursor], text[cursor:]


class Editor:
    def __init__(self, session="", editors=None, key="key"):
        self.session, self.editors, self.key = session, editors or Editors(8 << 20), key

    def send(self, prefix, suffix, anchored=True):
        self.state, self.cut = self.editors.visit(
            WindowSignature([self.key], self.session, Infill(prefix, suffix)), anchored
        )
        return self.cut

    def sees(self, prefix, suffix):
        cut, prefix = self.send(prefix, suffix), normalize_newlines(prefix)
        return prefix[: cut.head] + prefix[cut.start :], normalize_newlines(suffix)[: cut.end]


def typing(lines, cursor=9000):
    typed = [key for number in range(lines) for key in f"\n        total_{number} = count(items, {number})"]
    return list(states(FILE.index("\n", cursor), typed))


@given(st.sampled_from(SLIDING), cursors, edits, st.sampled_from(["", "s"]), st.sampled_from(["", *SNIPPETS]))
def test_at_most_a_quarter_goes_and_only_from_the_windows_far_ends(window, cursor, actions, session, snippet):
    editor = Editor(session)
    for state in states(cursor, actions):
        prefix, suffix = window(*state)
        above, below = editor.sees(snippet + prefix, suffix)
        assert above.startswith(snippet) and prefix.endswith(above[len(snippet) :].lstrip("\n"))
        assert suffix.startswith(below)
        assert 4 * len(above[len(snippet) :]) >= 3 * len(prefix) and 4 * len(below) >= 3 * len(suffix)
        assert editor.cut.start <= editor.cut.split <= max((snippet + prefix).rfind("\n") + 1, editor.cut.start)


@given(st.sampled_from([*SLIDING, whole_file]), cursors, edits, st.sampled_from(["", "s"]))
def test_a_window_that_begins_at_the_top_is_served_whole(window, cursor, actions, session):
    editor = Editor(session)
    for before, after in states(cursor, actions):
        prefix, suffix = window(before, after)
        seen = editor.sees(prefix, suffix)
        assert prefix != before or seen == (prefix, suffix)


@pytest.mark.parametrize(("window", "step"), [(by_lines, 1), (by_characters, 1), (by_budget, 7)])
def test_sliding_up_to_the_very_top_brings_the_imports_back(window, step):
    editor, was_cut = Editor(), False
    for cursor in [*range(2000, 2400, step), *range(2400, 0, -step)]:
        prefix, suffix = window(FILE[:cursor], FILE[cursor:])
        above, _ = editor.sees(prefix, suffix)
        was_cut |= above != prefix
        assert len(prefix) < cursor or above == prefix
    assert was_cut


@given(st.integers(0, 5000), st.integers(200, 4000), edits, st.data())
def test_a_fixed_start_is_served_whole_even_as_lines_are_added_at_the_top(start, cursor, actions, data):
    editor, added = Editor(), []
    for before, after in states(cursor, actions, FILE[FILE.index("\n", start) + 1 :]):
        change = data.draw(st.sampled_from(["", "", "add", "add"]))
        added = [f"value_{len(added)} = 0\n", *added] if change else added
        assert editor.sees("".join(added) + before, after) == ("".join(added) + before, after)


def test_removing_a_whole_files_first_lines_is_no_slide():
    editor, lines = Editor(), FILE[:9000].splitlines(keepends=True)
    for removed in range(8):
        prefix = "".join(lines[removed:]) + "x" * removed
        assert editor.sees(prefix, FILE[9000:]) == (prefix, FILE[9000:])


def test_snippets_that_change_or_change_places_are_never_cut():
    for window in SLIDING:
        editor, chance, snippets = Editor(), random.Random(0), ""
        for number, state in enumerate(typing(12)):
            if number % 100 == 0 or 200 < number < 230:
                snippets = "".join(chance.sample(SNIPPETS, chance.randint(1, 3)))
            prefix, suffix = window(*state)
            assert editor.sees(snippets + prefix, suffix)[0].startswith(snippets)


@pytest.mark.parametrize("window", SLIDING)
@pytest.mark.parametrize("header", ["", "# language: python\n# indentation: 4 spaces\n"])
def test_typing_holds_the_start_the_split_and_the_end_still(window, header):
    editor, layouts = Editor(), []
    for state in typing(20):
        prefix, suffix = window(*state)
        above, below = editor.sees(header + prefix, suffix)
        layouts.append((above[: editor.cut.split - editor.cut.start + editor.cut.head], below))
    assert len(layouts) > 700 and len(set(layouts)) <= 7


def test_enter_keeps_the_split_where_each_key_takes_a_character_from_the_suffix():
    editor, splits = Editor(), set()
    for before, after in typing(4, cursor=1000):
        assert editor.sees(before, after[: 6000 - len(before)]) == (before, after[: 6000 - len(before)])
        splits.add(editor.cut.split)
    assert len(splits) == 1


def test_moving_about_holds_the_end_and_a_line_that_was_visited_gets_its_prompt_again():
    editor, ends = Editor(), [at for at in range(9000, 12_000) if FILE[at] == "\n"]
    seen = [(editor.sees(*by_lines(FILE[:at], FILE[at:])), editor.cut) for at in (ends[i] for i in (0, 1, 2, 3, 2))]
    assert len({below[-60:] for (_, below), _ in seen[1:]}) == 1 and seen[2] == seen[4]
    assert seen[1][0][1] != by_lines("", FILE[ends[1] :])[1]


@given(st.sampled_from([*SLIDING, whole_file]), cursors, edits, st.booleans(), st.booleans())
@settings(max_examples=50)
def test_line_endings_and_a_bom_change_no_cut(window, cursor, actions, crlf, bom):
    plain, saved = Editor(), Editor()
    for before, after in states(cursor, actions):
        prefix, suffix = window(before, after)
        sent = [text.replace("\n", "\r\n") if crlf else text for text in (prefix, suffix)]
        assert saved.send("\ufeff" * (bom and prefix == before) + sent[0], sent[1]) == plain.send(prefix, suffix)


def test_a_window_of_characters_that_counts_carriage_returns_is_anchored_too():
    editor = Editor()
    starts = {
        editor.sees(*by_characters(before.replace("\n", "\r\n"), after.replace("\n", "\r\n")))[0][:100]
        for before, after in typing(6)
    }
    assert len(starts) <= 3  # as first sent, and then an anchor or two


def test_a_new_anchor_is_the_start_of_a_definition_where_there_is_one():
    text = "".join(f"def f{n}():\n    a = {n}\n\n    b = a * {n}\n    return a + b\n\n" for n in range(200))
    for cursor in range(4000, 5000, 37):
        editor = Editor()
        editor.send(*by_characters(text[:cursor], ""))
        assert editor.sees(*by_characters(text[: cursor + 1], ""))[0].startswith("def f")


def test_a_file_of_very_short_lines_is_anchored():
    editor, text = Editor(), "".join(f"{number}\n" for number in range(3000))
    assert len({editor.sees(*by_characters(text[:at], text[at:]))[0][:100] for at in range(9000, 9200)}) == 2


def test_text_with_no_line_break_is_anchored_at_a_word():
    editor, text = Editor(), FILE.replace("\n", " ")
    assert len({editor.sees(*by_characters(text[:at], text[at:]))[0][:100] for at in range(9000, 9200)}) == 2


@pytest.mark.parametrize("unit", ["a", "ab ", "same line\n", "\n", "x = 1\n" * 20 + "y\n"])
def test_repetitive_text_takes_work_in_proportion_to_its_size(unit, monkeypatch):
    """Counts calls, each of which passes over the text at most once, and the comparisons that are made by bisection."""

    def calls(size):
        editor, text, count = Editor(), (unit * size)[:size], [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            for shift in range(6):
                editor.send(text[shift:] + f"#{shift}" * 200 + text[: size // 2], text)
        finally:
            sys.setprofile(None)
        return count[0]

    compared, common_length = [], slides._common_length
    monkeypatch.setattr(slides, "_common_length", lambda *texts: compared.append(1) or common_length(*texts))
    assert calls(80_000) < 2 * calls(20_000) and len(compared) < 12 * 4 * 20


def test_a_request_that_is_not_anchored_leaves_the_anchor_alone():
    editor, windows = Editor(), [by_characters(*state) for state in typing(1)]
    editor.send(*windows[0])
    start = editor.sees(*windows[1])[0][:100]
    assert editor.send(*windows[2], anchored=False) is None
    assert editor.sees(*windows[3])[0][:100] == start != windows[3][0][:100]


@pytest.mark.parametrize("anchored", [True, False])
def test_an_editor_keeps_its_name_and_others_have_their_own(anchored):
    editors, names = Editors(8 << 20), {}
    people = {"one": ("key", 5000), "elsewhere": ("key", 15_000), "another key": ("other", 5000)}
    for states_now in zip(*(typing(8, cursor) for _, cursor in people.values()), strict=True):
        for (person, (key, _)), state in zip(people.items(), states_now, strict=True):
            editor = Editor(editors=editors, key=key)
            editor.send(*by_characters(*state), anchored)
            names.setdefault(person, set()).add(editor.state.name)
    assert [len(each) for each in names.values()] == [1, 1, 1] and len(set.union(*names.values())) == 3


def test_a_session_is_one_editor_wherever_it_goes():
    editor, names = Editor("s"), set()
    for at in (3000, 15_000, 10, 9000):
        editor.send(*by_lines(FILE[:at], FILE[at:]))
        names.add((editor.state.name, editor.state.revision or "first"))
        editor.state.revision = "first"
    assert len(names) == 1 and editor.state.visits == 4


def test_what_is_remembered_has_a_limit_and_the_latest_editors_stay():
    editors = Editors(200_000)
    steady = Editor(editors=editors)
    for number, state in enumerate(typing(6)):
        Editor(str(number), editors).send(FILE[: 50 * number], "")
        steady.send(*by_characters(*state))
        assert editors.size_bytes <= 200_000
    assert steady.state.visits == number + 1
    assert Editor(editors=Editors(0)).sees(FILE * 10, "x") == (FILE * 10, "x")
