"""Planning needs no GPU: every plan fits the device and covers the product."""

import struct
from unittest import mock

import pytest

from bnb_core.backends.cuda.matmul4 import launch as matmul4
from bnb_core.backends.cuda.matmul4.cost import choose
from bnb_core.backends.cuda.matmul4.plan import Limits, Problem, candidates
from bnb_core.plugins.cuda.table.matmul4 import HOPPER, PORTABLE

KB = 1024
GPUS = {
    "H100": Limits(frozenset({PORTABLE, HOPPER}), 132, 227 * KB, 228 * KB),
    "A100": Limits(frozenset({PORTABLE}), 108, 163 * KB, 164 * KB),
    "RTX-4090": Limits(frozenset({PORTABLE}), 128, 99 * KB, 100 * KB),
    "Orin-Nano": Limits(frozenset({PORTABLE}), 4, 163 * KB, 164 * KB),
}


@pytest.mark.parametrize("granule", [32, 64])
@pytest.mark.parametrize(("n", "k"), [(1, 64), (333, 576), (1024, 4096), (4096, 11008), (152064, 3584)])
@pytest.mark.parametrize("name", GPUS)
def test_chosen_plan_fits_and_covers(name, n, k, granule):
    limits = GPUS[name]
    for m in (1, 3, 7, 16, 24, 48, 100, 256, 1000):
        plan = choose(Problem(m, n, k, granule), limits)
        assert plan.tiling.family in limits.families
        assert plan.shared_bytes <= limits.shared_per_block
        assert plan.threads <= 32 * plan.tiling.max_warps
        assert plan.stored_tokens >= min(m, plan.tiling.tokens)
        assert plan.splits == 1 or n % 4 == 0

        deals = struct.unpack("15i", plan.geometry)[3:9]
        tiles_each, extra_tiles, stages_each, extra_stages, warp_tiles, extra_warp_tiles = deals
        assert 0 <= 16 * (tiles_each * plan.groups + extra_tiles) - n < 16
        assert 0 <= 128 * plan.k_warps * (stages_each * plan.splits + extra_stages) - k < 128 * plan.k_warps
        assert min(tiles_each, stages_each) > 0
        assert (
            16 * (tiles_each + bool(extra_tiles)) == plan.rows <= 16 * (warp_tiles * plan.row_warps + extra_warp_tiles)
        )
        assert 0 < 16 * (warp_tiles + bool(extra_warp_tiles)) <= plan.tiling.warp_rows


@pytest.mark.parametrize("m", [1, 16, 32, 200])
@pytest.mark.parametrize("n", [333, 9004, 18944, 152064])
def test_each_feeding_thread_has_at_most_four_rows_of_scales(n, m):
    plans = list(candidates(Problem(m, n, 4096, 64), GPUS["H100"]._replace(families=frozenset({HOPPER}))))
    assert plans
    for plan in plans:
        feeding = plan.threads - 32 * plan.row_warps * plan.k_warps
        assert feeding in (64, 128)
        assert plan.rows * plan.k_warps <= 4 * feeding


@pytest.mark.parametrize(
    ("name", "m", "fused"), [("H100", 256, True), ("H100", 600, True), ("H100", 8192, False), ("A100", 600, False)]
)
def test_many_rows_go_to_the_gemm(name, m, fused, monkeypatch):
    monkeypatch.setattr(matmul4, "limits_of", lambda gpu: GPUS[name])
    gpu = mock.Mock(families=GPUS[name].families)
    assert (matmul4._plan(gpu, m, 11008, 4096, 64, 1) is not None) == fused
    assert matmul4._plan(gpu, m, 11008, 4096, 64, 1, has_gemm=False)


def test_no_plan_without_tensor_cores():
    assert choose(Problem(1, 4096, 4096, 64), Limits(frozenset(), 40, 64 * KB, 64 * KB)) is None
