"""What a gateway remembers between keystrokes changes no result, and a keystroke's work follows its change."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import blake2b
from zlib import crc32

import pytest
from tokenizers import Regex, pre_tokenizers

from foretype.kv import BLOCK_TOKENS
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.prompts import for_scheduler
from foretype.text import chunks
from foretype.text.chunks import ChunkedEncoder
from foretype.text.document import Document
from foretype.text.families import choose_family
from foretype.text.infill import ContextFile, Infill, InfillLayout
from foretype.text.prompt import encoded_prompt, text_prompt
from foretype.text.tokenizer import Tokenizer, TooMuchText, within_allowance
from foretype_gateway.editors import document_window, fingerprints, uptake
from foretype_gateway.editors.document_window import WindowChooser
from foretype_gateway.editors.recognition import Editors, WindowSignature
from support import tokenizing
from support.messages import make_request

FILE = tokenizing.source("argparse")[3000:23_000]
KEYS = [*"ab ,.;(\n\t7é🌶", "\r\n", "\n    ", "it's", "<|endoftext|>", "x" * 300, "索引" * 200, "a b. " * 70]
WINDOWS = {
    "lines": lambda before, after: ("\n".join(before.split("\n")[-41:]), "\n".join(after.split("\n")[:16])),
    "characters": lambda before, after: (before[-1500:], after[:500]),
}
seeds = pytest.mark.parametrize("seed", range(3))
windows = pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)


def edits(seed, count=150):
    """The text before and after the cursor, as someone types, pastes, deletes and jumps."""
    chance = random.Random(seed)
    text, cursor = FILE, 9000 * seed
    for action in chance.choices(["type", "delete", "move", "jump"], [12, 3, 3, 1], k=count):
        if action == "type":
            key = chance.choice(KEYS)
            text, cursor = text[:cursor] + key + text[cursor:], cursor + len(key)
        elif action == "delete":
            start = max(cursor - chance.choice([1, 1, 40]), 0)
            text, cursor = text[:start] + text[cursor:], start
        else:
            reach = 200 if action == "move" else 5000
            cursor = min(max(cursor + chance.randint(-reach, reach), 0), len(text))
        yield text[:cursor], text[cursor:]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    made = tokenizing.byte_level_tokenizer(tokenizing.QWEN_MARKERS)
    return Tokenizer(Checkpoint(str(tokenizing.save_tokenizer_only(tmp_path_factory.mktemp("tokenizer"), made))))


@pytest.fixture
def tokenized(tokenizer, monkeypatch):
    """The length of each text that the tokenizer is given."""
    encode, lengths = tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k))
    return lengths


@seeds
@windows
def test_a_plain_prompt_has_the_tokens_and_tail_of_its_whole_text(tokenizer, window, seed):
    encoder = ChunkedEncoder(tokenizer)
    for state in edits(seed):
        text, _ = window(*state)
        assert encoded_prompt(tokenizer, *encoder.encode(text, "scope")) == text_prompt(tokenizer, text, heal=True)


@seeds
@windows
def test_an_anchored_infill_is_laid_out_as_if_no_text_were_cut_into_chunks(tokenizer, window, seed):
    family = choose_family("auto", "qwen", tokenizer.vocabulary.control) if seed else None
    uncut = ChunkedEncoder(tokenizer)
    uncut._may_cut = False
    layouts = [InfillLayout(tokenizer, encoder, family) for encoder in (ChunkedEncoder(tokenizer), uncut)]
    editors, omitted = Editors(1 << 20), 0
    for state in edits(seed, 100):
        infill = Infill(*(side.replace("\r", "") for side in window(*state)), [ContextFile("a.py", FILE[:700])], "b.py")
        _, cut = editors.visit(WindowSignature(["key"], "", infill), anchored=True)
        remembered, whole = (layout.prompt(infill, 700 * (1 + seed), True, "scope", cut) for layout in layouts)
        assert remembered == whole
        omitted += whole.omitted
    assert omitted


def test_symbols_that_a_tokenizer_takes_for_one_word_are_healed_as_one(tmp_path):
    made = tokenizing.byte_level_tokenizer()
    words = pre_tokenizers.Split(Regex(r"\s?\p{L}+"), "isolated")
    made.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer = Tokenizer(Checkpoint(str(tokenizing.save_tokenizer_only(tmp_path, made))))
    prompt = encoded_prompt(tokenizer, *ChunkedEncoder(tokenizer).encode("first total = -", "scope"))
    assert tokenizer.vocabulary.spell(prompt.taken_back) == b" = -"


def test_threads_share_an_encoder_whose_small_memory_keeps_overflowing(tokenizer, monkeypatch):
    monkeypatch.setattr(chunks, "PASSAGE_BYTES", 50_000)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 10_000)
    encoder, texts = ChunkedEncoder(tokenizer), [before[-1500:] for before, _ in edits(1)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda text: encoder.encode(text, "scope")[0], texts))
    assert results == [tokenizer.encode(text, markers=True).ids for text in texts]


def test_a_sliding_window_has_only_its_ends_tokenized_and_a_keystroke_only_its_word(tokenizer, tokenized):
    encoder, lines = ChunkedEncoder(tokenizer), FILE.splitlines(keepends=True)
    encoder.encode("".join(lines[40:296]), "scope")
    for first in (41, 44, 39, 50):
        text = "".join(lines[first : first + 256])
        tokenized.clear()
        encoder.encode(text + "    total = co", "scope")
        assert sum(tokenized) < len(text) / 8
        tokenized.clear()
        encoder.encode(text + "    total = cou", "scope")
        assert tokenized == [len(" cou")]
    tokenized.clear()
    encoder.encode(text, "another scope")
    assert sum(tokenized) == len(text)


def test_work_stops_at_its_allowance_and_what_it_tokenized_is_kept(tokenizer, tokenized):
    encode = partial(ChunkedEncoder(tokenizer).encode, FILE[:6000], "scope")
    tokenized.clear()
    with pytest.raises(TooMuchText):
        within_allowance(4000, encode)
    assert 3700 < sum(tokenized[:-1]) <= 4000
    assert within_allowance(4000, encode)[0] == tokenizer.encode(FILE[:6000], markers=True).ids


def test_an_allowance_does_not_hold_for_other_threads(tokenizer):
    with ThreadPoolExecutor(1) as pool:
        assert within_allowance(0, lambda: pool.submit(tokenizer.encode, "text", True).result()).ids


def plainly_sampled(prefix):
    """Gateways of different versions must agree on an editor's fingerprints."""
    settled = re.sub(rb"[.;,] ", b"\n", prefix[-16_384:].encode()).rpartition(b"\n")[0]
    starts = [at + 1 for at in range(len(settled) - 80) if settled[at] == ord("\n")]
    phrases = list(dict.fromkeys(settled[at : at + 80] for at in starts))
    chosen = sorted(phrases[-24:], key=crc32)[:3] + sorted(phrases, key=crc32)[:5]
    return list(dict.fromkeys(chosen + [prefix[:64].encode()] * (len(phrases) < 5)))


