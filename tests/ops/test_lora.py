import pytest
import torch
from torch.utils.checkpoint import checkpoint

import closeness
from bnb_core.functional import dequantize_4bit, quantize_4bit
from bnb_core.ops.lora import flat_weight, lora_linear4

WIDTH = 128
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}


class Case:
    """Layers of several sizes and formats, with one adapter or two, with and without a bias."""

    def __init__(self, device, shape=(3, 7)):
        def leaf(*size):
            return torch.randn(size, device=device).mul_(0.1).requires_grad_()

        self.x, self.layers, self.dense = leaf(*shape, WIDTH), [], []
        self.leaves = [self.x]
        for n, ranks, kind, nested in (192, [8], "nf4", True), (64, [4, 3], "fp4", False), (33, [16], "nf4", False):
            packed, state = quantize_4bit(leaf(n, WIDTH).detach(), quant_type=kind, compress_statistics=nested)
            bias = None if nested else leaf(n)
            adapters = [(leaf(rank, WIDTH), leaf(n, rank), 24 / rank) for rank in ranks]
            self.layers.append((*flat_weight(state.weight(packed)), bias, adapters))
            self.dense.append(dequantize_4bit(packed, state))
            self.leaves += [each for adapter in adapters for each in adapter[:2]] + ([] if nested else [bias])

    def exact(self, masks=None):
        ys, masks = [], iter(masks or [1] * 4)
        for dense, (_, _, bias, adapters) in zip(self.dense, self.layers, strict=True):
            terms = [(self.x * next(masks)) @ down.T @ up.T * scaling for down, up, scaling in adapters]
            ys.append(torch.nn.functional.linear(self.x, dense, bias) + sum(terms))
        return ys

    def gradients(self, ys, **options):
        return torch.autograd.grad(sum(y.square().sum() for y in ys), self.leaves, **options)


def assert_near(found, wanted, tolerance):
    for one, other in zip(found, wanted, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        closeness.assert_near(one, other, tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(3, 7), (), (0,), (600,)])
def test_results_and_gradients_are_those_of_the_formula(device, dtype, shape):
    case = Case(device, shape)
    ys, exact = lora_linear4(case.x, dtype, case.layers), case.exact()
    assert_near([*ys, *case.gradients(ys)], [*exact, *case.gradients(exact)], TOLERANCES[dtype])


def test_with_dropout_each_adapter_reads_its_own_input(device):
    case = Case(device)
    masks = [torch.rand_like(case.x).round() for _ in range(4)]
    ys, exact = lora_linear4(case.x, torch.float32, case.layers, [case.x * each for each in masks]), case.exact(masks)
    assert_near([*ys, *case.gradients(ys)], [*exact, *case.gradients(exact)], 1e-5)


def test_siblings_are_one_node_whose_results_can_change_in_place():
    case = Case("cpu")
    ys = lora_linear4(case.x, torch.float32, case.layers)
    assert len({y.grad_fn for y in ys}) == 1
    exact = [y * 2 for y in case.exact()]
    assert_near(case.gradients([y.mul_(2) for y in ys]), case.gradients(exact), 1e-5)


def test_second_derivatives():
    case = Case("cpu")

    def penalized(ys):
        return torch.autograd.grad(
            sum(each.square().sum() for each in case.gradients(ys, create_graph=True)), case.leaves
        )

    assert_near(penalized(lora_linear4(case.x, torch.float32, case.layers)), penalized(case.exact()), 1e-4)


@pytest.mark.torch_since("2.8")
def test_weights_are_not_offloaded():
    case = Case("cpu")
    with torch.autograd.graph.save_on_cpu():
        ys = lora_linear4(case.x, torch.float32, case.layers)
    assert all(each.is_floating_point() for each in ys[0].grad_fn.saved_tensors)
    assert_near(case.gradients(ys), case.gradients(case.exact()), 1e-5)


def test_under_a_checkpoint_and_autocast(device):
    case = Case(device)
    with torch.autocast(device, torch.bfloat16):
        ys = checkpoint(lora_linear4, case.x, torch.float32, case.layers, use_reentrant=False)
    assert_near(case.gradients(ys), case.gradients(case.exact()), 1e-5)


@pytest.mark.parametrize("fault", [lambda up: up[:100], lambda up: up[:, :4], lambda up: up.to("meta")])
def test_an_adapter_that_does_not_fit_its_layer_is_refused(device, fault):
    """The kernels would read it by the layer's size, on the layer's device."""
    case = Case(device, (600,))
    *layer, [(down, up, scaling)] = case.layers[0]
    with pytest.raises(ValueError, match=r"LoRA's B must be \(192, 8\) on"):
        lora_linear4(case.x, torch.bfloat16, [(*layer, [(down, fault(up), scaling)])])
