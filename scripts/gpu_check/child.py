"""A part's own process. The supervisor starts it, and gives it one argument, in JSON."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import threading
from pathlib import Path

from foretype.protocol.errors import StartupError
from gpu_check.report import Inputs, Report, Skipped
from gpu_check.results import EXIT_STATUSES, Outcome, Results


def end_with_the_supervisor() -> None:
    """It holds the other end of our input. Left running, this part would keep the card from the next run."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> Outcome:
    name, function, small, folder, scratch, deadline, inputs = json.loads(sys.argv[1])
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a part was when it ran out of time
    threading.Thread(target=end_with_the_supervisor, daemon=True).start()
    report = Report(Results(Path(folder), small), name, Path(scratch), deadline, Inputs(*inputs))
    try:
        pkgutil.resolve_name(function)(report)
    except Skipped as reason:
        report.note("skipped", str(reason))
        return Outcome.SKIPPED
    except StartupError as error:
        report.note("error", str(error))
        return Outcome.FAILED
    except Exception as error:
        report.note("error", f"{type(error).__name__}: {error}")
        raise
    return report.outcome


if __name__ == "__main__":
    sys.exit(EXIT_STATUSES[main()])
