"""Fits the weights of the workspace's mixture to recorded edits, and writes them to the gateway's weights.py.

The model answers at each recorded edit, in this process. The recording then says which candidates were right, piece by
piece, for as long as one was. It takes about six minutes for 10,000 edits on two cores, and needs torch.
"""

import argparse
import pickle
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from foretype.bench.recordings import Event, Recording, Session, play, read_recording
from foretype.bench.sessions import requests_of
from foretype.model.spec import DEFAULT_MODEL, parse_model
from foretype.protocol.request import Fit, StopConditions
from foretype.text.document import Document
from foretype_gateway.editors.document_window import WindowChooser
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.workspace import evidence, weights
from foretype_gateway.workspace.counts import Workspace
from foretype_gateway.workspace.evidence import Features, ModelPiece
from foretype_gateway.workspace.mixture import RARE, Mixture
from foretype_gateway.workspace.model_pieces import ModelPieces
from foretype_gateway.workspace.stream_workspace import StreamWorkspace
from support.engines import make_engine, outputs_of, text_request

STRETCHES, STRETCH_EDITS = 20, 300  # of a recording of one file
MOST_PIECES = 12
WITHOUT_EDITS_SHARE = 0.15  # of requests are seen as over HTTP, where recent edits are unknown
SESSION_WEIGHT = 2.0  # a session is short, and is the only work in several files
ROUNDS = 2  # the counts' candidates depend on the weights of places
HEADING = '''"""How much each kind of evidence counts, in log-odds. scripts/fit_mixture.py writes this file."""\n'''


class Case(NamedTuple):
    workspace: Workspace
    pieces: list[ModelPiece]
    typed_next: bytes
    weight: float


class Example(NamedTuple):
    table: str  # MODEL or COUNTS
    features: Features
    cursor: Features  # only for a first piece
    places: list[tuple[Features, bool, bool]]  # with whether each agrees, and whether it is in a word
    is_right: bool
    weight: float


def stretches_of(recording: Recording, chance: random.Random) -> Iterator[Session]:
    share = len(recording.edits) // (STRETCHES + 1)
    firsts = {share * (each + 1) + chance.randrange(max(share - STRETCH_EDITS, 1)) for each in range(STRETCHES)}
    for number, moment in enumerate(play(recording), start=1):
        if number in firsts:
            edits = recording.edits[number : number + STRETCH_EDITS]
            yield Session([Event("file", open=moment.text), *(Event("file", patches=each.patches) for each in edits)])


class Answers:
    """The model's own, at the ends of windows."""

    def __init__(self, name: str, known: dict[str, list[ModelPiece]]) -> None:
        self._model = ServedModel(parse_model(name), "auto")
        self._engine = make_engine(name, blocks=1024, step_tokens=256, context=4096)
        self.known = known

    def at(self, prefix: str) -> list[ModelPiece]:
        if prefix not in self.known:
            ending = StopConditions(MOST_PIECES, 64, (b"\n",), fit=Fit(0.02))
            request = text_request(self._model.tokenizer, prefix or "\n", ending)
            outputs = outputs_of(self._engine, request)
            tokens = [token for output in outputs for token in output.tokens]
            logprobs = [logprob for output in outputs for logprob in output.logprobs]
            reader = ModelPieces(self._model.vocabulary, request.tail)
            self.known[prefix] = list(iter(lambda: reader.next(tokens, logprobs), None))
        return self.known[prefix]


def cases_of(session: Session, answers: Answers, weight: float, chance: random.Random) -> Iterator[Case]:
    workspace, windows, path = StreamWorkspace(), WindowChooser(), ""
    documents: dict[str, Document] = {}
    for edit, facts, events in requests_of(session):
        if edit.path != path and path:
            workspace.leave_document(documents[path], path, keeps_it=True)
        path = edit.path
        for event in events:
            if event.open is not None or event.path not in documents:
                documents[event.path] = Document(event.open or "", "code-points")
            document = documents[event.path]
            for patch in event.patches:
                workspace.edits.apply(document, *patch) if event.path == path else document.replace(*patch)
            if event.path != path and (event.patches or event.open is not None):
                workspace.update_files([(event.path, document.text)], [])
        seen = workspace.seen_from(documents[path], path, edit.moment.cursor)
        if chance.random() < WITHOUT_EDITS_SHARE:
            seen = Workspace(seen.above, seen.below, seen.files)
        pieces = answers.at(windows.choose(documents[path], edit.moment.cursor).prefix.replace("\r\n", "\n"))
        yield Case(seen, pieces, facts.typed_next.encode(), weight)


