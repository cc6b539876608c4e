"""torch's modes, tracers and transforms see every product, and differentiate it rightly."""

import copy
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import bnb_core.functional as F
from bnb_core import nn
from bnb_core.nn.parametrize import replace_parameter_4bit

N, K, ROWS = 32, 64, 4


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.GroupedLinear4bit(nn.Params4bit(torch.randn(2, N, K) / 8))
        self.register_buffer("experts", torch.tensor([0, 1, 1, 1]))
        self.register_buffer("starts", torch.tensor([1], dtype=torch.int32))

    def forward(self, x):
        return self.stack(x, self.experts, self.starts)


def parametrized():
    replace_parameter_4bit(layer := torch.nn.Linear(K, N), "weight", compress_statistics=True)
    return layer


# Each layer, and the operator that does its work.
LAYERS = {
    "nf4": (lambda: nn.LinearNF4(K, N, compute_dtype=torch.float32), "gemm_4bit"),
    "int8": (lambda: nn.Linear8bitLt(K, N, has_fp16_weights=False, threshold=2.5), "int8_linear"),
    "int8-trainable": (lambda: nn.Linear8bitLt(K, N), "int8_linear_trainable"),
    "experts": (Experts, "grouped_gemm_4bit"),
    "parametrized": (parametrized, "dequantize_4bit"),
}


@pytest.fixture(params=LAYERS)
def kind(request):
    return request.param


@pytest.fixture
def layer(kind, device):
    return LAYERS[kind][0]().to(device)


@pytest.fixture
def x(device):
    return torch.randn(ROWS, K, device=device)


@pytest.fixture
def matrices(layer, kind):
    """For each row of input, the dense weight that its derivatives go through."""
    if kind == "experts":
        return F.dequantize_4bit(layer.stack.weight, layer.stack.weight.quant_state)[layer.experts]
    weight = layer.weight
    if kind == "nf4":
        weight = F.dequantize_4bit(weight, weight.quant_state)
    elif kind == "int8":
        weight = F.int8_vectorwise_dequant(weight.data, weight.SCB)
    return weight.detach().expand(ROWS, N, K)


def forwards(matrices, v):
    return torch.einsum("rnk,rk->rn", matrices, v)


def backwards(matrices, v):
    return torch.einsum("rnk,rn->rk", matrices, v)


def near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=["plain", "pre-dispatch"])
def test_make_fx_records_the_product(layer, x, options):
    graph, other = make_fx(layer, **options)(x), torch.randn_like(x)
    assert torch.equal(graph(other), layer(other))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_real_tensors_in_a_fake_mode_come_to_no_harm(layer, x, with_gradients):
    expected = copy.deepcopy(layer)(x)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(with_gradients):
        assert layer(x).shape == (ROWS, N)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_operator(layer, kind, x, base):
    seen = []

    def note(self, func, types, args=(), kwargs=None):
        seen.append(str(func))
        return func(*args, **kwargs or {})

    method = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Logging", (base,), {method: note})():
        y = layer(x)
    assert seen.count(f"bnb_core.{LAYERS[kind][1]}.default") == 1
    assert torch.equal(y, layer(x))


def test_flops_are_those_of_a_dense_layer(layer, kind, x):
    with FlopCounterMode(display=False) as counter:
        y = layer(x.requires_grad_())
        assert counter.get_total_flops() == 2 * ROWS * N * K
        y.sum().backward()
    assert counter.get_total_flops() == (3 if kind == "int8-trainable" else 2) * 2 * ROWS * N * K


