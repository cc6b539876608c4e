"""What every family hands to the driver. The driver is a mock, so this needs no GPU."""

import logging
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from backends.cuda.every_kernel import int8_weight
from backends.cuda.products import product
from bnb_core.backends import using
from bnb_core.backends.cuda.matmul4.plan import Problem, candidates
from bnb_core.backends.cuda.runtime import launcher
from bnb_core.formats.four_bit_types import FOUR_BIT_TYPES
from bnb_core.formats.scales import NAN_CODE
from bnb_core.formats.weight4 import Form4
from bnb_core.ops.matmul4 import matmul4
from bnb_core.plugins.cuda.table.matmul4 import TILINGS
from plugins.mock_driver import Map

NF4 = struct.pack("16f", *FOUR_BIT_TYPES["nf4"].values)
NO_BIAS = {"values": 0, "is_f32": False, "is_f16": False}


def on_cpu(*args, **options):
    return product(*args, **options, device="cpu")


def at(tensor):
    return 0 if tensor is None else tensor.data_ptr()


def fields_of(scales):
    return {
        "absmax": at(scales.absmax),
        "codes": at(scales.codes),
        "codebook": at(scales.book),
        "offset_pointer": at(scales.offset),
        "block_shift": math.log2(scales.blocksize),
        "group_shift": 0 if scales.codes is None else 8,
    }


def has(launch, **arguments):
    assert {name: launch.arguments[name] for name in arguments} == arguments


def dealt(deal, parts):
    assert deal["extra"] < parts
    return deal["each"] * parts + deal["extra"]


def test_quantizers(mocked, mock_driver):
    backend, x, codebook = mocked(), torch.zeros(40001, dtype=torch.float16), torch.zeros(256)
    weight = backend.quantize_4bit(x, Form4("fp4", 128))
    codes, absmax = backend.quantize_8bit(x, codebook, 4096)
    nested = backend.quantize_scales(absmax, codebook, 256)
    four, eight, scales = mock_driver.launches
    assert [(each.kernel, each.geometry) for each in mock_driver.launches] == [
        ("quantize_4bit_f16", (3, 1, 1, 512, 1, 1, 0)),
        ("quantize_8bit_f16", (3, 1, 1, 512, 1, 1, 0)),
        ("quantize_scales", (1, 1, 1, 512, 1, 1, 0)),
    ]
    has(
        four,
        x=at(x),
        packed=at(weight.packed),
        absmax=at(weight.scales.absmax),
        n=40001,
        block_shift=7,
        sign_magnitude=1,
    )
    has(eight, x=at(x), codes=at(codes), absmax=at(absmax), n=40001, block_shift=12, codebook=at(codebook))
    has(scales, x=at(absmax), codes=at(nested.codes), absmax=at(nested.absmax), n=10, codebook=at(codebook))
    has(scales, nan_code=NAN_CODE, offset_out=at(nested.offset), codebook_out=at(nested.book))


