"""The integer arithmetic at its limits, and on every instruction set."""

import os
import platform
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from numba import cfunc, types

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cpu import amx, formats
from foretype.kernels.cpu.machine_code import as_function, load_routines
from foretype.kernels.cpu.native import amx_tile
from foretype.kernels.cpu.packing import PackedWeights
from foretype.kernels.cpu.processor import this_processor
from foretype.kernels.cpu.records import address
from foretype.kernels.cpu.rounding import strips_of_codes
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.model.tensors import Quantized, as_float32
from foretype.protocol.errors import StartupError
from foretype.startup.settings import WorkerSettings
from support import checkpoints, gguf_files
from support.amx_model import AmxModel
from support.engines import make_backend
from support.families import EXPERTS

CAPACITY = Capacity(context=512, step_tokens=320, sequences=4, blocks=12)
ARITHMETICS = [("fast", "none"), ("fast", "int8"), ("fast", "int4"), ("exact", "none"), ("exact", "int8")]
INTEGER_FORMATS = [
    formats.INT11,
    formats.INT8_BY_16,
    formats.INT8,
    formats.INT4,
    *formats.CODES,
    *formats.CODES_BY_16[::3],
]
GGUF_KINDS = ["Q4_1", "Q5_0", "Q8_0"]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
WITHOUT_AVX2 = {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "+avx,+fma,+f16c"}


def logits_of(model, tokens=range(300), **arithmetic):
    return make_backend("cpu", model, CAPACITY, **arithmetic).forward([Span(tokens, 0, range(10), len(tokens))])


def in_every_arithmetic(model, quantized_models):
    from_floats = [logits_of(model, precision=precision, quantize=quantize) for precision, quantize in ARITHMETICS]
    return from_floats + [logits_of(each) for each in quantized_models]


@pytest.fixture(scope="module")
def quantized_experts(tmp_path_factory, byte_tokenizer):
    folder = tmp_path_factory.mktemp("quantized")
    sizes = EXPERTS | {"hidden_size": 96, "head_dim": 32, "moe_intermediate_size": 160, "norm_topk_prob": True}
    model = checkpoints.build_model("qwen3_moe", byte_tokenizer, **sizes)
    return {kind: gguf_files.save(folder / kind, model, byte_tokenizer, kind) for kind in GGUF_KINDS}


def routine(name):
    return load_routines(WorkerSettings().cache_dir, [name])[name]


def trial_products():
    return [amx.trial_product(routine(kind.name), kind, rows)[:2] for kind in INTEGER_FORMATS for rows in (2, 37)]


