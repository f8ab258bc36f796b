"""`foretype inspect`: whether a model can be served, and what fits beside it. No weights are downloaded."""

import json
import re
from contextlib import suppress

import msgspec
from pydantic import ByteSize, TypeAdapter, ValidationError

from foretype.cli.tables import console, plain
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.runner.advice import Advice, Outcome, count_editors, find_advice, in_words
from foretype.runner.fit import Fit, WhatIf, fit_on_gpus, fit_on_host
from foretype.stack.arrangement import advise_stack, arrange
from foretype.startup.gpus import GpuMemory
from foretype.startup.resources import usable_memory
from foretype.startup.settings import StackSettings
from foretype.text.detection import detect_family
from foretype.text.vocabulary import Vocabulary

_MIG_PROFILE = re.compile(r"(?:mig-)?\d+g\.(\d+gb)", re.IGNORECASE)
_CARDS_MIB = {
    "A10G": 23_028,
    "L4": 23_034,
    "RTX-3090": 24_576,
    "RTX-4090": 24_564,
    "RTX-5090": 32_607,
    "L40S": 46_068,
    "A100-40GB": 40_960,
    "A100-80GB": 81_920,
    "H100": 81_559,
    "H200": 143_771,
}


class UpReport(msgspec.Struct):
    """What `foretype up` does with one such device, or one for each rank."""

    starts: bool
    prefill: int
    decode: int
    editors: int  # of all decode workers
    advice: list[Advice] = []


class AdapterReport(msgspec.Struct):
    source: str
    base: str
    tensors: int  # of the base, that it changes


class Report(msgspec.Struct):
    model: str
    adapter: AdapterReport | None
    supported: bool
    family: str
    format: str
    fim: str | None
    context: int
    on: str  # "gpu" or "host"
    memory_bytes: int
    editor_tokens: int
    editor_bytes: int
    editors: int
    editors_by_default: int
    fit: Fit
    advice: list[Advice]  # if no editor fits
    up: UpReport


def show_inspection(
    settings: StackSettings, gpu: str | None, host: str | None, editor_tokens: int, as_json: bool
) -> bool:
    """Returns whether the model is supported, and at least one editor's context fits."""
    if gpu and host:
        raise StartupError("give --gpu or --host, not both")
    memory = _card_bytes(gpu) if gpu else _size("--host", host) if host else usable_memory()
    card = GpuMemory.before_start(memory, memory, bool(_MIG_PROFILE.fullmatch(gpu.strip()))) if gpu else None
    try:
        report = _inspect(settings, memory, card, editor_tokens)
    except StartupError as refusal:
        if not as_json:
            raise
        print(json.dumps({"model": settings.model, "supported": False, "reason": str(refusal)}))
        return False
    if as_json:
        print(msgspec.json.encode(report).decode())
    else:
        for label, text in _lines(report, settings):
            console().print(plain(f"{label:<20}{text}"))
    return report.editors > 0


def _inspect(settings: StackSettings, memory: int, card: GpuMemory | None, editor_tokens: int) -> Report:
    spec = parse_model(settings.model, settings.adapter)
    checkpoint = Checkpoint(spec.source, spec.revision, spec.adapter)
    config, adapter = checkpoint.config, checkpoint.adapter
    editor_tokens = min(editor_tokens, config.context)

    def fit_with(changed: StackSettings, what_if: WhatIf) -> Fit:
        if card:
            return fit_on_gpus(changed, checkpoint, [card] * changed.ranks, what_if)
        return fit_on_host(changed, checkpoint, memory, what_if)

    def size(changed: StackSettings, what_if: WhatIf) -> Outcome:
        if not card and changed.ranks > settings.ranks:
            raise StartupError("a host's processes share its memory")
        other = fit_with(changed, what_if)
        return Outcome(other.kv_tokens, other.editors(editor_tokens))

    fit = fit_with(settings, WhatIf())
    editors, by_default = fit.editors(editor_tokens), fit.editors(editor_tokens, fit.default_kv_tokens)
    if card:
        up = _up_on_gpu(settings, checkpoint, card, fit, editor_tokens)
    else:  # they share one copy of the weights
        up = UpReport(bool(editors), settings.prefill, settings.decode, min(settings.decode * by_default, editors))
    family = detect_family("auto", spec, checkpoint, Vocabulary(checkpoint))
    return Report(
        model=spec.name,
        adapter=AdapterReport(adapter.source, checkpoint.model, len(checkpoint.changes)) if adapter else None,
        supported=True,
        family=config.family,
        format=_format_of(checkpoint),
        fim=family.name if family else None,
        context=config.context,
        on="gpu" if card else "host",
        memory_bytes=memory,
        editor_tokens=editor_tokens,
        editor_bytes=fit.editor_bytes(editor_tokens),
        editors=editors,
        editors_by_default=by_default,
        fit=fit,
        advice=[] if editors else find_advice(settings, size),
        up=up,
    )


