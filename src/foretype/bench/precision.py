"""How far the CPU back end is from transformers in float32, beside how far transformers' own bfloat16 is."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from foretype.bench.results import Results
from foretype.bench.runner import progress_bar
from foretype.bench.scoring import score
from foretype.bench.workloads import Workloads
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.startup.settings import WorkerSettings
from foretype.text.prompt import text_prompt
from foretype.text.tokenizer import Tokenizer
from foretype.worker.loading import load_model

_ARITHMETICS = {
    each.name: each
    for each in (
        Arithmetic("fast"),
        Arithmetic("fast", "int8"),
        Arithmetic("fast", "int4"),
        Arithmetic("exact"),
        Arithmetic("exact", "int8"),
    )
}
_TOP_TOKENS = 5
_SOFTMAX_ROWS = 128  # at a time, so that a passage's logits are never copied whole
_UNSCORED_SHARES = {"short": 1 / 16, "long": 1 / 2}  # of a passage, whose first positions have too little context


class Size(NamedTuple):
    passages: int
    tokens: int


class _Passage(NamedTuple):
    context: str  # "short" or "long"
    tokens: list[int]
    scored: int  # of its last positions


class _Reading(NamedTuple):
    """What one arithmetic makes of a passage's scored positions."""

    tokens: NDArray[np.int64]  # [positions, 5]: the likeliest in float32
    logprobs: NDArray[np.float64]  # [positions, 5]: of those
    likeliest: NDArray[np.int64]  # [positions]


def measure(
    model: str,
    tokenizer: Tokenizer,
    workloads: Callable[[str], Workloads],
    names: Sequence[str],
    short: Size,
    long: Size,
) -> Results:
    if unknown := [name for name in names if name not in _ARITHMETICS]:
        raise StartupError(f"--arithmetic {unknown[0]} does not exist; choose from: {', '.join(_ARITHMETICS)}")
    spec = parse_model(model)
    checkpoint = Checkpoint(spec.source, spec.revision)
    if checkpoint.is_gguf or checkpoint.quantization or checkpoint.adapter:
        kind = "an adapter" if checkpoint.adapter else "GGUF or quantized"
        raise StartupError(f"{model} is {kind}, and this compares with transformers; use `bench perplexity`")
    sizes = {
        context: Size(size.passages, min(size.tokens, checkpoint.config.context))
        for context, size in (("short", short), ("long", long))
    }
    passages = [each for context in sizes for each in _passages(tokenizer, workloads, context, sizes[context])]

    # Ours load first, as they fetch the weights and say plainly what is wrong with a checkpoint.
    longest = max(size.tokens for size in sizes.values())
    scorers = {name: _our_scorer(model, _ARITHMETICS[name], longest) for name in names}
    nothing = [None] * len(passages)
    truths = _read_all("float32", _transformers_scorer(checkpoint, torch.float32), passages, nothing)
    readings = {"bfloat16": _read_all("bfloat16", _transformers_scorer(checkpoint, torch.bfloat16), passages, truths)}
    readings |= {name: _read_all(name, scorer, passages, truths) for name, scorer in scorers.items()}

    options: dict[str, Any] = {}
    figures: dict[str, Any] = {}
    for context, size in sizes.items():
        chosen = [number for number, passage in enumerate(passages) if passage.context == context]
        options[context] = size._asdict() | {"positions": sum(passages[number].scored for number in chosen)}
        errors = {name: _errors([(each[n], truths[n]) for n in chosen]) for name, each in readings.items()}
        for name, own in errors.items():
            figures[f"{context}/{name}"] = _with_ratios(own, errors["bfloat16"])
    return Results(workload="Precision", options=options, figures=figures)


def _passages(
    tokenizer: Tokenizer, workloads: Callable[[str], Workloads], context: str, size: Size
) -> Iterator[_Passage]:
    source = workloads(f"precision/{context}")
    for _ in range(size.passages):
        tokens = text_prompt(tokenizer, source.prompt(size.tokens), heal=False).tokens[: size.tokens]
        yield _Passage(context, tokens, len(tokens) - int(_UNSCORED_SHARES[context] * len(tokens)))


def _read_all(
    name: str, scorer: Callable[[_Passage, Any], _Reading], passages: list[_Passage], truths: Sequence[_Reading | None]
) -> list[_Reading]:
    with progress_bar() as progress:
        return [scorer(*pair) for pair in progress.track(list(zip(passages, truths, strict=True)), description=name)]


def _transformers_scorer(checkpoint: Checkpoint, dtype: torch.dtype) -> Callable[[_Passage, _Reading | None], _Reading]:
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype).eval()

    def read(passage: _Passage, truth: _Reading | None) -> _Reading:
        """Without a `truth`, it scores its own likeliest tokens."""
        with torch.inference_mode():
            logits = model(torch.tensor([passage.tokens]), logits_to_keep=passage.scored, use_cache=False).logits[0]
            tokens = torch.tensor(truth.tokens) if truth else logits.topk(_TOP_TOKENS).indices
            totals = torch.cat([rows.double().logsumexp(1, keepdim=True) for rows in logits.split(_SOFTMAX_ROWS)])
            logprobs = logits.gather(1, tokens).double() - totals
            return _Reading(tokens.numpy(), logprobs.numpy(), logits.argmax(1).numpy())

    return read


def _our_scorer(model: str, arithmetic: Arithmetic, context: int) -> Callable[[_Passage, _Reading], _Reading]:
    settings = WorkerSettings(
        model=model,
        adapter="",  # FORETYPE_ADAPTER is for another --model
        backend="cpu",
        precision=arithmetic.precision,
        quantize=arithmetic.quantize,
        kv_cache_tokens=context,
    )
    runner = load_model(settings, Role.DECODE).runner
    runner.rest()

    def read(passage: _Passage, truth: _Reading) -> _Reading:
        rows = score(runner, passage.tokens, truth.tokens.tolist())
        logprobs = np.array([[each.value for each in row] for row in rows])
        return _Reading(truth.tokens, logprobs, np.array([row[0].alternatives[0][0] for row in rows]))

    return read


def _errors(pairs: list[tuple[_Reading, _Reading]]) -> dict[str, float]:
    """Each pair is a reading and the truth."""
    errors = np.concatenate([np.abs(reading.logprobs - truth.logprobs) for reading, truth in pairs])
    differs = np.concatenate([reading.likeliest != truth.likeliest for reading, truth in pairs])
    return {"mean": float(errors.mean()), "p99": float(np.percentile(errors, 99)), "top_differs": float(differs.mean())}


def _with_ratios(errors: dict[str, float], bfloat16: dict[str, float]) -> dict[str, float | None]:
    """A ratio is None where bfloat16 made no error, as may happen to the likeliest token in a small sample."""
    figures: dict[str, float | None] = {name: round(value, 6) for name, value in errors.items()}
    for name, value in errors.items():
        figures[f"{name}_ratio"] = round(value / bfloat16[name], 4) if bfloat16[name] else None
    return figures
