"""A suggestion fits its place, ends on a word boundary, and never takes back what it has streamed."""

import math
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.protocol.request import Logprob, StopConditions
from foretype.text.transcript import Transcript
from foretype.text.trimmer import Trimmer, fit_at


def suggest(place, pieces, probabilities=None, *, ends=True, stops=(), replaces_closers=False, **file):
    """`place` has the cursor as ▮. The model says `pieces`, and then its end token if it `ends`."""
    prefix, suffix = place.split("▮")
    pieces = [*pieces, *[b""] * ends]
    fit = fit_at(prefix, suffix, 0.3, replaces_closers, **file)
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
        ("f(▮, c)", "a, b, c)\n", "a, b"),
        ("f(a▮)", ").g(b)\n", ").g(b"),
        ("return ▮done", "not done\n", "not "),
        ("f(a, ▮)", "b, function() {\n", "b, function()"),
        ("f(▮\n)", "a)", "a"),
        # Whole lines below.
        ("  <td▮\n  <td></td>", "></td>\n  <td></td>", "></td>"),
        ("a▮\n" + "long " * 150, "b\n" + "long " * 150 + "\nc", "b"),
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
        ("x = [▮", "0, 0, 0, 0, 0, 0, 0, 0]", "0, 0, 0, 0, 0, 0, 0, 0]"),
        ("<tr>\n  <td></td>\n  <td▮", "></td>\n</tr>", "></td>"),
        ("<tr>\n  <td></td>\n  <td▮", "></td>\n  <td></td>\n  <td></td>", "></td>"),
        ("<tr>\n  <td></td>\n  ▮", "<td></td>\n</tr>", "<td></td>"),
        ("<tr>▮", "<td></td><td></td><td></td></tr>", "<td></td><td></td><td></td></tr>"),
        ("▮", "f(1)\ng(1)\ng(1)\ng(1)\n", "f(1)\ng(1)"),
        ("print(x)\n▮", "print(x)\nprint(x)\n", ""),
        ("self.a = a\n▮", "self.b = b\nself.c = c", "self.b = b\nself.c = c"),
        # Blocks.
        ("def f():\n    a = ▮", "1\n    return a\n\ndef g():", "1\n    return a"),
        ("def f():▮", "\n    if a:\n        b()\n    c()\nprint(f())", "\n    if a:\n        b()\n    c()"),
        ("fn f() {\n    if a {▮", "\n        b();\n    } else {\n", "\n        b();\n    }"),
        ("fn f() {\n\tlet a▮", " = 1;\n\tb(a);\n}\n", " = 1;\n\tb(a);"),
        ("if a {▮\n    c();\n}", "\n    b();\n} else {\n    c();", "\n    b();\n} else {"),
        ("def f(▮", "\n    a,\n) -> int:\n    return a", "\n    a,\n) -> int:"),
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
        ("msg = 'Something went▮", " wrong", ""),
        ("msg = 'Something went▮", " wrong'", " wrong'"),
        ("msg = `Something ${a▮", "} went", ""),
        ('msg = "a \\" b▮', " c", ""),
        ("let v: Vec<Vec<u▮", "8>", ""),
        ('<a href="x▮', '.html"', ""),
        ('<a href="x▮', '.html">', '.html">'),
        ("int sub(int a, int b) {▮\n}", "\n    return a - b;\n}", "\n    return a - b;"),
        ("  if (a) {▮\n}", "\n    b();", ""),
        ("  if (a) {▮\n}", "\n    b();\n  }\n}", "\n    b();\n  }"),
        ("if (c == '{') cont▮", "inue;", "inue;"),
        ("a = 1  # it's▮", " one", " one"),
        ("fn f<'a>(x: &'a str) -> &'a s▮", "tr", "tr"),
        ('    """Adds▮\n    return a', " one.", ""),
        ('    """Adds▮\n\n    More.\n    """', " one.", " one."),
    ],
)
def test_where_a_plug_in_overwrites_the_lines_closers_a_suggestion_brings_them_back(place, said, shown):
    assert suggest(place, in_bytes(said), replaces_closers=True) == shown


def cut_short(place, likely, unlikely=" zzz", **options):
    pieces = in_bytes(likely)
    return suggest(place, [*pieces, unlikely.encode()], [1] * len(pieces) + [0.1], **options)


