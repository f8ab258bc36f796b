"""The command line. It does not import torch, so it holds no memory on the card."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from foretype.bench.recordings import read_recording
from foretype.protocol.errors import StartupError
from gpu_check.parts import PARTS, Part
from gpu_check.report import Inputs
from gpu_check.requirements import compiler_problem
from gpu_check.results import Outcome, Results
from gpu_check.supervisor import run_part

_LEAST_SECONDS = 45  # to start another part with
_MOST_MINUTES = 24 * 60
_UNFINISHED = 3  # the exit status when nothing failed, but parts are left


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description="Checks and times the CUDA path on a card, with generated weights and no network.",
        epilog="parts:\n" + "\n".join(f"  {part.name:<9} {part.summary} ({part.limit_s} s)" for part in PARTS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, help="the time for all parts together; default: their limits")
    parser.add_argument("--recording", type=os.path.abspath, metavar="FILE", help="of edits; default: made-up ones")
    parser.add_argument("--model", type=os.path.abspath, metavar="FOLDER", help="for edits; default: random weights")
    parser.add_argument("--small", action="store_true", help="rehearse on a tiny model, with or without a GPU")
    arguments = parser.parse_intermixed_args()
    names = [part.name for part in PARTS]
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]}; choose from: {', '.join(names)}")
    if arguments.minutes is not None and not 0 < arguments.minutes <= _MOST_MINUTES:
        parser.error(f"--minutes must be more than 0, and at most {_MOST_MINUTES}")
    return arguments


def run(parts: list[Part], results: Results, inputs: Inputs, seconds: float | None = None) -> int:
    """Returns the exit status. A part may also use the time that those before it have left over."""
    limits_s = sum(part.limit_s for part in parts)
    began = time.monotonic()
    cut_off = began + seconds if seconds and seconds < limits_s else math.inf
    deadline = began + max((seconds or 0) - limits_s, 0)
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        for part in parts:
            deadline += part.limit_s
            outcomes[part.name] = run_part(part, results, inputs, Path(scratch), deadline, cut_off)
            if cut_off - time.monotonic() < _LEAST_SECONDS:
                break

    print(f"\nResults are in {results.folder}")
    for part in parts:
        print(f"  {part.name:<9} {outcomes.get(part.name, 'not run')}")
    if left := [part.name for part in parts if outcomes.get(part.name) in (None, Outcome.INTERRUPTED)]:
        print("To go on, name these parts:", *left)
    if Outcome.TIMED_OUT in outcomes.values():
        print("For more time, name the part alone and give --minutes.")
    if {Outcome.FAILED, Outcome.TIMED_OUT, Outcome.MISSED_TARGET} & set(outcomes.values()):
        return 1
    return _UNFINISHED if left else 0


def check_inputs(inputs: Inputs) -> None:
    """Now, as the part that reads them is the last."""
    if inputs.model and not Path(inputs.model).exists():
        raise StartupError(f"--model {inputs.model} does not exist; it takes a folder or a GGUF file on this machine")
    if inputs.recording:
        read_recording(Path(inputs.recording))


def main() -> None:
    arguments = parse_arguments()
    by_name = {part.name: part for part in PARTS}
    parts = [by_name[name] for name in dict.fromkeys(arguments.parts)] or PARTS
    inputs = Inputs(arguments.recording, arguments.model)
    if not arguments.small and (problem := compiler_problem()):
        sys.exit(f"gpu-check: {problem}")
    try:
        check_inputs(inputs)
        results = Results(arguments.results, arguments.small)
    except StartupError as error:
        sys.exit(f"gpu-check: {error}")
    except OSError as error:
        sys.exit(f"gpu-check: cannot create {arguments.results} ({error.strerror}); choose another with --results")
    for number in (signal.SIGINT, signal.SIGTERM):  # a background job ignores SIGINT, and pytest would inherit that
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(run(parts, results, inputs, arguments.minutes and 60 * arguments.minutes))
    except KeyboardInterrupt:
        sys.exit(f"gpu-check: interrupted; what it had found is in {results.folder}")


if __name__ == "__main__":
    main()
