"""Chooses the source of each sequence's proposal, and keeps what earlier requests of its cache scope showed."""

import numpy as np
from cachetools import LRUCache

from foretype.engine.proposals import NOTHING, SHORT_DRAFT, SIZES, DraftLimits, Proposal, from_source
from foretype.engine.sequence import Sequence
from foretype.kv import text_as_words
from foretype.runner.plan import Ranking
from foretype.text.vocabulary import Vocabulary

_MOST_MATCHES = 512  # that are tried against a healed tail, for each source
_SCOPES = 1024  # that have their latest answers kept
_ANSWER_TOKENS = 4096  # for each of them
_LEAD_IN = 4  # prompt tokens kept before each answer
_RANKINGS = 8192


class DraftProposer:
    """Nothing that it keeps crosses cache scopes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        _ = vocabulary.line_ends  # found now, not during a request
        self._answers: LRUCache[str, str] = LRUCache(_SCOPES)
        self._rankings: LRUCache[str, bytes] = LRUCache(_RANKINGS)

    def propose(self, sequence: Sequence, limits: DraftLimits, ahead: int = 0) -> Proposal:
        """What may follow the sequence's tokens. The first `ahead` of them belong to a step that is still running."""
        if ahead and len(sequence.tokens) % limits.search_every and sequence.copies.has_no_source():
            return NOTHING
        answers = self._answers.get(sequence.scope, "")
        if sequence.healing:
            proposal = self._while_healing(sequence, answers)
            left = min(sequence.transcript.left + len(sequence.unspelled), SHORT_DRAFT + 1)
        elif sequence.from_draft_model:
            proposal, left, sequence.from_draft_model = sequence.from_draft_model, sequence.transcript.left, None
        else:
            copies, left = sequence.copies, sequence.transcript.left
            copies.read(sequence.tokens)
            if copies.given and (given := sequence.request.draft_after(sequence.tokens[sequence.request.length :])):
                copies.follow_given(len(copies.given) - len(given))
            proposal = copies.propose(answers, limits, ahead)
            if proposal is NOTHING:
                return proposal
        # The last token of an answer is never fed back, so there is no point in drafting it.
        room = sequence.longest - len(sequence.tokens)
        length = min(left - 1, room - 1, sequence.transcript.count_before_end(proposal.tokens))
        if length >= len(proposal.tokens):
            return proposal
        return Proposal(proposal.tokens[:length], proposal.kinds[:length], proposal.replaced)

    def remember_answer(self, sequence: Sequence) -> None:
        """A user who types past a suggestion is often given much of it again."""
        answers = self._answers.get(sequence.scope, "") + sequence.text[max(sequence.prompt_length - _LEAD_IN, 0) :]
        self._answers[sequence.scope] = answers[-_ANSWER_TOKENS:]

    def remember_ranking(self, sequence: Sequence, ranking: Ranking) -> None:
        """Of the sequence's next token. If the user types another than the best, the model will be asked here again."""
        self._rankings[_place(sequence)] = ranking.tobytes()

    def _while_healing(self, sequence: Sequence, answers: str) -> Proposal:
        assert sequence.healing
        need = sequence.healing.need
        if need.ahead and need.is_comparing:
            return from_source(list(need.ahead[:SHORT_DRAFT]), "stem", 0)
        proposal = self._completion_of_tail(sequence, answers)
        if need.ahead and not self._vocabulary.spell(proposal.tokens).startswith(sequence.unspelled):
            return from_source(list(need.ahead[:SHORT_DRAFT]), "stem", 0)
        return proposal

    def _completion_of_tail(self, sequence: Sequence, answers: str) -> Proposal:
        request, unspelled = sequence.request, sequence.unspelled
        given = NOTHING
        if request.draft and (draft := request.draft_after(sequence.tokens[request.length :])):
            given = from_source(draft[:SHORT_DRAFT], "tail", len(request.draft) - len(draft))
            if len(self._vocabulary.spell(given.tokens)) >= len(unspelled):
                return given
        sequence.copies.read(sequence.tokens)
        word = self._best_ranked(sequence) or self._word_seen_before(sequence, answers)
        if word is None or len(self._vocabulary.spell(word.tokens)) < len(unspelled):
            return word or given
        rest = sequence.copies.propose_after(word.tokens, answers)
        return Proposal(word.tokens + rest.tokens, word.kinds + rest.kinds)

    def _best_ranked(self, sequence: Sequence) -> Proposal | None:
        pieces, unspelled = self._vocabulary.pieces, sequence.unspelled
        for token in memoryview(self._rankings.get(_place(sequence), b"")).cast("i"):
            if pieces[token] and (pieces[token].startswith(unspelled) or unspelled.startswith(pieces[token])):
                return from_source([token], "ranking", 0)
        return None

    def _word_seen_before(self, sequence: Sequence, answers: str) -> Proposal | None:
        """A token that completes the tail: after the longest match of the text before it, or else the latest."""
        assert sequence.healing
        copies, unspelled = sequence.copies, sequence.unspelled
        sources = [source for source in (copies.given, copies.text, answers) if source]
        best_size, best = 0, None
        for source in sources:
            end = len(source) - 1
            for size in SIZES:
                if best_size < size <= len(copies.text):
                    # A longer match cannot end later than a shorter one.
                    if (end := self._last_place(source, end, copies.text[-size:], unspelled)) < 0:
                        break
                    best_size, best = size, ord(source[end])
        if best is not None:
            return from_source([best], "word", best_size)
        if (covering := sequence.healing.masks(unspelled).covering) is None:
            return None
        for source in sources:
            latest = np.frombuffer(text_as_words(source[-_MOST_MATCHES:]), np.int32)
            if found := latest[covering.take(covering.searchsorted(latest), mode="clip") == latest][-1:].tolist():
                return from_source(found, "word", 0)
        return None

    def _last_place(self, source: str, end: int, ngram: str, start: bytes) -> int:
        """Up to `end`, where the n-gram is followed by a token that begins with `start`. -1 if there is none."""
        pieces = self._vocabulary.pieces
        for _ in range(_MOST_MATCHES):
            if (found := source.rfind(ngram, 0, end)) < 0:
                break
            at = found + len(ngram)
            if pieces[ord(source[at])].startswith(start):
                return at
            end = at - 1
        return -1


def _place(sequence: Sequence) -> str:
    """Its position, the tokens just before that, and its scope. Strings are no work for the garbage collector."""
    text = sequence.text
    return f"{len(text)} {text[-SIZES[-1] :]}{sequence.scope}"
