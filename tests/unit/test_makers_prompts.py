"""Each family's prompt and stops, token for token, against the formats that text/families.py gives the sources of."""

import re
from typing import NamedTuple

import pytest

from foretype.model.spec import ModelSpec
from foretype.text.infill import ContextFile, Infill
from foretype_gateway.models.served_model import ServedModel
from support import checkpoints, gguf_files, tokenizing
from support.prompts import served, shown, tokenized, tokens_of

BYTES, PIECES = tokenizing.byte_level_tokenizer, tokenizing.sentencepiece_tokenizer
ABOVE, LINE, BELOW, OTHER = "    def wrap(self):\n", "        retu", "\n    width = 70\n", "import re\n"


class Format(NamedTuple):
    """In a layout, ⟦⟧ is a control token, P the lines above the cursor, L its own, S the suffix and O another file."""

    vocabulary: object
    tokens: str  # each ends an answer
    alone: str
    with_path: str
    with_file: str


QWEN = "⟦<|fim_prefix|>⟧{P}⟦<|fim_suffix|>⟧{S}⟦<|fim_middle|>⟧{L}"
STARCODER = "⟦<fim_prefix>⟧{P}⟦<fim_suffix>⟧{S}⟦<fim_middle>⟧{L}"
MELLUM = "⟦<fim_suffix>⟧{S}⟦<fim_prefix>⟧{P}⟦<fim_middle>⟧{L}"
DEEPSEEK = "⟦<|endoftext|>⟧⟦<｜fim▁begin｜>⟧{P}⟦<｜fim▁hole｜>⟧{S}⟦<｜fim▁end｜>⟧{L}"  # the first is this model's BOS
CODELLAMA = "⟦<s>⟧⟦▁<PRE>⟧ {P}⟦▁<SUF>⟧{S}⟦▁<MID>⟧{L}"
CODESTRAL = "⟦<s>⟧⟦[SUFFIX]⟧{S}⟦[PREFIX]⟧ {P}{L}"
TEKKEN = "⟦<|endoftext|>⟧⟦[SUFFIX]⟧{S}⟦[PREFIX]⟧{P}{L}"
SEED = "⟦<[fim-suffix]>⟧{S}⟦<[fim-prefix]>⟧{P}⟦<[fim-middle]>⟧{L}"
PIPED, ANGLED = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<fim_prefix> <fim_suffix> <fim_middle> <fim_pad>"
COMMENTS, PLUSES = "# a.py\n{O}\n# b.py\n", "+++++ a.py\n{O}\n+++++ b.py\n"


def in_prefix(layout, text):
    return layout.replace("{P}", text + "{P}")


