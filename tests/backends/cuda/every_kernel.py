"""Launches every kernel that this GPU has, at small ragged sizes, for `make sanitize`.

Operands are made on the host, so that nearly all that the sanitizer sees is ours. Name parts to run only those.
"""

import itertools
import sys
from contextlib import nullcontext
from unittest import mock

import torch

from backends.cuda.products import ROUTES, routed
from bnb_core import functional as F
from bnb_core import optim
from bnb_core.backends import open_backend, using
from bnb_core.backends.cuda.matmul4.large_plan import LargePlan
from bnb_core.backends.cuda.matmul4.plan import WARP_K, Problem, candidates
from bnb_core.backends.cuda.matmul4.transposed_plan import TransposedPlan
from bnb_core.backends.cuda.runtime.gpu import TYPE_NAMES
from bnb_core.backends.cuda.runtime.launcher import Launcher
from bnb_core.formats.projection import Projection
from bnb_core.formats.rotation import LowRank
from bnb_core.formats.weight4 import Epilogue, Form4, Weight4
from bnb_core.formats.weight8 import Weight8
from bnb_core.ops.checks import FLOATS
from bnb_core.plugins.cuda.table import KERNELS
from bnb_core.plugins.cuda.table.decoding import HEAD_WIDTHS
from bnb_core.plugins.cuda.table.matmul4 import PORTABLE, TILINGS, TURING
from bnb_core.plugins.cuda.table.matmul4_large import LARGE, SHAPES, TRANSPOSED, TRANSPOSED_TOKENS
from older_card import pose_if_asked

HALVES = (torch.float16, torch.bfloat16)


def noise(device, dtype, *shape):
    return torch.randn(shape).to(dtype).to(device)


def packed_weight(device, shape, blocksize=64, nested=True):
    packed, state = F.quantize_nf4(torch.randn(shape), blocksize=blocksize, compress_statistics=nested)
    state.to(device)
    return Weight4(packed.to(device), state.scales(), shape, "nf4")


def int8_weight(device, n, k):
    return Weight8(torch.randint(-127, 128, (n, k), dtype=torch.int8).to(device), torch.rand(n).to(device))


def codecs(backend, device):
    codebook = F.create_dynamic_map().to(device)
    # The last size gives a CTA of the 8-bit quantizer a second span.
    sizes = [(1, 64, 0), (16384 + 777, 32, 1), (5 * 16384 + 9, 4096, 0)]
    for dtype, (count, blocksize, shift) in itertools.product(FLOATS, sizes):
        x = noise(device, dtype, count + shift)[shift:]
        weight = packed_weight(device, (count,), blocksize, nested=bool(shift))
        backend.quantize_4bit(x, Form4("fp4" if shift else "nf4", blocksize))
        backend.quantize_4bit(x, Form4("fp4" if shift else "nf4", blocksize, search=True))
        codes, _ = backend.quantize_8bit(x, codebook, blocksize)
        backend.dequantize_4bit(weight, x)
        backend.dequantize_8bit(codes, weight.scales, codebook, x)
    for (count, group, shift), last in itertools.product(sizes, (1.0, torch.nan)):
        scales = torch.cat([torch.rand(count + shift - 1), torch.tensor([last])]).to(device)[shift:]
        backend.quantize_scales(scales, codebook, group)


def gathers(backend, device):
    for dtype, (k, index_type) in itertools.product(FLOATS, [(33, torch.int32), (2056, torch.int64)]):
        rows = torch.tensor([6, 0, 3], dtype=index_type).to(device)
        out = torch.empty(3, k, dtype=dtype, device=device)
        backend.gather_4bit(rows, packed_weight(device, (7, k)), out)
        backend.gather_int8(rows, int8_weight(device, 7, k), out)


def multiply(backend, device, dtype, m, n, k, blocksize=64, nested=True, starts=None, transposed=False):
    shape = (n, k) if starts is None else (len(starts) + 1, n, k)
    x, weight = noise(device, dtype, m, n if transposed else k), packed_weight(device, shape, blocksize, nested)
    bias = noise(device, torch.float32 if dtype is torch.float16 else dtype, k if transposed else n)
    epilogue = Epilogue(bias) if starts is None else None
    prepared = backend.prepare_matmul4(x, weight, transposed=transposed, starts=starts, epilogue=epilogue)
    prepared(x, weight, starts, epilogue)


