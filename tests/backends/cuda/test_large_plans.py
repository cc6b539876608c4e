"""Plans and launches of the product of many tokens and of the transposed product. None of this needs a GPU."""

import math

import pytest
import torch

from backends.cuda.products import product
from backends.cuda.test_launches import at, dealt, has
from bnb_core.backends.cuda.matmul4 import large_cost
from bnb_core.backends.cuda.matmul4.large_plan import LargePlan
from bnb_core.backends.cuda.matmul4.launch import Form
from bnb_core.backends.cuda.matmul4.plan import Limits, Problem
from bnb_core.backends.cuda.matmul4.transposed_plan import TransposedPlan
from bnb_core.backends.cuda.matmul4.tuned import name_of
from bnb_core.plugins.cuda.table.matmul4_large import LARGE, SHAPES

H100 = Limits(frozenset({LARGE}), 132, 227 << 10, 228 << 10)


def on_cpu(*args, **options):
    return product(*args, **options, device="cpu")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("multiprocessors", [1, 7, 132])
@pytest.mark.parametrize(("n", "k"), [(8, 64), (1000, 1216), (152064, 3584)])
def test_every_worker_has_work_and_whole_tiles_fill_their_waves(n, k, multiprocessors, transposed):
    limits = H100._replace(multiprocessors=multiprocessors)
    for problem in (Problem(m, n, k, 64) for m in (32, 320, 4096)):
        plans = large_cost.ranked(problem, limits, transposed)
        assert large_cost.quickest(problem, limits, transposed, math.inf) == plans[0]
        for plan in plans:
            down, across, depth, workers, shared, sharers = plan.lay_out(problem, limits)
            assert sharers <= workers <= multiprocessors >> plan.paired
            assert sharers <= shared * depth
            assert (
                (down * across - shared) % workers == 0 if sharers else (shared, True) == (0, workers <= down * across)
            )


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape)))
def test_launch_of_pairs_that_share_tiles(mocked, mock_driver, shape):
    m, n, k, backend = shape.tokens + 3, 520, 1152, mocked()
    case = on_cpu(m, n, k, transposed=bool(shape.transposed))
    out = case.run(backend.with_plan(LargePlan(shape, True, "last")))
    (launch,) = mock_driver.launches
    schedule, (outputs, reduction) = launch.arguments["schedule"], (k, n) if shape.transposed else (n, k)
    assert (out.shape, launch.attributes) == ((m, outputs), 2)
    has(launch, out=at(out), m=m, n=n, k=k, experts=1)
    assert launch.arguments["handovers"]
    tiles = 2 * math.ceil(outputs / (2 * shape.outputs))
    assert dealt(schedule["stages"], launch.geometry[0] // 2) == tiles * math.ceil(reduction / 64)
    # The barrier waits for exactly the bytes of both CTAs' boxes of input, and of one box of weights.
    boxes = [math.prod(launch.arguments[name].box) for name in ("x", "packed")]
    assert boxes == [64 * shape.tokens, 32 * shape.outputs]


@pytest.mark.parametrize(
    ("capability", "m", "kernel"),
    [(90, 5, "transposed"), (90, 900, "large"), (89, 5, "transposed"), (89, 900, "transposed")],
)
def test_the_backward_of_experts_is_one_launch_that_never_reads_the_routing(mocked, mock_driver, capability, m, kernel):
    case = on_cpu(1, 4 * 64, 128, bias=False)
    x, starts = case.x.new_zeros(m, 64), torch.zeros(3, dtype=torch.int32, device="meta")
    assert case._replace(x=x, transposed=True).run(mocked(capability), starts).shape == (m, 128)
    (launch,) = mock_driver.launches
    assert launch.kernel.startswith(f"matmul4_{kernel}_bf16")
    has(launch, experts=4, m=m, n=64, k=128)


@pytest.mark.parametrize(("capability", "kernel"), [(90, "matmul4_large"), (89, "dequantize_4bit")])
def test_adding_needs_no_dequantized_copy_on_hopper(mocked, mock_driver, capability, kernel):
    case = on_cpu(40, 64, 128, torch.float16, bias=False, transposed=True)
    total = case.x.new_zeros(40, 128)
    mocked(capability).add_transposed_4bit(case.x, case.weight, total)
    (launch,) = mock_driver.launches
    assert launch.kernel.startswith(kernel)
    assert capability != 90 or (launch.arguments["out"], launch.arguments["schedule"]["adds"]) == (at(total), 1)


@pytest.mark.parametrize("plan", [LargePlan(SHAPES[-1], False, "none"), TransposedPlan(16, 1)], ids=["large", "few"])
def test_a_transposed_plan_is_forced_only_on_the_transposed_product(mocked, mock_driver, plan):
    backend = mocked().with_plan(plan)
    with pytest.raises(ValueError, match="forced plan"):
        on_cpu(3, 20, 64, transposed=True).run(backend)
    on_cpu(3, 20, 64).run(backend)
    assert mock_driver.launches[0].kernel.startswith("matmul4_tma")


def test_tuning_meets_the_default_first_and_tells_all_plans_apart(mocked):
    launcher, form = mocked().matmul4, Form(torch.bfloat16, 1, 14336, 4096, 64, "nf4", False)
    found = list(launcher.candidates(form, 512))
    assert isinstance(found[0], LargePlan)
    assert found[0] == launcher.default(form, 512)
    large = [each for each in found if isinstance(each, LargePlan)]
    assert len(set(map(name_of, large))) == len(large)