def test_the_flop_counter_may_be_imported_later():
    code = """
import sys, torch, bnb_core
assert "torch.utils.flop_counter" not in sys.modules
layer = bnb_core.nn.LinearNF4(64, 8).to("cpu")
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    layer(torch.ones(3, 64))
assert counter.get_total_flops() == 2 * 3 * 64 * 8
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dim", [0, 2])
def test_vmap_is_a_loop(layer, device, dim):
    xs = torch.randn(3, ROWS, K, device=device)
    near(torch.vmap(layer, dim)(xs.movedim(0, dim)), torch.stack([layer(x) for x in xs]))


def test_func_grad_and_its_vmap(layer, matrices, device):
    xs = torch.randn(3, ROWS, K, device=device)
    gradient = torch.func.grad(lambda x: layer(x).square().sum())
    expected = torch.stack([backwards(matrices, 2 * layer(x)) for x in xs])
    near(gradient(xs[0]), expected[0])
    near(torch.vmap(gradient)(xs), expected)


def test_jacobians_both_ways(layer, matrices, x):
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        near(jacobian(layer)(x).diagonal(0, 0, 2).permute(2, 0, 1), matrices)


def test_vjp_after_its_transform_has_returned(layer, matrices, x):
    y, pull_back = torch.func.vjp(layer, x)
    near(pull_back(y)[0], backwards(matrices, y))


def test_an_input_that_outlived_a_transform(layer, x):
    escaped = []
    torch.func.grad(lambda x: escaped.append(2 * x) or x.sum())(x)
    assert torch.equal(layer(escaped[0]), layer(2 * x))


def test_a_batch_of_gradients(layer, matrices, x):
    jacobian = torch.autograd.functional.jacobian(layer, x, vectorize=True)
    near(jacobian.diagonal(0, 0, 2).permute(2, 0, 1), matrices)


def test_hessian(layer, matrices, x):
    hessian = torch.func.hessian(lambda x: layer(x).square().sum())(x)
    near(hessian.diagonal(0, 0, 2).permute(2, 0, 1), 2 * matrices.mT @ matrices)


@pytest.mark.torch_since("2.8")
def test_func_grad_in_a_compiled_function(layer, matrices, x):
    expected = backwards(matrices, 2 * layer(x))
    torch.compiler.reset()
    near(torch.compile(torch.func.grad(lambda x: layer(x).square().sum()), backend="aot_eager")(x), expected)


def test_functionalize(layer, x):
    assert torch.equal(torch.func.functionalize(layer)(x), layer(x))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_forward_mode(layer, matrices, x, with_gradients):
    tangent = torch.randn_like(x)
    with forward_ad.dual_level(), torch.set_grad_enabled(with_gradients):
        dual = forward_ad.make_dual(x, tangent)
        found = forward_ad.unpack_dual(dual[:, :N] + layer(dual)).tangent
    near(found, tangent[:, :N] + forwards(matrices, tangent))


def test_tangents_of_a_bias_and_of_a_trainable_weight(x):
    primals = torch.randn(N, K).to(x), torch.randn(N).to(x)
    tangents = tuple(map(torch.randn_like, primals))
    _, found = torch.func.jvp(lambda weight, bias: F.matmul(x, weight, bias=bias), primals, tangents)
    near(found, torch.nn.functional.linear(x, *tangents))


@pytest.mark.torch_since("2.8")
def test_gradients_pass_through_an_exported_model(layer, matrices, x):
    exported, grad = torch.export.export(layer, (x,)).module(), torch.randn(ROWS, N).to(x)
    y = exported(x.requires_grad_())
    assert torch.equal(y, layer(x))
    near(torch.autograd.grad(y, x, grad)[0], backwards(matrices, grad))
    near(torch.func.vjp(exported, x.detach())[1](grad)[0], backwards(matrices, grad))


def test_second_derivative(layer, matrices, x):
    (first,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
    direction = torch.randn_like(x)
    near(torch.autograd.grad(first, x, direction)[0], 2 * backwards(matrices, forwards(matrices, direction)))


@pytest.mark.parametrize("leading", [(), (1,)], ids=["matrix", "3-d"])
def test_the_result_may_be_changed_in_place(layer, kind, matrices, x, leading):
    x.requires_grad_()
    y = layer(x if kind == "experts" else x.view(*leading, ROWS, K)).relu_().view(ROWS, N)
    near(torch.autograd.grad(y.sum(), x)[0], backwards(matrices, (y > 0).float()))


@pytest.mark.torch_since("2.8")
@pytest.mark.parametrize("kind", ["nf4", "int8", "experts"])
def test_save_on_cpu_moves_no_frozen_weight(layer, matrices, x):
    saving = torch.autograd.graph.save_on_cpu()
    with saving:
        y = layer(x.requires_grad_())
    assert y.grad_fn.saved_tensors == ()
    near(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], matrices.sum(1))
    next(each for each in layer.parameters() if not each.requires_grad).detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_from_inference_mode_can_be_trained_through(x):
    with torch.inference_mode():
        packed, state = F.quantize_nf4(weight := torch.randn(N, K).to(x), compress_statistics=True)
        int8 = F.MatmulLtState()
        int8.CB, int8.SCB, _ = F.int8_vectorwise_quant(weight)
    y = F.matmul_4bit(x.requires_grad_(), packed, state) + F.matmul(x, int8.CB, state=int8)
    dense = F.dequantize_4bit(packed, state) + F.int8_vectorwise_dequant(int8.CB, int8.SCB)
    near(torch.autograd.grad(y.sum(), x)[0], dense.sum(0).expand_as(x))


@pytest.mark.parametrize("name", ["4bit", "blockwise"])
def test_autograd_notices_a_write_into_what_it_saved(x, name):
    quantized, out = getattr(F, f"quantize_{name}")(x), torch.ones_like(x)
    y = out * x.clone().requires_grad_()
    getattr(F, f"dequantize_{name}")(*quantized, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("make", [nn.EmbeddingNF4, nn.Embedding8bit])
def test_embeddings_are_seen_too(device, make):
    table, rows = make(10, K).to(device), torch.randint(10, (2, 3), device=device)
    assert torch.equal(make_fx(table)(rows)(rows.flip(0)), table(rows.flip(0)))
    assert torch.equal(torch.vmap(table, 1)(rows), table(rows.T))


def test_plain_calls_skip_the_dispatcher(layer, x):
    with torch.device(x.device), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x.requires_grad_()).sum().backward()
    assert [event.name for event in profile.events() if event.name.startswith("bnb_core::")] == []
