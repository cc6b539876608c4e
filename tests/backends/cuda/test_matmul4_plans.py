"""Planning needs no GPU: every plan fits the device and covers the product."""

import importlib
import struct

import pytest

from bnb_core.backends.cuda.matmul4 import planner
from bnb_core.backends.cuda.matmul4.cost import ranked
from bnb_core.backends.cuda.matmul4.plan import Limits, Problem, candidates
from bnb_core.backends.cuda.matmul4.planner import Planner
from bnb_core.plugins.cuda.table.matmul4 import HOPPER, PORTABLE, TURING

KB = 1024
GPUS = {
    "H100": Limits(frozenset({PORTABLE, HOPPER}), 132, 227 * KB, 228 * KB),
    "A100": Limits(frozenset({PORTABLE}), 108, 163 * KB, 164 * KB, 80),
    "RTX-4090": Limits(frozenset({PORTABLE}), 128, 99 * KB, 100 * KB, 89),
    "T4": Limits(frozenset({TURING}), 40, 64 * KB, 64 * KB, 75),
    "Orin-Nano": Limits(frozenset({PORTABLE}), 4, 163 * KB, 164 * KB, 87),
}


@pytest.mark.parametrize("granule", [32, 64])
@pytest.mark.parametrize(("n", "k"), [(1, 64), (333, 576), (1024, 4096), (4096, 11008), (152064, 3584)])
@pytest.mark.parametrize("name", GPUS)
def test_chosen_plan_fits_and_covers(name, n, k, granule):
    limits = GPUS[name]
    plans = Planner(limits, n, k, granule, has_gemm=False)
    for m in (1, 3, 7, 16, 24, 48, 100, 256, 1000, 2049):
        plan = plans.plan(m)
        assert plan.serves(Problem(m, n, k, granule), limits)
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
def test_many_rows_go_to_the_gemm(name, m, fused):
    assert (Planner(GPUS[name], 11008, 4096, 64).plan(m) is not None) == fused
    assert Planner(GPUS[name], 11008, 4096, 64, has_gemm=False).plan(m)


@pytest.mark.parametrize("granule", [32, 64])
def test_the_slower_the_gemm_beside_mma_sync_the_more_rows_the_portable_kernels_serve(granule):
    def lengths_served(capability):
        plans = Planner(GPUS["A100"]._replace(capability=capability), 11008, 4096, granule)
        return sum(plans.plan(m) is not None for m in range(1, 1000))

    b200, h100, a100, rtx4090, rtx5090, unknown = map(lengths_served, (100, 90, 80, 89, 120, 130))
    assert 64 <= b200 < h100 < a100 < rtx4090 == 512
    assert unknown == rtx5090 > a100


def test_the_planner_is_told_the_architecture(mocked):
    assert mocked(86).matmul4.limits.capability == 86


def test_no_plan_without_tensor_cores():
    assert Planner(Limits(frozenset(), 40, 64 * KB, 64 * KB), 4096, 4096, 64).plan(1) is None


@pytest.mark.parametrize(("n", "k"), [(333, 576), (1024, 4096), (14336, 4096)])
@pytest.mark.parametrize("name", GPUS)
def test_planning_together_chooses_as_planning_alone(name, n, k):
    plans = Planner(GPUS[name], n, k, 64, has_gemm=False)
    for m in (1, 8, 32, 96, 512, 2048, 2080):
        assert plans.plan(m) == ranked(Problem(m, n, k, 64), GPUS[name])[0]


def test_the_released_cost_model_ranks_alike():
    released, arguments = (
        importlib.import_module("bnb_core.cuda.matmul4_cost"),
        (Problem(512, 4096, 4096, 64), GPUS["H100"]),
    )
    plans = ranked(*arguments)
    assert sorted(candidates(*arguments), key=lambda plan: released.estimate(plan, *arguments)) == plans
    assert released.choose(*arguments) == plans[0]
    assert (released.beats_gemm(plans[0], *arguments), released.beats_gemm(plans[-1], *arguments)) == (True, False)


@pytest.mark.parametrize(("experts", "rounds"), [(1, 1), (2, 2), (64, 2), (200, 3)])
def test_a_few_rounds_of_planning_serve_every_length(experts, rounds, monkeypatch):
    calls, lay_out = [], planner.lay_out
    monkeypatch.setattr(planner, "lay_out", lambda *args: calls.append(args) or lay_out(*args))
    plans = Planner(GPUS["H100"], 1024, 2048, 64, experts)
    assert all([plans.plan(m) for m in range(1, 2500)][:256])
    assert len(calls) == rounds
