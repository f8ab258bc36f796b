"""`foretype up`."""

import shlex
import shutil
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from foretype.broker.diagnosis import find_problems
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model, parse_models, split_models
from foretype.protocol.errors import StartupError
from foretype.protocol.status import THIS_VERSION
from foretype.runner.advice import count_editors, in_words
from foretype.runner.draft_settings import check_draft_model, open_draft_model
from foretype.runner.sizing import settings_for
from foretype.stack.arrangement import advise_stack, arrange
from foretype.stack.discovery import advertised
from foretype.stack.processes import Child
from foretype.stack.stack import Stack
from foretype.stack.supervisor import supervised
from foretype.startup.gpus import count_gpus, gpu_memories
from foretype.startup.network import join_address, listen
from foretype.startup.settings import StackSettings

console = Console(markup=False, highlight=False, soft_wrap=True)


def run_stack(settings: StackSettings) -> None:
    _check(settings)
    private_redis = "redis_url" not in settings.model_fields_set
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with Stack(settings) as stack, ExitStack() as cleanup, suppress(KeyboardInterrupt):
        stack.start_redis()
        if private_redis:
            cleanup.enter_context(advertised(stack.settings))
        checkpoints = _open_models(settings)
        fractions = _fit_workers(stack.settings, checkpoints)
        _fetch_weights(checkpoints)
        stack.start_services("torch" not in sys.modules, fractions)  # its threads would not survive a fork
        with supervised(stack, console.print):
            _wait_until_ready(stack)
            with suppress(KeyboardInterrupt):
                _say_problems(stack)
                _say_ready(stack.settings, private_redis)
                while True:
                    time.sleep(60)
        console.print("Finishing the running requests. Ctrl-C again stops at once.")
        stack.drain()


def _check(settings: StackSettings) -> None:
    if {"redis_url", "redis_port"} <= settings.model_fields_set:
        raise StartupError("give --redis-port for a private Redis, or --redis-url for your own, not both")
    if settings.disaggregation == "always" and not settings.prefill:
        raise StartupError("--disaggregation always needs a prefill worker; raise --prefill")
    if settings.pipeline_leader:
        raise StartupError("`up` runs every stage here; for --pipeline-leader, start prefill-worker or decode-worker")
    if settings.workers_only:
        if "redis_url" not in settings.model_fields_set:
            raise StartupError("--workers-only needs the cluster's --redis-url")
        return
    # Fail now if a port is taken, and not after the model has been fetched.
    with (
        listen(settings.host, settings.grpc_port, "--grpc-port"),
        listen(settings.host, settings.http_port, "--http-port"),
    ):
        pass


def _open_models(settings: StackSettings) -> dict[str, Checkpoint]:
    """By their entries in --model. What cannot be served is refused before any weights download."""
    checkpoints = {}
    for model, spec in zip(split_models(settings.model), parse_models(settings.model, settings.adapter), strict=True):
        checkpoints[model] = Checkpoint(spec.source, spec.revision, spec.adapter)
        settings_for(settings, checkpoints[model])
        if settings.has_draft_model:
            check_draft_model(open_draft_model(settings.draft_model), checkpoints[model])
    return checkpoints


def _fit_workers(settings: StackSettings, checkpoints: dict[str, Checkpoint]) -> list[float]:
    """On GPUs it may lower `settings.prefill`, and gives each worker's share of its card."""
    if settings.backend == "cpu" or not count_gpus():
        return []
    if not (gpus := gpu_memories(settings.device)):
        console.print(
            "Starting the workers without checking that they fit: NVML does not tell each one's memory. With cards of "
            "several kinds, set CUDA_DEVICE_ORDER=PCI_BUS_ID. If two workers are too many for a card, give --prefill 0."
        )
        return []
    arrangement = arrange(settings, checkpoints, gpus)
    if not arrangement.fits:
        workers = len(arrangement.workers)
        what = f"{workers} workers do not fit" if workers > 1 else "the model does not fit"
        free = " + ".join(f"{gpu.free / 2**30:.1f}" for gpu in gpus)
        advice = advise_stack(settings, checkpoints, lambda _: gpus)
        raise StartupError(f"{what} in the {free} GiB of GPU memory that are free; {in_words(advice)}")
    if crowded := arrangement.rejected:
        reason = f"leave room for only {count_editors(crowded.editors)}" if crowded.fits else "not fit"
        console.print(
            f"Starting no prefill worker, as it would {reason}. Decode workers compute their own prompts, "
            f"and have room for {count_editors(arrangement.editors)}." + " Give --prefill 1 to have one." * crowded.fits
        )
        settings.prefill = 0
    return [worker.fraction for worker in arrangement.workers]


