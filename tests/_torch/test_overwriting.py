"""Results that are written over their operands."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from bnb_core.functional import quantize_4bit

pytestmark = pytest.mark.torch_since("2.8")
ROWS, WIDTH, HIDDEN = 8192, 64, 512


def gated(product, x, back):
    gate, up = product(x), product(x + 1)
    return [back(gate.sigmoid() * up), back(gate * up.tanh())]


def an_operand_is_returned(product, x, back):
    gate, up = product(x), product(x + 1)
    return [back(gate.sigmoid() * up), back(gate * up.tanh()), gate.view(-1)]


def a_result_is_reduced(product, x, back):
    gate, up = product(x), product(x + 1)
    return [back(gate.sigmoid() * up), (gate * up.tanh()).sum(1)]


def one_result_needs_the_other(product, x, back):
    gate = product(x)
    return [back(gate * product(back(gate.sigmoid())))]


def traced(function, device, rows):
    packed, state = quantize_4bit(torch.randn(HIDDEN, WIDTH, device=device) / 8)

    def run(x, packed, absmax, dense):
        def product(x):
            return torch.ops.bnb_core.gemm_4bit(x, packed, [HIDDEN, WIDTH], absmax, state.blocksize, state.quant_type)

        return function(product, x, lambda y: y @ dense)

    inputs = torch.randn(rows, WIDTH, device=device), packed, state.absmax, torch.randn(HIDDEN, WIDTH, device=device)
    return make_fx(run, tracing_mode="fake")(*inputs), inputs


@pytest.mark.parametrize("function", [gated, an_operand_is_returned, a_result_is_reduced, one_result_needs_the_other])
def test_only_what_nothing_else_needs_is_overwritten(function):
    from bnb_core._torch.overwriting import overwrite_operands

    module, inputs = traced(function, "cpu", 4)
    expected = module(*inputs)
    overwrite_operands(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*inputs), expected)
    assert ("stored_over" in module.code) == (function is gated)


@pytest.mark.gpu
def test_the_results_take_no_memory_of_their_own(gpu):
    from bnb_core._torch.inductor import compile_by_inductor

    module, inputs = traced(gated, "cuda", ROWS)
    expected, compiled = module(*inputs), torch.compile(module, backend=compile_by_inductor)
    compiled(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = compiled(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 2.9 * ROWS * HIDDEN * 4
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
