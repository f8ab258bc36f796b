"""Fill-in-the-middle layouts, on vocabularies that have each family's markers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.errors import StartupError
from foretype.model.checkpoint import Checkpoint
from foretype.text.chunks import ChunkedEncoder
from foretype.text.families import choose_family
from foretype.text.infill import ContextFile, Infill, InfillLayout
from foretype.text.tokenizer import Tokenizer
from support import checkpoints

STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<filename>"]
BYTES, PIECES = checkpoints.byte_level_tokenizer, checkpoints.sentencepiece_tokenizer
# name: (vocabulary, markers, the prompt for one file, the prompt with another file). ⟦⟧ marks a control token.
FAMILIES = {
    "qwen": (
        BYTES,
        checkpoints.QWEN_MARKERS,
        "⟦<|fim_prefix|>⟧up\n⟦<|fim_suffix|>⟧down⟦<|fim_middle|>⟧  li",
        "⟦<|repo_name|>⟧project\n⟦<|file_sep|>⟧a.py\nA\n⟦<|file_sep|>⟧b.py\n⟦<|fim_prefix|>⟧up\n",
    ),
    "codegemma": (
        PIECES,
        [*checkpoints.QWEN_MARKERS[:3], "<|file_separator|>"],
        "⟦<s>⟧⟦<|fim_prefix|>⟧up\n⟦<|fim_suffix|>⟧down⟦<|fim_middle|>⟧  li",
        "⟦<s>⟧a.py\nA\n⟦<|file_separator|>⟧⟦<|fim_prefix|>⟧up\n",
    ),
    "starcoder": (
        BYTES,
        STARCODER,
        "⟦<fim_prefix>⟧up\n⟦<fim_suffix>⟧down⟦<fim_middle>⟧  li",
        "⟦<fim_prefix>⟧a.py\nA\nup\n",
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
        "⟦<filename>⟧\n⟦<fim_suffix>⟧down⟦<fim_prefix>⟧up\n⟦<fim_middle>⟧  li",
        "⟦<filename>⟧a.py\nA\n⟦<filename>⟧b.py\n⟦<fim_suffix>⟧",
    ),
    "deepseek": (
        BYTES,
        ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
        "⟦<|endoftext|>⟧⟦<｜fim▁begin｜>⟧up\n⟦<｜fim▁hole｜>⟧down⟦<｜fim▁end｜>⟧  li",
        "⟦<|endoftext|>⟧⟦<｜fim▁begin｜>⟧a.py\nA\nup\n",
    ),
    "codellama": (
        PIECES,
        ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
        "⟦<s>⟧⟦▁<PRE>⟧ up\n⟦▁<SUF>⟧down⟦▁<MID>⟧  li",
        "⟦<s>⟧⟦▁<PRE>⟧a.py\nA\n up\n",
    ),
    "codestral": (
        PIECES,
        ["[PREFIX]", "[SUFFIX]"],
        "⟦<s>⟧⟦[SUFFIX]⟧down⟦[PREFIX]⟧up\n  li",
        "⟦<s>⟧⟦[SUFFIX]⟧down⟦[PREFIX]⟧a.py\nA\nup\n",
    ),
    "no markers": (PIECES, [], "⟦<s>⟧ up\n  li", "⟦<s>⟧ up\n  li"),
}


class Family:
    def __init__(self, name, folder):
        make, self.markers, self.one_file, self.two_files = FAMILIES[name]
        self.tokenizer = Tokenizer(Checkpoint(str(checkpoints.save_tokenizer_only(folder, make(self.markers)))))
        self.format = choose_family("auto", name, self.tokenizer.vocabulary.control)
        self.layout = InfillLayout(self.tokenizer, ChunkedEncoder(self.tokenizer), self.format)
        self.names = {token: name for name, token in self.tokenizer.vocabulary.control.items()}

    def show(self, infill, budget=500):
        prompt, pieces = self.layout.prompt(infill, budget, True, "tenant"), self.tokenizer.vocabulary.pieces
        assert prompt.length <= budget
        spelled = (
            f"⟦{self.names[token]}⟧".encode() if token in self.names else pieces[token]
            for token in prompt.tokens + prompt.taken_back
        )
        return b"".join(spelled).decode(errors="replace")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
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
    text = checkpoints.source("textwrap").replace("\n", " " if one_line else "\n")
    shown = family.show(
        Infill(text[:above] + "NEAR", "AFTER" + text[:below], [ContextFile("x", text[:200])] * files), budget
    )
    assert shown.endswith("NEAR")
    assert all(f"⟦{marker}⟧" in shown for marker in family.markers[:3])
    assert "AFTER" in shown or not family.markers


def test_typing_in_a_long_file_keeps_the_start_of_the_prompt(family):
    text = checkpoints.source("textwrap")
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
