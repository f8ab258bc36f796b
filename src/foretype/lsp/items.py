"""An offer as the protocol's items, and back from an item to its offer."""

from itertools import takewhile
from typing import Any

from lsprotocol import types

from foretype.lsp.buffer import Buffer
from foretype.lsp.editor import Editor
from foretype.lsp.offers import Offer

ACCEPT_COMMAND = "foretype.accept"
LONGEST_WORD = 256  # positions


def inline_items(offer: Offer, position: types.Position, editor: Editor) -> list[types.InlineCompletionItem]:
    """The range is empty, so that the editor pushes the rest of the line aside and overwrites nothing."""
    text = offer.texts[0].replace("\r\n", "\n") if editor.adds_cr_itself else offer.texts[0]
    return [types.InlineCompletionItem(text, range=types.Range(position, position), command=_command(offer, 0))]


def word_before(buffer: Buffer, line: int, cursor: int) -> tuple[str, types.Range]:
    before, _ = buffer.document.around(cursor, LONGEST_WORD, 0)
    word = "".join(takewhile(is_word, reversed(before)))[::-1]
    ends = cursor - buffer.document.length_of(word), cursor
    return word, types.Range(*(types.Position(*buffer.place_of(line, each)) for each in ends))


def is_word(text: str) -> bool:
    return text.replace("_", "a").isalnum()


def menu_items(offer: Offer, word: str, span: types.Range) -> list[types.CompletionItem]:
    """Each entry begins with the half-typed word and replaces it, since that is what editors filter a menu by."""
    return [
        types.CompletionItem(
            label=(word + text).strip(),
            kind=types.CompletionItemKind.Text,
            detail="Foretype",
            sort_text=str(index),
            text_edit=types.TextEdit(span, word + text),
            insert_text=word + text,  # for an editor that reads no edit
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
