"""The kernels as the runner launches them at real models' shapes, compiled for four architectures without a card.

support/compile_kernels.py prints each kernel's registers and shared memory. Only 16-bit types are held to these limits:
`--dtype float32` is for checks, and some of its kernels may spill.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import foretype
from support.devices import TRITON

pytestmark = [*TRITON, pytest.mark.timeout(900)]

CARDS = ("A100", "A10G", "L4", "H100")


@pytest.fixture(scope="module")
def compiled(request):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["TRITON_CACHE_DIR"] = str(request.config.cache.mkdir("triton"))

    def compile_for(cards):
        command = [sys.executable, "-m", "support.compile_kernels", *cards]
        return subprocess.check_output(command, env=variables, cwd=Path(__file__).parents[1]).splitlines()

    with ThreadPoolExecutor() as pool:
        outputs = pool.map(compile_for, (CARDS[:2], CARDS[2:]))
    return [SimpleNamespace(**json.loads(line)) for lines in outputs for line in lines]


def named(compiled, *kernels):
    found = [each for each in compiled if each.kernel in kernels]
    assert {(each.card, each.kernel) for each in found} == {(card, kernel) for card in CARDS for kernel in kernels}
    return found


def test_every_kernel_is_compiled(compiled):
    sources = "".join(path.read_text() for path in (Path(foretype.__file__).parent / "kernels/cuda").glob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    launched = {name for name in defined if re.search(rf"\b{name}\[", sources)}  # the others are called by kernels
    assert {each.kernel for each in compiled} == launched


def test_every_kernel_fits_its_card_and_none_spills(compiled):
    assert [each for each in compiled if each.spilled_bytes or not each.blocks_on_sm] == []


def test_attention_and_products_use_the_matrix_units_and_load_ahead(compiled):
    for each in named(compiled, "_attend", "_product"):
        assert each.products and each.loads_ahead, each


def test_attention_has_the_blocks_on_a_multiprocessor_that_its_splits_count_on(compiled):
    for each in named(compiled, "_attend"):
        assert each.blocks_on_sm >= each.planned_blocks_on_sm and each.blocks_on_sm * each.warps >= 8, each


def test_the_wide_tile_uses_hoppers_own_matrix_instructions(compiled):
    wide = [each for each in named(compiled, "_attend") if each.card == "H100" and each.constants["ROWS"] > 32]
    assert wide and all(product.startswith("wgmma") for each in wide for product in each.products)


def test_products_keep_a_multiprocessor_busy_and_multiply_in_fp8_where_the_card_can(compiled):
    products = named(compiled, "_product")
    for each in products:
        assert each.blocks_on_sm * each.warps >= 8 and each.constants["WHOLE"], each
        assert any(".e4m3.e4m3" in product for product in each.products) == each.rows_in_fp8, each
    assert {each.card for each in products if each.rows_in_fp8} == {"L4", "H100"}


def test_the_sampler_reads_logits_16_bytes_at_a_time_on_many_blocks(compiled):
    assert all(each.vector_loads for each in named(compiled, "summarize", "_sample"))
    assert all(each.blocks_on_sm >= 4 for each in named(compiled, "summarize"))
