"""Fill-in-the-middle layouts, on vocabularies that have each family's markers."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import ModelSpec
from foretype.protocol.errors import RequestError, StartupError
from foretype.text.chunks import ChunkedEncoder
from foretype.text.families import choose_family
from foretype.text.infill import ContextFile, Cut, Infill, InfillLayout
from foretype.text.raw_fim import RawFimParser, format_raw_fim
from foretype.text.tokenizer import Tokenizer
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.request import Chat, CompletionRequest, MixedPrompt
from support import prompts, tokenizing

STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<filename>"]
SEED_CODER = ["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"]
BYTES, PIECES = tokenizing.byte_level_tokenizer, tokenizing.sentencepiece_tokenizer
# name: (vocabulary, markers, the prompt for one file, the prompt with another file). ⟦⟧ marks a control token.
FAMILIES = {
    "qwen": (
        BYTES,
        tokenizing.QWEN_MARKERS,
        "⟦<|fim_prefix|>⟧up\n⟦<|fim_suffix|>⟧down⟦<|fim_middle|>⟧  li",
        "⟦<|repo_name|>⟧project\n⟦<|file_sep|>⟧a.py\nA\n⟦<|file_sep|>⟧b.py\n⟦<|fim_prefix|>⟧up\n",
    ),
    "codegemma": (
        PIECES,
        [*tokenizing.QWEN_MARKERS[:3], "<|file_separator|>"],
        "⟦<s>⟧⟦<|fim_prefix|>⟧up\n⟦<|fim_suffix|>⟧down⟦<|fim_middle|>⟧  li",
        "⟦<s>⟧a.py\nA\n⟦<|file_separator|>⟧b.py\n⟦<|fim_prefix|>⟧up\n",
    ),
    "starcoder": (
        BYTES,
        STARCODER,
        "⟦<fim_prefix>⟧up\n⟦<fim_suffix>⟧down⟦<fim_middle>⟧  li",
        "⟦<fim_prefix>⟧⟦<filename>⟧a.py\nA\n⟦<filename>⟧b.py\nup\n",
    ),
    "starcoder2": (
        BYTES,
        [*STARCODER, "<repo_name>", "<file_sep>"],
        "⟦<fim_prefix>⟧up\n⟦<fim_suffix>⟧down⟦<fim_middle>⟧  li",
        "⟦<repo_name>⟧project⟦<file_sep>⟧a.py\nA\n⟦<file_sep>⟧⟦<fim_prefix>⟧b.py\nup\n",
    ),
    "JetBrains/Mellum-4b": (
        BYTES,
        STARCODER,
        "⟦<fim_suffix>⟧down⟦<fim_prefix>⟧up\n⟦<fim_middle>⟧  li",
        "⟦<filename>⟧a.py\nA\n⟦<filename>⟧b.py\n⟦<fim_suffix>⟧",
    ),
    "deepseek": (
        BYTES,
        ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
        "⟦<|endoftext|>⟧⟦<｜fim▁begin｜>⟧up\n⟦<｜fim▁hole｜>⟧down⟦<｜fim▁end｜>⟧  li",
        "⟦<|endoftext|>⟧⟦<｜fim▁begin｜>⟧# a.py\nA\n\n# b.py\nup\n",
    ),
    "codellama": (
        PIECES,
        ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
        "⟦<s>⟧⟦▁<PRE>⟧ up\n⟦▁<SUF>⟧down⟦▁<MID>⟧  li",
        "⟦<s>⟧⟦▁<PRE>⟧ # a.py\nA\n\n# b.py\nup\n",
    ),
    "codestral": (
        PIECES,
        ["[PREFIX]", "[SUFFIX]"],
        "⟦<s>⟧⟦[SUFFIX]⟧down⟦[PREFIX]⟧ up\n  li",
        "⟦<s>⟧⟦[SUFFIX]⟧down⟦[PREFIX]⟧ +++++ a.py\nA\n\n+++++ b.py\nup\n",
    ),
    "seed-coder": (
        BYTES,
        SEED_CODER,
        "⟦<[fim-suffix]>⟧down⟦<[fim-prefix]>⟧up\n⟦<[fim-middle]>⟧  li",
        "⟦<[fim-suffix]>⟧down⟦<[fim-prefix]>⟧# a.py\nA\n\n# b.py\nup\n",
    ),
    "no markers": (PIECES, [], "⟦<s>⟧ up\n  li", "⟦<s>⟧ up\n  li"),
}


class Family:
    def __init__(self, name, folder):
        make, self.markers, self.one_file, self.two_files = FAMILIES[name]
        self.tokenizer = Tokenizer(Checkpoint(str(tokenizing.save_tokenizer_only(folder, make(self.markers)))))
        self.format = choose_family("auto", name, self.tokenizer.vocabulary.control)
        self.layout = InfillLayout(self.tokenizer, ChunkedEncoder(self.tokenizer), self.format)
        self.names = {token: name for name, token in self.tokenizer.vocabulary.control.items()}

    def parse(self, text):
        return RawFimParser(self.tokenizer, self.format).parse(text)

    def show(self, infill, budget=500, cut=None):
        prompt, pieces = self.layout.prompt(infill, budget, True, "tenant", cut), self.tokenizer.vocabulary.pieces
        assert prompt.length <= budget
        spelled = (
            f"⟦{self.names[token]}⟧".encode() if token in self.names else pieces[token]
            for token in prompt.tokens + prompt.taken_back
        )
        return b"".join(spelled).decode(errors="replace")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module", params=[name for name in FAMILIES if name != "no markers"])
def marked(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("family"))


def test_the_layout(family):
    assert family.show(Infill("up\n  li", "down")) == family.one_file
    assert family.show(Infill("up\n  li", "down", [ContextFile("a.py", "A")], "b.py")).startswith(family.two_files)


def test_markers_in_the_users_text_stay_text(family):
    typed = " ".join(family.names.values())
    plain = family.show(Infill("a\nb", "c", [ContextFile("d", "e")], "f"))
    assert family.show(Infill(f"{typed}\n{typed}", typed, [ContextFile(typed, typed)], typed), 2000).count(
        "⟦"
    ) == plain.count("⟦")


def test_every_marker_in_use_ends_an_answer(family):
    shown = family.show(Infill("a", "b", [ContextFile("c", "d")]))
    assert {marker for marker in family.markers if f"⟦{marker}⟧" in shown} <= {
        family.names[token] for token in family.layout.end_tokens
    }


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(0, 3), st.integers(80, 400), st.booleans())
def test_trimming_keeps_the_markers_and_what_is_near_the_cursor(family, above, below, files, budget, one_line):
    text = tokenizing.source("textwrap").replace("\n", " " if one_line else "\n")
    shown = family.show(
        Infill(text[:above] + "NEAR", "AFTER" + text[:below], [ContextFile("x", text[:200])] * files), budget
    )
    assert shown.endswith("NEAR")
    assert all(f"⟦{marker}⟧" in shown for marker in family.markers[:3])
    assert "AFTER" in shown or not family.markers


def test_typing_in_a_long_file_keeps_the_start_of_the_prompt(family):
    text = tokenizing.source("textwrap")
    start = text.index("\n", 9000) + 1
    line = "result = self.wrap(text, width)"
    prompts = [
        family.layout.prompt(Infill(text[:start] + line[:typed], text[start:]), 400, True, "tenant").tokens
        for typed in range(len(line))
    ]
    assert len({tuple(prompt[:330]) for prompt in prompts}) <= 2


def test_a_flag_overrides_detection_but_needs_the_tokens():
    assert choose_family("mellum", "mine", STARCODER).suffix_first
    assert choose_family("none", "mine", STARCODER) is None
    with pytest.raises(StartupError, match="fim_prefix"):
        choose_family("qwen", "mine", STARCODER)


@given(st.permutations([ContextFile(f"{name}.py", f"{name} = 1\n" * 5) for name in "abcd"]))
def test_the_order_of_files_only_decides_which_are_trimmed(marked, files):
    assert marked.show(Infill("up\n", "down", files)) == marked.show(Infill("up\n", "down", sorted(files, key=str)))
    shown = marked.show(Infill("up\n", "down", files), 90)
    kept = [file.path in shown for file in files]
    assert kept == sorted(kept) and kept[-1] and not kept[0]


@given(st.integers(0, 9000), st.integers(0, 3), st.integers(0, 8), st.integers(20, 30), st.sampled_from([300, 9000]))
def test_what_is_seen_and_what_is_left_out_add_up(family, at, head, dropped, end, budget):
    lines = tokenizing.source("textwrap")[at:].splitlines(keepends=True)
    prefix, suffix = "".join(lines[:40]) + "  li", "".join(lines[40:70])
    places = [len("".join(part)) for part in (lines[:head], lines[: head + dropped], lines[:38], lines[40 : 40 + end])]
    infill, cut = Infill(prefix, suffix), Cut(*places)
    whole = family.layout.prompt(infill, 9000, True, "tenant", Cut(0, 0, cut.split, len(suffix)))
    prompt = family.layout.prompt(infill, budget, True, "tenant", cut)
    assert whole.omitted == 0
    assert abs(prompt.length + prompt.omitted - whole.length) <= 1 + 2 * family.tokenizer.implies_space


def test_a_cut_keeps_the_head_and_puts_the_latest_lines_last(marked):
    shown = marked.show(Infill("head\ngone\nup\nnew\n  li", "down\nlost"), cut=Cut(5, 10, 13, 4))
    expected = marked.one_file.replace("up\n", "head\nup\n").replace("  li", "new\n  li")
    assert shown == expected


def test_a_keystroke_tokenizes_little_but_its_own_line(marked, monkeypatch):
    text, encode, lengths = tokenizing.source("argparse"), marked.tokenizer.encode, []
    files, above = [ContextFile("a.py", text[20_000:24_000])], text[: text.index("\n", 9000) + 1]
    marked.layout.prompt(Infill(above + "x", text[12_000:15_000], files), 20_000, True, "tenant")
    monkeypatch.setattr(
        marked.tokenizer, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k)
    )
    marked.layout.prompt(Infill(above + "xy", text[12_000:15_000], files), 20_000, True, "tenant")
    assert sum(lengths) == (2 if marked.format.middle else len(above) + 2)
    marked.layout.prompt(Infill(above + "xy", text[12_000:15_000], files), 20_000, True, "another tenant")
    assert sum(lengths) > 15_000


def test_a_laid_out_prompt_goes_the_way_of_any_infill(marked):
    assert marked.show(marked.parse(format_raw_fim(marked.format, "up\n  li", "down"))) == marked.one_file


def test_a_laid_out_prompts_own_preamble_is_kept_and_its_files_are_sorted(tmp_path):
    qwen, files = Family("qwen", tmp_path), ["<|file_sep|>b.py\nB\n", "<|file_sep|>a.py\nA\n"]
    for order in (files, files[::-1]):
        text = f"<|repo_name|>mine\n{''.join(order)}<|file_sep|>c.py\n" + format_raw_fim(
            qwen.format, "up\n  li", "down"
        )
        preamble = "⟦<|repo_name|>⟧mine\n⟦<|file_sep|>⟧a.py\nA\n⟦<|file_sep|>⟧b.py\nB\n⟦<|file_sep|>⟧c.py\n"
        assert qwen.show(qwen.parse(text)) == preamble + qwen.one_file


def test_a_client_that_goes_on_after_the_middle_marker_keeps_its_split(tmp_path):
    qwen = Family("qwen", tmp_path)
    text = "<|fim_prefix|>a\nb<|fim_suffix|>e<|fim_middle|>c\nd"
    assert qwen.show(qwen.parse(text)).replace("⟦", "").replace("⟧", "") == text


def test_a_prompt_that_does_not_parse_cleanly_is_left_alone(marked):
    clean = format_raw_fim(marked.format, "up", "down")
    first, *_, last = (marker for marker in marked.format.required if marker.removeprefix("▁") in clean)
    swapped = clean.replace(first.removeprefix("▁"), "\0").replace(last.removeprefix("▁"), first).replace("\0", last)
    spoilt = [clean + clean, clean.replace(last.removeprefix("▁"), ""), swapped]
    for text in ("plain", *spoilt, clean.replace("up", "<<<<<<< CURRENT\nu<|user_cursor|>p")):
        assert marked.parse(text) is None, text


ZETA = "<[fim-suffix]>\nz = 3\n<[fim-prefix]><filename>edit_history\n-a\n+b\n\n<filename>a.py\nx = 1\n{}<[fim-middle]>"
SWEEP = "<|file_sep|>b.py\nB\n<|file_sep|>original/a.py\n{0}\n<|file_sep|>current/a.py\n{0}\n<|file_sep|>updated/a.py\n"


@pytest.mark.parametrize(
    ("markers", "text"),
    [
        (SEED_CODER, ZETA.format("<<<<<<< CURRENT\ny = <|user_cursor|>\n=======\n")),
        (SEED_CODER, ZETA.format("<|marker_1|>y = 2\n<|marker_2|>")),
        (tokenizing.QWEN_MARKERS, SWEEP.format("x = 1")),
        (tokenizing.QWEN_MARKERS, SWEEP.format("x = 1") + "f'<|fim_prefix|>{a}\n<|fim_suffix|>{b}<|fim_middle|>'"),
    ],
    ids=["zeta-2", "zeta-2.1", "sweep", "sweep on code that holds markers"],
)
def test_a_next_edit_prompt_reaches_the_model_as_it_was_sent(tmp_path, markers, text):
    original = BYTES(markers)
    model = ServedModel(ModelSpec("next-edit", str(tokenizing.save_tokenizer_only(tmp_path, original)), None), "auto")
    request = CompletionRequest([text])
    assert model.has_fim and model.parse_raw_fim(request) == [text]
    tokenized = prompts.tokenized(model, text, 64, default_min_confidence=0.3)
    assert tokenized.prompt.tokens + tokenized.prompt.taken_back == original.encode(text).ids
    assert tokenized.ending.fit is None  # a rewritten region must not be cut where it becomes unlikely


def test_markers_stay_text_where_the_tokenizers_merges_would_build_them(tmp_path):
    """CodeLlama's markers are also pieces of its vocabulary, reached one character at a time."""
    markers = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    spec = json.loads(PIECES().to_str())
    vocabulary, merges = spec["model"]["vocab"], []
    for marker in markers:
        for end in range(1, len(marker)):
            merges.append([marker[:end], marker[end]])
            for piece in (marker[end], marker[: end + 1]):
                vocabulary.setdefault(piece, len(vocabulary))
    spec["model"]["merges"] = merges + spec["model"]["merges"]
    built = tokenizers.Tokenizer.from_str(json.dumps(spec))
    assert built.token_to_id("▁<MID>") in built.encode("a <MID>").ids
    built.add_special_tokens(markers)
    tokenizing.save_tokenizer_only(tmp_path, built)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model, text = ServedModel(ModelSpec("codellama", str(tmp_path), None), "auto"), "a <MID> b <EOT> <PRE>"
    control = {model.vocabulary.control[marker] for marker in markers}
    for asked, own_markers in (
        (Infill(f"{text}\n{text}", text, [ContextFile(text, text)]), 3),
        (Chat([("user", text)]), 0),
    ):
        prompt = prompts.tokenized(model, asked, 4).prompt
        tokens = prompt.tokens + prompt.taken_back
        assert sum(token in control for token in tokens) == own_markers and text.encode() in model.vocabulary.spell(
            tokens
        )


@pytest.mark.parametrize("filler", ["🌶", "word ", "a_long_line;", "two\nlines\n"])
def test_what_cannot_fit_is_never_tokenized(tiny, monkeypatch, filler):
    model, seen = ServedModel(ModelSpec("tiny", str(tiny), None), "auto"), []
    encode = model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda text, *a, **k: seen.append(len(text)) or encode(text, *a, **k)
    )
    text = "".join(f"{filler * 20}{number}" for number in range(9000))
    files = [ContextFile(str(start), text[start : start + 700]) for start in range(0, 175_000, 700)]
    for asked in (text, Chat([("user", text)]), MixedPrompt([5, text])):
        with pytest.raises(RequestError, match="context of 512"):
            prompts.tokenized(model, asked, 4)
    asked = Infill(text + "\nthe end", "the start" + text, files, path=text[:50])
    prompt = prompts.tokenized(model, asked, 4, prediction=text).prompt
    spelled = model.vocabulary.spell(prompt.tokens + prompt.taken_back)
    assert 400 < prompt.length < 512 and spelled.endswith(b"the end") and b"the start" in spelled
    assert sum(seen) < 100_000 < prompt.omitted
