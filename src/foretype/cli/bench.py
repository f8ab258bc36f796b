"""`foretype bench`."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import Field, SecretStr
from pydantic_settings import SettingsConfigDict

from foretype.cli.options import with_settings
from foretype.errors import StartupError
from foretype.extras import require_extra
from foretype.model.spec import DEFAULT_MODEL, parse_model
from foretype.settings import Settings

if TYPE_CHECKING:
    from foretype.bench.results import Results
    from foretype.bench.targets import Target
    from foretype.bench.workloads import Plan, Workloads
    from foretype.text.tokenizer import Tokenizer

app = typer.Typer(help="Measure Foretype, or any OpenAI-compatible server.", no_args_is_help=True)

Count = Annotated[int, typer.Option(min=1)]
Seconds = Annotated[float, typer.Option(min=0.1, help="Length of each run.")]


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

        return Workloads(self.texts, self.tokenizer, f"{self.seed}/{name}")

    def report(self, results: "Results") -> None:
        from foretype.bench import display
        from foretype.bench.results import save

        results.options |= self.model_dump(mode="json", include={"model", "seed", "glob", "slo_ms", "extra"})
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

    def targets(self) -> list["Target"]:
        from foretype.bench.targets import Target

        if self.plot:
            require_extra("bench")
        try:
            extra = dict(json.loads(self.extra))
        except (ValueError, TypeError):
            raise StartupError("""--extra must be a JSON object, such as '{"temperature": 0.1}'""") from None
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


def _command(kind: type[Settings], panel: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda function: app.command(rich_help_panel=panel)(with_settings(kind)(function))


_load, _study = _command(LoadSettings, "Against a running server"), _command(StudySettings, "On a stack of its own")


@_load
def typing(
    settings: LoadSettings,
    editors: Count = 8,
    keystrokes: Annotated[int, typer.Option(min=1, help="Requests from each editor.")] = 24,
    context_tokens: Count = 512,
    interval_ms: Annotated[
        float,
        typer.Option(min=0, help="Mean time to the next request, which cancels the last. 0 waits for each answer."),
    ] = 300,
    beside_tokens: Annotated[int, typer.Option(min=0, help="Meanwhile, another user sends prompts this long.")] = 0,
) -> None:
    """Editors type on in files, and ask for the rest of the line."""
    workloads = settings.workloads("typing")
    plan = workloads.typing(editors, keystrokes, context_tokens, interval_ms / 1000)
    title = f"{editors} editors typing" + f" every {interval_ms:g} ms" * bool(interval_ms)
    if beside_tokens:
        plan = replace(plan, background=workloads.unrelated(1, 200, beside_tokens, 1).clients)
        title += f", beside prompts of {beside_tokens} tokens"
    settings.run(title, plan, {"keystrokes": keystrokes, "context_tokens": context_tokens})


@_load
def unrelated(
    settings: LoadSettings,
    clients: Annotated[int, typer.Option(min=1, help="Each sends its next request when the last ends.")] = 16,
    requests: Count = 32,
    prompt_tokens: Count = 256,
    max_tokens: Count = 32,
    rate: Annotated[float, typer.Option(min=0, help="Instead of clients: Poisson arrivals, this many a second.")] = 0,
    burst: Annotated[int, typer.Option(min=1, help="With --rate: this many arrive at once.")] = 1,
) -> None:
    """Prompts that share nothing, so no cache helps."""
    if burst > 1 and not rate:
        raise StartupError("--burst needs --rate, the mean number of requests a second")
    workloads = settings.workloads(f"unrelated/{clients}/{prompt_tokens}/{rate}")
    if rate:
        plan = workloads.arriving(workloads.poisson(rate, requests / rate, burst), prompt_tokens, max_tokens)
        who = f"Bursts of {burst}" if burst > 1 else "Poisson arrivals"
    else:
        plan, who = (
            workloads.unrelated(clients, requests, prompt_tokens, max_tokens),
            f"{clients} client{'s' * (clients > 1)}",
        )
    settings.run(f"{who}, {prompt_tokens} tokens in, {max_tokens} out", plan, {"requests": requests}, rate or None)


@_load
def trace(
    settings: LoadSettings,
    file: Annotated[Path, typer.Argument(help="CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens.")],
    speed: Annotated[float, typer.Option(min=1e-6, help="2 replays it twice as fast.")] = 1,
    size: Annotated[float, typer.Option(min=1e-6, help="0.5 halves every prompt.")] = 1,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop sending after this long.")] = None,
) -> None:
    """Replay recorded arrival times and sizes."""
    from foretype.bench.trace_file import read_trace

    plan = settings.workloads("trace").replay(read_trace(file), speed, size, seconds)
    settings.run(f"Trace at {speed:g} times its speed, {size:g} its size", plan, {"requests": len(plan.clients)})


@_load
def sweep(
    settings: LoadSettings,
    editors: Annotated[
        int, typer.Option(min=0, help="Sweep this many editors' typing. 0 sweeps unrelated prompts.")
    ] = 0,
    prompt_tokens: Count = 256,
    max_tokens: Annotated[int, typer.Option(min=1, help="For unrelated prompts.")] = 16,
    first_rate: Annotated[float, typer.Option(min=0.01, help="Requests a second to begin with.")] = 1,
    seconds: Seconds = 20,
) -> None:
    """Find the saturation point, and the highest rate at which 95% of answers are in time.

    Without --output and --plot, it writes sweep.json and sweep.png.
    """
    from foretype.bench.results import Point, Results, Series, summarize
    from foretype.bench.runner import run_plan
    from foretype.bench.sweep import sweep as run_sweep

    if not (settings.output or settings.plot):
        settings.output, settings.plot = Path("sweep.json"), Path("sweep.png")

    def sweep_one(target: "Target") -> Series:
        async def measure(rate: float) -> Point:
            workloads = settings.workloads(f"sweep/{rate}")
            times = workloads.poisson(rate, seconds)
            if editors:
                plan = workloads.typing_at(times, editors, prompt_tokens)
            else:
                plan = workloads.arriving(times, prompt_tokens, max_tokens)
            return summarize(await run_plan(target, plan), settings.slo_ms / 1000, rate)

        return asyncio.run(run_sweep(target.name, measure, first_rate))

    title = f"Sweep of {editors} editors typing" if editors else f"Sweep of {prompt_tokens} tokens in, {max_tokens} out"
    options = {"seconds": seconds, "prompt_tokens": prompt_tokens}
    settings.report(Results(workload=title, options=options, series=list(map(sweep_one, settings.targets()))))


@app.command(rich_help_panel="Results")
def plot(files: list[Path], output: Annotated[Path, typer.Option(help="PNG or SVG file.")] = Path("bench.png")) -> None:
    """Draw saved results side by side."""
    require_extra("bench")
    from foretype.bench import display
    from foretype.bench.results import load

    display.plot([load(file) for file in files], output)


@_study
def overload(settings: StudySettings, seconds: Seconds = 20) -> None:
    """Goodput past saturation, a flood of batch work, and a flooding tenant."""
    require_extra("worker")
    from foretype.bench.studies.overload import measure

    settings.report(measure(settings.model, settings.workloads, seconds))


@_study
def capacity(settings: StudySettings, seconds: Seconds = 10) -> None:
    """What a gateway, a scheduler and Redis can each carry, with simulated workers."""
    require_extra("bench")
    from foretype.bench.studies.capacity import measure

    settings.report(measure(settings.model, settings.workloads, seconds))


@_study
def ablation(
    settings: StudySettings, scale: Annotated[float, typer.Option(min=0, help="Of the requests.")] = 1
) -> None:
    """What each optimization is worth."""
    require_extra("worker")
    from foretype.bench.studies.ablation import measure

    settings.report(measure(settings.model, settings.workloads, scale))


@_study
def overhead(settings: StudySettings, requests: Count = 24) -> None:
    """What the services add to the engine called in-process."""
    require_extra("worker")
    from foretype.bench.studies.in_process import measure_overhead

    settings.report(measure_overhead(settings.model, settings.tokenizer, settings.workloads, requests))


@_study
def perplexity(
    settings: StudySettings, passages: Annotated[int, typer.Option(min=1, help="Of 512 tokens.")] = 32
) -> None:
    """What --quantize int8 costs in quality."""
    require_extra("worker")
    from foretype.bench.studies.in_process import measure_perplexity

    settings.report(measure_perplexity(settings.model, settings.tokenizer, settings.workloads, passages))
