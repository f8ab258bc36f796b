"""An offer as the protocol's items, and back from an item to its offer."""

import re
from typing import Any

from lsprotocol import types

from foretype.lsp.buffer import Buffer
from foretype.lsp.editor import Editor
from foretype.lsp.offers import Offer

ACCEPT_COMMAND = "foretype.accept"
_WORD = re.compile(r"\w*")
_LONGEST_WORD = 256  # positions


def inline_items(offer: Offer, position: types.Position, editor: Editor) -> list[types.InlineCompletionItem]:
    """The range is empty, so that the editor pushes the rest of the line aside and overwrites nothing."""
    text = offer.texts[0].replace("\r\n", "\n") if editor.adds_cr_itself else offer.texts[0]
    return [types.InlineCompletionItem(text, range=types.Range(position, position), command=_command(offer, 0))]


def menu_items(offer: Offer, buffer: Buffer, line: int) -> list[types.CompletionItem]:
    """Each entry begins with the half-typed word and replaces it, since that is what editors filter a menu by."""
    before, _ = buffer.document.around(offer.cursor, _LONGEST_WORD, 0)
    typed = _WORD.match(before[::-1])
    word = typed[0][::-1] if typed else ""
    start = offer.cursor - buffer.document.length_of(word)
    span = types.Range(*(types.Position(*buffer.place_of(line, each)) for each in (start, offer.cursor)))
    return [
        types.CompletionItem(
            label=(word + text).strip(),
            kind=types.CompletionItemKind.Text,
            detail="Foretype",
            sort_text=str(index),
            text_edit=types.TextEdit(span, word + text),
            command=_command(offer, index),
        )
        for index, text in enumerate(offer.texts)
    ]


def request_id_of(notification: Any) -> str:
    """From one of Copilot's, which return our item. Empty for another server's."""
    command = getattr(getattr(notification, "item", None), "command", None)
    is_ours = getattr(command, "command", None) == ACCEPT_COMMAND
    return str(next(iter(getattr(command, "arguments", None) or ()), "")) if is_ours else ""


def accepted_characters(notification: Any) -> int:
    """Copilot's plug-ins count UTF-16 units, whichever encoding was agreed."""
    units = notification.item.insertText.encode("utf-16-le", "surrogatepass")
    return len(units[: 2 * max(notification.acceptedLength, 0)].decode("utf-16-le", "ignore"))


def _command(offer: Offer, index: int) -> types.Command:
    return types.Command("Accept", ACCEPT_COMMAND, arguments=[offer.request_id, index])