def tilings(backend, device):
    """Each tiling with a ring that wraps, with K split among CTAs and warps, and with CTAs of many rows."""
    for tiling, dtype in itertools.product(TILINGS, HALVES):
        if tiling.family not in backend.gpu.families or TYPE_NAMES[dtype] not in tiling.types:
            continue
        portable = tiling.family == PORTABLE
        route = routed(backend, "portable" if portable else "best")
        m, limits = tiling.tokens - 3, route.matmul4.limits
        # Scales come in pairs only if K is whole, and nested ones only if their count is a multiple of eight.
        whole, ragged = 9 * WARP_K, 9 * WARP_K + tiling.granule
        cases = [
            (67, whole, False, limits, lambda plan: (plan.splits, plan.k_warps)),
            (67, whole, True, limits, lambda plan: (plan.splits, plan.k_warps)),
            (68, ragged, True, limits, lambda plan: (plan.splits == 1, -plan.k_warps)),
            (404, whole, True, limits._replace(multiprocessors=2), lambda plan: (-plan.rows, -plan.k_warps)),
        ]
        for n, k, nested, planned_for, rank in cases:
            plans = candidates(Problem(m, n, k, tiling.granule), planned_for)
            plan = min((plan for plan in plans if plan.tiling == tiling), key=rank)
            assert n != 67 or plan.stages * plan.k_warps * WARP_K < k
            multiply(route.with_plan(plan), device, dtype, m, n, k, tiling.granule, nested)


def large_products(backend, device):
    """Each shape with a ring that wraps: in pairs that hand sums over, and alone with experts."""
    backend, starts = backend.limited(multiprocessors=6), torch.tensor([3, 3], dtype=torch.int32).to(device)
    for shape in SHAPES if LARGE in backend.families else ():
        m, transposed = shape.tokens - 3, bool(shape.transposed)
        n, k = (584, 576) if transposed else (520, 576)
        sharing = backend.with_plan(LargePlan(shape, True, "two"))
        multiply(sharing, device, torch.bfloat16, m, n, k, transposed=transposed)
        whole = backend.with_plan(LargePlan(shape, False, "none"))
        multiply(whole, device, torch.float16, m, 72, 192, nested=False, starts=starts, transposed=transposed)
        width, outputs = (72, 192) if transposed else (192, 72)
        x, left, right = (noise(device, torch.float16, *size) for size in ((m, width), (m, 20), (outputs, 20)))
        assert whole.adapted_4bit(x, packed_weight(device, (72, 192)), None, left, right, transposed) is not None
        if transposed:
            x, total = (noise(device, torch.float16, m, width) for width in (72, 192))
            whole.add_transposed_4bit(x, packed_weight(device, (72, 192)), total)


def transposed_products(backend, device):
    starts = torch.tensor([3, 3], dtype=torch.int32).to(device)
    for tokens in TRANSPOSED_TOKENS if TRANSPOSED in backend.families else ():
        split, whole = (backend.with_plan(TransposedPlan(tokens, splits)) for splits in (2, 1))
        multiply(split, device, torch.bfloat16, tokens + 3, 712, 320, transposed=True)
        multiply(whole, device, torch.float16, tokens - 3, 72, 320, nested=False, starts=starts, transposed=True)


def general_products(backend, device):
    for dtype, m, k in itertools.product(FLOATS, (1, 7), (77, 1032)):
        multiply(backend, device, dtype, m, 19, k, nested=m == 1)