FORMATS = {
    "qwen2.5-coder": Format(
        BYTES,
        f"{PIPED} <|fim_pad|> <|repo_name|> <|file_sep|> <|im_end|> <|endoftext|>",
        QWEN,
        "⟦<|repo_name|>⟧project\n⟦<|file_sep|>⟧b.py\n" + QWEN,
        "⟦<|repo_name|>⟧project\n⟦<|file_sep|>⟧a.py\n{O}⟦<|file_sep|>⟧b.py\n" + QWEN,
    ),
    "granite-4": Format(BYTES, f"{PIPED} <|fim_pad|> <|end_of_text|>", QWEN, QWEN, in_prefix(QWEN, COMMENTS)),
    "codegemma": Format(
        PIECES,
        f"{PIPED} <|file_separator|> <eos> <end_of_turn>",
        "⟦<s>⟧" + QWEN,
        "⟦<s>⟧b.py\n" + QWEN,
        "⟦<s>⟧a.py\n{O}⟦<|file_separator|>⟧b.py\n" + QWEN,
    ),
    "granite-code": Format(
        BYTES,
        f"{ANGLED} <filename> <reponame> <|endoftext|>",
        STARCODER,
        in_prefix(STARCODER, "⟦<filename>⟧b.py\n"),
        in_prefix(STARCODER, "⟦<filename>⟧a.py\n{O}⟦<filename>⟧b.py\n"),
    ),
    "starcoder2": Format(
        BYTES,
        f"{ANGLED} <repo_name> <file_sep> <|endoftext|>",
        STARCODER,
        "⟦<repo_name>⟧project⟦<file_sep>⟧" + in_prefix(STARCODER, "b.py\n"),
        "⟦<repo_name>⟧project⟦<file_sep>⟧a.py\n{O}⟦<file_sep>⟧" + in_prefix(STARCODER, "b.py\n"),
    ),
    "Mellum-4b-base": Format(
        BYTES,
        f"{ANGLED} <filename> <reponame> <|endoftext|>",
        MELLUM,
        "⟦<filename>⟧b.py\n" + MELLUM,
        "⟦<filename>⟧a.py\n{O}⟦<filename>⟧b.py\n" + MELLUM,
    ),
    "deepseek-coder-instruct": Format(
        BYTES,
        "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜> <|EOT|> <｜end▁of▁sentence｜>",  # the last is its token 32014
        DEEPSEEK,
        in_prefix(DEEPSEEK, "# b.py\n"),
        in_prefix(DEEPSEEK, COMMENTS),
    ),
    "codellama": Format(
        PIECES, "▁<PRE> ▁<SUF> ▁<MID> ▁<EOT> </s>", CODELLAMA, CODELLAMA, in_prefix(CODELLAMA, COMMENTS)
    ),
    "codestral": Format(PIECES, "[PREFIX] [SUFFIX] [MIDDLE] </s>", CODESTRAL, CODESTRAL, in_prefix(CODESTRAL, PLUSES)),
    "codestral-tekken": Format(BYTES, "[PREFIX] [SUFFIX] [MIDDLE]", TEKKEN, TEKKEN, in_prefix(TEKKEN, PLUSES)),
    "seed-coder": Format(
        BYTES,
        "<[fim-prefix]> <[fim-suffix]> <[fim-middle]> <[end▁of▁sentence]>",
        SEED,
        SEED,
        in_prefix(SEED, COMMENTS),
    ),
}


class Model:
    def __init__(self, name, folder):
        self.format = FORMATS[name]
        self.original = self.format.vocabulary(self.format.tokens.split())
        self.served = served(folder, self.original, name)

    def encode(self, layout, **texts):
        """With the original tokenizer, each text between two control tokens as a whole."""
        parts = re.split("⟦(.*?)⟧", layout.format(**{"P": ABOVE, "L": LINE, "S": BELOW, "O": OTHER} | texts))
        tokens = []
        for index, part in enumerate(parts):
            tokens += [self.original.token_to_id(part)] if index % 2 else self._without_implied_space(part)
        return tokens

    def _without_implied_space(self, text):
        if self.format.vocabulary is BYTES:
            return self.original.encode(text).ids
        return [token.id for token in self.original.model.tokenize(text.replace(" ", "▁"))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: Model(name, tmp_path_factory.mktemp("model")) for name in FORMATS}


@pytest.fixture(params=FORMATS)
def model(request, models):
    return models[request.param]


def test_the_prompt_is_the_makers(model):
    for infill, layout in (
        (Infill(ABOVE + LINE, BELOW), model.format.alone),
        (Infill(ABOVE + LINE, BELOW, path="b.py"), model.format.with_path),
        (Infill(ABOVE + LINE, BELOW, [ContextFile("a.py", OTHER)], "b.py"), model.format.with_file),
    ):
        assert tokens_of(model.served, infill) == model.encode(layout), shown(model.served, infill)


def test_the_makers_prompt_sent_as_a_string_is_the_same_prompt(model):
    for layout in model.format.alone, model.format.with_path, model.format.with_file:
        text = layout.replace("[PREFIX]⟧ ", "[PREFIX]⟧").format(P=ABOVE + LINE, L="", S=BELOW, O=OTHER)
        text = text.replace("⟦▁", " ").replace("⟦", "").replace("⟧", "")
        assert tokens_of(model.served, text) == model.encode(layout), shown(model.served, text)


