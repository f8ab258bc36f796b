"""What each arithmetic costs in perplexity."""

import math
from collections.abc import Callable

from foretype.bench.results import Results
from foretype.bench.runner import progress_bar
from foretype.bench.scoring import score
from foretype.bench.workloads import Workloads
from foretype.model.arithmetic import Arithmetic
from foretype.protocol.names import Role
from foretype.runner.sizing import choose_backend
from foretype.startup.settings import WorkerSettings
from foretype.text.prompt import text_prompt
from foretype.text.tokenizer import Tokenizer
from foretype.worker.loading import load_model

# By their keys in the results. "none" is the default, which every change is measured from.
_ON_EVERY_BACK_END = {"none": Arithmetic(), "int8": Arithmetic(quantize="int8")}
_ON_CPUS = {"exact": Arithmetic("exact"), **_ON_EVERY_BACK_END, "int4": Arithmetic(quantize="int4")}
_CHANGES = {"exact": "exact_change", "int8": "change", "int4": "int4_change"}


def measure(model: str, tokenizer: Tokenizer, workloads: Callable[[str], Workloads], passages: int) -> Results:
    source = workloads("perplexity")
    texts = [text_prompt(tokenizer, source.prompt(512), heal=False).tokens for _ in range(passages)]
    backend, _ = choose_backend(WorkerSettings(quantize="none"))
    figures: dict[str, float] = {}
    for name, (precision, quantize) in (_ON_CPUS if backend == "cpu" else _ON_EVERY_BACK_END).items():
        settings = WorkerSettings(model=model, adapter="", precision=precision, quantize=quantize, kv_cache_tokens=1024)
        runner = load_model(settings, Role.DECODE).runner
        logs: list[float] = []
        with progress_bar() as progress:
            for tokens in progress.track(texts, description=name):
                logs += [row[0].value for row in score(runner, tokens[:-1], [[token] for token in tokens[1:]])]
        figures[name] = math.exp(-sum(logs) / len(logs))
    figures |= {key: figures[name] / figures["none"] - 1 for name, key in _CHANGES.items() if name in figures}
    rounded = {name: round(value, 4) for name, value in figures.items()}
    return Results(workload="Perplexity", options={"tokens": len(logs)}, figures=rounded)
