"""A programmer's edits through every service, with the plans and the measures of `foretype bench`.

Without `--model` the weights are random. Prompts, cache hits, hand-offs and the cost of each step are then those of
real use, and the answers are not: nearly all run to their limit, and neither drafts nor type-through save anything.
Token counts are those of a tokenizer learned from Python, which cuts other languages finer than a real one.
"""

import asyncio
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from foretype.bench.corpus import read_corpus
from foretype.bench.editing import Editing
from foretype.bench.plugins import PLUGINS, Layout, Plugin
from foretype.bench.recordings import Session, read_recording
from foretype.bench.results import Point, summarize
from foretype.bench.runner import TIMEOUT_S, run_plan
from foretype.bench.targets import Target
from foretype.bench.workloads import SUGGESTION_TOKENS, Plan, Workloads
from foretype.model.checkpoint import Checkpoint
from foretype.text.tokenizer import Tokenizer
from gpu_check.cluster import API_KEY, Cluster
from gpu_check.load import timed_cluster
from gpu_check.machine import check_machine
from gpu_check.model import generated_model
from gpu_check.report import Report
from gpu_check.sizes import FULL, choose_size

_IN_TIME_S, _IN_TIME_SHARE = 0.2, 0.95  # as `foretype bench editors` has them
_PLUGINS = PLUGINS | {"tiny": Plugin(16, 4, by_lines=False)}
_SMALL_FIELDS = {"max_tokens": 2}


class Run(NamedTuple):
    plugin: str
    editors: int
    edits: int = 0  # of each editor, which waits for every answer
    seconds: float = 0  # or else this long, at a person's pace


_FULL_RUNS = [
    Run("lines", 8, edits=60),
    Run("llama.vim", 1, edits=40),
    Run("llama.vim", 32, edits=30),
    Run("llama.vim", 64, seconds=20),
    Run("llama.vim", 256, seconds=20),
]
_SMALL_RUNS = [Run("tiny", 2, edits=2), Run("tiny", 1, seconds=0.1)]


def through_the_pipeline(report: Report) -> None:
    check_machine(report)
    path, real_model = (Path(each) if each else None for each in (report.inputs.recording, report.inputs.model))
    size = FULL if real_model and not report.small else choose_size(report)  # a real model's workers size themselves
    recording = read_recording(path) if path else None
    if isinstance(recording, Session):
        raise ValueError(f"{path} has work in several files; give a recording of one")
    report.note("edits", f"recorded, from {path.name}" if path else "made up from Python's library; give --recording")
    caveat = f"random, so without drafts or type-through, and nearly every answer runs to {SUGGESTION_TOKENS} tokens"
    report.note("weights", f"{real_model}, with drafts" if real_model else caveat)

    model = real_model or generated_model(report.scratch, size)
    tokenizer, texts = Tokenizer(Checkpoint(str(model))), read_corpus(None, "*")
    with timed_cluster(report, size, {}, real_model, disaggregation="auto") as cluster:
        cluster.check_back_ends(report)
        for number, run in enumerate(_SMALL_RUNS if report.small else _FULL_RUNS):
            workloads = Workloads(texts, tokenizer, str(number), Layout.SUFFIX)
            editing = Editing(workloads, _PLUGINS[run.plugin], recording, str(number))
            if run.edits:
                plan, pace = editing.waiting(run.editors, run.edits), "waiting for each answer"
            else:
                # They never hang up, so that late answers are timed too.
                plan, pace = editing.paced(run.editors, run.seconds, TIMEOUT_S), "at a person's pace"
            point = _measure(report, cluster, f"{run.editors} x {run.plugin}, {pace}", plan)
            if run.seconds and point.in_time_share < _IN_TIME_SHARE:
                break  # more editors would only be later
        counters = cluster.decode_counters()
        text = f"{counters['handoffs']} hand-offs succeeded and {counters['handoffs_failed']} failed"
        report.note("decode worker", text, counters=counters)


def _measure(report: Report, cluster: Cluster, name: str, plan: Plan) -> Point:
    # With a salt of its own, a run finds nothing cached by the one before, which may have had the same stretch.
    fields: dict[str, Any] = {"cache_salt": name} | (_SMALL_FIELDS if report.small else {})
    target = Target("foretype", f"grpc://{cluster.address}", API_KEY, extra=fields)
    point = summarize(asyncio.run(run_plan(target, plan)), _IN_TIME_S)
    text = (
        f"{point.requests_per_s:g} answers/s; first text after {point.first_p50_ms} ms, all after {point.total_p50_ms} "
        f"(p95 {point.total_p95_ms}); {point.in_time_share:.0%} within {1e3 * _IN_TIME_S:g} ms; "
        f"{point.computed_tokens} of {point.prompt_tokens} prompt tokens computed"
    )
    report.note(name, text, **msgspec.structs.asdict(point))
    text = f"{point.answered} answered, {point.refused} refused, {point.failed} failed {point.first_failure or ''}"
    report.check(f"{name}: answers", point.answered > 0 and not point.failed, text.strip())
    return point
