"""A prompt as the model gets it, and token healing.

A prompt that stops in mid-word ends on tokens that the model has hardly seen together with the rest of that word.
Healing takes the last word back, and lets the model spell it again with whichever tokens agree with it.
"""

import re
from dataclasses import dataclass, field

from tokenizers import Encoding

from foretype.text.tokenizer import Tokenizer
from foretype.text.vocabulary import Vocabulary, is_indentation

MAX_TAIL_TOKENS = 8
_LAST_WORD = re.compile(rb"(?: ?[A-Za-z\x80-\xff]+| ?[0-9]+| ?[^A-Za-z0-9\x80-\xff\s]+|\s+)\Z")


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    taken_back: list[int] = field(default_factory=list)
    omitted: int = 0  # tokens of the request that were left out of it

    @property
    def length(self) -> int:
        """In tokens, including those that healing took back."""
        return len(self.tokens) + len(self.taken_back)


def usual_stem(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """The tokens that the tokenizer itself would put before the one that finishes the last word."""
    tail = tokenizer.vocabulary.spell(prompt.taken_back)
    if is_indentation(tail):  # its last space joins the word after it
        stem: list[int] = tokenizer.encode(tail[:-1].decode(), markers=False).ids
        if max(stem, default=0) < len(tokenizer.vocabulary.pieces):
            return stem
    return prompt.taken_back[:-1]


def text_prompt(tokenizer: Tokenizer, text: str, heal: bool) -> Prompt:
    """Markers in the text become control tokens, because some plug-ins send raw fill-in-the-middle prompts."""
    encoding = tokenizer.encode(text, markers=True)
    return encoded_prompt(tokenizer, encoding.ids, encoding if heal else None)


def encoded_prompt(tokenizer: Tokenizer, tokens: list[int], heal: Encoding | None) -> Prompt:
    if tokens[: len(tokenizer.opening)] != tokenizer.opening:
        tokens = tokenizer.opening + tokens
    return finish_prompt(tokenizer, tokens, heal)


def finish_prompt(tokenizer: Tokenizer, tokens: list[int], heal: Encoding | None, omitted: int = 0) -> Prompt:
    """`heal` is the encoding of the text that `tokens` ends with. The list becomes the prompt's own, and is changed."""
    if not tokens and tokenizer.bos is not None:
        return Prompt([tokenizer.bos], [], omitted)  # an empty file is the start of a document
    unfinished = _unfinished_tokens(tokenizer.vocabulary, heal) if heal is not None else 0
    keep = max(len(tokens) - unfinished, 1)  # the model needs at least one token to continue
    taken_back = tokens[keep:]
    del tokens[keep:]
    return Prompt(tokens, taken_back, omitted)


def _unfinished_tokens(vocabulary: Vocabulary, encoding: Encoding) -> int:
    recent = encoding.ids[-MAX_TAIL_TOKENS:]
    pieces: list[bytes] = []
    for token in reversed(recent):
        if token >= len(vocabulary.pieces) or not vocabulary.pieces[token]:
            break  # healing never takes back a control token
        pieces.append(vocabulary.pieces[token])
    if not pieces:
        return 0
    if vocabulary.is_byte_level:  # its pre-tokenizer says which tokens make the last word
        words = encoding.word_ids[-len(pieces) :]
        return words.count(words[-1])
    word = _LAST_WORD.search(b"".join(reversed(pieces)))
    missing = len(word[0]) if word else 0
    count = 0
    while missing > 0:
        missing -= len(pieces[count])
        count += 1
    return count