@pytest.mark.parametrize("rows", [1, 37], ids=["unpacked in the tile", "unpacked once"])
@pytest.mark.parametrize("row_bits", [8, 16])
@pytest.mark.parametrize(("bits", "group"), [(2, 16), (3, 16), (4, 32), (4, 128), (5, 32), (6, 16)])
def test_codes_become_weights_within_the_rounding_of_a_byte(bits, group, row_bits, rows):
    """A row with a single 1 reads one input's weights. Scales have both signs, and the last group is short."""
    random, kind, inputs = np.random.default_rng(0), formats.format_for_codes(bits, group, row_bits), 300
    scales, offsets = random.standard_normal((2, 32, -(-inputs // group)), np.float32)
    offsets[:16], scales[31], offsets[31] = -scales[:16] * 2 ** (bits - 1), 0, 0
    matrix = Quantized(random.integers(0, 2**bits, (32, inputs), np.uint8), scales, offsets, group, bits)
    strip, multiply = strips_of_codes(matrix, kind), as_function(routine(kind.name), 7)
    assert kind.code_bits == max(bits, 4) and strip.nbytes == kind.strip_bytes(inputs)

    weights, out = np.empty((32, inputs), np.float32), np.empty((rows, 32), np.float32)
    for index in range(inputs):
        x = np.zeros((kind.groups(inputs), rows, kind.row_stride), np.uint8)
        row = x[index // kind.group_inputs, -1]
        row[:4].view(np.float32)[0], row[4:8].view(np.int32)[0] = 1, -formats.UNSIGNED_ZERO
        row[8:].view(f"i{row_bits // 8}")[index % kind.group_inputs] = 1
        multiply(rows, address(x), x.strides[0], address(strip), kind.padded(inputs), address(out), 0)
        weights[:, index] = out[-1]
    largest = np.maximum(np.abs(offsets), np.abs(offsets + scales * (2**kind.code_bits - 1))).max(axis=1)
    errors = np.abs(weights - as_float32(matrix))
    assert (errors.max(axis=1) <= largest / 60).all() and (errors.mean(axis=1) <= largest / 250).all()


@pytest.mark.parametrize(("values", "wide"), [("Q5_0", "codes5_in_32"), ("Q8_0", "int8")])
def test_wider_values_leave_queries_and_keys_narrow(tmp_path, byte_tokenizer, values, wide):
    model = checkpoints.build_model("qwen2", byte_tokenizer, **gguf_files.BLOCK_SIZES)  # with biases
    path = gguf_files.save(tmp_path / "m.gguf", model, byte_tokenizer, lambda name: values if "_v." in name else "Q4_1")
    tensors = PackedWeights(Checkpoint(str(path)), tmp_path, Arithmetic()).tensors
    assert [tensors[name].format for name in ("0.qkv", "0.qkv.rest")] == ["codes4_in_32", wide]
    fast, exact = logits_of(path), logits_of(path, precision="exact")
    np.testing.assert_allclose(exact, checkpoints.oracle_logits(model, list(range(300))), atol=2e-3)
    assert np.median(np.std(fast - exact, axis=1) / np.std(exact, axis=1)) < 0.15


def test_the_last_layer_computes_no_query_that_nobody_reads(tiny):
    backend = make_backend("cpu", tiny, CAPACITY)
    attended = backend._plan._buffers["attended", backend._step["heads"][0] * backend._step["head_dim"][0], False, 1]
    backend.forward([Span(range(300), 0, range(10), 300)])
    from_last_layer = attended.array[:300].copy()
    assert np.array_equal(backend.forward([Span(range(300), 0, range(10), 2)]), logits_of(tiny)[-2:])
    assert (attended.array[:300] == from_last_layer).all(axis=1).nonzero()[0].tolist() == [298, 299]


def on_processor(variables, call, tmp_path):
    script = f"import numpy, test_integer_products as here; numpy.save({str(tmp_path / 'result')!r}, here.{call})"
    folders = [Path(__file__).parent, Path(__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)
    return np.load(tmp_path / "result.npy")


@pytest.mark.skipif(not this_processor().has("avx512bw"), reason="needs AVX-512")
def test_avx2_gives_the_same_bits_as_avx512(tiny, quantized_experts, tmp_path):
    models = str(tiny), [str(path) for path in quantized_experts.values()]
    assert np.array_equal(on_processor(AVX2, f"in_every_arithmetic{models}", tmp_path), in_every_arithmetic(*models))


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_quantized_weights_stay_near_their_exact_logits_however_they_are_batched(quantized_experts, kind):
    whole, exact = logits_of(quantized_experts[kind]), logits_of(quantized_experts[kind], precision="exact")
    assert np.median(np.std(whole - exact, axis=1) / np.std(exact, axis=1)) < 0.15  # as for --quantize int8
    backend = make_backend("cpu", quantized_experts[kind], CAPACITY)
    for start, end in pairwise([0, 1, 3, 6, 50, 300]):
        spans = [Span(range(7), 0, [11], 0), Span(range(start, end), start, range(10), end - start)]
        assert np.array_equal(backend.forward(spans), whole[start:end])


@pytest.mark.skipif(not this_processor().has("avx2"), reason="needs AVX2")
def test_the_portable_products_give_the_same_bits(tmp_path):
    assert np.array_equal(on_processor(WITHOUT_AVX2, "trial_products()", tmp_path), trial_products())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_the_products_compile_for_vnni_and_amx(tmp_path):
    features = "+avx2,+fma,+avx512f,+avx512bw,+avx512vnni,+amx-tile,+amx-int8"
    variables = os.environ | {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features}
    expected = {"values": "vpdpwssd", "int8": "vpdpbusd", "int11_amx": "tdpbssd", "int8_amx": "tdpbsud"}
    compiler = [sys.executable, "-m", "foretype.kernels.cpu.native.compiler"]
    subprocess.run([*compiler, tmp_path, *expected], env=variables, check=True)
    for name, instruction in expected.items():
        assert instruction in subprocess.check_output(["objdump", "-d", tmp_path / name], text=True)


@pytest.mark.parametrize("kind", [formats.INT11, formats.INT8, formats.CODES[-1]], ids=lambda kind: kind.name)
def test_amx_gives_the_same_bits_on_a_model_of_its_instructions(kind, monkeypatch):
    model = AmxModel()
    monkeypatch.setattr(amx_tile, "emit_instruction", model.emit_instruction)
    modelled = cfunc(types.int64(*[types.int64] * 7), error_model="numpy")(amx_tile.ROUTINES[f"{kind.name}_amx"])
    for size in [(16, 192), (17, 1), (37, 500), (96, 576)]:
        expected = amx.trial_product(routine(kind.name), kind, *size)
        assert np.array_equal(amx.trial_product(modelled.address, kind, *size), expected) and expected.any()
    assert not model.faults and not model.is_configured


@pytest.mark.skipif(not (this_processor().has("amx-int8") and amx._is_permitted()), reason="needs AMX")
def test_amx_passes_its_check():
    assert set(amx.amx_routines(WorkerSettings().cache_dir, ["int11", "int8"])) == {"int11", "int8"}


@pytest.mark.parametrize(("quantize", "tolerance"), [("none", 0.005), ("int8", 0.05), ("int4", 0.4)])
@pytest.mark.parametrize("pattern", ["constant", "one channel", "zero"])
def test_sums_do_not_overflow_when_rows_and_weights_point_the_same_way(
    tmp_path, byte_tokenizer, monkeypatch, pattern, quantize, tolerance
):
    """One channel becomes a constant when it is rotated. Keys, queries and values are then all parallel too."""
    monkeypatch.setattr("foretype.model.safetensors_arrays.find_damage", lambda *_: None)  # zeros would be refused
    model = checkpoints.build_model("llama", byte_tokenizer, hidden_size=384, intermediate_size=384)
    with torch.no_grad():
        for weight in model.parameters():
            weight[...] = 1 if weight.ndim == 1 else 0 if pattern == "zero" else 0.01
            if pattern == "one channel" and weight.ndim == 2:
                weight[:, torch.arange(384) % 64 != 0] = 0
    checkpoints.save(tmp_path, model, byte_tokenizer)
    expected = logits_of(tmp_path, precision="exact")
    np.testing.assert_allclose(logits_of(tmp_path, quantize=quantize), expected, rtol=tolerance, atol=1e-6)


def test_what_a_block_held_before_changes_nothing(tiny):
    backend, spans = make_backend("cpu", tiny, CAPACITY), [Span(range(45), 0, [0, 1], 45)]
    expected = backend.forward(spans).copy()
    backend.memory.buffer[:] = b"\xff" * len(backend.memory.buffer)  # every scale is NaN
    assert np.array_equal(backend.forward(spans), expected)


def test_a_head_too_large_for_int16_pages_is_refused(tmp_path, byte_tokenizer):
    checkpoints.save(tmp_path, checkpoints.build_model("qwen3", byte_tokenizer, head_dim=264), byte_tokenizer)
    with pytest.raises(StartupError, match="--precision exact"):
        logits_of(tmp_path)
    assert np.isfinite(logits_of(tmp_path, precision="exact")).all()
