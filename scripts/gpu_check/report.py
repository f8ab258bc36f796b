"""How a part tells what it finds. Each finding is printed and stored at once."""

from pathlib import Path
from typing import NamedTuple

from gpu_check.results import Outcome, Results


class Skipped(Exception):
    """This machine cannot run the part."""


class Inputs(NamedTuple):
    """The paths that the command line may give for the edits."""

    recording: str | None = None
    model: str | None = None


class Report:
    def __init__(self, results: Results, part: str, scratch: Path, deadline: float, inputs: Inputs) -> None:
        self.small = results.small
        self.scratch = scratch  # shared by the parts of one call
        self.deadline = deadline  # by time.monotonic, at which the part is stopped
        self.inputs = inputs
        self.outcome = Outcome.PASSED
        self._results = results
        self._part = part

    def note(self, name: str, text: str, **values: object) -> None:
        self._results.add(self._part, name=name, text=text, **values)
        print(f"* {name}: {text}", flush=True)

    def check(self, name: str, holds: bool, text: str) -> None:
        """The part goes on after a failure, as the card's time is better spent on finding the next one."""
        self.note(name, f"{text}: {'ok' if holds else 'FAILED'}", ok=holds)
        if not holds:
            self.outcome = Outcome.FAILED

    def measure(self, name: str, text: str, ratio: float, target: float | None = None, **values: object) -> None:
        text += f"; ratio {ratio:.2f}"
        if target is None or self.small:  # the small size says nothing about speed
            self.note(name, text, ratio=ratio, **values)
            return
        is_met = ratio >= target
        text += f", target {target:g}: {'met' if is_met else 'MISSED'}"
        self.note(name, text, ratio=ratio, target=target, **values)
        if not is_met and self.outcome is Outcome.PASSED:
            self.outcome = Outcome.MISSED_TARGET