def experts(backend, device):
    for route in (routed(backend, name) for name in ROUTES):
        dtype = torch.float16 if TURING in route.gpu.families else torch.bfloat16
        for m in (3, 21, 150) if {TURING, PORTABLE} & route.gpu.families else (3, 21):
            starts = torch.tensor([m // 3, m // 3, m - 1], dtype=torch.int32).to(device)
            multiply(route, device, dtype, m, 36, 640, starts=starts)


def decoding(backend, device):
    for dtype in torch.float16, torch.bfloat16:
        for m, sizes in itertools.product((1, 7, 13, 27), [(20, 35), (200, 35, 70), (500,), (9000, 9000)]):
            x, down = noise(device, dtype, m, 320), noise(device, torch.float32, 11, 320)
            terms = [(noise(device, dtype, m, n), down, noise(device, torch.float32, n, 11)) for n in sizes]
            weights = [packed_weight(device, (n, 320)) for n in sizes]
            backend.project_4bit(x, [Projection(w, None, *more) for w, more in zip(weights, terms, strict=True)])
        if "attention" not in backend.gpu.families:
            continue  # torch's would serve, and racecheck reports races in cuDNN's
        for width, places in itertools.product(HEAD_WIDTHS, (21, 2100)):
            shapes = (3, 1), (1, 1), (1, 1), (1, places), (1, places)
            tensors = [noise(device, dtype, 2, *shape, width) for shape in shapes]
            mask = torch.ones(2, 1, 1, places, dtype=torch.bool, device=device)
            backend.attend(*tensors, torch.tensor([places - 1], device=device), mask, 0.1)


def int8_products(backend, device):
    for hidden, m, n, k, outliers in [
        ((), 9, 37, 33, 2),  # general
        ((), 5, 40, 208, 3),  # the three streams
        ((), 13, 33, 2576, 45),
        ((), 31, 72, 144, 0),
        (("int8_stream", "int8_wgmma"), 130, 131, 656, 41),  # mma
        (("int8_stream",), 259, 101, 1152, 13),  # narrow tiles, with outliers gathered
        (("int8_stream",), 387, 200, 640, 170),  # wide tiles, with more than are gathered
        (("int8_stream",), 70, 200, 128, 5),
    ]:
        route, weight = backend.limited(without=hidden), int8_weight(device, n, k)
        x = torch.randn(m, k).clamp(-5, 5)
        x[-1, k - outliers :] = 9
        for dtype in FLOATS:
            rows, bias = x.to(dtype).to(device), noise(device, torch.float32 if dtype is torch.float16 else dtype, n)
            route.prepare_int8(rows, weight, bias, 6.0)(rows, weight, bias)
            route.dequantize_rows(weight, dtype)
        # The layer keeps the codes, scales and outliers in one allocation, where an overrun would not show.
        route.int8.quantize_rows(rows, 6.0)
        codes, _, _ = route.quantize_rows(rows, 0.0)
        route.integer_product(codes, weight.codes, torch.empty(m, n, dtype=torch.int32, device=device))


def rotated_products(backend, device):
    if "rotated" not in backend.gpu.families:
        return
    for dtype, (n, k, rank) in itertools.product(FLOATS, [(64, 64, 1), (448, 384, 70), (256, 1088, 8)]):
        # With so few multiprocessors, each takes several tiles, and wide ones too.
        route, weight = backend.limited(multiprocessors=2), packed_weight(device, (n, k), nested=n > 64)
        for transposed, (outputs, width) in enumerate([(n, k), (k, n)]):
            operands = route.rotate_input(noise(device, dtype, 300, width)), route.rotate_4bit(weight, transposed)
            extra = LowRank(noise(device, dtype, 300, rank), noise(device, dtype, rank, outputs).T)
            total = route.rotated_product(*operands, noise(device, dtype, outputs), dtype, extra)
            route.rotated_product(*operands, None, dtype, None, total)


def optimizers(backend, device):
    def step(name, longest=4101, dtypes=FLOATS, **options):
        layouts = [lambda w: w(longest), lambda w: w(33, 17).t(), lambda w: w(260)[1:]]
        params = []
        for layout, dtype in zip(layouts, itertools.cycle(dtypes)):
            param, grad = (layout(lambda *shape, dtype=dtype: noise(device, dtype, *shape)) for _ in range(2))
            params.append(torch.nn.Parameter(param))
            params[-1].grad = grad
        optimizer = getattr(optim, name)(params, lr=0.01, min_8bit_size=0, **options)
        optimizer.step()
        return optimizer

    for bits in (8, 32):
        for family in ("Adam", "AdEMAMix", "RMSprop", "Adagrad", "Lion", "LAMB"):
            step(f"{family}{bits}bit")
        step(f"SGD{bits}bit", momentum=0.9)
    optimizer = step("AdamW8bit", 65536 + 777, [torch.bfloat16], stochastic_rounding=True)

    # A captured step counts on the GPU, but nothing can be captured without the caching allocator.
    with mock.patch.object(backend, "is_capturing", return_value=True):
        optimizer.step()


PARTS = {
    part.__name__: part
    for part in (
        codecs, gathers, tilings, large_products, transposed_products, general_products, experts, decoding,
        int8_products, rotated_products, optimizers,
    )
}  # fmt: skip


def missed_by(parts, backend, device):
    """Run `parts`, and return the kernels of this GPU that they did not launch."""
    missed = {name for name, (family, _) in KERNELS.items() if family.name in backend.gpu.families}
    # Only tensor-core kernels split K.
    split = {kind for tiling in TILINGS if tiling.family in backend.gpu.families for kind in tiling.types}
    missed -= {f"sum_partials_{kind}" for kind in TYPE_NAMES.values() if kind not in split}
    launch = Launcher._submit

    def record(launcher, *args):
        missed.discard(launcher.name)
        launch(launcher, *args)

    # With so few multiprocessors, small problems already give a CTA many rows and several tiles.
    small = backend.limited(multiprocessors=2)
    with mock.patch.object(Launcher, "_submit", record):
        for name in parts:
            print(name, flush=True)
            # Only the optimizers look for their backend. The other parts make their operands by the reference.
            with using(small, device) if name == "optimizers" else nullcontext():
                PARTS[name](small, device)
    return sorted(missed)


def main(parts):
    pose_if_asked()
    torch.manual_seed(0)
    backend = open_backend("cuda", torch.device("cuda"))
    missed = missed_by(parts or PARTS, backend, "cuda")
    torch.cuda.synchronize()
    if not parts:
        assert not missed, f"never launched: {missed}"
        print(f"Launched every kernel of {', '.join(sorted(backend.gpu.families))}.")


if __name__ == "__main__":
    main(sys.argv[1:])
