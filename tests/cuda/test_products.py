"""Packed matrices, their products, FP8 and the routing of experts, each against plain numpy or torch."""

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from foretype.kernels import fp8
from foretype.kernels.card import Card, card_of
from foretype.kernels.packed import pack
from foretype.model.config import Experts
from foretype.model.tensors import as_float32
from support.devices import DEVICE, DTYPES, TRITON
from support.quantizing import KINDS, quantize

pytestmark = TRITON

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
NEEDS_FP8 = pytest.mark.skipif(DEVICE != "cpu" and not fp8.has_fp8(torch.device(DEVICE)), reason="the card has no FP8")
CARD = card_of(torch.device(DEVICE))


def make_matrix(kind, outputs, inputs, dtype):
    """Packed, and in float32."""
    matrix = quantize(np.random.default_rng(0).normal(size=(outputs, inputs)) / inputs**0.5, **KINDS[kind])
    return pack(matrix, torch.device(DEVICE), dtype), torch.from_numpy(as_float32(matrix))


def random_rows(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def assert_close(got, expected, dtype):
    assert (got.float().cpu() - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize("kind", KINDS)
def test_packing_keeps_weights_of_any_magnitude(kind):
    magnitudes = np.float32(10) ** np.arange(-9, 9, dtype=np.float32)[:, None]
    matrix = quantize(np.random.default_rng(0).normal(size=(18, 301)) * magnitudes, **KINDS[kind])
    for dtype, tolerance in ((torch.float32, 2e-6), (torch.bfloat16, 4e-3)):
        rows = pack(matrix, torch.device(DEVICE), dtype).rows(slice(None)).cpu().numpy()
        assert (np.abs(rows - as_float32(matrix)) / magnitudes).max() < tolerance


@pytest.mark.parametrize(
    ("kind", "bits"),
    [("4 bits", 4.5), ("4 bits with offsets", 4.25), ("6 bits", 9), ("8 bits by row", 8), ("fp8 in blocks", 8.25)],
)
def test_bits_for_each_weight(kind, bits):
    packed, _ = make_matrix(kind, 4, 2048, torch.bfloat16)
    assert 8 * packed.nbytes / (4 * 2048) == bits + 32 / 2048


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "card"),
    [(3, 70, 301, Card(80, 1)), (3, 64, 384, Card(80, 32)), (70, 70, 301, Card(89, 3)), (20, 128, 192, Card(90, 1))],
    ids=["few rows", "few rows, split, in whole tiles", "many rows, split", "many rows on Hopper, in whole tiles"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_products_in_each_tile(kind, rows, outputs, inputs, card, dtype):
    from foretype.kernels.cuda import products

    packed, exact = make_matrix(kind, outputs, inputs, dtype)
    x, bias = random_rows(rows, inputs, dtype=dtype), random_rows(outputs, dtype=dtype)
    product = products.linear(x.to(DEVICE), packed, bias.to(DEVICE), card)
    assert_close(product, x.float() @ exact.T + bias.float(), dtype)
    if DEVICE != "cpu":  # only a card could add in another order
        assert torch.equal(products.linear(x.to(DEVICE), packed, bias.to(DEVICE), card), product)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("count", "inputs"), [(37, 301), (32, 512)])
@pytest.mark.parametrize("kind", KINDS)
def test_widened_weights_are_those_of_the_reference(kind, count, inputs, dtype):
    from foretype.kernels.cuda.widening import widen

    magnitudes = np.logspace(-6, 4, 16 + count)[:, None]  # from float16's subnormals nearly to its largest
    weights = np.random.default_rng(0).normal(size=(16 + count, inputs)) * magnitudes
    packed = pack(quantize(weights, **KINDS[kind]), torch.device(DEVICE), dtype)
    wide = torch.zeros(count + 1, inputs, dtype=dtype, device=DEVICE)
    widen(packed, 16, wide[:-1])
    assert not wide[-1].any()
    expected = packed.rows(slice(16, None)).to(dtype)
    if dtype == torch.float32:  # only these scales have so many bits that a fused multiply-add rounds differently
        assert ((wide[:-1] - expected).abs().amax(1) <= 1e-6 * expected.abs().amax(1)).all()
    else:
        assert torch.equal(wide[:-1], expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_matrix_is_widened_in_even_slices_within_the_limit(has_bias, dtype, monkeypatch):
    from foretype.kernels.cuda import widening

    widen, slices = widening.widen, []
    monkeypatch.setattr(widening, "widen", lambda *given: (slices.append(len(given[-1])), widen(*given)))
    packed, exact = make_matrix("4 bits with offsets", 500, 150, dtype)
    x, bias = random_rows(9, 150, dtype=dtype), random_rows(500, dtype=dtype)
    most_bytes = 400 * 150 * dtype.itemsize
    product = widening.linear(x.to(DEVICE), packed, bias.to(DEVICE) if has_bias else None, most_bytes)
    assert_close(product, x.float() @ exact.T + has_bias * bias.float(), dtype)
    assert slices == [256, 244]


@pytest.mark.parametrize(
    ("architecture", "rows", "kind", "changes", "expected"),
    [
        (80, 199, "4 bits", {}, "kernel"),
        (80, 200, "4 bits", {}, "widened"),
        (89, 512, "4 bits", {}, "kernel"),
        (89, 1024, "6 bits", {}, "widened"),
        (120, 2048, "4 bits", {}, "widened"),
        (86, 2048, "fp8 by row", {}, "widened"),
        (90, 64, "fp8 by row", {}, "kernel"),
        (90, 65, "fp8 by row", {"torch": "2.11.0+cu130"}, "torch's FP8"),
        (89, 65, "fp8 by row", {"torch": "2.12.0+cu130"}, "torch's FP8"),
        (89, 2048, "fp8 by row", {"torch": "2.11.0+cu130"}, "kernel"),
        (90, 2048, "fp8 by row", {"dtype": torch.float16}, "kernel"),
        (90, 2048, "fp8 by row", {"outputs": 24}, "kernel"),
        (90, 2048, "fp8 in blocks", {}, "kernel"),
    ],
)
def test_which_products_go_to_torch(architecture, rows, kind, changes, expected, monkeypatch):
    from foretype.kernels.cuda import products

    monkeypatch.setattr(products, "tiled_linear", lambda *_: "kernel")
    monkeypatch.setattr(products.widening, "linear", lambda *_: "widened")
    monkeypatch.setattr(products.fp8, "linear", lambda *_: "torch's FP8")
    monkeypatch.setattr(torch, "__version__", TorchVersion(changes.get("torch", "2.12.0")))
    dtype = changes.get("dtype", torch.bfloat16)
    packed, _ = make_matrix(kind, changes.get("outputs", 32), 128, dtype)
    in_fp8 = packed.is_fp8 and architecture >= 89
    assert products.linear(torch.empty(rows, 128, dtype=dtype), packed, None, Card(architecture, 4), in_fp8) == expected


@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.13", reason="this torch has no row scales on a CPU")
@pytest.mark.parametrize("has_bias", [False, True])
def test_torch_multiplies_fp8_with_both_kinds_of_scale(has_bias):
    from foretype.kernels.cuda import fp8 as device_fp8

    weights = np.random.default_rng(0).normal(size=(48, 2064)) * np.linspace(0.01, 0.04, 48)[:, None]
    packed = pack(quantize(weights, **KINDS["fp8 by row"]), torch.device(DEVICE), torch.bfloat16)
    if DEVICE != "cpu" and not device_fp8.torch_multiplies(packed, torch.bfloat16, CARD):
        pytest.skip("torch's FP8 product is not used on this card")
    x = (random_rows(7, 2064) * torch.linspace(0.5, 2, 7)[:, None]).to(DEVICE, torch.bfloat16)
    x[0, -1] = 40  # its peak is in the second chunk that the kernel reads
    bias = random_rows(48, dtype=torch.bfloat16).to(DEVICE)
    assert torch.equal(device_fp8.encode_rows(x)[1].cpu(), fp8.encode(x.cpu())[1])
    expected = fp8.decode(*device_fp8.encode_rows(x)) @ packed.rows(slice(None)).T + has_bias * bias
    assert_close(device_fp8.linear(x, packed, bias if has_bias else None), expected.cpu(), torch.bfloat16)


def test_the_fp8_product_has_the_layouts_that_torch_demands_on_a_card(monkeypatch):
    from foretype.kernels.cuda import fp8 as device_fp8

    scaled_mm = torch._scaled_mm

    def on_meta_tensors(*tensors, **options):
        """These get torch's checks for CUDA, which are stricter than those for a CPU."""
        return scaled_mm(*(each.to("meta") for each in tensors), **options)

    monkeypatch.setattr(torch, "_scaled_mm", on_meta_tensors)
    packed, _ = make_matrix("fp8 by row", 48, 32, torch.bfloat16)
    x, bias = (random_rows(*shape, dtype=torch.bfloat16).to(DEVICE) for shape in ((3, 32), (48,)))
    product = device_fp8.linear(x, packed, bias)
    assert (product.shape, product.dtype) == ((3, 48), torch.bfloat16)


@NEEDS_FP8
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("kind", ["fp8 by row", "fp8 in blocks"])
def test_fp8_products_scale_each_row_by_itself(kind, rows):
    from foretype.kernels.cuda import fp8 as device_fp8
    from foretype.kernels.cuda import products

    packed, exact = make_matrix(kind, 70, 301, torch.float16)
    magnitudes = torch.logspace(-2, 3, rows)[:, None]
    x = (random_rows(rows, 301) * magnitudes).half().to(DEVICE)
    product = products.linear(x, packed, None, CARD._replace(multiprocessors=3), in_fp8=True).float().cpu() / magnitudes
    rounded = fp8.decode(*device_fp8.encode_rows(x)).cpu()
    assert_close(product, rounded @ exact.T / magnitudes, torch.float16)
    assert 0.01 < (product - x.float().cpu() @ exact.T / magnitudes).std(dim=1).max() < 0.05


def test_e4m3_is_rounded_as_torch_rounds_it():
    from foretype.kernels.cuda.fp8 import encode_rows

    numbers = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    sizes = torch.cat([numbers, ties, ties * 1.001, ties * 0.999])
    x = torch.stack([sizes, -sizes, torch.zeros_like(sizes)])  # the largest is 448, so the scale is 1
    codes, scales = encode_rows(x.to(DEVICE))
    assert scales[:2].tolist() == [1, 1] and scales[2] > 0
    assert torch.equal(codes.cpu(), x.to(torch.float8_e4m3fn).view(torch.uint8))


def test_every_e4m3_number_is_decoded_with_integers():
    from foretype.kernels.cuda import products

    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()[None]
    packed = pack(quantize(numbers.numpy(), **KINDS["fp8 by row"]), torch.device(DEVICE), torch.float32)
    assert torch.equal(products.tiled_linear(torch.eye(256, device=DEVICE), packed, None, CARD).cpu(), numbers.T)


def route(logits, experts, padding=0):
    from foretype.kernels.cuda.experts import route

    tables = torch.tensor([0] * (len(logits) - padding) + [-1] * padding, dtype=torch.int32, device=DEVICE)
    return route(logits.to(DEVICE), tables, experts)


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize(("tokens", "count", "active"), [(2, 128, 8), (9, 6, 6), (135, 11, 8)])
def test_every_pair_is_in_one_tile_of_its_expert(tokens, count, active, normalized):
    logits = random_rows(tokens, count).mul(2).round()  # with many ties
    routing = route(logits, Experts(count, active, 1, normalized, frozenset()), padding=1)
    chosen = logits[:-1].argsort(dim=1, descending=True, stable=True)[:, :active]
    assert routing.chosen.tolist() == [*chosen.tolist(), [-1] * active]
    weights = logits[:-1].softmax(1).gather(1, chosen)
    torch.testing.assert_close(routing.weights[:-1].cpu(), weights / weights.sum(1, True) if normalized else weights)

    pairs, tiles = routing.groups.pairs.tolist(), routing.groups.tiles.tolist()
    assert all(end - first <= routing.groups.tile_rows for _, first, end in tiles)
    tiled = [(pair, expert) for expert, first, end in tiles for pair in pairs[first:end]]
    assert sorted(tiled) == list(enumerate(chosen.flatten().tolist()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_that_overflowed_choose_experts_that_exist():
    logits = torch.tensor([[torch.nan] * 5, [torch.inf] * 5, [-torch.inf] * 5, [torch.nan, 1, -torch.inf, 2, 0]])
    routing = route(logits, Experts(5, 3, 1, True, frozenset()))
    assert routing.chosen.tolist() == [[0, 1, 2]] * 3 + [[3, 1, 4]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [5, 72])
@pytest.mark.parametrize("kind", ["floats", "4 bits with offsets", pytest.param("fp8 in blocks", marks=NEEDS_FP8)])
def test_each_row_is_multiplied_by_its_own_experts(kind, tokens, dtype):
    from foretype.kernels.cuda import experts, products
    from foretype.kernels.cuda import fp8 as device_fp8

    stacked, exact = make_matrix("6 bits" if kind == "floats" else kind, 5 * 70, 150, dtype)
    stacked, in_fp8 = exact.to(DEVICE, dtype) if kind == "floats" else stacked, "fp8" in kind
    x, logits = random_rows(tokens, 150, dtype=dtype), random_rows(tokens, 5)
    logits[:, 3] += 9  # every row wants one expert, and none wants another
    logits[:, 1] -= 9
    x[-2:] = logits[-2:] = torch.nan
    routing = route(logits, Experts(5, 2, 70, False, frozenset()), padding=2)
    mixed = experts.combine(products.grouped_linear(x.to(DEVICE), stacked, routing.groups, CARD, in_fp8), routing)

    rows = fp8.decode(*device_fp8.encode_rows(x[:-2].to(DEVICE))).cpu() if in_fp8 else x[:-2].float()
    weights, chosen = logits[:-2].softmax(1).topk(2)
    expected = torch.einsum("ta,taoi,ti->to", weights, exact.view(5, 70, 150)[chosen], rows)
    assert_close(mixed[:-2], expected, torch.float16 if in_fp8 and dtype == torch.float32 else dtype)
    assert not mixed[-2:].any()