def test_the_makers_stops_end_an_answer(model):
    stops = tokenized(model.served, Infill("a", "b")).ending.stop_tokens
    assert set(stops) >= {model.original.token_to_id(token) for token in model.format.tokens.split()}


def test_an_empty_prefix_has_no_implied_space(model):
    layout = model.format.alone.replace(" {P}", "{P}")
    assert tokens_of(model.served, Infill("", BELOW)) == model.encode(layout, P="", L="")


@pytest.mark.parametrize("files", [0, 2, 30])
@pytest.mark.parametrize("lines", [1, 400])
def test_a_trimmed_prompt_keeps_its_header_and_is_healed(model, files, lines):
    others = [ContextFile(f"{number}.py", OTHER * 4) for number in range(files)]
    infill = Infill(ABOVE * lines + LINE, BELOW, others, "b.py")
    assert tokenized(model.served, infill).tail == b" retu"
    text = shown(model.served, infill)
    assert ("b.py\n" in text) == (files > 0 or "b.py" in model.format.with_path)
    assert bool(re.search(r"⟧ (#|\+)", text)) == (files > 0 and " {P}" in model.format.alone)


@pytest.mark.parametrize(
    ("other", "path", "language", "expected"),
    [
        ("a.rs", "src/b.TS", "", "// a.rs\nA\n\n// src/b.TS\n"),
        ("a.css", "b.html", "", "/* a.css */\nA\n\n<!-- b.html -->\n"),
        ("a.lua", "", "", "-- a.lua\nA\n\n-- untitled\n"),  # as llama.vim sends it
        ("", "", "go", "// untitled\nA\n\n// untitled\n"),
        ("a\n{0}", "Makefile", "", "# a {0}\nA\n\n# Makefile\n"),
    ],
)
def test_a_header_is_a_comment_in_its_files_language(models, other, path, language, expected):
    infill = Infill("up\n", "down", [ContextFile(other, "A")], path)
    assert f"⟧{expected}up\n⟦" in shown(models["deepseek-coder-instruct"].served, infill, language=language)


def test_markers_that_the_model_has_no_embeddings_for_are_not_used(tmp_path):
    tokenizing.save_tokenizer_only(tmp_path, PIECES())
    PIECES([*(f"<{number}>" for number in range(7)), "▁<PRE>", "▁<SUF>", "▁<MID>"]).save(f"{tmp_path}/tokenizer.json")
    model = ServedModel(ModelSpec("codellama-34b", str(tmp_path), None), "auto")
    assert not model.has_fim and shown(model, Infill("up", "down")) == "⟦<s>⟧ up"


def blob(folder, markers, metadata=(), ordinary=False, **named):
    """A GGUF file whose path and served name say nothing. `named` are the tokens that its header gives the ids of."""
    tokenizer = BYTES(markers.split())
    entries = {f"tokenizer.ggml.{name}_token_id": tokenizer.token_to_id(token) for name, token in named.items()}
    model = checkpoints.build_model("llama", tokenizer, hidden_size=12)
    if ordinary:
        kinds = gguf_files.vocabulary(tokenizer, model.config.vocab_size)["tokenizer.ggml.token_type"]
        entries["tokenizer.ggml.token_type"] = [1 if kind == 4 else kind for kind in kinds]
    path = gguf_files.save(folder / "sha256-0123", model, tokenizer, metadata=entries | dict(metadata))
    return ServedModel(ModelSpec("served", str(path), None), "auto")


