"""`benchmarks/fit_plans.py` finds the constants of a GPU that the cost model is wrong about."""

import json
from pathlib import Path

import pytest

from bnb_core.backends.cuda.matmul4.cost import COSTS, GEMM_COSTS, estimates, gemm_estimate
from bnb_core.backends.cuda.matmul4.plan import Limits, Problem, lay_out
from bnb_core.backends.cuda.matmul4.tuned import name_of
from bnb_core.plugins.cuda.table.matmul4 import PORTABLE

LIMITS = Limits(frozenset({PORTABLE}), 132, 99 << 10, 100 << 10)
# On this imagined GPU, splitting K costs far more than the model thinks, and so does torch's GEMM.
TRUE = COSTS | {PORTABLE: COSTS[PORTABLE]._replace(second_kernel=8 * COSTS[PORTABLE].second_kernel)}
TRUE_GEMM = GEMM_COSTS._replace(start=3 * GEMM_COSTS.start)


def record(problem):
    """What `matmul4_plans.py --save` would write there."""
    plans = lay_out([problem], LIMITS, {})
    times = estimates(plans, [problem], LIMITS, TRUE).tolist()
    named = {name_of(plans.plan(index, problem.n, problem.k)): time for index, time in enumerate(times)}
    return {
        "problem": problem[:4],
        "limits": [sorted(LIMITS.families), *LIMITS[1:]],
        "shared_per_multiprocessor": LIMITS.shared_per_multiprocessor,
        "ns": named | {"gemm": gemm_estimate(problem, LIMITS, TRUE_GEMM)},
    }


def test_fitted_constants_choose_the_best_plans_of_other_shapes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import fit_plans

    def sweeps(*shapes):
        file = tmp_path / "times.json"
        file.write_text(json.dumps([record(Problem(m, n, k, 64)) for n, k in shapes for m in (1, 32, 128)]))
        return list(fit_plans.read([file]))

    measured, others = sweeps((4096, 4096), (1024, 4096), (4096, 14336)), sweeps((2048, 8192), (2560, 2560))
    fitted = COSTS | fit_plans.fit(measured)
    assert max(each.regret(COSTS) for each in others) > 1.2
    assert max(each.regret(fitted) for each in others) < 1.03
    assert fit_plans.fit_gemm(measured).start == pytest.approx(TRUE_GEMM.start, rel=0.05)