@pytest.mark.parametrize("nested", [False, True])
def test_dequantizers(mocked, mock_driver, nested):
    backend, case, out, codebook = mocked(), on_cpu(1, 100, 100, nested=nested), torch.empty(10000), torch.zeros(256)
    backend.dequantize_4bit(case.weight, out)
    backend.dequantize_8bit(case.packed, case.scales, codebook, out)
    four, eight = mock_driver.launches
    assert four.geometry == eight.geometry == (2, 1, 1, 256, 1, 1, 0)
    has(four, packed=at(case.packed), out=at(out), first=0, n=10000, scales=fields_of(case.scales), codebook=NF4)
    has(eight, codes=at(case.packed), out=at(out), n=10000, block_shift=6, codebook=at(codebook))
    assert (eight.arguments["absmax"] == at(case.scales.absmax)) is not nested  # nested scales are decoded first


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_gathers(mocked, mock_driver, index_type):
    backend, case, table = mocked(), on_cpu(1, 7, 300), int8_weight("cpu", 7, 300)
    rows, out = torch.zeros(2, 3, dtype=index_type), torch.empty(2, 3, 300)
    backend.gather_4bit(rows, case.weight, out)
    backend.gather_int8(rows, table, out)
    for launch in mock_driver.launches:
        assert launch.geometry == (6, 1, 1, 64, 1, 1, 0)
        has(launch, rows=at(rows), wide=index_type is torch.int64, count=6, n=7, k=300, out=at(out))
    has(mock_driver.launches[0], codes=at(case.packed), scales=fields_of(case.scales), codebook=NF4)
    has(mock_driver.launches[1], codes=at(table.codes), scales=at(table.scales))


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: "-".join(map(str, tiling)))
def test_tensor_core_product(mocked, mock_driver, tiling, split):
    is_turing = tiling.function == "matmul4_turing"
    m, n, k, backend = 2 * tiling.tokens + 3, 132, 1152, mocked(75 if is_turing else 90)
    dtype, kind = (torch.float16, "f16") if is_turing else (torch.bfloat16, "bf16")
    plans = candidates(Problem(tiling.tokens, n, k, tiling.granule), backend.matmul4.limits)
    plan = next(plan for plan in plans if plan.tiling == tiling and (plan.splits > 1) == split)
    case = on_cpu(m, n, k, dtype, blocksize=tiling.granule)._replace(bias=torch.zeros(n))
    out = case.run(backend.with_plan(plan))

    multiply, *rest = mock_driver.launches
    assert multiply.kernel == f"{tiling.function}_{kind}_{tiling.tokens}_{tiling.granule}_{tiling.warp_rows}"
    assert (multiply.geometry, multiply.attributes) == (
        (3, plan.groups, plan.splits, plan.threads, 1, 1, plan.shared_bytes),
        not is_turing,
    )
    bias = {**NO_BIAS, "values": at(case.bias), "is_f32": True}
    weight = {"scales": fields_of(case.scales), "bias": bias, "custom_codebook": 0}
    has(multiply, weight=weight, starts=0, m=m, n=n, k=k, experts=1, codebook=NF4)
    geometry = multiply.arguments["geometry"]
    assert dealt(geometry["row_tiles"], plan.groups) == math.ceil(n / 16)
    assert dealt(geometry["k_stages"], plan.splits) == math.ceil(k / (128 << geometry["k_shift"]))
    assert geometry["stages"] * geometry["slot_bytes"] < plan.shared_bytes
    if tiling.family != "matmul4_hopper":
        has(multiply, x=at(case.x), packed=at(case.packed))
    else:
        x = Map(at(case.x), (128, m, k // 64), (2 * k, 128), (128, tiling.tokens, 2 * plan.k_warps), 3)
        packed = Map(at(case.packed), (64, n, k // 128), (k // 2, 64), (64, plan.rows, plan.k_warps), 2)
        has(multiply, x=x, packed=packed)
        # The barrier waits for exactly the bytes of these two boxes.
        assert (
            math.prod(x.box) + math.prod(packed.box) == (geometry["w_plane"] + 2 * geometry["x_plane"]) * plan.k_warps
        )
    if split:
        (add,) = rest
        assert multiply.arguments["partials"]
        assert (add.kernel, add.geometry[0]) == (f"sum_partials_{kind}", math.ceil(m * n / 1024))
        has(
            add,
            partials=multiply.arguments["partials"],
            weight=weight,
            out=at(out),
            splits=plan.splits,
            count=m * n,
            n=n,
        )
    else:
        assert not rest
        has(multiply, out=at(out), partials=0)


@pytest.mark.parametrize(
    ("capability", "route", "m", "dtype", "kernel", "dependent"),
    [
        (90, None, 1, torch.bfloat16, "matmul4_tma", True),
        (90, None, 256, torch.float16, "matmul4_wgmma", True),
        (90, None, 2049, torch.float16, "matmul4_large", True),
        (90, "portable", 2049, torch.float16, "dequantize_4bit", False),
        (90, None, 2, torch.float32, "matmul4_general", False),
        (90, "portable", 16, torch.float16, "matmul4_portable", False),
        (90, "general", 8, torch.float16, "matmul4_general", False),
        (90, "gemm", 1, torch.float32, "dequantize_4bit", False),
        (89, None, 192, torch.float16, "matmul4_portable", False),
        (89, None, 193, torch.float32, "dequantize_4bit", False),
        (75, None, 8, torch.float16, "matmul4_turing", False),
        (75, None, 8, torch.bfloat16, "matmul4_general", False),
        (70, None, 8, torch.float16, "matmul4_general", False),
        (75, None, 9, torch.float32, "dequantize_4bit", False),
    ],
)
def test_the_route_names_the_kernel_that_is_launched(
    mocked, mock_driver, caplog, capability, route, m, dtype, kernel, dependent
):
    backend = mocked(capability).with_route(route) if route else mocked(capability)
    case = on_cpu(m, 4096, 128, dtype) if m < 1000 else on_cpu(m, 16, 128, dtype)
    told = backend.route_matmul4(case.x, case.weight)
    with caplog.at_level(logging.DEBUG, "bnb_core"):
        case.run(backend)
        case.run(backend)
    first = mock_driver.launches[0]
    assert first.kernel.startswith(kernel)
    assert (told.backend, told.plugin, told.kernel, first.attributes) == ("cuda", "cu128", first.kernel, dependent)
    assert caplog.text.count(f"{told.kernel}, {told.plan}") == 1


def test_general_product_of_unaligned_input_with_a_codebook(mocked, mock_driver):
    case = on_cpu(9, 20, 64, nested=False)._replace(codebook=torch.zeros(16))
    case = case._replace(x=case.x.new_zeros(1 + 9 * 64)[1:].view(9, 64))
    out = case.run(mocked())
    (launch,) = mock_driver.launches
    assert (launch.kernel, launch.geometry) == ("matmul4_general_bf16_4", (3 * 3, 1, 1, 256, 1, 1, 0))
    bias = {**NO_BIAS, "values": at(case.bias)}
    has(launch, weight={"scales": fields_of(case.scales), "bias": bias, "custom_codebook": at(case.codebook)})
    has(launch, x=at(case.x), packed=at(case.packed), out=at(out), m=9, n=20, k=64)


@pytest.mark.parametrize(("capability", "m"), [(90, 3), (90, 200), (89, 21), (75, 21)])
def test_grouped_product_has_a_tile_for_any_routing(mocked, mock_driver, capability, m):
    backend, case = mocked(capability), on_cpu(m, 4 * 36, 640, bias=False)
    prepared = backend.prepare_matmul4(case.x, case.stack(4), starts=torch.zeros(3, dtype=torch.int32))
    starts = torch.tensor([1, 2, 3], dtype=torch.int32)
    assert prepared(case.x, case.stack(4), starts, None).shape == (m, 36)
    launch = mock_driver.launches[0]
    has(launch, starts=at(starts), experts=4, m=m, n=36, k=640)
    tokens, tiles = int(launch.kernel.split("_")[3]), launch.geometry[0] // (5 if capability == 75 else 1)
    assert tiles >= 3 + math.ceil((m - 3) / tokens)
    if capability == 90:
        assert launch.arguments["packed"].sizes == (64, 4 * 36, 5)


def test_layers_of_one_shape_share_launches_but_not_addresses(mocked, mock_driver, caplog):
    cases, lengths = [on_cpu(40, 64, 128) for _ in range(5)], (1, 33, 40)

    def run():
        for m in lengths:
            for case in cases:
                matmul4(case.x[:m], case.weight, case.bias)
                launch = mock_driver.launches.pop()
                assert (launch.arguments["x"].address, launch.arguments["x"].sizes[1]) == (at(case.x), m)
                assert launch.arguments["packed"].address == at(case.packed)
                assert launch.arguments["weight"]["bias"]["values"] == at(case.bias)

    with using(mocked(), "cpu"), caplog.at_level(logging.DEBUG, "bnb_core"):
        run()
        run()
        assert mock_driver.maps_encoded <= 2 * len(lengths)
        with ThreadPoolExecutor(1) as pool:  # which has no context at first
            pool.submit(run).result()
    assert caplog.text.count("New plan") == len(lengths)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 64), (3, 0, 64), (30, 0, 64)])
def test_an_empty_product_launches_nothing(mocked, mock_driver, m, n, k):
    assert on_cpu(m, n, k, nested=False).run(mocked()).shape == (m, n)
    assert mock_driver.launches == []


@pytest.mark.parametrize(
    "misfit",
    [{"m": 2}, {"n": 512}, {"k": 16384}, {"dtype": torch.float32}, {"blocksize": 32}],
    ids=lambda change: next(iter(change)),
)
def test_a_forced_plan_that_does_not_fit_is_refused(mocked, mock_driver, misfit):
    backend = mocked()
    plan = next(candidates(Problem(1, 16, 128, 64), backend.matmul4.limits))
    with pytest.raises(ValueError, match="forced plan"):
        on_cpu(**{"m": 1, "n": 16, "k": 128, **misfit}).run(backend.with_plan(plan))
    assert mock_driver.launches == []


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 0)])
@pytest.mark.parametrize("kind", [torch.Tensor, type("Tagged", (torch.Tensor,), {})], ids=["plain", "subclass"])
def test_a_result_is_what_new_empty_would_make(mocked, kind, leading):
    case = on_cpu(1, 16, 64)
    x = case.x.new_zeros(*leading, 64).as_subclass(kind)
    out = case._replace(x=x).run(mocked())
    assert (type(out), out.shape, out.dtype, out.is_contiguous()) == (kind, (*leading, 16), x.dtype, True)