@pytest.mark.parametrize(
    ("metadata", "layout"),
    [
        ({"general.name": "Mellum 4b Base"}, MELLUM),
        ({"general.name": "Checkpoint 500", "general.base_model.0.name": "Mellum 4b Base"}, MELLUM),
        ({"tokenizer.ggml.pre": "mellum"}, MELLUM),
        ({"general.name": "Granite 3b Code Base", "general.description": "Faster than Mellum"}, STARCODER),
    ],
    ids=["name", "base", "pre-tokenizer", "another"],
)
def test_a_blobs_header_says_whether_it_is_mellum(tmp_path_factory, metadata, layout):
    model = blob(tmp_path_factory.mktemp("blobs"), f"{ANGLED} <filename>", metadata)
    assert shown(model, Infill("up\nli", "down")) == layout.format(P="up\n", L="li", S="down")


def test_a_renamed_mellum_is_known_by_its_vocabulary(tmp_path_factory):
    tokenizer = BYTES([*ANGLED.split(), "<filename>"])
    tokenizer.add_special_tokens(["<assistant>", "</assistant>"])
    model = served(tmp_path_factory.mktemp("renamed"), tokenizer)
    assert shown(model, Infill("up\nli", "down")) == MELLUM.format(P="up\n", L="li", S="down")


def test_tekken_cuts_the_suffix_as_mistral_common_does(tmp_path):
    """There it follows a symbol, which a sign at its start joins, and so that sign does not join the word after it."""
    model = blob(tmp_path, "[PREFIX] [SUFFIX] .alpha", {"tokenizer.ggml.pre": "tekken"}, ordinary=True)
    assert ".alpha" in model.texts_of(tokens_of(model, Infill(".alpha", "")))
    assert model.texts_of(tokens_of(model, Infill("", ".alpha")))[1:3] == ["[SUFFIX]", "."]


@pytest.mark.parametrize("ordinary", [False, True])
@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_markers_that_only_the_header_names(tmp_path, keys, ordinary):
    named = dict(zip(keys, ("<P>", "<S>", "<M>"), strict=True))
    named |= {"fim_rep": "<R>", "fim_sep": "<F>", "fim_pad": "<D>", "eot": "<T>", "eom": "<O>"}
    model = blob(tmp_path, " ".join([*named.values(), PIPED]), ordinary=ordinary, **named)
    infill = Infill("'<F>'\nli", "'<D>'", [ContextFile("a.py", "A")], "b.py")
    expected = "⟦<R>⟧project\n⟦<F>⟧a.py\nA\n⟦<F>⟧b.py\n⟦<P>⟧'<F>'\n⟦<S>⟧'<D>'⟦<M>⟧li"
    assert shown(model, infill) == expected
    assert shown(model, "<R>project\n<F>a.py\nA\n<F>b.py\n<P>'<F>'\nli<S>'<D>'<M>") == expected
    assert shown(model, "a<F>b") == "a⟦<F>⟧b"
    stops = tokenized(model, "a").ending.stop_tokens
    assert {model.piece_of(token).decode() for token in stops} >= set(named.values())


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({"fim_pre": "<P>", "fim_suf": "<S>"}, "⟦<|endoftext|>⟧⟦<S>⟧down⟦<P>⟧up"),  # as Codestral's files do
        ({"fim_pre": "<P>"}, "up"),
        ({"prefix": "<unused60>", "suffix": "<unused62>", "middle": "<unused61>"}, "up"),  # as a plain Gemma's do
    ],
)
def test_a_header_that_names_fewer_markers(tmp_path, named, expected):
    assert shown(blob(tmp_path, " ".join(named.values()), **named), Infill("up", "down")) == expected


def test_the_headers_ids_keep_a_known_familys_order(tmp_path):
    named = {"fim_pre": "<[fim-prefix]>", "fim_suf": "<[fim-suffix]>", "fim_mid": "<[fim-middle]>"}
    model = blob(tmp_path, " ".join(named.values()), {"tokenizer.ggml.eos_token_ids": [0, 1]}, **named)
    assert shown(model, Infill("up\nli", "down")) == SEED.format(P="up\n", L="li", S="down")
    assert 1 in model.tokenizer.end_tokens
