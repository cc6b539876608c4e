"""What the conformance suite does not reach: each kernel's edges, and inputs that are hard for integers."""

import dataclasses
import math

import pytest
import torch

import bnb_core
import bnb_core.functional as F
from backends.conformance.test_products import four_bit, shifted
from bnb_core.backends import Backend, using
from bnb_core.backends.cpu import gemm
from bnb_core.backends.cpu.backend import CpuBackend
from bnb_core.formats import scale_search
from bnb_core.formats.optimizer_step import RULES, STATE_BLOCKSIZE
from bnb_core.formats.weight8 import Weight8
from bnb_core.ops.checks import BLOCK_SIZES, FLOATS
from bnb_core.ops.matmul4 import matmul4
from bnb_core.ops.matmul8 import matmul8
from bnb_core.plugins.cpu.table import CONSTANTS, ENUMS
from closeness import assert_near
from cpu_plugin import LEVELS, SELECTION, cpu_backend

pytestmark = pytest.mark.cpu_plugin


@pytest.fixture(params=LEVELS)
def backend(request):
    with using(cpu_backend(request.param), "cpu") as backend:
        yield backend


def test_the_table_agrees_with_the_formats():
    wanted = {
        "LARGEST_BLOCK": max(BLOCK_SIZES),
        "STATE_BLOCK": STATE_BLOCKSIZE,
        "CANDIDATES": scale_search.CANDIDATES,
        "HALF_BINS": scale_search.HALF_BINS,
    }
    assert wanted.items() <= CONSTANTS.items()
    assert set(ENUMS["RULE"]) == {rule.name for rule in RULES.values()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kernel", ["tiles", "few"])
@pytest.mark.parametrize("blocksize", [32, 64, 256])
def test_every_kernel_at_odd_sizes_and_addresses(backend, blocksize, kernel, dtype):
    sizes = (1, 1), (1, 32), (3, 64), (65, 160), (17, 192), (131, 576), (7, 1001), (129, 2112), (2, 33 * 1024)
    for nested, (n, k) in enumerate(sizes):
        weight, dense = four_bit("cpu", n, k, blocksize=blocksize, compress_statistics=nested % 2 == 1)
        scales = weight.scales._replace(absmax=shifted(weight.scales.absmax))
        weight = weight._replace(packed=shifted(weight.packed), scales=scales)
        for m, transposed in (1, False), (2, True), (5, False), (19, True), (67, False):
            matrix = dense if transposed else dense.T
            x, bias = shifted(torch.randn(m, len(matrix)).to(dtype)), shifted(torch.ones(matrix.shape[1], dtype=dtype))
            with using(backend.with_kernel(kernel), "cpu"):
                assert_near(matmul4(x, weight, bias, transposed), x.double() @ matrix + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("n", "k"), [(64, 128), (67, 77), (3, 2500)])
def test_torchs_gemm_takes_the_weight_by_strips(cpu_kernels, monkeypatch, n, k, dtype):
    monkeypatch.setattr(gemm, "_STRIP", 2000)
    (weight, dense), x, bias = four_bit("cpu", n, k), torch.randn(2, 9, k).to(dtype), torch.randn(n).to(dtype) / 4
    with using(cpu_kernels.with_kernel("gemm"), "cpu"), torch.autocast("cpu", torch.float16):
        assert_near(matmul4(x, weight), x.double() @ dense.T)
        assert_near(matmul4(x, weight, bias), x.double() @ dense.T + bias)
        assert matmul4(x[:0], weight, bias).shape == (0, 9, n)


@pytest.mark.parametrize(("features", "by_gemm"), [(set(), False), ({"amx"}, True)], ids=["plain", "amx"])
def test_only_many_bfloat16_tokens_on_amx_go_to_torch(cpu_kernels, features, by_gemm):
    model = bnb_core.quantize(torch.nn.Sequential(torch.nn.Linear(256, 64)), progress=False)
    with using(CpuBackend(dataclasses.replace(SELECTION, features=features), cpu_kernels.level), "cpu"):
        cases = (1000, torch.bfloat16), (1000, torch.float32), (8, torch.bfloat16)
        plans = [bnb_core.explain(model, rows=rows, dtype=dtype).routes["0"].plan for rows, dtype in cases]
    assert ["GEMM" in plan for plan in plans] == [by_gemm, False, False]


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("case", ["outliers", "tiny", "huge", "zero", "all-alike"])
def test_words_keep_the_digits_of_bfloat16(backend, case, m):
    weight, dense = four_bit("cpu", 96, 1024)
    x = torch.randn(m, 1024) * {"tiny": 1e-30, "huge": 1e30, "zero": 0}.get(case, 1)
    if case == "outliers":
        x[:, ::100] *= 1000
    if case == "all-alike":  # the largest sums that integers have to hold
        packed, state = F.quantize_nf4(torch.ones(96, 1024))
        weight, dense, x = state.weight(packed), torch.ones_like(dense), torch.ones_like(x)
    x = x.bfloat16()
    assert_near(matmul4(x, weight), x.double() @ dense.T)
    assert_near(matmul4(x, weight, int8=True), x.double() @ dense.T, 1.5e-2)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_massive_input_leaves_the_others_their_digits(backend, dtype, m):
    values = torch.randn(128, 576)
    values[:, 5:7] = 0  # so that the massive inputs do not hide the error
    packed, state = F.quantize_nf4(values)
    dense = F.dequantize_4bit(packed, state).double()
    for size in 10, 100, 300, 1000, 30_000:
        x = torch.randn(m, 576).to(dtype)
        x[-1, 5:7] = size
        assert_near(F.matmul_4bit(x, packed, state)[-1:], x[-1:].double() @ dense.T)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_infinite_input_gives_no_finite_output(backend, dtype, m):
    x = torch.randn(m, 256).to(dtype)
    x[0, 70] = math.inf
    y = matmul4(x, four_bit("cpu", 64, 256)[0])
    assert not y[0].isfinite().any()
    assert y[1:].isfinite().all()


@pytest.mark.parametrize("starts", [[3, 2], [-1, 2], [2, 9]], ids=str)
def test_starts_out_of_order_are_refused(backend, starts):
    with pytest.raises(ValueError, match="starts must ascend"):
        matmul4(torch.randn(5, 64), four_bit("cpu", 3, 8, 64)[0], None, False, torch.tensor(starts, dtype=torch.int32))


@pytest.mark.parametrize("m", [1, 70])
def test_int8_sums_beyond_32_bits(backend, m):
    k = 140_001
    weight = Weight8(torch.full((3, k), 127, dtype=torch.int8), torch.ones(3))
    assert_near(matmul8(torch.ones(m, k), weight, None, 0.0)[0], torch.full((m, 3), float(k)))


@pytest.mark.parametrize("book", ["signed", "unsigned", "shuffled", "linear", "repeats"])
def test_values_at_and_beside_every_boundary_of_a_codebook(backend, book):
    values = F.create_dynamic_map(signed=book != "unsigned")
    others = {
        "shuffled": values[torch.randperm(256)],
        "linear": F.create_linear_map(),
        "repeats": (values * 8).round() / 8,
    }
    values = others.get(book, values)
    middles = (values.sort().values[1:] + values.sort().values[:-1]) / 2
    x = torch.cat([middles, middles.nextafter(middles + 1), middles.nextafter(middles - 1), values, torch.ones(3)])
    x = torch.cat([x, -x]).repeat(5)
    found = F.quantize_blockwise(x, values, blocksize=4096)[0]
    with using(Backend(), "cpu"):
        assert torch.equal(found, F.quantize_blockwise(x, values, blocksize=4096)[0])


@pytest.mark.parametrize(
    ("values", "fits"),
    [
        pytest.param(F.create_dynamic_map(), True, id="signed"),
        pytest.param(F.create_dynamic_map(signed=False), True, id="unsigned"),
        pytest.param(F.create_dynamic_map().index_fill(0, torch.tensor(200), 0.24), False, id="one-entry-moved"),
        pytest.param(torch.full((256,), math.nan), False, id="nan"),
    ],
)
def test_only_the_dynamic_codebooks_take_the_steps_quick_way(backend, values, fits):
    prepared = torch.empty(CONSTANTS["PREPARED_CODEBOOK_BYTES"], dtype=torch.uint8)
    backend._kernels.run("prepare_codebook", codebook=values, uses=1, prepared=prepared)
    assert prepared[0] == fits


@pytest.mark.parametrize("signed", [True, False], ids=["signed", "unsigned"])
def test_a_step_finds_the_nearest_code_at_every_magnitude(backend, signed):
    def codes():
        param = torch.nn.Parameter(torch.zeros_like(grad))
        param.grad, optimizer = grad, bnb_core.optim.Adam8bit([param], betas=(0.0, 0.0))
        optimizer.step()
        return optimizer.state[param]["state1" if signed else "state2"].int()

    grad = torch.logspace(-9 if signed else -4.5, 0, 256 * 256).view(256, 256) * torch.randn(256, 256).sign()
    grad[:, 0] = 1
    found = codes()
    with using(Backend(), "cpu"):
        expected = codes()
    assert len(expected.unique()) > 250
    assert (found - expected).abs().max() <= 1
    assert (found != expected).sum() <= 4


def test_explain_names_the_level_and_the_kernel(backend):
    layer = bnb_core.quantize(torch.nn.Sequential(torch.nn.Linear(256, 64)), progress=False)
    routes = [bnb_core.explain(layer, rows=rows).routes["0"] for rows in (1, 40)]
    assert routes == [("cpu", "cpu", f"matmul4_{backend.level}", f"{kernel} of floats") for kernel in ("rows", "tiles")]
