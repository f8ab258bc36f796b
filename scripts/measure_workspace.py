"""Measures what a workspace adds to a keystroke in the gateway. It needs a running one.

The same edits go in turn to two editing streams, with a workspace of Python's library and with none. Both have been
answered once before, so the model's tokens come from type-through, and nearly all that is left is the gateway's time.
"""

import argparse
import json
import random
import statistics
import time

from foretype.bench.corpus import read_corpus
from foretype.bench.invented_edits import invent_recording
from foretype.client import Client, Document, Options

FILE_CHARACTERS = 10_000
EDITED_CHARACTERS = 60_000
EDITS = 300
OPTIONS = Options(path="edited.py", stop="\n", max_tokens=32, min_confidence=0.3, answer_within_ms=0)


def keystroke(document: Document, position: int, deleted: int, text: str) -> float | None:
    """In seconds. None if a worker was asked."""
    time.sleep(0.005)  # so that the gateway has finished with the one before
    began = time.perf_counter()
    document.edit(position, deleted, text)
    answer = document.complete(position + len(text))
    return None if answer.timings.queue_ms else time.perf_counter() - began


def measure(client: Client, file_count: int) -> dict[str, float]:
    library = "".join(read_corpus(None, "*"))
    recording = invent_recording(library[-EDITED_CHARACTERS:], EDITS, random.Random(0))
    starts = [number * FILE_CHARACTERS % (len(library) - 2 * EDITED_CHARACTERS) for number in range(file_count)]
    files = {f"{number}.py": library[start : start + FILE_CHARACTERS] for number, start in enumerate(starts)}
    for _ in range(2):
        with (
            client.open_document(recording.start, **OPTIONS | Options(workspace=True)) as mixed,
            client.open_document(recording.start, **OPTIONS | Options(workspace=False)) as plain,
        ):
            began = time.perf_counter()
            mixed.set_files(files)
            mixed.complete(0)
            opening_s = time.perf_counter() - began
            pairs = []
            for number, edit in enumerate(recording.edits[:EDITS]):
                order = (mixed, plain) if number % 2 else (plain, mixed)
                taken = {document: keystroke(document, *edit.patches[0]) for document in order}
                pairs.append((taken[mixed], taken[plain]))
    added = sorted(with_it - without for with_it, without in pairs if with_it and without)
    seconds = {
        "opening_ms": opening_s,
        "without_p50_ms": statistics.median(without for _, without in pairs if without),
        "added_p50_ms": statistics.median(added),
        "added_mean_ms": statistics.mean(added),
        "added_p95_ms": added[int(0.95 * len(added))],
    }
    return {"files": file_count, "keystrokes": len(added)} | {name: round(1000 * s, 2) for name, s in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--files", type=int, nargs="+", default=[0, 200, 2000], help="of 10,000 characters each")
    arguments = parser.parse_args()
    with Client(arguments.address) as client:
        for file_count in arguments.files:
            print(json.dumps(measure(client, file_count)))


if __name__ == "__main__":
    main()
