"""How good the suggestions are, and how close the arithmetic is to float32."""

import random
from collections import Counter
from dataclasses import replace
from typing import Any

import measure_fit
from figures.servers import FORETYPE, Setup
from figures.tables import Figures, percent
from foretype.bench import comparison, perplexity
from foretype.bench import precision as precision_study
from foretype.bench.results import Estimate
from foretype.bench.targets import Target
from foretype.cli.bench_settings import EditSettings, StudySettings

_SETTINGS: dict[str, dict[str, Any]] = {
    "The model alone": {"workspace": False},
    "`min_confidence` 0.3": {"workspace": False, "min_confidence": 0.3},
    "That and the workspace": {"workspace": True, "min_confidence": 0.3},
}
# By their names in the study of precision: what a user gives, and the name in the study of perplexity.
_ARITHMETICS = {
    "exact": ("`--precision exact`", "exact"),
    "fast": ("The default", "none"),
    "fast-int8": ("`--quantize int8`", "int8"),
    "fast-int4": ("`--quantize int4`", "int4"),
    "bfloat16": ("transformers in bfloat16", ""),
}


def suggestions(setup: Setup) -> Figures:
    rows = []
    for recording in (setup.recording, setup.held_out_recording):
        settings = EditSettings(model=setup.model, recording=recording, plugin="stream")
        plan = settings.editing().waiting(setup.scaled(8), setup.scaled(300))
        with setup.foretype() as server:
            target = Target(FORETYPE, f"grpc://{server.grpc_address}")
            targets = [replace(target, name=name, extra=extra) for name, extra in _SETTINGS.items()]
            for series in comparison.compare(targets, plan, slo_s=0):
                shares = [series.usefulness.get(name) for name in ("shown", "right", "saved")]
                cells = [percent(share.value if share else None) for share in shares]
                name = recording.name.partition(".")[0]
                rows.append([f"`{name}`", series.target, *cells, _interval(series.against_first.get("saved"))])
    header = ["Recording", "Settings", "Shown", "Right", "Saved", "Saved, as a ratio to the model alone"]
    return Figures({"suggestions": [header, *rows]})


def damage(setup: Setup) -> Figures:
    files = measure_fit.files_by_language(setup.sources)
    rows = []
    for model in measure_fit.MODELS:
        verdicts: Counter[str] = Counter()
        for language, paths in files.items():
            for number, (_, case) in enumerate(measure_fit.cases(paths, setup.scaled(400), "0" + language)):
                shown = measure_fit.suggest(case, model, language, random.Random(number))
                verdicts[measure_fit.judge(case, model, shown)] += 1
        shares = [percent(share, 2) for share in measure_fit.shares(verdicts)]
        rows.append([model.capitalize(), f"{verdicts.total():,}", *shares])
    return Figures({"damage": [["The scripted model", "Cases", "Damage", "Withheld"], *rows]})


def precision(setup: Setup) -> Figures:
    settings = StudySettings(model=setup.model)
    common = setup.model, settings.tokenizer, settings.workloads
    sizes = precision_study.Size(setup.scaled(8), 256), precision_study.Size(1, setup.scaled(4096))
    ours = [name for name in _ARITHMETICS if name != "bfloat16"]
    errors = precision_study.measure(*common, ours, *sizes).figures
    perplexities = perplexity.measure(*common, setup.scaled(24)).figures
    rows = []
    for name, (label, perplexity_name) in _ARITHMETICS.items():
        short, long = errors[f"short/{name}"], errors[f"long/{name}"]
        cells = [f"{short['mean']:.3f}", f"{long['mean']:.3f}", percent(short["top_differs"], 1)]
        rows.append([label, *cells, f"{perplexities[perplexity_name]:.3f}" if perplexity_name else "not run"])
    header = ["Arithmetic", "Mean error, short", "Mean error, long", "The likeliest token differs, short", "Perplexity"]
    return Figures({"precision": [header, *rows]})


def _interval(ratio: Estimate | None) -> str:
    return f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})" if ratio else ""
