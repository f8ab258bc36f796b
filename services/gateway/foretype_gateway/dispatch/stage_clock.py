"""Splits a choice's time between the stages that it passes through, over all of its attempts and runs."""

import time
from collections.abc import Sequence

from foretype.protocol.ended_requests import TimedStage
from foretype.protocol.messages import Output, Placed
from foretype_gateway.dispatch.retries import LossCause


class StageClock:
    """It reads the time only when the stage changes, and not for each token."""

    __slots__ = (
        "_is_recovering",
        "_seconds",
        "_since",
        "_stage",
        "handoff_failed",
        "lost_attempts",
        "lost_cause",
        "lost_workers",
        "placed",
    )

    def __init__(self, arrived: float) -> None:
        self._stage, self._since = TimedStage.GATEWAY, arrived
        self._seconds: dict[TimedStage, float] = {}
        self._is_recovering = False  # an attempt was lost, and the next has sent nothing yet
        self.placed: Placed | None = None  # the latest attempt's; of a mixed choice's runs, the first one's
        self.handoff_failed = False
        self.lost_attempts = 0
        self.lost_cause: LossCause | None = None  # the latest
        self.lost_workers: Sequence[str] = ()

    def on_parked(self) -> None:
        self.lost_cause = self.lost_cause or LossCause.UNSERVED
        self._enter(TimedStage.LOST, time.monotonic())

    def on_submitted(self) -> None:
        if not self._is_recovering:
            self._enter(TimedStage.QUEUE, time.monotonic())

    def on_placed(self, placed: Placed, now: float) -> None:
        if self._is_recovering or self.placed is None:
            self.placed = placed
        if not self._is_recovering:
            self._enter(TimedStage.PREFILL, now)

    def on_output(self, output: Output) -> None:
        if self._stage is not TimedStage.DECODE:
            self._is_recovering = False
            self._enter(TimedStage.DECODE, time.monotonic())
        elif output.handoff_s:
            # Only now is it known how much of the time since the prefill worker's output was the hand-off's.
            handed_off_at = time.monotonic()
            if output.handoff_failed:
                self.handoff_failed = True
            else:
                handed_off_at = min(self._since + output.handoff_s, handed_off_at)
            self._stage = TimedStage.HANDOFF
            self._enter(TimedStage.DECODE, handed_off_at)

    def on_lost(self, cause: LossCause, dead_workers: Sequence[str], last_token_at: float) -> None:
        """A loss is noticed long after it has happened, so all the time since the last progress counts as lost."""
        self._enter(TimedStage.LOST, max(self._since, last_token_at))
        self._is_recovering = True
        self.lost_attempts += 1
        self.lost_cause, self.lost_workers = cause, dead_workers

    def read(self, ended_at: float) -> dict[TimedStage, float]:
        """The seconds in each stage that was reached. The current one lasts until `ended_at`."""
        self._enter(self._stage, max(self._since, ended_at))
        return self._seconds

    def _enter(self, stage: TimedStage, now: float) -> None:
        self._seconds[self._stage] = self._seconds.get(self._stage, 0) + now - self._since
        self._stage, self._since = stage, now
