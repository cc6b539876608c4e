"""Launches every kernel that this GPU has, at small ragged sizes, for `make sanitize`.

Operands are made on the host, so that nearly all that the sanitizer sees is ours. Name parts to run only those.
"""

import copy
import itertools
import sys
from unittest import mock

import torch

from backends.cuda.products import ROUTES, routed
from bnb_core import functional as F
from bnb_core import optim
from bnb_core.backends.cuda import codec, gather
from bnb_core.backends.cuda.int8 import launch as int8
from bnb_core.backends.cuda.matmul4 import launch as matmul4
from bnb_core.backends.cuda.matmul4.plan import WARP_K, Problem, candidates
from bnb_core.backends.cuda.runtime.gpu import gpu_for
from bnb_core.backends.cuda.runtime.launcher import Launcher
from bnb_core.ops.checks import FLOATS
from bnb_core.optim.step_counts import StepCounts
from bnb_core.plugins.cuda.table import KERNELS
from bnb_core.plugins.cuda.table.matmul4 import PORTABLE, TILINGS

HALVES = (torch.float16, torch.bfloat16)


def noise(device, dtype, *shape):
    return torch.randn(shape).to(dtype).to(device)


def packed_weight(device, count, blocksize=64, nested=True):
    packed, state = F.quantize_nf4(torch.randn(count), blocksize=blocksize, compress_statistics=nested)
    state.to(device)
    return packed.to(device), state.scales()


def int8_weight(device, n, k):
    return torch.randint(-127, 128, (n, k), dtype=torch.int8).to(device), torch.rand(n).to(device)


def codecs(gpu, device):
    book = F.create_dynamic_map().to(device)
    # The last size gives a CTA of the 8-bit quantizer a second span.
    sizes = [(1, 64, 0), (16384 + 777, 32, 1), (5 * 16384 + 9, 4096, 0)]
    for dtype, (count, blocksize, shift) in itertools.product(FLOATS, sizes):
        x = noise(device, dtype, count + shift)[shift:]
        packed, scales = packed_weight(device, count, blocksize, nested=bool(shift))
        codec.quantize_4bit(gpu, x, blocksize, "fp4" if shift else "nf4")
        codes, _ = codec.quantize_8bit(gpu, x, book, blocksize)
        codec.dequantize_4bit(gpu, packed, scales, "nf4", x)
        codec.dequantize_8bit(gpu, codes, scales, book, x)
    for (count, group, shift), last in itertools.product(sizes, (1.0, torch.nan)):
        scales = torch.cat([torch.rand(count + shift - 1), torch.tensor([last])]).to(device)[shift:]
        codec.quantize_scales(gpu, scales, book, group)


def gathers(gpu, device):
    for dtype, (k, index_type) in itertools.product(FLOATS, [(33, torch.int32), (2056, torch.int64)]):
        rows = torch.tensor([6, 0, 3], dtype=index_type).to(device)
        out = torch.empty(3, k, dtype=dtype, device=device)
        gather.gather_4bit(gpu, rows, *packed_weight(device, 7 * k), "nf4", 7, out)
        gather.gather_int8(gpu, rows, *int8_weight(device, 7, k), 7, out)


def multiply(gpu, device, dtype, m, n, k, blocksize=64, nested=True, starts=None):
    experts = 1 if starts is None else len(starts) + 1
    x, weight = noise(device, dtype, m, k), packed_weight(device, experts * n * k, blocksize, nested)
    bias = noise(device, dtype, n) if starts is None else None
    matmul4.prepare(gpu, x, *weight, n, k, "nf4", bias, starts=starts)(x)


def tilings(gpu, device):
    """Each tiling with a ring that wraps, with K split among CTAs and warps, and with CTAs of many rows."""
    for tiling, dtype in itertools.product(TILINGS, HALVES):
        if tiling.family not in gpu.families:
            continue
        portable = tiling.family == PORTABLE
        route = routed(gpu, "portable" if portable else "best")
        m, limits = tiling.tokens - 3, matmul4.limits_of(route)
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
            with mock.patch.object(matmul4, "_plan", return_value=plan):
                multiply(route, device, dtype, m, n, k, tiling.granule, nested)


def general_products(gpu, device):
    for dtype, m, k in itertools.product(FLOATS, (1, 7), (77, 1032)):
        multiply(gpu, device, dtype, m, 19, k, nested=m == 1)


def experts(gpu, device):
    for route in (routed(gpu, name) for name in ROUTES):
        for m in (3, 21, 150) if PORTABLE in route.families else (3, 21):
            starts = torch.tensor([m // 3, m // 3, m - 1], dtype=torch.int32).to(device)
            multiply(route, device, torch.bfloat16, m, 36, 640, starts=starts)


def int8_products(gpu, device):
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
        route = copy.copy(gpu)
        route.families -= set(hidden)
        weight, scales = int8_weight(device, n, k)
        x = torch.randn(m, k).clamp(-5, 5)
        x[-1, k - outliers :] = 9
        for dtype in FLOATS:
            rows, bias = x.to(dtype).to(device), noise(device, dtype, n)
            int8.prepare_linear(route, rows, weight, scales, bias, 6.0, m)(rows)
            int8.dequantize_rows(route, weight, scales, n, k, dtype)
        # The layer keeps the codes, scales and outliers in one allocation, where an overrun would not show.
        int8.quantize_rows(route, rows, m, k, 6.0)
        codes, _, _ = int8.quantize_rows(route, rows, m, k, 0.0)
        int8.integer_product(route, codes, weight, torch.empty(m, n, dtype=torch.int32, device=device), m)


def optimizers(gpu, device):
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
    def counters(_, params):
        return [torch.zeros(1, dtype=torch.int32).to(device) for _ in params]

    with mock.patch.object(StepCounts, "counters", counters):
        optimizer.step()


PARTS = {
    part.__name__: part for part in (codecs, gathers, tilings, general_products, experts, int8_products, optimizers)
}


def missed_by(parts, gpu, device):
    """Run `parts`, and return the kernels of this GPU that they did not launch."""
    missed = {name for name, (family, _) in KERNELS.items() if family.name in gpu.families}
    if PORTABLE not in gpu.families:  # only tensor-core kernels split K
        missed = {name for name in missed if not name.startswith("sum_partials")}
    launch = Launcher._submit

    def record(launcher, *args):
        missed.discard(launcher._kernel.name)
        launch(launcher, *args)

    # With so few multiprocessors, small problems already give a CTA many rows and several tiles.
    small = copy.copy(gpu)
    small.multiprocessors = 2
    with mock.patch.object(Launcher, "_submit", record):
        for name in parts:
            print(name, flush=True)
            PARTS[name](small, device)
    return sorted(missed)


def main(parts):
    torch.manual_seed(0)
    gpu = gpu_for(torch.empty(0, device="cuda"))
    assert gpu is not None, "no plugin serves this GPU; run: python -m bnb_core doctor"
    missed = missed_by(parts or PARTS, gpu, "cuda")
    torch.cuda.synchronize()
    if not parts:
        assert not missed, f"never launched: {missed}"
        print(f"Launched every kernel of {', '.join(sorted(gpu.families))}.")


if __name__ == "__main__":
    main(sys.argv[1:])