def test_another_current_device_does_not_get_the_result(mocked, mock_driver, monkeypatch):
    backend = mocked()
    monkeypatch.setattr(launcher, "current_device", lambda: 1)
    monkeypatch.delattr(launcher, "empty_on_gpu")
    out = on_cpu(1, 16, 64).run(backend)
    has(mock_driver.launches[-1], out=at(out))


def test_unknown_routes_and_families_are_refused(mocked):
    with pytest.raises(ValueError, match="choose portable, general or gemm"):
        mocked().with_route("quick")
    with pytest.raises(ValueError, match="no family of kernels 'wgmma'"):
        mocked().limited(without=["wgmma"])


@pytest.mark.parametrize(
    ("without", "m", "k", "kernels", "ctas", "shared_bytes"),
    [
        ((), 9, 33, "quantize general", 2 * 5, 0),
        ((), 5, 128, "quantize stream", 9, 4 * 8 * 20),
        (("int8_stream", "int8_wgmma"), 130, 256, "flag quantize mma", 2 * 2, 97 << 10),
        (("int8_stream",), 70, 256, "flag quantize wgmma", 2, 193 << 10),
        (("int8_stream",), 259, 256, "flag quantize gather wgmma", 3 * 2, 193 << 10),
    ],
)
def test_int8_product(mocked, mock_driver, without, m, k, kernels, ctas, shared_bytes):
    backend, x, n = mocked().limited(without=without), torch.zeros(m, k, dtype=torch.float16), 131
    for weight, bias in [(int8_weight("cpu", n, k), torch.zeros(n, dtype=dtype)) for dtype in (x.dtype, torch.float32)]:
        mock_driver.launches.clear()
        out, outliers = backend.prepare_int8(x[:1], weight, bias, 6.0)(x, weight, bias)
        launches = {each.kernel.split("_")[1]: each for each in mock_driver.launches}
        assert list(launches) == kernels.split()
        quantize, multiply, words = launches["quantize"], mock_driver.launches[-1], at(outliers.words)
        flags = launches["flag"].arguments["flags"] if "flag" in launches else 0
        has(quantize, x=at(x), flags=flags, outliers=words, m=m, k=k, threshold=6.0)
        codes = quantize.arguments["codes"]
        stored = {"values": at(bias), "is_f32": bias.dtype is torch.float32, "is_f16": bias.dtype is torch.float16}
        has(multiply, codes=codes, row_scales=quantize.arguments["scales"], x=at(x), outliers=words, out=at(out))
        has(multiply, weight={"codes": at(weight.codes), "scales": at(weight.scales), "bias": stored}, m=m, n=n, k=k)
        assert (quantize.geometry[0], multiply.geometry[0], multiply.geometry[-1]) == (m, ctas, shared_bytes)
        assert multiply.attributes == ("general" not in launches)
        assert backend.route_int8(x, weight, 6.0).kernel == multiply.kernel
        if "wgmma" in launches:
            tiles = (128, 128, 1), 3
            has(multiply, codes_map=Map(codes, (128, 128 * math.ceil(m / 128), 2), (k, 128), *tiles))
            has(multiply, weight_map=Map(at(weight.codes), (128, n, 2), (k, 128), *tiles))
        if gather := launches.get("gather"):
            has(gather, x=at(x), weight=at(weight.codes), outliers=words, m=m, n=n, k=k, capacity=64)
            has(
                multiply,
                capacity=64,
                gathered_map=Map(gather.arguments["gathered"], (128, m + n, 2), (256, 128), *tiles),
            )


def test_int8_steps(mocked, mock_driver):
    backend, x, weight, out = mocked(), torch.zeros(5, 128), int8_weight("cpu", 40, 128), torch.empty(5, 40).int()
    codes, scales, _ = backend.quantize_rows(x, 0.0)
    backend.integer_product(codes, weight.codes, out)
    dense = backend.dequantize_rows(weight, torch.float16)
    quantize, multiply, dequantize = mock_driver.launches
    has(quantize, x=at(x), flags=0, codes=at(codes), scales=at(scales), outliers=0, m=5, k=128)
    assert math.isnan(quantize.arguments["threshold"])
    # It reads the weights without waiting, and any kernel may have come before it.
    assert (multiply.kernel, multiply.attributes) == ("int8_stream_i32_8", 0)
    has(multiply, codes=at(codes), weight={"codes": at(weight.codes), "scales": 0, "bias": NO_BIAS}, out=at(out))
    has(dequantize, codes=at(weight.codes), scales=at(weight.scales), out=at(dense), k=128)
    assert dequantize.geometry[0] == 40
