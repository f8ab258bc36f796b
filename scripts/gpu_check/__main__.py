"""The command line. It imports only the standard library, so it can report a machine that lacks a package."""

import argparse
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_check.parts import PARTS, Part
from gpu_check.results import Outcome, Results
from gpu_check.supervisor import run_part

_LEAST_SECONDS = 45  # to start another part with
_UNFINISHED = 3  # the exit status when nothing failed, but parts are left


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description="Checks and times the CUDA path on a card, with generated weights and no network.",
        epilog="parts:\n" + "\n".join(f"  {part.name:<9} {part.summary} ({part.limit_s} s at most)" for part in PARTS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), help="default: %(default)s")
    parser.add_argument("--resume", action="store_true", help="leave out the parts that are done in that folder")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long in all")
    parser.add_argument("--small", action="store_true", help="rehearse on a tiny model, with or without a GPU")
    arguments = parser.parse_args()
    names = [part.name for part in PARTS]
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]}; choose from: {', '.join(names)}")
    if not arguments.minutes > 0:
        parser.error("--minutes must be more than 0")
    return arguments


def run(parts: list[Part], results: Results, resume: bool, seconds: float) -> int:
    """Returns the exit status."""
    deadline = time.monotonic() + seconds
    outcomes = results.outcomes() if resume else {}

    def parts_left() -> list[Part]:
        return [part for part in parts if outcomes.get(part.name) in (None, Outcome.INTERRUPTED)]

    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        for part in parts_left():
            outcomes[part.name] = run_part(part, results, Path(scratch), deadline - time.monotonic())
            if deadline - time.monotonic() < _LEAST_SECONDS:
                break

    print(f"\nResults are in {results.folder}")
    for part in parts:
        print(f"  {part.name:<9} {outcomes.get(part.name, 'not run')}")
    if parts_left():
        print("To go on, give --resume, or name the parts:", *(part.name for part in parts_left()))
    if any(outcomes.get(part.name) in (Outcome.FAILED, Outcome.TIMED_OUT, Outcome.MISSED_TARGET) for part in parts):
        return 1
    return _UNFINISHED if parts_left() else 0


def main() -> None:
    arguments = parse_arguments()
    by_name = {part.name: part for part in PARTS}
    parts = [by_name[name] for name in dict.fromkeys(arguments.parts)] or PARTS
    try:
        results = Results(arguments.results, arguments.small)
    except OSError as error:
        sys.exit(f"gpu-check: cannot create {arguments.results} ({error.strerror}); choose another with --results")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(run(parts, results, arguments.resume, 60 * arguments.minutes))
    except KeyboardInterrupt:
        sys.exit("gpu-check: interrupted; --resume goes on from here")


if __name__ == "__main__":
    main()
