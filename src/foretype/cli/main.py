"""The commands. Each imports what it needs when it runs, so that the others start quickly."""

import json
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import typer

from foretype.cli import bench, keys
from foretype.cli.bench_settings import StudySettings
from foretype.cli.options import AsJson, Given, PriorityName, with_flags, with_settings
from foretype.cli.studies import require_studies
from foretype.cli.variables import warn_of_unknown_variables
from foretype.lsp.settings import LspSettings
from foretype.model.spec import parse_model, split_models
from foretype.protocol.ended_requests import MAX_LISTED
from foretype.protocol.errors import StartupError
from foretype.protocol.status import THIS_VERSION
from foretype.startup.extras import require_extra
from foretype.startup.network import read_ca
from foretype.startup.settings import GatewaySettings, SchedulerSettings, ServiceSettings, StackSettings, WorkerSettings

app = typer.Typer(
    help="An inference server for autocomplete. Start with `foretype up`.\n\n"
    "A service's flag --some-name is also the variable FORETYPE_SOME_NAME, and some_name in the file of --config.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, which may hold prompts
)

# The panels of --help.
_START = "Start here"
_OPERATE = "Watch and manage a server"
_SERVICES = "Run one service"
_MEASURE = "Measure"

_REDIS_SETTINGS = ("redis_url", "redis_password", "redis_password_file", "redis_ca", "partitions")
_SIZING_SETTINGS = (
    "adapter",
    "backend",
    "precision",
    "quantize",
    "dtype",
    "kv_dtype",
    "tensor_parallel",
    "pipeline_parallel",
    "gpu_memory_fraction",
    "max_context",
    "max_running",
    "step_tokens",
    "kv_cache_tokens",
    "draft_model",
    "prefill",
    "decode",
    "disaggregation",
)
Ids = Annotated[list[str] | None, typer.Argument(help="Request ids, or clients' own x-request-id.", show_default=False)]
KeyName = Annotated[str | None, typer.Option(help="Only those of the API keys with this name.")]
Tenant = Annotated[str | None, typer.Option(help="Only those of this tenant.")]
OnlyPriority = Annotated[PriorityName | None, typer.Option(case_sensitive=False, help="Only those of this priority.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"foretype {THIS_VERSION.release}")
        raise typer.Exit


@app.callback()
def before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    warn_of_unknown_variables()


@app.command(rich_help_panel=_START)
@with_settings(StackSettings)
def up(settings: StackSettings) -> None:
    """Run a private Redis and every service on this machine."""
    require_extra("worker")
    from foretype.cli.up import run_stack
    from foretype.stack.discovery import join_running_stack

    if "redis_url" in settings.model_fields_set:
        join_running_stack(settings)
    run_stack(settings)


@app.command(rich_help_panel=_START)
def complete(
    text: Annotated[str, typer.Argument(help="The text before the cursor, or - to read it from standard input.")],
    address: Annotated[
        str, typer.Option(envvar="FORETYPE_ADDRESS", help="The gateway's gRPC address.")
    ] = "127.0.0.1:50051",
    suffix: Annotated[str | None, typer.Option(help="The text after the cursor.")] = None,
    model: Annotated[str, typer.Option(help="Default: the gateway's first.")] = "",
    max_tokens: Annotated[int | None, typer.Option(min=0, max=2**31 - 1)] = None,
    temperature: float | None = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**64 - 1)] = None,
    stop: Annotated[list[str] | None, typer.Option(help="May be given several times.")] = None,
    min_confidence: Annotated[float | None, typer.Option(help="Cut it where its probability falls below this.")] = None,
    ranked: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, help="List this many of the likeliest completions.")
    ] = None,
    phrases: Annotated[str, typer.Option(help="Give only phrases of this list of the server's.")] = "",
    api_key: Annotated[str | None, typer.Option(envvar="FORETYPE_API_KEY")] = None,
    tls: Annotated[bool, typer.Option(envvar="FORETYPE_TLS", help="Connect with TLS.")] = False,
    tls_ca: Annotated[
        Path | None,
        typer.Option(envvar="FORETYPE_TLS_CA", exists=True, dir_okay=False, help="Connect with TLS, trusting this CA."),
    ] = None,
) -> None:
    """Stream one suggestion to standard output."""
    from foretype.cli.complete import print_completion
    from foretype.client import Client, Options

    options = Options(
        suffix=suffix, model=model, max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop or []
    )
    options |= Options(min_confidence=min_confidence, ranked=ranked is not None, n=ranked, phrases=phrases)
    if ranked and not stop:
        options["stop"] = "\n"  # so that each entry is one line
    with Client(address, api_key, read_ca(tls_ca, "--tls-ca") if tls_ca else tls) as client:
        print_completion(client, address, text, options)


