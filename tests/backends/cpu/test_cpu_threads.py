"""The kernels run on torch's threads, from any Python thread, and in a forked child."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bnb_core.functional as F
from bnb_core import optim
from bnb_core._torch.threads import parallel_functions
from bnb_core.backends import using
from bnb_core.backends.cpu import kernels
from cpu_plugin import cpu_backend

pytestmark = [pytest.mark.cpu_plugin, pytest.mark.usefixtures("cpu_kernels")]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def work():
    weight, inputs = torch.randn(640, 1024), [torch.randn(m, 1024).bfloat16() for m in (1, 7, 50)]

    def run():
        packed, state = F.search_4bit(weight)
        param = torch.nn.Parameter(weight.clone())
        param.grad = weight
        optim.LAMB8bit([param]).step()
        products = [F.matmul_4bit(x, packed, state) for x in inputs]
        return [packed, param.detach(), *products, *F.int8_vectorwise_quant(weight, 4.0)]

    return run


def same(found, expected):
    return all(map(torch.equal, found, expected))


def test_this_torch_lends_its_threads():
    found = parallel_functions()
    assert found["torch_parallel_for"] or torch.__version__ < "2.10"
    assert found["GOMP_parallel"] or sys.platform != "linux"


@pytest.mark.parametrize("without", ["torch_parallel_for", "GOMP_parallel"])
def test_results_do_not_depend_on_the_threads(work, threads, without, monkeypatch):
    threads(1)
    expected = work()
    monkeypatch.setattr(kernels, "parallel_functions", lambda: parallel_functions() | {without: 0})
    with using(cpu_backend(), "cpu"):
        for count in 2, 5, 3:
            threads(count)
            assert same(work(), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_set_num_threads_rules_how_many_run(threads):
    weight = torch.randn(1024, 1024)

    def started_by_a_kernel(count):
        threads(count)
        before = set(os.listdir("/proc/self/task"))
        F.quantize_nf4(weight)
        return len(set(os.listdir("/proc/self/task")) - before)

    for count in 1, 4:
        with ThreadPoolExecutor(1) as pool:  # OpenMP gives each new thread helpers of its own
            assert pool.submit(started_by_a_kernel, count).result() == count - 1


def test_python_threads_at_once(work, threads):
    threads(2)
    expected = work()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: same(work(), expected), range(12)))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads(threads):
    threads(2)
    packed, state = F.quantize_nf4(torch.randn(1024, 1024))
    x = torch.randn(3, 1024)
    expected = F.matmul_4bit(x, packed, state)

    def child():
        sys.exit(not torch.equal(F.matmul_4bit(x, packed, state), expected))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
