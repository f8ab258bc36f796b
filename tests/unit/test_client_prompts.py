"""Prompts that plug-ins lay out themselves, and the line endings of the files in them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.text.alternatives import any_of
from foretype.text.families import FAMILIES
from foretype.text.infill import ContextFile, Infill
from foretype.text.raw_fim import format_raw_fim
from foretype_gateway.prompt import tokenizing as prompt_tokenizing
from foretype_gateway.request import CompletionRequest
from support import tokenizing
from support.prompts import served, shown, tokenized

PLACEHOLDER = "<|system_separator_istruction_repository_level|>"
ANGLED = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
MARKERS = {
    "qwen": tokenizing.QWEN_MARKERS,
    "codegemma": [*tokenizing.QWEN_MARKERS[:3], "<|file_separator|>"],
    "starcoder": [*ANGLED, "<filename>", "<reponame>"],
    "starcoder2": [*ANGLED, "<repo_name>", "<file_sep>"],
    "mellum": [*ANGLED, "<filename>"],
    "codestral": ["[PREFIX]", "[SUFFIX]"],
    "seed-coder": ["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"],
    "none": [],
}
MENTIONS = [
    'EOS = "<|endoftext|>"\n',
    "EOS=<|endoftext|>\n",
    'T = """\n<|im_start|>user\n<|im_end|>\n"""\n',
    "parts = text.split('<|file_sep|>')\n",
    "# <|repo_name|> comes first, then <|file_sep|>\n",
    'MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]\n',
    'return f"<|fim_prefix|>{above}<|fim_suffix|>{below}<|fim_middle|>"\n',
    "It's `<|fim_suffix|>` that ends the prefix.\n",
    'CURSOR = "<|user_cursor|>"\n',
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: served(tmp_path_factory.mktemp("model"), tokenizing.byte_level_tokenizer(markers), name)
        for name, markers in MARKERS.items()
    }


def as_suggestion(model, asked):
    return tokenized(model, asked, default_min_confidence=0.3)


def qwen_prompt(prefix, suffix, other=None):
    files = "" if other is None else f"<|repo_name|>project\n<|file_sep|>a.py\n{other}<|file_sep|>b.py\n"
    return f"{files}<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"


TEXTS = st.lists(st.sampled_from([*MENTIONS, "x = 1\n"]), max_size=2).map("".join)


@given(TEXTS, st.sampled_from(["", "impo", "x = ", "f("]), TEXTS, st.none() | TEXTS)
def test_a_file_that_mentions_control_tokens_is_served_as_with_a_suffix(models, above, line, below, other):
    prefix, suffix = above + line, "\n" + below
    named = () if other is None else ([ContextFile("a.py", other)], "b.py")
    expected = as_suggestion(models["qwen"], Infill(prefix, suffix, *named))
    assert as_suggestion(models["qwen"], qwen_prompt(prefix, suffix, other)) == expected
    assert expected.ending.fit


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("codegemma", "a.py\n{}<|file_separator|>b.py\n<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>"),
        ("starcoder", "<fim_prefix><filename>a.py\n{}<filename>b.py\n{}<fim_suffix>{}<fim_middle>"),
        ("starcoder2", "<repo_name>project<file_sep>a.py\n{}<file_sep><fim_prefix>b.py\n{}<fim_suffix>{}<fim_middle>"),
        ("mellum", "<filename>a.py\n{0}<filename>b.py\n<fim_suffix>{2}<fim_prefix>{1}<fim_middle>"),
        ("codestral", "[SUFFIX]{2}[PREFIX]+++++ a.py\n{0}\n+++++ b.py\n{1}"),
    ],
)
def test_every_layout_keeps_mentions_as_text_and_names_its_file(models, monkeypatch, name, layout):
    text = f"TOKENS = {['<|endoftext|>', *MARKERS[name]]}\n"
    paths = []
    monkeypatch.setattr(prompt_tokenizing, "fit_at", lambda *arguments: paths.append(arguments[-1]))
    raw = layout.format(text, text + "impo", "\n" + text)
    infill = Infill(text + "impo", "\n" + text, [ContextFile("a.py", text)], "b.py")
    assert shown(models[name], raw) == shown(models[name], infill)
    assert as_suggestion(models[name], raw).tail and paths == ["b.py"]


@pytest.mark.parametrize("name", ["qwen", "codegemma", "starcoder", "starcoder2", "codestral"])
@given(data=st.data())
def test_whatever_parses_keeps_all_of_its_text(models, name, data):
    family = FAMILIES[name.removesuffix("2")]
    texts = st.lists(st.sampled_from([*MARKERS[name], "<|endoftext|>", *"x \n\"'"]), max_size=5).map("".join)
    text = data.draw(texts) + format_raw_fim(family, data.draw(texts), data.draw(texts))
    seen = shown(models[name], text).replace("⟦", "").replace("⟧", "")
    bos = "<|endoftext|>"
    assert sorted(seen.replace(bos, "")) == sorted(text.replace(bos, ""))


@given(st.lists(st.text("<|a", min_size=1, max_size=4)), st.text("<|a"))
def test_the_longest_control_token_is_found(tokens, text):
    flat = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
    assert any_of(tokens).findall(text) == re.findall(flat, text)


@pytest.mark.parametrize(
    ("above", "path"),
    [("\n// src/b.ts\n", "src/b.ts"), ("# Path: a.py\n# os.sep\n# b.py\n", "b.py"), ("x = 1\n# b.py\n", "")],
)
def test_continues_comment_names_the_edited_file(models, above, path):
    [infill] = models["qwen"].parse_raw_fim(CompletionRequest([qwen_prompt(above, "")]))
    assert (infill.prefix, infill.path) == (above, path)


def test_a_mention_in_the_line_after_the_middle_marker(models):
    text = qwen_prompt("up\n", "\n") + 'EOS = "<|endoftext|>" + na'
    assert shown(models["qwen"], text).endswith('⟦<|fim_middle|>⟧EOS = "<|endoftext|>" + na')


def test_control_tokens_that_a_client_puts_between_files_stay(models):
    text = "<reponame>r<filename>a.py\nA\n<|endoftext|><filename>b.py\nB\n<|endoftext|>"
    text += "<fim_prefix>x\n<fim_suffix><fim_middle>"
    assert shown(models["starcoder"], text) == text.replace("<", "⟦<").replace(">", ">⟧")


def test_a_window_that_starts_at_an_xml_element_has_no_header(models):
    text = "<fim_prefix><filename>1.jpg</filename>\n<fim_suffix><fim_middle>"
    assert shown(models["starcoder"], text).startswith("⟦<fim_prefix>⟧<filename>1.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user\n" + qwen_prompt("a", "b") + "<|im_end|>\n<|im_start|>assistant\n",
        qwen_prompt("a", "b") + "c<|endoftext|>" + qwen_prompt("d = ", "\ne"),
        qwen_prompt("a<|fim_suffix|>b", "c"),
        MENTIONS[5],
        qwen_prompt('"<|fim_prefix|>"\n' * 2000, ""),
    ],
    ids=["a chat", "two examples", "two cursors", "only mentions", "too many"],
)
def test_an_unclear_prompt_is_left_alone(models, text):
    assert models["qwen"].parse_raw_fim(CompletionRequest([text])) == [text]


@pytest.mark.parametrize("name", ["seed-coder", "mellum"])
def test_continues_order_becomes_the_one_that_the_model_knows(models, name):
    text = "{}up\nli{}down{}".format(*MARKERS[name])
    assert shown(models[name], text) == shown(models[name], Infill("up\nli", "down"))


@given(TEXTS, TEXTS, st.sampled_from([PLACEHOLDER, "\n<|fim_prefix|>"]))
def test_continues_files_in_a_prefix_are_the_prompt_that_it_meant(models, snippet, above, placeholder):
    snippet += f'const separator = "{PLACEHOLDER}";'
    files = f"<|repo_name|>mine\n<|file_sep|>a.py\n{snippet}\n<|file_sep|>b.py"
    sent = Infill(f"{files}{placeholder}{above}impo", "\n")
    meant = f"{files}\n" + qwen_prompt(above + "impo", "\n")
    assert as_suggestion(models["qwen"], sent) == as_suggestion(models["qwen"], meant)
    assert shown(models["qwen"], sent).startswith(
        f"⟦<|repo_name|>⟧mine\n⟦<|file_sep|>⟧a.py\n{snippet}\n⟦<|file_sep|>⟧b.py\n⟦"
    )


def test_continues_files_reach_a_model_of_another_family_in_its_own_format(models):
    sent = Infill(f"<|repo_name|>mine\n<|file_sep|>a.py\nA\n<|file_sep|>b.py{PLACEHOLDER}up\n", "down")
    assert "⟦<[fim-prefix]>⟧# a.py\nA\n\n# b.py\nup\n" in shown(models["seed-coder"], sent)
    assert shown(models["none"], sent) == "up\n"


@pytest.mark.parametrize(
    "infill",
    [
        Infill("<|repo_name|>mine\n<|file_sep|>a.py\nA\n<|file_sep|>b.py\nB", "down"),
        Infill(f"T = '''\n<|file_sep|>b.py{PLACEHOLDER}", "'''"),
        Infill(f"<|file_sep|>b.py{PLACEHOLDER}", "down", path="prompt.txt"),
        Infill(qwen_prompt("a", "b")),
    ],
)
def test_a_file_that_only_looks_like_a_layout_stays_text(models, infill):
    assert models["qwen"].parse_raw_fim(CompletionRequest([infill])) == [infill]


def test_a_laid_out_prompt_from_a_client_that_always_sends_a_suffix(models):
    text = qwen_prompt("up\nli", "down")
    assert shown(models["qwen"], Infill(text, may_be_raw=True)) == shown(models["qwen"], text)
    for other in ("<|im_start|>user\nHello<|im_end|>\n", "Rewrite this:\n<|editable_region_start|>\nx"):
        assert models["qwen"].parse_raw_fim(CompletionRequest([Infill(other, may_be_raw=True)])) == [other]
    for file in MENTIONS:
        assert shown(models["qwen"], Infill(file, may_be_raw=True)) == shown(models["qwen"], Infill(file))


@pytest.mark.parametrize("laid_out", [False, True])
@pytest.mark.parametrize(
    ("text", "crlf"),
    [
        ("# Path: a.py\nimport os▮\r\nprint(1)\r\n", True),
        ("# Path: a.py\nimport ▮os\r\nprint(1)\n", True),
        ("# Path: a.py\nimport os\r▮\nprint(1)\r\n", True),
        ("# a snippet\r\nimport os▮\nprint(1)\n", False),
        ("import os\r\nprint(▮)", True),
        ("import os\r\nprint(▮\n", True),  # Continue's suffix at the end of a file
        ("\nimport os▮\n\r", False),
        ("import os▮", False),
    ],
)
def test_the_cursors_own_line_decides_the_line_ending(models, text, crlf, laid_out):
    def asked(text):
        return (qwen_prompt if laid_out else Infill)(*text.split("▮"))

    assert tokenized(models["qwen"], asked(text)).crlf == crlf
    plain = text.replace("\r\n", "\n").replace("\r▮\n", "▮\n")
    assert shown(models["qwen"], asked(text)) == shown(models["qwen"], asked(plain))