@app.command(rich_help_panel=_START)
@with_settings(LspSettings)
def lsp(settings: LspSettings) -> None:
    """Serve an editor as a language server, on standard input and output."""
    from foretype.lsp.server import serve

    serve(settings)


@app.command(rich_help_panel=_START)
@with_settings(StackSettings, only=_SIZING_SETTINGS)
def inspect(
    settings: StackSettings,
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a GGUF file, as for --model.")],
    gpu: Annotated[
        str | None, typer.Option(help="A card such as H100 or L4, a MIG profile such as 1g.10gb, or a size.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="A host's memory, such as 64GiB. Default: this host's.")] = None,
    editor_tokens: Annotated[int, typer.Option(min=1, help="The context that an editor keeps cached.")] = 3500,
    as_json: AsJson = False,
) -> None:
    """Say whether a model is supported, what memory it takes and how many editors fit. It downloads no weights."""
    from foretype.cli.inspection import show_inspection

    fits = show_inspection(settings.model_copy(update={"model": model}), gpu, host, editor_tokens, as_json)
    raise typer.Exit(0 if fits else 1)


@app.command(rich_help_panel=_OPERATE)
@with_flags(StackSettings)
def config(
    given: Given,
    service: Annotated[str, typer.Argument(help="up, gateway, scheduler, prefill-worker or decode-worker.")] = "up",
    as_json: AsJson = False,
) -> None:
    """Print the settings that a command would start with, and where each comes from. Secrets are hidden."""
    from foretype.cli.config import show_config

    show_config(service, given, as_json)


@app.command(rich_help_panel=_OPERATE)
@with_settings(ServiceSettings, only=_REDIS_SETTINGS)
def status(
    settings: ServiceSettings,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it live, until Ctrl-C.")] = False,
) -> None:
    """Show queues and workers. Without --redis-url, those of the running `foretype up`."""
    from foretype.cli.status import show_status

    show_status(settings, as_json, watch)


@app.command(rich_help_panel=_OPERATE)
@with_settings(ServiceSettings, only=_REDIS_SETTINGS)
def requests(
    settings: ServiceSettings,
    ids: Ids = None,
    key: KeyName = None,
    tenant: Tenant = None,
    priority: OnlyPriority = None,
    limit: Annotated[int, typer.Option(min=0, help="List this many of the oldest. Sums and JSON cover all.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the requests that are queued or running, and sum them by tenant and key. It shows no text."""
    from foretype.cli.requests import select, show_requests

    show_requests(settings, select(ids, key, tenant, priority), limit, as_json)


@app.command(rich_help_panel=_OPERATE)
@with_settings(ServiceSettings, only=_REDIS_SETTINGS)
def cancel(
    settings: ServiceSettings,
    ids: Ids = None,
    key: KeyName = None,
    tenant: Tenant = None,
    priority: OnlyPriority = None,
    as_json: AsJson = False,
) -> None:
    """End the open requests that match all that is given. Their clients get the error cancelled_by_operator."""
    from foretype.cli.requests import cancel_requests, select

    cancel_requests(settings, select(ids, key, tenant, priority), as_json)


@app.command(rich_help_panel=_OPERATE)
@with_settings(ServiceSettings, only=_REDIS_SETTINGS)
def why(
    settings: ServiceSettings,
    key: KeyName = None,
    tenant: Tenant = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Only this request id, or x-request-id.")
    ] = None,
    priority: OnlyPriority = None,
    since: Annotated[str | None, typer.Option(help="Only those since an age such as 10m, or an ISO 8601 time.")] = None,
    latest: Annotated[bool, typer.Option("--latest", help="List the latest instead of the slowest.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=MAX_LISTED, help="List this many.")] = 5,
    log: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="Read this log, or - for standard input, instead of asking the gateways."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the slowest recent requests, and say why each was slow, empty or cut. It shows no text."""
    from foretype.cli.requests import select
    from foretype.cli.why import Query, parse_since, show_why

    show_why(settings, Query(select(ids, key, tenant, priority), parse_since(since), limit, latest), log, as_json)


@app.command(rich_help_panel=_OPERATE, context_settings={"ignore_unknown_options": True})
@with_settings(ServiceSettings, only=("redis_url", "redis_password", "redis_password_file"))
def redis_cli(
    settings: ServiceSettings, arguments: Annotated[list[str] | None, typer.Argument(help="For redis-cli.")] = None
) -> None:
    """Run redis-cli on the Redis of the running `foretype up`, with its password."""
    from foretype.cli.redis_cli import run_redis_cli

    run_redis_cli(settings, arguments or [])


app.add_typer(keys.app, name="keys", rich_help_panel=_OPERATE)
app.add_typer(bench.app, name="bench", rich_help_panel=_MEASURE)


@app.command(rich_help_panel=_SERVICES)
@with_settings(GatewaySettings)
def gateway(settings: GatewaySettings) -> None:
    """Serve gRPC and HTTP."""
    _serve("gateway", settings)


@app.command(rich_help_panel=_SERVICES)
@with_settings(SchedulerSettings)
def scheduler(settings: SchedulerSettings) -> None:
    """Order requests and place them on workers, or stand by."""
    _serve("scheduler", settings)


@app.command(rich_help_panel=_SERVICES)
@with_settings(WorkerSettings)
def prefill_worker(settings: WorkerSettings) -> None:
    """Compute prompts and hand their KV off."""
    _serve_worker("prefill-worker", settings)


@app.command(rich_help_panel=_SERVICES)
@with_settings(WorkerSettings)
def decode_worker(settings: WorkerSettings) -> None:
    """Generate tokens in a continuous batch."""
    _serve_worker("decode-worker", settings)


@app.command(rich_help_panel=_MEASURE)
@with_settings(StudySettings, only=("model", "corpus", "glob", "seed"))
def chaos(
    settings: StudySettings,
    requests: Annotated[int, typer.Option(min=1, help="At least this many.")] = 2000,
    faults: Annotated[int, typer.Option(min=0)] = 33,
    streams: Annotated[int, typer.Option(min=0, help="Open at once while the scheduler, and a worker, die.")] = 1500,
    namespaces: Annotated[bool, typer.Option(help="Give each worker its own address, and add network cuts.")] = False,
    partitions: Annotated[int, typer.Option(min=1, max=64, help="Of the cluster that has the faults.")] = 4,
) -> None:
    """Check every answer of a private cluster while its processes are killed and paused."""
    require_studies()
    require_extra("worker")
    require_extra("bench", "psutil")
    from foretype_studies.chaos.run import run_chaos

    report = run_chaos(
        settings.model, settings.workloads("chaos"), requests, faults, streams, settings.seed, namespaces, partitions
    )
    print(json.dumps(report, indent=2))
    raise typer.Exit(0 if report["passed"] else 1)


def _serve_worker(name: str, settings: WorkerSettings) -> None:
    # A config file that it shares with the gateway may list several. A path may have a comma.
    if len(models := split_models(settings.model)) > 1 and not os.path.exists(parse_model(settings.model).source):
        raise StartupError(f"a worker serves one model; give it --model with one of these: {', '.join(models)}")
    require_extra("worker")
    _serve(name, settings)


def _serve(name: str, settings: ServiceSettings) -> None:
    from foretype.stack.discovery import join_running_stack

    join_running_stack(settings)
    entry_points(group="foretype.services")[name].load()(settings)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each call encodes one text
    if sys.argv[1:2] != ["up"]:  # elsewhere, progress bars would break up logs and tables
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="foretype")
    except StartupError as error:
        sys.exit(f"foretype: {error}")