@pytest.mark.parametrize(
    ("language", "place", "said", "shown"),
    [
        # Generics and tags.
        ("cpp", "vector<vec▮> c;", "tor<int>> c;", "tor<int>"),
        ("cpp", "#include <vec▮>", "tor>", "tor"),
        ("cpp", "if (i<n▮)", " && p->a > 1)", " && p->a > 1"),
        ("java", "Map<String, ▮> m;", "List<int[]>> m", "List<int[]>"),
        ("rust", "fn f<'a>(x: &'a ▮)", "Cow<'a, str>)", "Cow<'a, str>"),
        ("html", "<p><b>Na▮</p>", "me</b></p>", "me</b>"),
        ("html", "<div><div>▮</div>", "a<br/></div></div>", "a<br/></div>"),
        ("html", "<p>It's ▮</p>", '<i>5" long</i></p>', '<i>5" long</i>'),
        ("html", "<a ▮>", 'title="a > b">', 'title="a > b"'),
        ("typescriptreact", "<A on={▮} />", "() => f({})} />", "() => f({})"),
        # Strings and escapes.
        ("python", 'print("say ▮")', '\\"hi\\" now")', '\\"hi\\" now'),
        ("python", 'check(head, "(", ▮)', "strict)", "strict"),
        ("python", "f(▮)", "')', b'(')", "')', b'('"),
        ("python", 'f("a▮)', 'b")', 'b"'),
        ("python", 'f("a\\\\▮")', '")', ""),
        ("python", 'f"{a▮}"', '.b[0]}"', ".b[0]"),
        ("python", 'g(f("a▮"),\n  b)', ' :) b")', " :) b"),
        ("html", "<p>▮</p>", "(1</p>", "(1"),
        ("rust", "#[inline(▮always]", "always)]", ""),
        ("python", "f(a // 2▮)", " + 1)", " + 1"),
        ("c", "f('\"', '(', ▮)", "x)", "x"),
        ("rust", "f('▮')", "a')", "a"),
        ("rust", 'f(r#"▮"#)', 'a "b)" c"#)', 'a "b)" c'),
        ("rust", "#[derive(▮)]", "Debug)]", "Debug"),
        ("javascript", "s.replace(/[(']/g, ▮)", "x)", "x"),
        ("javascript", "f(`a ${g(▮)}`)", "`)`)}`)", "`)`"),
        # Comments.
        ("c", "f(/* ( */ ▮)", "a /* ) */)", "a /* ) */"),
        ("c", "/* a▮ */", " b */", " b"),
        ("html", "<!-- <b>▮ -->", " old -->", " old"),
        # Those that began above, or before the window.
        ("python", 'x = """\n' + "text\n" * 300 + 'He said "▮"""', 'hi" twice"""', 'hi" twice'),
        ("python", 'end of a docstring.\n    """\n    f("(", ▮)', "x)", "x"),
        ("c", "/*\n" + " * text\n" * 300 + " * '90s▮ */", " music */", " music"),
        ("rust", 'glob("src/**/*.rs");\nf("(", ▮)', "x);", "x"),
        ("rust", 'g(r#"\na\n"#);\nf("(", ▮)', "x);", "x"),
        ("python", '"""See\n`a\n"""\nf("(", ▮)', "x);", "x"),
        ("c", 'glob("src/*.c");\nf("(", ▮)', "x)", "x"),
    ],
)
def test_what_is_open_at_the_cursor_is_closed_once(language, place, said, shown):
    for named in (language, ""):
        assert suggest(place, in_bytes(said), language=named) == shown
        assert suggest(place, [said.encode(), b"\n"], language=named, stops=(b"\n",)) == shown
        assert cut_short(place, said, language=named) == shown


@pytest.mark.parametrize(
    ("language", "path", "place", "said", "shown"),
    [
        ("go", "", "f(`C:\\`, ▮)", "x)", "x"),
        ("", "cmd/main.GO", "f(`C:\\`, ▮)", "x)", "x"),
        ("clojure", "a.py", "(map '(1 2) ▮)", "xs)", "xs"),
        ("no such language", "a.sql", "f(▮)", "'\\')", "'\\'"),
    ],
)
def test_the_language_or_else_the_path_decides_what_a_quote_is(language, path, place, said, shown):
    assert cut_short(place, said, language=language, path=path) == shown != cut_short(place, said)


@pytest.mark.parametrize(
    ("place", "likely", "unlikely", "shown"),
    [
        ('print("say ▮")', "\\", '"', ""),
        ('print("say ▮")', '\\"hi\\', '"', '\\"hi'),
        ('print("▮', "caf\\u00", "e9", "caf"),
        ('print("▮', "a\\u{1F", "600}", "a"),
        ("<p><b>Na▮</p>", "me</", "b", "me"),
        ("<b>Na▮", "me</b", ">", "me"),
        ("<b>A▮", " &amp", ";", ""),
        ("p▮", "tr-", ">", "tr"),
        ("/* a▮", " b *", "/", " b"),
        ("return ▮done", "not", "e", ""),
        ("f(▮)", 'a, "b c', " d", "a,"),
        ("f(▮)", "a, g(b", ",", "a, g"),
        ("def f(s▮elf, a)", "elf,", " b", ""),
        ("f(▮)", "g(" + "a, " * 5, "b", "g"),
        ("x = [▮", "a, " * 5, "b", "a,"),
    ],
)
def test_a_suggestion_that_is_cut_short_ends_in_nothing_half_written(place, likely, unlikely, shown):
    assert cut_short(place, likely, unlikely, language="html") == shown
    assert suggest(place, in_bytes(likely), ends=False, language="html") == shown


