"""The kernels against the reference, and what only a GPU shows."""

import math

import pytest
import torch

from bnb_core import functional as F
from bnb_core.backends.cuda.runtime.launcher import Launcher
from bnb_core.ops import optim as ops
from optim.runs import DTYPES, FAMILIES, assert_same, contents, flat, make, parameters, set_gradients, train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

DEVICE = "cuda"
# Several chunks with a ragged end, whole blocks, and less than a block.
SHAPES = [(70_001,), (16, 256), (3,)]


def assert_step_matches_reference(name, dtype, monkeypatch, books=None, **options):
    """Both take a step from the same state, so they can differ only beside a rounding threshold."""
    kernel, reference = (make(name, parameters(DEVICE, dtype, SHAPES), **options) for _ in range(2))
    kernel.name2qmap.update(books or {})
    reference.name2qmap.update(books or {})
    train(kernel, range(2))
    train(reference, range(2))
    train(kernel, [2])
    with monkeypatch.context() as patch:
        patch.setattr(ops, "gpu_for", lambda tensor: None)
        reference.load_state_dict(reference.state_dict())  # which drops its launch plans
        train(reference, [2])
    for found, expected in zip(*(leaves(contents(optimizer)) for optimizer in (kernel, reference)), strict=True):
        if found.dtype is torch.float32:
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
        else:
            assert (found != expected).sum() <= math.ceil(found.numel() / 500)
            slack = {"rtol": 0, "atol": 1} if found.dtype is torch.uint8 else {"rtol": 2**-6, "atol": 2**-12}
            torch.testing.assert_close(found, expected, **slack)


def leaves(saved):
    params, states = saved
    nested = [state["__bnb_optimizer_quant_state__"] for state in states.values()]
    return [*params, *(tensors[key] for tensors in nested for key in sorted(tensors))]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_reference(family, bits, dtype, monkeypatch):
    assert_step_matches_reference(f"{family}{bits}bit", dtype, monkeypatch)


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion32bit"])
def test_rounds_at_random_as_the_reference_does(name, monkeypatch):
    assert_step_matches_reference(name, torch.bfloat16, monkeypatch, stochastic_rounding=True, seed=2**32 - 3)


def test_takes_books_too_fine_for_its_tables(monkeypatch):
    books = {"dynamic": torch.linspace(-1, 1, 256), "udynamic": F.create_linear_map(signed=False).sqrt()}
    assert_step_matches_reference("SGD8bit", torch.float32, monkeypatch, books)
    assert_step_matches_reference("Adam8bit", torch.float32, monkeypatch, books)


@pytest.mark.parametrize("name", ["AdamW8bit", "LARS8bit"])
def test_many_tensors_of_mixed_types_step_as_each_would_alone(name):
    def params():
        sizes = [i % 300 for i in range(600)]
        return [torch.nn.Parameter(torch.full((n,), 0.5, dtype=DTYPES[n % 3], device=DEVICE)) for n in sizes]

    together, alone = params(), params()
    train(make(name, together, min_8bit_size=0), range(1))
    for index in (0, 1, 257, 479, 480, 599):
        alone[index].grad = together[index].grad
        make(name, [alone[index]], min_8bit_size=0).step()
        assert_same(together[index], alone[index])


def test_a_step_is_one_launch(monkeypatch):
    optimizer = make("AdamW8bit", parameters(DEVICE, torch.bfloat16, [(4096,)] * 448))
    train(optimizer, [0])
    launches, launch = [], Launcher._submit
    monkeypatch.setattr(Launcher, "_submit", lambda *arguments: launches.append(launch(*arguments)))
    train(optimizer, [1])
    assert len(launches) == 1


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["AdamW8bit", "LAMB32bit"])
def test_a_step_neither_waits_nor_needs_a_temporary(name):
    plain = torch.nn.Parameter(torch.ones(1 << 22, device="cuda"))
    strided = torch.nn.Parameter(torch.ones(2048, 2048, device="cuda").t())
    optimizer = make(name, [plain, strided])
    plain.grad, strided.grad = torch.ones_like(plain), torch.ones_like(strided)
    optimizer.step()
    plain.data = plain.data.clone()  # which makes the table anew
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < plain.nbytes / 100


def test_more_than_two_billion_elements():
    count = 2**31 + 2**20 + 1
    if torch.cuda.mem_get_info()[0] < 8 * count:
        pytest.skip("needs 17 GB of GPU memory")
    large = torch.nn.Parameter(torch.zeros(count, dtype=torch.bfloat16, device="cuda"))
    large.grad = torch.zeros_like(large)
    small = torch.nn.Parameter(large.detach()[2**31 :].clone())
    set_gradients([small], 0)
    large.grad[2**31 :] = small.grad
    optimizer = make("AdamW8bit", [large, small])
    optimizer.step()
    optimizer.step()
    assert_same(flat([large[2**31 :]]), flat([small]))
    assert small.any()
    assert not large[: 2**21].any()
    del optimizer, large
    torch.cuda.empty_cache()
