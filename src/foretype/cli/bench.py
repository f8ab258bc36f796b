"""`foretype bench`."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foretype.bench.trace_times import DateOrder, TimeUnit
from foretype.cli.bench_settings import (
    CompareSettings,
    EditSettings,
    LoadSettings,
    SizingSettings,
    StudySettings,
    request_fields,
)
from foretype.cli.options import with_settings
from foretype.cli.studies import require_studies
from foretype.protocol.errors import StartupError
from foretype.startup.extras import require_extra
from foretype.startup.settings import MAX_GATEWAY_PROCESSES, MAX_PARTITIONS, Settings

if TYPE_CHECKING:
    from foretype.bench.targets import Target

app = typer.Typer(help="Measure Foretype, or any OpenAI-compatible server.", no_args_is_help=True)

Count = Annotated[int, typer.Option(min=1)]
Seconds = Annotated[float, typer.Option(min=0.1, help="Length of each run.")]
OwnSlots = Annotated[bool, typer.Option(help="Give each editor a slot of its own in llama-server.")]


def _command(kind: type[Settings], panel: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda function: app.command(rich_help_panel=panel)(with_settings(kind)(function))


_RUNNING = "Against a running server"
_load, _study = _command(LoadSettings, _RUNNING), _command(StudySettings, "On a stack of its own")


@_command(EditSettings, _RUNNING)
def edits(
    settings: EditSettings,
    editors: Count = 8,
    edits: Annotated[int, typer.Option(min=1, help="Requests from each editor.")] = 60,
    own_slots: OwnSlots = False,
) -> None:
    """Editors type, delete and jump about, and send a sliding window. Each waits for its answer."""
    plan = settings.editing().waiting(editors, edits, own_slots)
    settings.run(f"{editors} editors: {settings.describe()}", plan, {"edits": edits})


@_command(CompareSettings, _RUNNING)
def compare(
    settings: CompareSettings,
    setting: Annotated[
        list[str] | None,
        typer.Option(help="""Request fields to try, such as '{"min_confidence": 0.3}'. Repeat it for several."""),
    ] = None,
    editors: Annotated[int, typer.Option(min=1, help="A session has one.")] = 8,
    edits: Annotated[
        int | None, typer.Option(min=1, help="Requests from each editor. Default: 100, or all of a session's.")
    ] = None,
) -> None:
    """Which model and settings suit your code? Replay the same edits of --corpus for each target and setting.

    Without --output and --plot, it writes compare.json and compare.png.
    """
    from foretype.bench import comparison
    from foretype.bench.results import Results

    if not (settings.output or settings.plot):
        settings.output, settings.plot = Path("compare.json"), Path("compare.png")
    targets = comparison.candidates(settings.targets(), [request_fields("--setting", each) for each in setting or ()])
    plan = settings.plan(editors, edits)
    series = comparison.compare(targets, plan, settings.slo_ms / 1000)
    title = f"{len(plan.clients)} editor{'s' * (len(plan.clients) > 1)}: {settings.describe()}"
    settings.report(Results(workload=title, options={"edits": len(plan.clients[0])}, series=series))


@_command(SizingSettings, _RUNNING)
def editors(
    settings: SizingSettings,
    first: Annotated[int, typer.Option(min=1, help="Editors to begin with.")] = 4,
    most: Annotated[int | None, typer.Option(min=1, help="Try no more editors than this.")] = None,
    share: Annotated[float, typer.Option(min=0.01, max=1, help="Of the answers, that must be in time.")] = 0.95,
    saved_share: Annotated[
        float, typer.Option(min=0, max=1, help="Of the keystrokes saved with no deadline, that must be kept.")
    ] = 0.85,
    seconds: Seconds = 120,
    own_slots: OwnSlots = False,
) -> None:
    """Find how many editors a server holds, typing and pausing at a person's pace without waiting for answers.

    Requests have an answer_within_ms of nine tenths of --slo-ms, unless --extra gives one.
    """
    from foretype.bench.results import Point, Results, Series
    from foretype.bench.sizing import measure_editors, most_editors

    def search(target: "Target") -> Series:
        async def measure(count: int) -> Point:
            plan = settings.editing(f"/{count}").paced(count, seconds, settings.slo_ms / 1000, own_slots)
            return await measure_editors(target, plan, seconds)

        return asyncio.run(most_editors(target.name, measure, first, share, saved_share, most))

    title = f"Editors at a person's pace: {settings.describe()}"
    options = {"seconds": seconds, "share": share, "saved_share": saved_share}
    settings.report(Results(workload=title, options=options, series=list(map(search, settings.targets()))))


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
    time_unit: Annotated[
        TimeUnit | None,
        typer.Option(help="Of times that are numbers. Default: seconds, or what fits a time since 1970."),
    ] = None,
    dates: Annotated[DateOrder | None, typer.Option(help="For dates such as 03/04/2023.")] = None,
) -> None:
    """Replay recorded arrival times and sizes."""
    from foretype.bench.trace_file import read_trace

    plan = settings.workloads("trace").replay(read_trace(file, time_unit, dates), speed, size, seconds)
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
    require_studies()
    require_extra("worker")
    from foretype_studies.overload import measure

    settings.report(measure(settings.model, settings.workloads, seconds))


@_study
def capacity(
    settings: StudySettings,
    seconds: Seconds = 10,
    rate: Annotated[float, typer.Option(min=1, help="Requests a second for the schedulers and Redis.")] = 500,
    workers: Annotated[int, typer.Option(min=4, max=1000, help="Simulated workers behind them.")] = 200,
    partitions: Annotated[
        list[int] | None,
        typer.Option(min=1, max=MAX_PARTITIONS, help="Repeat it for several. Default: 1 and 4."),
    ] = None,
    quiet_machine: Annotated[
        bool, typer.Option(help="Nothing else runs here, so the load generator can take the lowest priority.")
    ] = True,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_GATEWAY_PROCESSES,
            help="The gateway's processes. With it, each editor has a gRPC connection of its own, so that they spread.",
        ),
    ] = None,
) -> None:
    """What a gateway, a scheduler and Redis can each carry, with simulated workers."""
    require_studies()
    require_extra("bench")
    from foretype_studies.capacity import measure

    partitions = partitions or [1, 4]
    settings.report(
        measure(settings.model, settings.workloads, seconds, rate, workers, partitions, quiet_machine, processes)
    )


@_study
def ablation(
    settings: StudySettings, scale: Annotated[float, typer.Option(min=0, help="Of the requests.")] = 1
) -> None:
    """What each optimization is worth."""
    require_studies()
    require_extra("worker")
    from foretype_studies.ablation import measure

    settings.report(measure(settings.model, settings.workloads, scale))


@_study
def overhead(settings: StudySettings, requests: Count = 24) -> None:
    """What the services add to the engine called in-process."""
    require_studies()
    require_extra("worker")
    from foretype_studies.overhead import measure

    settings.report(measure(settings.model, settings.tokenizer, settings.workloads, requests))


@_study
def perplexity(
    settings: StudySettings, passages: Annotated[int, typer.Option(min=1, help="Of 512 tokens.")] = 32
) -> None:
    """Perplexity with --precision exact, the default, --quantize int8 and int4. On a GPU, the default and int8."""
    require_extra("worker")
    from foretype.bench.perplexity import measure

    settings.report(measure(settings.model, settings.tokenizer, settings.workloads, passages))


@_study
def precision(
    settings: StudySettings,
    arithmetic: Annotated[
        list[str] | None,
        typer.Option(help="fast (the default), fast-int8, fast-int4, exact or exact-int8. Repeat it for several."),
    ] = None,
    short_passages: Count = 8,
    short_tokens: Annotated[int, typer.Option(min=2, help="All but the first sixteenth are scored.")] = 256,
    long_passages: Count = 1,
    long_tokens: Annotated[
        int, typer.Option(min=2, help="Or the model's context, if that is less. The last half are scored.")
    ] = 4096,
) -> None:
    """The CPU back end's error in the top five log-probabilities, beside that of transformers in bfloat16."""
    require_extra("worker")
    require_extra("worker", "torch")
    require_extra("dev", "transformers")
    from foretype.bench.precision import Size, measure

    sizes = Size(short_passages, short_tokens), Size(long_passages, long_tokens)
    settings.report(measure(settings.model, settings.tokenizer, settings.workloads, arithmetic or ["fast"], *sizes))


@_study
def host(
    settings: StudySettings,
    sequences: Annotated[list[int] | None, typer.Option(min=1, max=256, help="Default: 32 and 256.")] = None,
    runs: Count = 3,
) -> None:
    """How long a GPU would wait for the host in each step. It needs no GPU: the device only sleeps."""
    require_studies()
    require_extra("worker", "torch", "triton", "filelock")
    from foretype_studies.host_time import measure

    settings.report(measure(settings.model, settings.tokenizer, settings.workloads, sequences or [32, 256], runs))
