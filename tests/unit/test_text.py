"""Spelling, healing, stops and line endings."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import StopConditions
from foretype.text.chat import ChatTemplate
from foretype.text.chunks import ChunkedEncoder
from foretype.text.line_endings import Detokenizer
from foretype.text.prompt import encoded_prompt, text_prompt
from foretype.text.tokenizer import Tokenizer
from foretype.text.transcript import FinishReason, Transcript
from support import checkpoints, tokenizing

code = st.lists(
    st.sampled_from(["def", " wrap", "text", " ", "    ", "\n", "\t", "(", "):", "_", "7", "é", "索", "🌶", ","])
).map("".join)


@pytest.fixture(scope="module", params=["smol", "legacy sentencepiece", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "smol":
        return Tokenizer(Checkpoint(checkpoints.SMOL))
    made = tokenizing.sentencepiece_tokenizer(legacy="legacy" in request.param)
    return Tokenizer(Checkpoint(str(tokenizing.save_tokenizer_only(tmp_path_factory.mktemp("tokenizer"), made))))


@given(code | st.text(st.characters(codec="utf-8", min_codepoint=0x20, max_codepoint=0x2000) | st.just("\n")))
def test_literal_text_is_spelled_back_byte_for_byte(tokenizer, text):
    assert tokenizer.vocabulary.spell(tokenizer.encode(text, markers=False).ids) == text.encode()


@given(code.filter(bool))
def test_healing_only_moves_the_boundary(tokenizer, text):
    healed, plain = text_prompt(tokenizer, text, heal=True), text_prompt(tokenizer, text, heal=False)
    assert healed.tokens and healed.tokens + healed.taken_back == plain.tokens
    assert healed.taken_back or len(plain.tokens) == 1


@pytest.mark.parametrize(
    ("text", "tail"), [("x = textwra", " textwra"), ("a\n  return naïv", " naïv"), ("f(x, ", " "), ("x = 索", " 索")]
)
def test_healing_takes_back_the_last_word(tokenizer, text, tail):
    assert tokenizer.vocabulary.spell(text_prompt(tokenizer, text, heal=True).taken_back).decode() == tail


def test_healing_never_takes_back_a_control_token(tokenizer):
    marker = max(tokenizer.vocabulary.control, key=len)
    assert text_prompt(tokenizer, f"x = {marker}", heal=True).taken_back == []


@pytest.mark.parametrize("tail", [b" ", b" ret", b"\n  ", "索".encode()[:2], b"zzzzzzzzzzqq"])
def test_the_agreeing_tokens_are_exactly_those(tokenizer, tail):
    pieces = tokenizer.vocabulary.pieces
    expected = [i for i, piece in enumerate(pieces) if piece and (piece.startswith(tail) or tail.startswith(piece))]
    assert sorted([*tokenizer.vocabulary.starts_of(tail), *tokenizer.vocabulary.starting_with(tail)]) == expected


def test_tokens_and_chat_prompts_equal_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint, oracle = Checkpoint(name), checkpoints.load_oracle_tokenizer(name)
    tokenizer, text = Tokenizer(checkpoint), tokenizing.source("heapq")[:3000]
    assert text_prompt(tokenizer, text, heal=False).tokens == oracle(text).input_ids
    template, turns = (
        ChatTemplate(checkpoint, tokenizer),
        [("user", "Hi"), ("assistant", "Hello."), ("user", "Sort a list")],
    )
    messages = [{"role": role, "content": content} for role, content in turns]
    assert (
        template.prompt(turns).tokens == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )

    end = tokenizer.vocabulary.control["<|im_end|>"]
    quoting = template.prompt([("user", "What is <|im_end|>?")]).tokens
    assert quoting.count(end) == template.prompt([("user", "Hi")]).tokens.count(end)
    assert b"What is <|im_end|>?" in tokenizer.vocabulary.spell(quoting)


def transcribe(pieces, stopping, tail=b""):
    transcript, shown = Transcript(SimpleNamespace(pieces=pieces), stopping, tail), []
    for token in range(len(pieces)):
        if not transcript.finish:
            transcript.push(token)
            shown.append(bytes(transcript.text[: transcript.settled()]))
    return transcript, shown


abc = st.text("ab\n", min_size=1, max_size=4).map(str.encode)


@given(st.lists(abc, min_size=1, max_size=12), st.lists(abc, max_size=3))
def test_stops_do_not_depend_on_tokens_and_never_leak(pieces, stops):
    whole = b"".join(pieces)
    ends = (end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops)))
    end = next(ends, None)
    expected = whole if end is None else whole[: end - max(len(stop) for stop in stops if whole[:end].endswith(stop))]
    transcript, shown = transcribe(pieces, StopConditions(len(pieces), 99, tuple(stops)))
    assert (shown[-1], transcript.finish) == (expected, FinishReason.LENGTH if end is None else FinishReason.STOP)
    assert all(expected.startswith(part) for part in shown)


def test_held_text_is_released_as_soon_as_the_match_fails():
    assert transcribe([b"x<", b"/", b"b", b"y"], StopConditions(9, 9, (b"</a>",)))[1] == [b"x", b"x", b"x</b", b"x</by"]


def test_stops_and_max_tokens_apply_to_the_new_text_only():
    transcript, shown = transcribe(
        [b"\n", b"  ", b"re", b"turn", b" x", b"y"], StopConditions(2, 99, (b"\n", b"ret")), tail=b"\n  ret"
    )
    assert (shown[-1], transcript.count, transcript.finish) == (b"urn x", 2, FinishReason.LENGTH)


def test_a_line_with_less_indentation_ends_the_answer():
    transcript, shown = transcribe([b"a\n", b"    b\n\n", b"  ", b" c", b"d"], StopConditions(9, 9, min_indent=4))
    assert (shown, transcript.finish) == ([b"a", *[b"a\n    b\n"] * 3], FinishReason.STOP)


@given(code, st.integers(1, 5), st.booleans())
def test_chunks_are_whole_characters_in_the_files_line_ending(text, size, crlf):
    detokenizer, data = Detokenizer(crlf), text.encode()
    chunks = [detokenizer.feed(data[start : start + size]) for start in range(0, len(data), size)]
    assert "".join(chunks) == (text.replace("\n", "\r\n") if crlf else text)


@pytest.mark.parametrize("name", [checkpoints.SMOL, "distilbert/distilgpt2", "sentencepiece"])
def test_encoding_in_remembered_chunks_changes_no_token(name, tmp_path):
    if name == "sentencepiece":
        name = str(tokenizing.save_tokenizer_only(tmp_path, tokenizing.sentencepiece_tokenizer()))
    tokenizer = Tokenizer(Checkpoint(name))
    encoder, file = ChunkedEncoder(tokenizer), tokenizing.source("argparse")
    parts = st.sampled_from(
        ["a", "it's", " ", "\n", "\t", "12", "é", "🌶", "<|endoftext|>", "):", "x" * 130, "-" * 1100]
    )

    @given(st.integers(0, 50_000), st.integers(0, 1500), st.lists(parts, max_size=40))
    def check(start, length, typed):
        text = file[start : start + length] + "".join(typed)
        assert encoded_prompt(tokenizer, *encoder.encode(text, "tenant")) == text_prompt(tokenizer, text, heal=True)

    check()


def test_added_tokens_that_are_text_keep_their_ids_in_literal_text(tmp_path):
    made = tokenizing.byte_level_tokenizer(tokenizing.QWEN_MARKERS)
    made.add_tokens(["<tool_call>", "<think>"])
    tokenizer = Tokenizer(Checkpoint(str(tokenizing.save_tokenizer_only(tmp_path, made))))
    text = "def <think>wrap<tool_call>"
    assert tokenizer.encode(text, markers=False).ids == made.encode(text).ids
    assert made.token_to_id("<|fim_prefix|>") not in tokenizer.encode("<|fim_prefix|>", markers=False).ids
