"""What the language server reports of a suggestion, and what it tells the user."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.lsp.offers import MOST_OFFERS, Offer, Offers, Spot
from foretype.lsp.status import REPEAT_AFTER_S, Fate, Status
from foretype.text.document import Document


class Typist:
    def __init__(self, unit="utf-16"):
        self.document = Document("print(😀, na)\r\nend", unit)
        self.cursor = self.document.length_of("print(😀, na")
        self.reports, self.ended = [], []
        self.offers = Offers(self.reports.append, self.ended.append)

    def offer(self, *texts, name="a", is_menu=False, is_shown=True):
        self.offers.add(Offer(name, texts, is_menu, Spot(self.document, self.cursor)), is_shown)

    def edit(self, text, deleted=0):
        self.cursor -= deleted
        self.document.replace(self.cursor, deleted, text)
        self.cursor += self.document.length_of(text)
        self.offers.note_edit(self.document)

    def verdicts(self):
        """Characters accepted, by request. 0 for one that was dismissed."""
        self.offers.settle_all()
        told = [each for each in self.reports if each.outcome != "shown"]
        assert len({(each.request_id, each.outcome) for each in told}) == len({each.request_id for each in told})
        return {each.request_id: each.characters or 0 for each in told}


@given(st.sampled_from(["utf-8", "utf-16", "code-points"]), st.text("aé😀_", min_size=1, max_size=12), st.data())
def test_only_what_was_not_typed_counts_whenever_the_editor_says_so_or_not(unit, text, data):
    typist, entered, accepted = Typist(unit), 0, 0
    typist.offer(text)
    while entered < len(text) and (size := data.draw(st.integers(0, len(text) - entered))):
        piece, entered = text[entered : entered + size], entered + size
        said = data.draw(st.sampled_from(["never", "before", "after"]))

        def say(entered=entered):
            if entered == len(text):
                typist.offers.note_accepted("a", 0)
            else:
                typist.offers.note_partly_accepted("a", entered)

        if said == "before":
            say()
        typist.edit(piece)
        if said == "after":
            say()
        accepted += size if size > 1 or said != "never" else 0
    typist.edit("!")
    assert typist.verdicts() == {"a": accepted} and len(typist.ended) == 1


@pytest.mark.parametrize(("text", "typed"), [("() + 1", "()"), ("\r\n    b", "\r\n    "), ("me", "ture")])
def test_what_one_key_inserts_and_other_text_are_no_acceptance(text, typed):
    typist = Typist()
    typist.offer(text)
    typist.edit(typed)
    assert typist.verdicts() == {"a": 0}


def test_the_same_text_elsewhere_is_no_acceptance():
    typist = Typist()
    typist.offer("me")
    typist.cursor = 0
    typist.edit("me")
    assert typist.verdicts() == {"a": 0}


def test_a_menus_entry_counts_only_whole_however_the_editor_puts_it_in():
    typist = Typist()
    typist.offer("mes", "tive_name", is_menu=True)
    typist.edit("", deleted=1)
    typist.edit("native_name", deleted=1)
    assert typist.verdicts() == {"a": 9} and typist.reports[-1].choice == 1
    typist.offer("_of_thing", name="b", is_menu=True)
    typist.edit("_of")  # from another server's entry
    assert typist.verdicts()["b"] == 0


def test_an_older_item_that_is_still_showing_is_not_counted_twice():
    typist = Typist()
    typist.offer("mes_of")
    typist.edit("m")
    typist.offer("es_of", name="b")
    typist.edit("es_of")
    typist.offers.note_accepted("a", 0)
    assert typist.verdicts() == {"a": 0, "b": 5}


def test_a_command_counts_no_more_than_its_edit_took_and_all_if_no_edit_is_seen():
    typist = Typist()
    typist.offer("me + other")
    typist.edit("me")
    typist.offers.note_accepted("a", 0)
    typist.offer(" * 22", name="b")
    typist.offers.note_accepted("b", 0)
    typist.offers.note_accepted("b", 7)
    assert typist.verdicts() == {"a": 2, "b": 5}


def test_offers_are_few_and_one_that_was_never_shown_is_not_reported():
    typist = Typist()
    typist.offer("me", name="hidden", is_shown=False)
    for number in range(MOST_OFFERS + 1):
        typist.offer("me", name=str(number))
    assert [each.request_id for each in typist.reports if each.outcome == "dismissed"] == ["0"]
    assert "hidden" not in typist.verdicts()


def test_a_problem_is_told_again_only_when_it_has_gone_away_and_some_time_has_passed():
    shown, now = [], 0.0
    status = Status(shown.append, lambda: now)
    status.tell("key", "first")
    now += 2 * REPEAT_AFTER_S
    status.tell("key", "it has lasted")
    status.record(Fate.HELD_BACK, "a.py", "unlikely")
    status.tell("key", "it is back")
    now += 1
    status.record(Fate.SUGGESTED, "a.py", "quick")
    status.tell("key", "it comes and goes")
    status.tell("model", "another")
    assert shown == ["first", "it is back", "another"]
    assert status.describe() == "Last request, in a.py: suggested; quick. So far: 1 suggested, 1 held back."