def _up_on_gpu(
    settings: StackSettings, checkpoint: Checkpoint, card: GpuMemory, fit: Fit, editor_tokens: int
) -> UpReport:
    settings = settings.model_copy(update={"model": "model"})  # a path may have commas, which would make it several
    checkpoints = {settings.model: checkpoint}
    arrangement = arrange(settings, checkpoints, [card] * settings.ranks)
    if not arrangement.fits:
        advice = advise_stack(settings, checkpoints, lambda changed: [card] * changed.ranks)
        return UpReport(False, arrangement.prefill, settings.decode, 0, advice)
    editors = sum(fit.editors(editor_tokens, worker.kv_tokens) for worker in arrangement.workers if worker.decodes)
    return UpReport(True, arrangement.prefill, settings.decode, editors)


def _format_of(checkpoint: Checkpoint) -> str:
    if checkpoint.is_gguf:
        return f"GGUF ({', '.join(sorted(set(checkpoint.stored_types().values())))})"
    if quantization := checkpoint.quantization:
        return f"safetensors ({quantization.name}, {quantization.usual.bits} bits)"
    return "safetensors"


def _lines(report: Report, settings: StackSettings) -> list[tuple[str, str]]:
    fit, own = report.fit, report.adapter
    device = f"{'a GPU' if report.on == 'gpu' else 'a host'} with {_readable(report.memory_bytes)}"
    each = f" on the fullest of {settings.ranks} ranks, each on {device}" if settings.ranks > 1 else ""
    editors = f"{report.editors:,} contexts of {report.editor_tokens:,} tokens"
    if not report.editors:
        editors = f"None; {in_words(report.advice)}"
    elif report.editors_by_default < report.editors:
        editors += f" with --kv-cache-tokens {fit.kv_tokens}, and {report.editors_by_default:,} by default"
    editor = _readable(report.editor_bytes)
    step = f"Up to {fit.step_tokens:,} tokens, {fit.sampled_rows:,} of them sampled, for {fit.sequences:,} sequences"
    return [
        ("Model", report.model),
        *([("Adapter", f"{own.source}, merged into {own.tensors:,} tensors of {own.base}")] if own else []),
        ("Supported", f"Yes: {report.family} in {report.format}, on the {fit.backend} back end"),
        ("Fill in the middle", report.fim or "None, so only the text before the cursor is used"),
        ("Context", f"{report.context:,} tokens"),
        ("Weights in memory", f"{_readable(fit.weight_bytes)}{each}"),
        ("KV for a token", _readable(fit.token_bytes)),
        *[("A saved state", f"{_readable(fit.state_bytes)}; with its states, an editor takes {editor}")]
        * bool(fit.state_bytes),
        ("Room for KV", f"{_readable(fit.kv_tokens * fit.token_bytes)} on {device}"),
        ("Editors that fit", editors),
        *[("A step", step)] * bool(fit.kv_tokens),
        ("foretype up", _up_in_words(report)),
    ]


def _up_in_words(report: Report) -> str:
    up = report.up
    workers = f"{up.decode} decode worker{'s' * (up.decode > 1)} and {up.prefill or 'no'} prefill worker"
    workers += "s" * (up.prefill > 1)
    if up.starts:
        return f"Starts {workers}, with room for {count_editors(up.editors)}"
    if up.advice == report.advice or report.on == "host":
        return "Has no room either"
    return f"Has no room for {workers}; {in_words(up.advice)}"


def _card_bytes(text: str) -> int:
    for name, mebibytes in _CARDS_MIB.items():
        if re.sub(r"\W|_", "", text).upper() == name.replace("-", ""):
            return mebibytes << 20
    profile = _MIG_PROFILE.fullmatch(text.strip())
    return _size("--gpu", profile[1] if profile else text, f", a MIG profile, or one of {', '.join(_CARDS_MIB)}")


def _size(flag: str, text: str, alternatives: str = "") -> int:
    with suppress(ValidationError):
        if text.strip().upper().endswith("B"):  # a bare number is more likely a card's name than a count of bytes
            return int(TypeAdapter(ByteSize).validate_python(text.strip()))
    raise StartupError(f"{flag} takes a size such as 24GiB{alternatives}; not {text!r}")


def _readable(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")