@seeds
@pytest.mark.parametrize("size", [200, 1500, 20_000])
def test_fingerprints_are_those_of_the_window_alone(size, seed):
    for before, _ in edits(seed, 20 if size > 1500 else 150):
        phrases = plainly_sampled(before[-size:])
        for salt in (b"one", b"other"):
            expected = [blake2b(b"phrase " + phrase, digest_size=12, key=salt).digest() for phrase in phrases]
            assert fingerprints.fingerprints_of(before[-size:], salt) == expected


@seeds
def test_prefix_hashes_are_those_of_the_prompt_and_scope_alone(seed):
    chance, prompt = random.Random(seed), []
    for _ in range(300):
        at = max(len(prompt) - chance.choice([0, 0, 1, 40, 500]), 0)
        prompt = prompt[:at] + chance.choices([1, 200, 40_000, 150_000], k=chance.randint(0, 5)) + prompt[at + 1 :]
        request = make_request(prompt or [1], cache_salt=chance.choice("ab"))
        hashes = [int.from_bytes(blake2b(request.cache_scope.encode(), digest_size=7).digest())]
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            hashes.append(hash((hashes[-1], tuple(prompt[end - BLOCK_TOKENS : end]))))
        assert for_scheduler(request).prefix_hashes == hashes[1:]
    assert len(hashes) > 4


@seeds
@pytest.mark.parametrize("unit", ["code-points", "utf-16", "utf-8"])
def test_a_documents_window_does_not_depend_on_how_much_is_read_at_first(unit, seed, monkeypatch):
    def windows_chosen():
        chooser = WindowChooser(300, 100)
        for before, after in edits(seed, 100):
            document = Document(before + after, unit)
            yield chooser.choose(document, document.length_of(before))

    usual = list(windows_chosen())
    monkeypatch.setattr(document_window, "_USUAL_POSITIONS", len(FILE))
    assert usual == list(windows_chosen())


@pytest.mark.parametrize(("typed_since", "characters"), [("", 9), (")" * 24, 9), (")" * 25, 0)])
def test_a_suggestion_from_a_gateway_that_sends_no_last_characters_is_judged_alike(typed_since, characters):
    [own] = uptake.remember((), "id", "total = ", "len(rows)", is_prefetched=False)
    for pending in (own, uptake.PendingSuggestion(own.request_id, own.place, own.endings)):
        assert uptake.review([pending], "total = len(rows)" + typed_since, False).verdicts == [("id", characters)]
