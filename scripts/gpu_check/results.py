"""The results folder. Both its files are only appended to, so a part that is killed keeps what it had found."""

import json
import time
from enum import StrEnum
from pathlib import Path
from typing import Any


class Outcome(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    MISSED_TARGET = "missed a target"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    INTERRUPTED = "interrupted"  # before its own limit, so it is still to be done


# How a part's process tells its outcome. Any other status is a failure.
EXIT_STATUSES = {Outcome.PASSED: 0, Outcome.FAILED: 1, Outcome.MISSED_TARGET: 10, Outcome.SKIPPED: 11}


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

    def outcomes(self) -> dict[str, Outcome]:
        """Each part's latest. A rehearsal at the small size does not count for the full one."""
        lines = self._records.read_text().splitlines() if self._records.exists() else []
        records: list[dict[str, Any]] = [json.loads(line) for line in lines]
        return {
            record["part"]: Outcome(record["outcome"])
            for record in records
            if "outcome" in record and record["small"] == self.small
        }
