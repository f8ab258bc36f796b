"""`make figures`."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from figures import costs, phrase_lists, quality, speed
from figures.servers import Peer, Setup
from figures.tables import Figures, all_tables, fill, markdown
from foretype.bench.results import describe_machine
from foretype.model.spec import DEFAULT_MODEL
from foretype.protocol.errors import StartupError

ROOT = Path(__file__).resolve().parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
PARTS: dict[str, Callable[[Setup], Figures]] = {
    "editors": speed.editors,
    "edits": speed.edits,
    "anchored": speed.anchored,
    "synthetic": speed.synthetic,
    "larger": speed.larger,
    "memory": speed.memory,
    "suggestions": quality.suggestions,
    "damage": quality.damage,
    "lists": phrase_lists.lists,
    "precision": quality.precision,
    "capacity": costs.capacity,
}
_PRODUCT = ("src", "services")


class Measured(msgspec.Struct):
    """A part's file. Parts are published together only if they agree in the first two fields."""

    machine: str
    commit: str
    figures: Figures


def main(
    recording: Annotated[Path, typer.Option(exists=True, help="rustcode.json.gz, from josephg/editing-traces.")],
    held_out_recording: Annotated[Path, typer.Option(exists=True, help="sveltecomponent.json.gz, from there too.")],
    larger_model: Annotated[Path, typer.Option(exists=True, help="SmolLM2-1.7B as a GGUF file in Q4_K_M.")],
    sources: Annotated[Path, typer.Option(exists=True, help="Folder of source code, for the damage to lines.")],
    peer: Annotated[list[str] | None, typer.Option(help="PART:NAME=URL. Repeat it for several.")] = None,
    part: Annotated[
        list[str] | None, typer.Option(help=f"Measure this part again, and no other: {', '.join(PARTS)}.")
    ] = None,
    results: Annotated[Path, typer.Option(help="Folder that keeps each part's figures.")] = ROOT / "figures-results",
    model: str = DEFAULT_MODEL,
    scale: Annotated[float, typer.Option(min=0.01, max=1, help="Below 1: a trial that only prints.")] = 1,
) -> None:
    """Measure the parts that --results lacks for this machine and commit. With all of them, write the docs' tables."""
    if unknown := [name for name in part or () if name not in PARTS]:
        raise StartupError(f"--part {unknown[0]} does not exist; choose from: {', '.join(PARTS)}")
    peers = [Peer.parse(text) for text in peer or ()]
    for each in peers:  # now, and not half an hour into the run
        each.prepare()
    results.mkdir(parents=True, exist_ok=True)
    setup = Setup(results, model, str(larger_model), recording, held_out_recording, [sources], peers, scale)
    if scale < 1:
        for name in part or PARTS:
            _measure(name, setup)
        return

    machine, commit = describe_machine(), _commit()
    done = _read_parts(results, machine, commit)
    for name in part or [name for name in PARTS if name not in done]:
        done[name] = _measure(name, setup)
        (results / f"{name}.json").write_bytes(msgspec.json.encode(Measured(machine, commit, done[name])))
    if missing := [name for name in PARTS if name not in done]:
        print(f"The docs are unchanged until these parts are measured too: {', '.join(missing)}")
        return
    stamp = [["Processor", "Commit"], [machine, commit]]
    fill(PAGES, all_tables(done[name] for name in PARTS) | {"stamp": stamp})
    print("Wrote the tables. Reread the text around them.")


def _measure(name: str, setup: Setup) -> Figures:
    print(f"Measuring {name} ...", flush=True)
    figures = PARTS[name](setup)
    print(*map(markdown, figures.tables.values()), sep="\n", flush=True)
    return figures


def _commit() -> str:
    """The last that changed the product, so that a commit of docs alone does not outdate the figures."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments, "--", *_PRODUCT], cwd=ROOT, text=True).strip()

    if git("status", "--porcelain"):
        raise StartupError(f"figures are of one commit; commit the changes in {' and '.join(_PRODUCT)} first")
    return git("log", "-1", "--format=%h")


def _read_parts(folder: Path, machine: str, commit: str) -> dict[str, Figures]:
    files = {name: folder / f"{name}.json" for name in PARTS}
    kept = {
        name: msgspec.json.decode(file.read_bytes(), type=Measured) for name, file in files.items() if file.exists()
    }
    return {name: each.figures for name, each in kept.items() if (each.machine, each.commit) == (machine, commit)}


if __name__ == "__main__":
    try:
        typer.run(main)
    except StartupError as error:
        sys.exit(f"figures: {error}")
