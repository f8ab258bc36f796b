"""What is asked of the gateway: the rest of a line, several lines, or a list for a menu."""

import re
from enum import Enum, auto

from foretype.client import Options
from foretype.lsp.settings import DEFAULT_MIN_CONFIDENCE, LspSettings
from foretype.text.closers import indentation
from foretype.text.document import Document

INVOKED_MS = 2000  # somebody who has asked will wait
_ANY_CONFIDENCE = 1e-9  # above 0, which keeps the rules that make a suggestion fit
_MENU_ENTRIES = 3
_MENU_CONFIDENCE_SHARE = 1 / 3  # an unlikely entry in a menu disturbs less than unlikely text at the cursor
_REACH = 1000  # positions that are searched for the lines above and below
_OPENS_BLOCK = re.compile(r"(?:[:{(\[]|=>|\b(?:do|then|else|begin))\s*$")


class Style(Enum):
    LINE = auto()
    BLOCK = auto()
    INVOKED = auto()
    MENU = auto()


def inline_style(document: Document, cursor: int, is_invoked: bool) -> Style:
    if is_invoked:
        return Style.INVOKED
    return Style.BLOCK if starts_block(*document.around(cursor, _REACH, _REACH)) else Style.LINE


def starts_block(before: str, after: str) -> bool:
    """Whether the cursor is at the end of the first line of a block that has nothing else in it yet."""
    above, _, line = before.rpartition("\n")
    rest_of_line, _, below = after.partition("\n")
    header = above.rstrip().rpartition("\n")[2]
    if rest_of_line.strip() or not header:
        return False
    following = next((each for each in below.split("\n") if each.strip()), "")
    is_inside = indentation(line) > indentation(header) or _OPENS_BLOCK.search(header) is not None
    return is_inside and indentation(following) <= indentation(header)


def options_for(style: Style, settings: LspSettings) -> Options:
    """Every style sets the same fields, so that one replaces another on an open stream."""
    confidence = settings.min_confidence or DEFAULT_MIN_CONFIDENCE
    line = Options(
        model=settings.model,
        temperature=0,
        max_tokens=32,
        stop="\n",
        min_confidence=confidence,
        min_confidence_is_default=settings.min_confidence is None,
        answer_within_ms=settings.answer_within_ms,
        workspace=settings.workspace,
        ranked=False,
        n=1,
    )
    match style:
        case Style.LINE:
            return line
        case Style.BLOCK:
            return line | Options(max_tokens=96, stop="\n\n")
        case Style.INVOKED:
            within_ms = 0 if settings.answer_within_ms == 0 else max(settings.answer_within_ms or 0, INVOKED_MS)
            whatever_its_odds = Options(min_confidence=_ANY_CONFIDENCE, min_confidence_is_default=False)
            return line | whatever_its_odds | Options(max_tokens=192, stop="\n\n\n", answer_within_ms=within_ms)
        case Style.MENU:
            least = confidence * _MENU_CONFIDENCE_SHARE
            return line | Options(max_tokens=12, workspace=False, ranked=True, n=_MENU_ENTRIES, min_confidence=least)
