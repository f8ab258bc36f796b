"""Finds the lines of requests in a gateway's log, as JSON or as text, behind whatever prefix a log viewer adds."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from foretype.protocol.ended_requests import LogLine

_LONGEST_LINE = 1 << 16  # bytes; a longer one is read in parts, which are skipped

# Only the first match counts, as a later one could be inside a header that the client has chosen.
_START = re.compile(r'(?P<json>\{"time": ?")|(?P<time>\d{4}-\d\d-\d\dT[\d:.+]+) [A-Z]+ [\w-]+\[\d+\] ')
_TEXT_FIELD = re.compile(r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)')
_TEXT_MESSAGE = re.compile(r"(request|refused) \w+=")


def read_request_lines(log: IO[bytes]) -> Iterator[LogLine]:
    while data := log.readline(_LONGEST_LINE):
        if b"request_id" in data and (line := _parse(data.decode(errors="replace"))):
            yield line


def _parse(text: str) -> LogLine | None:
    start = _START.search(text)
    if start is None:
        return None
    with suppress(ValueError, RecursionError):  # a line that was cut short
        if start["json"]:
            line, _ = json.JSONDecoder().raw_decode(text, start.start())
            return line if line.get("message") in ("request", "refused") else None
        if _TEXT_MESSAGE.match(text, start.end()):
            named = _TEXT_FIELD.findall(text, start.end())
            return {"time": start["time"]} | {name: json.loads(value) for name, value in named}
    return None
