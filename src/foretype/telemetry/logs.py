"""Log lines, as JSON or as text. `extra=fields(...)` adds named values to one, and the first has the version."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from foretype.protocol.status import THIS_VERSION
from foretype.startup.settings import ServiceSettings


def fields(**values: object) -> dict[str, object]:
    return {"fields": values}


def about(attempt: str, **values: object) -> dict[str, object]:
    """An attempt's id begins with that of its request, which is the one that clients see."""
    return fields(request_id=attempt.partition(".")[0], attempt=attempt, **values)


def start_logging(service: str, settings: ServiceSettings) -> None:
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, as_text))
    # No line shows these, and a gateway logs every request. The switches are those of logging's own guide.
    logging._srcfile = None
    logging.logThreads = logging.logMultiprocessing = False
    logging.basicConfig(handlers=[handler])
    logging.getLogger("foretype").setLevel(settings.log_level.upper())


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_text: bool) -> None:
        super().__init__()
        self._service = service
        self._as_text = as_text
        self._is_first = True

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        values: dict[str, Any] = getattr(record, "fields", {})
        if self._is_first:  # not a line of its own, so that a refused start is still one line
            self._is_first = False
            values = {"version": THIS_VERSION.release} | values
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_text:
            named = "".join(f" {name}={json.dumps(value)}" for name, value in values.items())
            line = f"{time} {record.levelname} {self._service}[{record.process}] {record.getMessage()}{named}"
            return f"{line}\n{trace}" if trace else line
        entry = {"time": time, "level": record.levelname.lower(), "service": self._service, "pid": record.process}
        entry["message"] = record.getMessage()
        entry |= values
        if trace:
            entry["exception"] = trace
        return json.dumps(entry)
