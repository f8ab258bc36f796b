"""What a workspace adds to a keystroke in the gateway.

The same edits go in turn to two editing streams, with a workspace of Python's library and with none. Both have been
answered once before, so the model's tokens come from type-through, and nearly all that is left is the gateway's time.
"""

import random
import statistics
import time

from foretype.bench.corpus import read_corpus
from foretype.bench.invented_edits import invent_recording
from foretype.client import Client, Document, Options

FILE_CHARACTERS = 10_000
EDITED_CHARACTERS = 60_000
OPTIONS = Options(path="edited.py", stop="\n", max_tokens=32, min_confidence=0.3, answer_within_ms=0)


def keystroke(document: Document, position: int, deleted: int, text: str) -> float | None:
    """In seconds. None if a worker was asked."""
    time.sleep(0.005)  # so that the gateway has finished with the one before
    began = time.perf_counter()
    document.edit(position, deleted, text)
    answer = document.complete(position + len(text))
    return None if answer.timings.queue_ms else time.perf_counter() - began


def mean_added_s(client: Client, file_count: int, edits: int) -> float:
    library = "".join(read_corpus(None, "*"))
    recording = invent_recording(library[-EDITED_CHARACTERS:], edits, random.Random(0))
    starts = [number * FILE_CHARACTERS % (len(library) - 2 * EDITED_CHARACTERS) for number in range(file_count)]
    files = {f"{number}.py": library[start : start + FILE_CHARACTERS] for number, start in enumerate(starts)}
    for _ in range(2):
        with (
            client.open_document(recording.start, **OPTIONS | Options(workspace=True)) as mixed,
            client.open_document(recording.start, **OPTIONS | Options(workspace=False)) as plain,
        ):
            mixed.set_files(files)
            mixed.complete(0)
            pairs = []
            for number, edit in enumerate(recording.edits[:edits]):
                order = (mixed, plain) if number % 2 else (plain, mixed)
                taken = {document: keystroke(document, *edit.patches[0]) for document in order}
                pairs.append((taken[mixed], taken[plain]))
    return statistics.mean(with_it - without for with_it, without in pairs if with_it and without)
