"""Where a word or a number ends, and when two texts count as the same, in search boxes and mail."""

import re
import unicodedata

from foretype.text.lexer import LETTER

# A place inside "shoe", "don't", "e-mail", "3.14" or "1,000". If the text ends after the joining sign, it may be one.
_INSIDE_A_WORD = re.compile(
    rf"""
      (?<={LETTER}) (?= {LETTER} | ['’-] (?:{LETTER}|\Z) )
    | (?<={LETTER}['’-]) (?={LETTER})
    | (?<=\d) (?= [.,] (?:\d|\Z) )
    | (?<=\d[.,]) (?=\d)
    """,
    re.VERBOSE,
)
_CLOSING = ".,;:!?…)]}\"'”’»。、，！？：；）」』 \t\r\n"
_SPACES = re.compile(r"\s+")
# Latin, Greek and Cyrillic accents, and the optional vowels of Hebrew and Arabic. Other scripts' marks are letters.
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u064b-\u0655]")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe"})


def is_inside_word(before: str, after: str) -> bool:
    """Whether the place between the two is inside a word or a number."""
    before = before[-2:]
    return _INSIDE_A_WORD.match(before + after[:2], len(before)) is not None


def without_case(text: str) -> str:
    """Also with one form of each letter and of the apostrophe, and one space for each run of white space."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text).casefold().replace("’", "'").replace("i\u0307", "i")
    is_plainly_spaced = "  " not in text and text.isprintable()
    return text.lower() if is_plainly_spaced else _SPACES.sub(" ", text.lower())


def without_accents_or_case(text: str) -> str:
    folded = without_case(text)
    return folded if folded.isascii() else _ACCENTS.sub("", folded).translate(_PLAIN_LETTERS)


def gist(entry: str) -> str:
    """Equal for entries of a list that differ only in letter case or in closing punctuation."""
    return entry.casefold().rstrip(_CLOSING)
