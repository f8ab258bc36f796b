"""A choice in which a workspace's counts are mixed with the model, token by token as those arrive.

The model's part is done by runs: ordinary choices, with their own healing, drafts, type-through and recovery. Where the
counts win over a token, its run is dropped, and the next run goes on from the text so far. So workers know nothing of
workspaces, and the answer depends on the load no more than a run's does.
"""

import math
from collections.abc import Callable

from foretype.protocol.messages import Output, Request
from foretype.protocol.request import Logprob
from foretype.text.transcript import EndCause, FinishReason, Transcript
from foretype_gateway.dispatch.choice import Choice, Notify
from foretype_gateway.dispatch.origin import Origin
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt.tokenizing import TokenizedInput
from foretype_gateway.workspace.cutting import LEAST_CONFIDENCE, CutTranscript
from foretype_gateway.workspace.mixture import Mixture, Piece
from foretype_gateway.workspace.model_pieces import ModelPieces

_SURE = 0.5  # where the counts alone give a piece this likely, the model is not asked again

# From the suggestion so far, how many more tokens it may have, and its revision. None if there is no room for a run.
MakeRun = Callable[[bytes, int, str, Notify], Choice | None]


class MixedChoice(Choice):
    def __init__(
        self,
        request: Request,
        origin: Origin,
        model: ServedModel,
        tokenized: TokenizedInput,
        time_limit_s: float,
        notify: Notify,
        within_s: float,
        make_run: MakeRun,
    ) -> None:
        super().__init__(request, origin, model, tokenized, time_limit_s, notify, within_s)
        assert tokenized.workspace
        ending = request.ending
        self.transcript = (CutTranscript if ending.fit else Transcript)(model.vocabulary, ending)
        self._mixture = Mixture(tokenized.workspace)
        self._make_run = make_run
        self._probability = 1.0  # of the text so far
        self._run: Choice | None = None  # the latest. It stays after it has been dropped, to be withdrawn.
        self._reader: ModelPieces | None = None  # None once that run has no more to give
        self._is_model_silent = False  # a run from the text so far gave nothing
        self._is_advancing = True
        self._start_run()
        self._is_advancing = False
        self._advance()

    @property
    def run(self) -> Choice:
        return self._run or self

    def _advance(self, _has_ended: bool = False) -> None:
        """Takes every piece that can be chosen by now."""
        if self._is_advancing or self.finish or self.error:
            return
        self._is_advancing, earlier_run = True, self._run
        while not (self.finish or self.error) and self._step():
            pass
        self._is_advancing = False
        run = self.run
        if self.finish:
            run.finish = run.finish or FinishReason.STOP  # the dispatcher then withdraws it
            if self.cached_tokens is None and self.attempt is None:
                self.cached_tokens = self.prompt_tokens
        elif run is not earlier_run and not run.finish and self.submit_run:
            self.submit_run(run)

    def _step(self) -> bool:
        """False if it has to wait for the run."""
        run = self.run
        if self._reader is None:
            self._go_on_without_a_run()
        elif run.error:
            self.fail(run.error)
        elif run.finish is FinishReason.CANCELLED:
            self.cancel()
        elif model := self._reader.next(run.tokens, run.logprobs):
            piece = self._mixture.choose(model)
            assert piece
            self._take_over_from(run)
            if not piece.is_the_models:
                self._drop_run()
            self._take(piece, model.token if piece.is_the_models else None)
        elif run.finish:
            self._take_over_from(run)
            self._is_model_silent = not self._reader.count
            self._drop_run()
        else:
            return False
        return True

    def _go_on_without_a_run(self) -> None:
        """Without the rules that make a suggestion fit, only the model can tell where it ends, and is always asked."""
        piece = self._mixture.choose(None) if self.request.ending.fit or self._is_model_silent else None
        is_sure = piece is not None and piece.probability >= _SURE
        is_worth_a_run = self._probability >= self.request.ending.min_confidence
        if is_worth_a_run and not (is_sure or self._is_model_silent) and self._start_run():
            return
        if piece:
            self._take(piece, None)
        else:
            self._give_up()

    def _start_run(self) -> bool:
        run = self._make_run(bytes(self.transcript.text), self.transcript.left, self.request.revision, self._advance)
        if run:
            run.continues_an_answer = bool(self.tokens)
            run.clock = self.clock
            self._run, self._reader = run, ModelPieces(self.model.vocabulary, run.input.tail)
        return run is not None

    def _drop_run(self) -> None:
        self.run.finish = self.run.finish or FinishReason.STOP
        self._reader = None

    def _take(self, piece: Piece, token: int | None) -> None:
        vocabulary = self.model.vocabulary
        is_whole_token = token is not None and vocabulary.pieces[token] == piece.text
        tokens = [token] if token is not None and is_whole_token else vocabulary.spelling_of(piece.text)
        if not tokens:
            self._give_up()
            return
        self._mixture.take(piece.text)
        self._probability *= piece.probability
        self._is_model_silent = False
        logprobs = [Logprob(0.0, []) for _ in tokens]
        logprobs[0].value = math.log(max(piece.probability, LEAST_CONFIDENCE))
        self.extend(Output(self.request.attempt, len(self.tokens), tokens, logprobs))

    def _give_up(self) -> None:
        if isinstance(self.transcript, CutTranscript):
            self.transcript.end_at_best()
        else:
            self.transcript.finish, self.transcript.cause = FinishReason.LENGTH, EndCause.CONTEXT_FULL
        if self._is_model_silent:
            self.transcript.cause = self.run.transcript.cause
        self.extend(Output(self.request.attempt, len(self.tokens), []))

    def _take_over_from(self, run: Choice) -> None:
        """What the response reports of the cluster's work."""
        if run.request.revision != self.request.revision:
            self.move_to(run.request.revision)  # only the first run can move, and only before its first token
        self.attempt = run.attempt or self.attempt
        times = self.times
        times.submitted, times.placed = times.submitted or run.times.submitted, times.placed or run.times.placed
        times.handoff_s = times.handoff_s or run.times.handoff_s
        if self.cached_tokens is None and run.cached_tokens is not None:
            self.cached_tokens = min(run.cached_tokens, self.prompt_tokens)
