"""What becomes of the suggestions that an editor was given, from its edits and from what it says. It does no I/O.

An edit that adds several characters of a suggestion at once accepts them. One character is typing, unless the editor
says that it was not. Each offer is followed by the text at its place, however an editor words its edits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from foretype.client import Outcome
from foretype.text.document import Document

MOST_OFFERS = 16  # that await their verdict. The oldest then gets it early.
_CONTEXT = 32  # positions on each side, by which a spot is known to be undisturbed
_PAIRS = ("()", "[]", "{}", "<>", "''", '""', "``")  # one keystroke types both


class Report(NamedTuple):
    request_id: str
    outcome: Outcome
    choice: int = 0
    characters: int | None = None


class Spot:
    """A position, with the text that was around it."""

    def __init__(self, document: Document, cursor: int) -> None:
        self._cursor = cursor
        self._length = document.length
        self._before, self._after = document.around(cursor, _CONTEXT, _CONTEXT)

    def inserted(self, document: Document, most: int) -> str | None:
        """What has been inserted there since, up to `most` positions. None if the document has changed otherwise."""
        growth = document.length - self._length
        if not 0 <= growth <= most:
            return None
        try:
            before, after = document.around(self._cursor, _CONTEXT, growth + _CONTEXT)
        except ValueError:
            return None
        return after.removesuffix(self._after) if before == self._before and after.endswith(self._after) else None


class Offer:
    def __init__(self, request_id: str, texts: Sequence[str], is_menu: bool, spot: Spot) -> None:
        self.request_id = request_id
        self.texts = texts
        self.is_menu = is_menu  # an entry is taken whole or not at all
        self.spot = spot
        self.is_shown = False
        self.has_ended = False  # the text at its spot has been something else, or all of it
        self.entered = ""  # the start of it that is in the document by now, typed or accepted
        self.last_step = 0  # how many of those characters the last edit added, unless they count as accepted
        self.accepted = 0
        self.confirmed_choice: int | None = None  # by the editor's command
        self.was_accepted_as_another = False  # a newer offer of the same text has the credit

    @property
    def can_grow(self) -> bool:
        return any(text != self.entered and text.startswith(self.entered) for text in self.texts)


class Offers:
    """Of one document. `on_ended` is to call `settle` a little later, as an editor's command may follow its edit."""

    def __init__(self, report: Callable[[Report], None], on_ended: Callable[[Offer], None]) -> None:
        self._report = report
        self._on_ended = on_ended
        self._pending: dict[str, Offer] = {}  # by request id, the oldest first

    def add(self, offer: Offer, is_shown: bool) -> None:
        self._pending[offer.request_id] = offer
        if len(self._pending) > MOST_OFFERS:
            self.settle(next(iter(self._pending.values())))
        if is_shown:
            self.note_shown(offer.request_id)

    def note_shown(self, request_id: str) -> None:
        if (offer := self._pending.get(request_id)) and not offer.is_shown:
            offer.is_shown = True
            self._report(Report(request_id, "shown"))

    def note_accepted(self, request_id: str, choice: int) -> None:
        """Its edit may have come already, or may be about to."""
        if (offer := self._pending.get(request_id)) and 0 <= choice < len(offer.texts):
            offer.confirmed_choice = choice
            self._end(offer)

    def note_partly_accepted(self, request_id: str, characters: int) -> None:
        """`characters` counts from the start of the suggestion. Only a single one is not known from its edit."""
        offer = self._pending.get(request_id)
        if offer is None or offer.was_accepted_as_another or not 0 < characters <= len(offer.texts[0]):
            return
        if characters > len(offer.entered):  # its edit has yet to come
            offer.entered, added = offer.texts[0][:characters], characters - len(offer.entered)
        else:
            added = offer.last_step if characters == len(offer.entered) else 0
        self._accept(offer, 0, added)

    def note_edit(self, document: Document) -> None:
        is_credited = False
        for offer in reversed(self._pending.values()):
            step = self._follow(offer, document)
            is_typing = len(step) < 2 or step in _PAIRS or step.isspace()
            if is_typing or (offer.is_menu and offer.entered not in offer.texts):
                continue
            if is_credited:
                offer.was_accepted_as_another = True
            else:
                self._accept(offer, offer.texts.index(offer.entered) if offer.is_menu else 0, len(step))
                is_credited = True

    def settle(self, offer: Offer) -> None:
        if self._pending.pop(offer.request_id, None) is None:
            return
        if offer.confirmed_choice is not None and not offer.was_accepted_as_another:
            remaining = len(offer.texts[offer.confirmed_choice]) - len(offer.entered)
            if remaining <= 0:
                self._accept(offer, offer.confirmed_choice, offer.last_step)
            elif not offer.accepted:  # otherwise its edits have shown that only a part was taken
                self._accept(offer, offer.confirmed_choice, remaining)
        if offer.is_shown and not offer.accepted:
            self._report(Report(offer.request_id, "dismissed"))

    def settle_all(self) -> None:
        for offer in list(self._pending.values()):
            self.settle(offer)

    def _follow(self, offer: Offer, document: Document) -> str:
        """Returns the characters of it that this edit has added.

        One that has ended is followed until its verdict, since Helix takes typed letters back before it inserts.
        """
        if not offer.can_grow:
            return ""
        entered = offer.spot.inserted(document, max(map(document.length_of, offer.texts)))
        if entered is None or not any(text.startswith(entered) for text in offer.texts):
            self._end(offer)
            return ""
        step = entered[len(offer.entered) :]
        offer.entered, offer.last_step = entered, len(step)
        if not offer.can_grow:
            self._end(offer)
        return step

    def _end(self, offer: Offer) -> None:
        if not offer.has_ended:
            offer.has_ended = True
            self._on_ended(offer)

    def _accept(self, offer: Offer, choice: int, characters: int) -> None:
        if characters:
            offer.accepted, offer.last_step = offer.accepted + characters, 0
            self._report(Report(offer.request_id, "accepted", choice, offer.accepted))