def test_an_unlikely_word_lends_its_space_only_to_keep_two_words_apart():
    assert cut_short("return ▮done", "not", " yet") == "not "
    assert cut_short("f(▮)", "not", " yet") == cut_short("return ▮", "not", " yet") == "not"
    assert cut_short("return ▮done", "", " yet") == ""


def test_where_a_body_follows_an_overwriting_suggestion_finishes_the_line():
    place = "if a▮\n    b()"  # the plug-in hid the colon
    assert cut_short(place, " > 1", replaces_closers=True) == ""
    assert cut_short(place, " > 1:", "\n", replaces_closers=True) == " > 1:"
    assert cut_short(place, " > 1") == " > 1"


@pytest.mark.parametrize(
    ("language", "place", "separator"),
    [("rust", "let x = a▮", ";"), ("", "$y = 1;\n$x = a▮", ";"), ("python", "x = [\n    a▮\n]", ",")],
)
def test_an_overwriting_suggestion_does_not_lose_a_hidden_separator(language, place, separator):
    options = {"replaces_closers": True, "language": language}
    assert cut_short(place, " + 1", **options) == ""
    assert cut_short(place, f" + 1{separator}", "\n", **options) == f" + 1{separator}"
    assert cut_short("y = 1\nx = a▮", " + 1", replaces_closers=True, language="python") == " + 1"


def test_a_suggestion_in_mid_line_has_a_greatest_length():
    said = "".join(f" w{number:03}" for number in range(1000))
    assert suggest("f(▮)", in_bytes(said)) == said[:2050]


def test_text_that_no_rule_can_remove_is_streamed_at_once():
    trimmer = Trimmer(fit_at("f(", ")", 0.3))
    trimmer.feed(b"a, b + c")
    assert trimmer.settled == len("a, b +")


symbols = ['"""', "\\", "u", "/", "*", "<", ">", "</a>", "!", "-", "#", "`", "${", "{", "}", "&", ",", "=", "else"]
code = st.lists(st.sampled_from(["a", "é", "索", " ", "\n", "\n  ", "(", ")", '"', "'", *symbols]), max_size=16).map(
    "".join
)


@settings(max_examples=500)
@given(code, code, code, st.integers(0, 40), st.booleans(), st.booleans(), st.sampled_from(["", "rust", "html", "js"]))
def test_the_result_does_not_depend_on_the_tokens(before, after, said, copied, ends, replaces_closers, language):
    said = "a" + said + after[:copied]
    options = {"ends": ends, "replaces_closers": replaces_closers, "language": language}
    shown = suggest(f"{before}▮{after}", in_bytes(said), **options)
    assert shown == suggest(f"{before}▮{after}", [said.encode()], **options) and said.startswith(shown)


@given(code, code, code, code, code)
def test_a_copy_goes_its_own_way(before, after, start, one, other):
    original, fresh = Trimmer(fit_at(before, after, 0.3)), Trimmer(fit_at(before, after, 0.3))
    original.feed(start.encode())
    original.copy().close(other.encode(), b"")
    original.close(one.encode(), b"")
    fresh.close((start + one).encode(), b"")
    assert original.settled == fresh.settled


texts = st.lists(st.sampled_from(["a", "bc", "é", "索", " ", "\n", "\n  ", "(", ")", '"', ";", "'", "\t"]), max_size=30)


@given(texts, texts, texts, st.integers(0, 40), st.booleans(), st.booleans(), st.sampled_from([(), (b"\n\n", b";a")]))
def test_any_suggestion_is_a_trimmed_beginning_of_what_the_model_said(
    before, after, said, unlikely, ends, replaces_closers, stops
):
    place, pieces = f"{''.join(before)}▮{''.join(after)}", [each.encode() for each in said] or [b"a"]
    probabilities = [0.1 if index == unlikely else 1 for index in range(len(pieces))]
    shown = suggest(place, pieces, probabilities, ends=ends, stops=stops, replaces_closers=replaces_closers)
    assert b"".join(pieces[:unlikely]).decode().startswith(shown)
    assert shown == shown.rstrip() or re.match(r"\w", place.partition("▮")[2])  # a space may keep two words apart
    following = b"".join(pieces).decode()[len(shown) :]
    if shown and not re.match(r"\w", place.partition("▮")[2]):  # else it may end where the rest of its word stands
        assert not re.fullmatch("[a-zé]{2}", shown[-1] + following[:1])
