"""Ends a worker whose step hangs, so that its requests move on."""

import logging
import os

from foretype.broker.link import BEAT_S
from foretype.engine.engine import Engine

log = logging.getLogger(__name__)

_HANG_FACTOR = 30  # times a step's expected length


class Watchdog:
    """Counts ticks, not seconds: a process that was merely paused has not hung."""

    def __init__(self, engine: Engine, hang_s: float) -> None:
        self._engine = engine
        self._hang_s = hang_s
        self._step_number = 0
        self._ticks = 0

    def on_tick(self) -> None:
        if not self._engine.in_flight:
            return
        oldest = self._engine.in_flight[0]
        if oldest.number != self._step_number:
            self._step_number, self._ticks = oldest.number, 0
        self._ticks += 1
        tokens = sum(step.tokens for step in self._engine.in_flight)
        patience_s = max(self._hang_s, _HANG_FACTOR * self._engine.step_timer.seconds(tokens))
        if self._ticks * BEAT_S > patience_s:
            log.critical("a step has run for over %.0f s; exiting, so that its requests move on", patience_s)
            os._exit(os.EX_SOFTWARE)
