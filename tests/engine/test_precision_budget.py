"""On default settings, the CPU back end is at least twice as close to float32 as transformers' bfloat16 is."""

import pytest

from foretype.bench.precision import Size, measure
from foretype.cli.bench_settings import StudySettings
from foretype.model.arithmetic import Arithmetic
from support import checkpoints


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", checkpoints.SMOL])
def test_the_default_arithmetic_is_within_the_budget(model):
    settings, default = StudySettings(model=model), Arithmetic().name
    figures = measure(model, settings.tokenizer, settings.workloads, [default], Size(2, 256), Size(1, 1024)).figures
    for context in ("short", "long"):
        ours = figures[f"{context}/{default}"]
        assert ours["mean_ratio"] <= 0.5 and ours["p99_ratio"] <= 0.5, figures
    # The likeliest token differs at only a few positions in a hundred, so both contexts are counted together.
    differs = {
        name: figures[f"short/{name}"]["top_differs"] + figures[f"long/{name}"]["top_differs"]
        for name in (default, "bfloat16")
    }
    assert differs[default] <= 0.5 * differs["bfloat16"], figures
