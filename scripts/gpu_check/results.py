"""The results folder. Both its files are only appended to, so a part that is killed keeps what it had found."""

import json
import time
from enum import StrEnum
from pathlib import Path


class Outcome(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    MISSED_TARGET = "missed a target"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    INTERRUPTED = "interrupted"  # before its own limit, by --minutes or by a signal


# How a part's process tells its outcome. Any other status is a failure.
EXIT_STATUSES = {
    Outcome.PASSED: 0,
    Outcome.FAILED: 1,
    Outcome.MISSED_TARGET: 10,
    Outcome.SKIPPED: 11,
    Outcome.TIMED_OUT: 12,
}


class Results:
    def __init__(self, folder: Path, small: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.resolve()
        self.small = small
        self.log = self.folder / "output.log"
        self._records = self.folder / "results.jsonl"

    def add(self, part: str, **fields: object) -> None:
        record = {"time": time.strftime("%FT%TZ", time.gmtime()), "part": part, "small": self.small, **fields}
        with self._records.open("a") as file:
            print(json.dumps(record), file=file)
