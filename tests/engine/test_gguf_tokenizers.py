"""The tokenizer in a GGUF file gives the tokens of the one that it was made from."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from foretype.model.checkpoint import Checkpoint
from foretype.model.gguf_file.pre_tokenizers import PRE_TOKENIZERS, find_pre_tokenizer
from foretype.protocol.errors import StartupError
from foretype.text.chat import ChatTemplate
from foretype.text.tokenizer import Tokenizer
from support import checkpoints, gguf_files, tokenizing

CODELLAMA_MARKERS = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
FRAGMENTS = [*" \t\r\n.'_(1é日🙂", "e\u0301", "    ", "'S", "2024", "self", "Wrap", "<s>", "<|im_end|>", "<|fim_pad|>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=20).map("".join)


def open_gguf(folder, tokenizer, **entries):
    model = checkpoints.build_model("llama", tokenizer, hidden_size=12)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    return Checkpoint(str(gguf_files.save(folder / "model.gguf", model, tokenizer, metadata=metadata)))


def assert_same_tokens(ours, original):
    @given(TEXTS, st.booleans())
    def check(text, markers):
        assert ours.encode(text, markers).ids == original.encode(text, markers).ids

    check()
    assert ours.encode(tokenizing.source("shutil"), True).ids == original.encode(tokenizing.source("shutil"), True).ids
    assert ours.vocabulary.control == original.vocabulary.control
    assert ours.vocabulary.pieces[: len(original.vocabulary.pieces)] == original.vocabulary.pieces
    assert (ours.opening, ours.implies_space) == (original.opening, original.implies_space)


@pytest.mark.parametrize(("name", "pre"), [(checkpoints.SMOL, "smollm"), ("distilbert/distilgpt2", "gpt-2")])
def test_real_tokenizers(name, pre, tmp_path):
    original = Checkpoint(name)
    tokenizer = tokenizers.Tokenizer.from_file(str(original.folder / "tokenizer.json"))
    assert_same_tokens(Tokenizer(open_gguf(tmp_path, tokenizer, pre=pre)), Tokenizer(original))


def test_markers_ends_and_the_chat_template(tmp_path, tiny, byte_tokenizer):
    (tmp_path / "chat_template.jinja").write_text("of another model")
    checkpoint, original = open_gguf(tmp_path, byte_tokenizer, eot_token_id=1), Checkpoint(str(tiny))
    assert_same_tokens(Tokenizer(checkpoint), Tokenizer(original))
    assert Tokenizer(checkpoint).end_tokens == [0, 1, byte_tokenizer.token_to_id("<|im_end|>")]
    turns = [("user", "say <|im_end|>")]
    ours, theirs = (ChatTemplate(each, Tokenizer(each)).prompt(turns).tokens for each in (checkpoint, original))
    assert ours == theirs


@pytest.mark.parametrize("scored", [True, False])
def test_sentencepiece(tmp_path, scored):
    tokenizer = tokenizing.sentencepiece_tokenizer(CODELLAMA_MARKERS)
    scores = {} if scored else {"scores": [-1000.0] * (tokenizer.get_vocab_size() + 3)}
    ours = Tokenizer(open_gguf(tmp_path, tokenizer, **scores))
    original = Tokenizer(Checkpoint(str(tokenizing.save_tokenizer_only(tmp_path / "original", tokenizer))))
    # The trainer adds bytes as special tokens, which a real tokenizer.json does not.
    original.vocabulary.control = {
        name: token for name, token in original.vocabulary.control.items() if "0x" not in name
    }
    original.vocabulary.pieces[3:259] = [bytes([byte]) for byte in range(256)]
    assert_same_tokens(ours, original)
    assert (ours.opening, ours.end_tokens, ours.implies_space) == ([1], [2], True)


@pytest.mark.parametrize("spaces", ["   ", "▁▁▁"])
def test_gemmas_runs_of_spaces_and_no_implied_one(tmp_path, spaces):
    pieces = ["<unk>", "<s>", "</s>", "a", "b", "▁", "ab", "▁a", spaces, "<0x0A>"]
    scores = [0.0, 0.0, 0.0, -5.0, -6.0, -7.0, -2.0, -1.0, -1000.0, 0.0]
    entries = {"tokens": pieces, "scores": scores, "token_type": [2, 3, 3, 1, 1, 1, 1, 1, 4, 6]}
    ours = Tokenizer(open_gguf(tmp_path, tokenizing.sentencepiece_tokenizer(), add_space_prefix=False, **entries))
    tokens = ours.encode("ab ab\n    a", markers=True).ids
    assert [ours.vocabulary.pieces[token] for token in tokens] == [b"ab", b" a", b"b", b"\n", b"   ", b" a"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "getURL|(|x|,| 12345|);|\n | it|'|S"),
        ("starcoder", "getURL|(|x|,| |1|2|3|4|5|);|\n | it|'|S"),
        ("qwen2", "getURL|(x|,| |1|2|3|4|5|);\n| | it|'S"),
        ("qwen35", "getURL|(x|,| |1|2|3|4|5|);\n| | it|'S| \u0939\u093f\u0902\u0926\u0940"),  # marks belong to words
        ("llama-bpe", "getURL|(x|,| |123|45|);\n| | it|'S"),
        ("seed-coder", "getURL|(x|,| |1|2|3|4|5|);|\n| | it|'S"),
        ("tekken", "get|URL|(x|,| |1|2|3|4|5|);\n| | it|'S"),
        ("deepseek-coder", "getURL|(|x|,| |1|2|3|4|5|);|\n| | it|'|S"),
        ("deepseek-llm", "getURL|(|x|,| |12345|);|\n| | it|'|S"),
    ],
)
def test_each_family_cuts_words_its_own_way(tmp_path, byte_tokenizer, pre, words):
    text = words.replace("|", "")
    encoding = Tokenizer(open_gguf(tmp_path, byte_tokenizer, pre=pre)).encode(text, markers=True)
    spans = (encoding.word_to_chars(word) for word in dict.fromkeys(encoding.word_ids))
    assert "|".join(text[start:end] for start, end in spans) == words


def test_what_a_family_does_beside_cutting(tmp_path, byte_tokenizer):
    def tokenizer(pre, **entries):
        return Tokenizer(open_gguf(tmp_path, byte_tokenizer, pre=pre, merges=["a l"], **entries))

    qwen, llama = tokenizer("qwen2"), tokenizer("llama-bpe")
    assert qwen.encode("e\u0301", True).ids == qwen.encode("é", True).ids != llama.encode("e\u0301", True).ids
    assert (len(qwen.encode(" alpha", True).ids), len(llama.encode(" alpha", True).ids)) == (5, 1)
    assert (qwen.opening, llama.opening, tokenizer("llama-bpe", add_bos_token=False).opening) == ([], [0], [])


def test_an_old_file_is_known_by_its_markers(tmp_path, caplog):
    tokenizer = tokenizing.byte_level_tokenizer(["<｜fim▁begin｜>"])
    old, new = (open_gguf(tmp_path, tokenizer, pre=pre) for pre in (None, "deepseek-coder"))
    assert old.tokenizer_fingerprint == new.tokenizer_fingerprint
    assert caplog.text.count("deepseek-coder is assumed") == 1


def test_an_old_file_is_taken_for_gpt2_only_if_its_vocabulary_agrees():
    vocabulary = set(checkpoints.load_oracle_tokenizer("distilbert/distilgpt2").get_vocab())
    assert find_pre_tokenizer("old.gguf", "", vocabulary) == PRE_TOKENIZERS["gpt-2"]
    vocabulary.add(".get")
    assert find_pre_tokenizer("new.gguf", "dbrx", vocabulary) == PRE_TOKENIZERS["dbrx"]
    with pytest.raises(StartupError, match="names no pre-tokenizer, and its vocabulary"):
        find_pre_tokenizer("old.gguf", "", vocabulary)