def _fetch_weights(checkpoints: dict[str, Checkpoint]) -> None:
    """Here, and not in each worker, so that there is one download with one progress bar."""
    for model, checkpoint in checkpoints.items():
        size = sum(path.stat().st_size for path in checkpoint.weight_files)
        weights = f"{size / 1e6:.0f} MB of weights"
        if adapter := checkpoint.adapter:
            adapter_size = adapter.weight_file.stat().st_size
            weights += f" from {checkpoint.model}, and {adapter_size / 1e6:.1f} MB from the adapter {adapter.source}"
        console.print(f"Model {parse_model(model).name}: {weights}.")


def _wait_until_ready(stack: Stack) -> None:
    console.print(
        "Starting the services. The first start packs the weights and compiles the kernels, which takes longer."
    )
    began = last_said = time.monotonic()
    with console.status("") as spinner:

        def on_waiting(absent: list[Child]) -> None:
            nonlocal last_said
            names = ", ".join(dict.fromkeys(child.name for child in absent))
            progress = Text(f"Waiting for: {names} ({time.monotonic() - began:.0f} s)")
            spinner.update(progress)
            if not console.is_terminal and time.monotonic() - last_said > 5:
                console.print(progress)
                last_said = time.monotonic()

        stack.wait_until_joined(on_waiting, is_supervised=True)


def _say_problems(stack: Stack) -> None:
    """Workers that join a running cluster may be of no use to it."""
    models = {parse_model(each).name for each in split_models(stack.settings.model)}
    for problem in find_problems(stack.snapshot().cluster, models):
        console.print(f"Warning: {problem}.", style="bold yellow")


def _say_ready(settings: StackSettings, private_redis: bool) -> None:
    if settings.workers_only:
        console.print(f"The workers have joined the cluster, with Foretype {THIS_VERSION.release}. Ctrl-C stops them.")
        return
    host = "127.0.0.1" if settings.host in ("0.0.0.0", "::") else settings.host
    grpc_address = join_address(host, settings.grpc_port)
    scheme = "https" if settings.tls_cert else "http"
    http_address = f"{scheme}://{join_address(host, settings.http_port)}"
    flags = [] if grpc_address == "127.0.0.1:50051" else ["--address", grpc_address]
    if settings.tls_cert:
        flags.append("--tls")
    if settings.api_keys:
        flags += ["--api-key", "KEY"]
    console.print("\nForetype is ready.", style="bold green")
    console.print(f"  Version     {THIS_VERSION.release}")
    console.print(f"  gRPC        {grpc_address}")
    console.print(f"  HTTP        {http_address}/v1/completions")
    console.print(f"  Playground  {http_address}/")
    if private_redis:
        _credentials, _, redis_address = settings.redis_url.removeprefix("redis://").rpartition("@")
        console.print(f"  Redis       redis://{redis_address}")
    console.print("\nTry, in another terminal:")
    console.print(f"  {shlex.join([_program(), 'complete', 'def fibonacci(n):', *flags])}")
    program = shlex.quote(_program())
    if private_redis:
        console.print(f"  {program} status")
        console.print(f"  {program} redis-cli")
    else:
        console.print(f"  {program} status --redis-url URL")
    console.print("\nCtrl-C stops everything.")


def _program() -> str:
    """As the user would have to type it: `make run` does not put its environment on PATH."""
    script = Path(sys.executable).with_name("foretype")
    return "foretype" if shutil.which("foretype") or not script.exists() else str(script)