def examples_of(case: Case) -> Iterator[Example]:
    mixture, left, pieces = Mixture(case.workspace), case.typed_next, list(case.pieces)
    for number in range(MOST_PIECES):
        model, taken = pieces.pop(0) if pieces else None, None
        cursor = {} if number else mixture.cursor_features(model)
        for candidate in mixture.candidates(model):
            if not (on_this_line := candidate.text.partition(b"\n")[0]):
                continue  # a recording does not say whether a line break was wanted
            is_right = left.startswith(on_this_line)
            places = [
                (evidence.of_place(place), place.agrees_with(candidate.text), place.is_in_a_word)
                for place, _ in mixture.votes()
            ]
            table = "MODEL" if candidate.is_the_models else "COUNTS"
            yield Example(table, candidate.features, cursor, places, is_right, case.weight)
            if is_right and on_this_line == candidate.text:
                taken = taken or candidate
        if taken is None:
            return
        mixture.take(taken.text)
        left, pieces = left[len(taken.text) :], pieces if taken.is_the_models else []


def matrix(rows: list[Features]) -> tuple[list[str], torch.Tensor]:
    names = list(dict.fromkeys(str(name) for row in rows for name in row))
    return names, torch.tensor([[float(row.get(name, 0)) for name in names] for row in rows])


def fit(examples: list[Example]) -> dict[str, dict[str, float]]:
    """By the same formulas as mixture.py."""
    piece_names, pieces = matrix([each.features for each in examples])
    cursor_names, cursors = matrix([each.cursor for each in examples])
    place_names, places = matrix([features for each in examples for features, *_ in each.places])
    owners = torch.tensor([number for number, each in enumerate(examples) for _ in each.places])
    agrees, in_word = torch.tensor([flags for each in examples for _, *flags in each.places], dtype=torch.float32).T
    is_first, is_models, is_right, weight = torch.tensor(
        [(bool(each.cursor), each.table == "MODEL", each.is_right, each.weight) for each in examples]
    ).T
    piece_names += ["agreeing", "others", "share", "other words' share by word length"]
    names = {"PLACE": place_names, "CURSOR": cursor_names, "MODEL": piece_names, "COUNTS": piece_names}
    values = {table: torch.zeros(len(its_names), requires_grad=True) for table, its_names in names.items()}
    optimizer = torch.optim.LBFGS(list(values.values()), max_iter=400, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        votes, none = (places @ values["PLACE"]).clamp(max=15).exp(), torch.zeros(len(examples))
        masks = agrees, 1 - agrees, (1 - agrees) * in_word
        agreeing, others, other_words = (none.index_add(0, owners, votes * mask) for mask in masks)
        all_votes, length = RARE + agreeing + others, pieces[:, piece_names.index("word length")]
        shares = agreeing / all_votes, other_words / all_votes * length
        counted = torch.stack([agreeing.log1p(), others.log1p(), *shares], 1)
        features = torch.cat([pieces, counted], 1)
        odds = is_models * (features @ values["MODEL"]) + (1 - is_models) * (features @ values["COUNTS"])
        chance = odds.sigmoid() * (1 - is_first + is_first * (cursors @ values["CURSOR"]).sigmoid())
        total = binary_cross_entropy(chance.clamp(1e-6, 1 - 1e-6), is_right, weight, reduction="sum")
        total = (total + sum(each.square().sum() for each in values.values())) / weight.sum()
        total.backward()
        return total

    optimizer.step(loss)
    print(f"{len(examples)} examples, with a loss of {loss().item():.4f}", file=sys.stderr)
    return {table: dict(zip(names[table], values[table].tolist(), strict=True)) for table in names}


def as_source(table: str, by_name: dict[str, float]) -> str:
    lines = [f'    "{name}": {round(value, 2)},\n' for name, value in by_name.items() if value]
    return f"\n{table}: dict[str, float] = {{\n{''.join(lines)}}}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="+", help="as for `foretype bench compare`")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--answers", type=Path, help="a file that keeps this model's answers from one run to the next")
    arguments = parser.parse_args()
    has_answers = arguments.answers and arguments.answers.exists()
    answers = Answers(arguments.model, pickle.loads(arguments.answers.read_bytes()) if has_answers else {})
    chance = random.Random(1)
    cases: list[Case] = []
    for recording in map(read_recording, arguments.recordings):
        if isinstance(recording, Session):
            cases += cases_of(recording, answers, SESSION_WEIGHT, chance)
        else:
            for stretch in stretches_of(recording, chance):
                cases += cases_of(stretch, answers, 1, chance)
    if arguments.answers:
        arguments.answers.write_bytes(pickle.dumps(answers.known))
    for _ in range(ROUNDS):
        tables = fit([example for case in cases for example in examples_of(case)])
        weights.PLACE = tables["PLACE"]
    Path(weights.__file__).write_text(HEADING + "".join(as_source(*each) for each in tables.items()))


if __name__ == "__main__":
    main()
