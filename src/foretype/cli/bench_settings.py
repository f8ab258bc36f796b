"""The flags that the benchmarks share, and what follows from them."""

import asyncio
import json
import random
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, SecretStr
from pydantic_settings import SettingsConfigDict

from foretype.bench.plugins import PLUGINS, Layout
from foretype.model.spec import DEFAULT_MODEL, parse_model
from foretype.protocol.errors import StartupError
from foretype.startup.extras import require_extra
from foretype.startup.settings import Settings

if TYPE_CHECKING:
    from foretype.bench.editing import Editing
    from foretype.bench.recordings import Recording, Session
    from foretype.bench.results import Results
    from foretype.bench.targets import Target
    from foretype.bench.workloads import Plan, Workloads
    from foretype.text.tokenizer import Tokenizer


def request_fields(flag: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise StartupError(f"""{flag} must be a JSON object, such as '{{"temperature": 0.1}}'""") from None


class StudySettings(Settings):
    model_config = SettingsConfigDict(env_prefix="FORETYPE_BENCH_")

    model: str = Field(DEFAULT_MODEL, description="Hub name or folder. Its tokenizer sizes the prompts.")
    corpus: Path | None = Field(
        None, description="Folder of source code to cut prompts from. Default: Python's library."
    )
    glob: str = Field("*", description="Names of the files to use in it, such as '*.go'.")
    seed: int = Field(0, description="Change it to run again on a server that has the last run cached.")
    output: Path | None = Field(None, description="JSON file to write.")

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from foretype.model.checkpoint import Checkpoint
        from foretype.text.tokenizer import Tokenizer

        spec = parse_model(self.model)
        return Tokenizer(Checkpoint(spec.source, spec.revision))

    @cached_property
    def texts(self) -> list[str]:
        from foretype.bench.corpus import read_corpus

        if self.output and not self.output.parent.is_dir():  # now, and not after the run
            raise StartupError(f"the folder of --output {self.output} does not exist")
        return read_corpus(self.corpus, self.glob)

    def workloads(self, name: str) -> "Workloads":
        from foretype.bench.workloads import Workloads

        return Workloads(self.texts, self.tokenizer, f"{self.seed}/{name}", self.chosen_layout(), self.model)

    def chosen_layout(self) -> Layout:
        return Layout.PREFIX

    def report(self, results: "Results") -> None:
        from foretype.bench import display
        from foretype.bench.results import save

        results.options |= self.model_dump(mode="json", include={"model", "seed", "glob", "slo_ms", "extra", "layout"})
        display.show(results)
        if self.output:
            save(results, self.output)


class LoadSettings(StudySettings):
    target: str = Field(
        "foretype=grpc://127.0.0.1:50051",
        description="[NAME=]URL, grpc:// or http://. Several, with commas, run in turn.",
    )
    api_key: SecretStr | None = Field(None, description="Sent to every target.")
    served_model: str = Field("", description="The model to ask for. Default: each server's first.")
    extra: str = Field("{}", description="JSON object of fields to add to every request.")
    slo_ms: float = Field(375, gt=0, description="An answer within this is in time.")
    plot: Path | None = Field(None, description="PNG or SVG file to write.")
    layout: Literal["auto", "prefix", "suffix", "markers"] = Field(
        "auto",
        description="Send the prefix alone, the suffix in its field too, or both between the model's markers. "
        "auto is as the plug-in does, or else prefix.",
    )

    def chosen_layout(self) -> Layout:
        return Layout.PREFIX if self.layout == "auto" else Layout(self.layout)

    def targets(self) -> list["Target"]:
        from foretype.bench.targets import Target

        if self.plot:
            require_extra("bench")
        extra = request_fields("--extra", self.extra)
        key = self.api_key.get_secret_value() if self.api_key else None
        pairs = (entry.strip().rpartition("=") for entry in self.target.split(","))
        return [Target(name or url.rpartition("@")[2], url, key, self.served_model, extra) for name, _, url in pairs]

    def run(self, title: str, plan: "Plan", options: dict[str, Any], offered: float | None = None) -> None:
        from foretype.bench.results import Results, Series, summarize
        from foretype.bench.runner import run_plan

        series = [
            Series(target.name, [summarize(asyncio.run(run_plan(target, plan)), self.slo_ms / 1000, offered)])
            for target in self.targets()
        ]
        self.report(Results(workload=title, options=options, series=series))

    def report(self, results: "Results") -> None:
        from foretype.bench import display

        super().report(results)
        if self.plot:
            display.plot([results], self.plot)


class EditSettings(LoadSettings):
    plugin: Literal["lines", "chars", "stream", "short", "llama.vim", "minuet", "continue"] = Field(
        "lines",
        description="The window that is sent: 96 and 24 lines, 3,000 and 1,000 characters, or a plug-in's. "
        "stream sends only the edits, over gRPC's editing stream. "
        "short is about 300 characters, with a start that stays.",
    )
    recording: Path | None = Field(
        None, description="Edits in the editing-traces format, .json or .json.gz. Default: made up from --corpus."
    )

    def chosen_layout(self) -> Layout:
        if PLUGINS[self.plugin].streams_edits and self.layout not in ("auto", "suffix"):
            raise StartupError("with --plugin stream, the server lays the prompt out; leave --layout out")
        return PLUGINS[self.plugin].layout if self.layout == "auto" else Layout(self.layout)

    @cached_property
    def recorded(self) -> "Recording | Session | None":
        from foretype.bench.recordings import read_recording

        return read_recording(self.recording) if self.recording else None

    def editing(self, run: str = "") -> "Editing":
        from foretype.bench.editing import Editing
        from foretype.bench.recordings import Session

        if isinstance(self.recorded, Session):
            raise StartupError(f"{self.recording} has work in several files, which only `bench compare` replays")
        return Editing(self.workloads(f"editing{run}"), PLUGINS[self.plugin], self.recorded, f"{self.seed}{run}")

    def describe(self) -> str:
        source = self.recording.name if self.recording else "made-up edits"
        return f"{source}, {self.plugin}, {self.chosen_layout()}"


class CompareSettings(EditSettings):
    recording: Path | None = Field(
        None,
        description="Edits in the editing-traces format, or a session in several files; .json or .json.gz. "
        "Default: made up from --corpus.",
    )
    commits: int | None = Field(
        None, ge=1, le=1000, description="Make up a session from so many of the latest commits of --corpus."
    )
    save_session: Path | None = Field(None, description="File to write that session to, for --recording.")

    def plan(self, editors: int, edits: int | None) -> "Plan":
        from foretype.bench.sessions import session_plan

        if session := self._session():
            return session_plan(session, self.workloads("session"), PLUGINS[self.plugin], edits)
        return self.editing().waiting(editors, edits or 100)

    def describe(self) -> str:
        described = super().describe()
        return f"{described}, from {self.commits} commits" if self.commits else described

    def _session(self) -> "Session | None":
        from foretype.bench.commits import session_from_commits
        from foretype.bench.recordings import Session, save_session

        if self.commits is None:
            if self.save_session:
                raise StartupError("--save-session needs --commits")
            return self.recorded if isinstance(self.recorded, Session) else None
        if self.corpus is None or self.recording:
            raise StartupError("--commits needs a repository as --corpus, and no --recording")
        session = session_from_commits(self.corpus, self.commits, self.glob, random.Random(self.seed))
        if self.save_session:
            save_session(session, self.save_session)
        return session


class SizingSettings(EditSettings):
    slo_ms: float = Field(200, gt=0, description="An answer within this is in time.")
