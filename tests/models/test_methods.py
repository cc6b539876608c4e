"""`quantize(method=...)`: what each method gains, on any module, and what it must leave alone."""

import copy
import math

import pytest
import torch
from torch import nn

import bnb_core
from bnb_core import functional as F
from bnb_core.nn import Linear4bit

WIDTH = 96


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.5)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 128), nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH)

    def forward(self, x, gain=1.0):
        normed = self.drop(self.norm(x))
        return x + gain * self.down(self.gate(normed).sigmoid() * self.up(normed))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Residual() for _ in range(3))

    def forward(self, x, gain=1.0, attention_mask=None):
        for block in self.blocks:
            x = block(x, gain=gain)
        return x


class Looped(Stack):
    def forward(self, x):
        return super().forward(super().forward(x))


class LongSkip(Stack):
    """The last block needs a result from before its neighbour."""

    def forward(self, x):
        early = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](early) + early)


def inputs(count, device="cpu", width=WIDTH):
    """Batches in which a few directions carry most of the energy, as in trained models."""
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1)) / torch.arange(1, width + 1)[:, None]
    return [(torch.randn(4, 64, width) @ mixing).to(device) for _ in range(count)]


def quantized(model, **options):
    return bnb_core.quantize(copy.deepcopy(model), progress=False, **options)


def calibrated(model, calibration, **options):
    return quantized(model, method="calibrated", calibration=calibration, **options)


@torch.no_grad()
def error(model, dense, x):
    return float((model.eval()(x).float() - dense.eval()(x).float()).square().mean())


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_default_is_plain_quantizing(device):
    dense = nn.Linear(WIDTH, 32, device=device)
    for options, function in ({}, F.quantize_4bit), ({"method": "search"}, F.search_4bit):
        layer = quantized(dense, **options)
        packed, state = function(dense.weight, quant_type="nf4", compress_statistics=True)
        assert torch.equal(layer.weight.data, packed)
        assert torch.equal(layer.quant_state.absmax, state.absmax)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        pytest.param({}, torch.float32, id="nested"),
        pytest.param({"compress_statistics": False}, torch.bfloat16, id="plain"),
        pytest.param({"quant_type": "fp4", "blocksize": 256, "quant_storage": torch.float32}, torch.float16, id="fp4"),
    ],
)
def test_each_method_beats_the_one_before_in_the_same_format(device, options, dtype):
    dense, (x, *batches) = Stack().to(device, dtype), [each.to(dtype) for each in inputs(5, device)]
    models = [quantized(dense, method=method, **options) for method in ("nearest", "search")]
    models.append(calibrated(dense, batches, **options))
    nearest, search, best = (error(model, dense, x) for model in models)
    assert best < 0.4 * nearest
    assert search < 0.95 * nearest
    layouts = [{k: (v.dtype, "quant_state" in k or v.shape) for k, v in each.state_dict().items()} for each in models]
    assert layouts[0] == layouts[1] == layouts[2]
    models[0].load_state_dict(models[2].state_dict())
    assert error(models[0], dense, x) == best


@pytest.mark.parametrize(
    ("build", "width"),
    [
        pytest.param(lambda: nn.Linear(WIDTH, 64), WIDTH, id="a-layer-alone"),
        pytest.param(lambda: nn.Linear(77, 33), 77, id="blocks-across-rows"),
        pytest.param(lambda: nn.Sequential(nn.Linear(96, 64), nn.ReLU(True), nn.Linear(64, 9)), 96, id="in-place"),
        pytest.param(Residual, WIDTH, id="no-list"),
        pytest.param(Looped, WIDTH, id="called-twice"),
    ],
)
def test_any_module(build, width):
    dense, (x, *batches) = build(), inputs(5, width=width)
    assert error(calibrated(dense, batches), dense, x) < 0.5 * error(quantized(dense), dense, x)


def test_a_few_huge_tokens_do_not_drown_the_others():
    dense, (x, *batches) = nn.Linear(WIDTH, 64), inputs(5)
    without = error(calibrated(dense, batches), dense, x)
    for batch in batches:
        batch[:, 0, 7] = 3000
    assert error(calibrated(dense, batches), dense, x) < 1.2 * without


def test_a_residual_branch_undoes_errors_that_went_past_it():
    """Its weight is zero, so it has no error of its own, and any other value can only come from the earlier layer's."""
    dense, (x, *batches) = nn.Sequential(nn.Linear(WIDTH, WIDTH), Residual()), inputs(5)
    nn.init.zeros_(dense[1].down.weight)
    untouched = calibrated(dense, batches, skip="down")
    assert error(calibrated(dense, batches), dense, x) < 0.98 * error(untouched, dense, x)


@pytest.mark.parametrize("width", [64, 32])
def test_a_sibling_does_not_get_the_correction_of_another(width):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, width)

        def forward(self, x):
            return self.large(x), self.small(x)

    dense = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), Heads())
    nn.init.zeros_(dense[2].small.weight)
    assert not bnb_core.dequantize(calibrated(dense, inputs(4)))[2].small.weight.any()


def test_a_branch_that_is_scaled_gets_no_such_correction():
    dense = Stack()
    nn.init.zeros_(dense.blocks[1].down.weight)
    model = bnb_core.dequantize(calibrated(dense, [(each, -1.0) for each in inputs(4)]))
    assert not model.blocks[1].down.weight.any()


def test_blocks_that_cannot_be_skipped_are_rerun():
    dense, (x, *batches) = LongSkip(), inputs(5)
    with pytest.warns(UserWarning, match="reruns all earlier ones"):
        model = calibrated(dense, batches)
    assert error(model, dense, x) < 0.4 * error(quantized(dense), dense, x)


def test_tensors_tuples_dicts_and_generators_agree():
    dense, batches = Stack(), inputs(2)
    expected = calibrated(dense, batches)
    assert_same(calibrated(dense, ((x, 1.0) for x in batches)), expected)
    assert_same(calibrated(dense, [{"gain": 1.0, "x": x} for x in batches]), expected)


def test_padding_is_left_out():
    dense, (x,), mask = Stack(), inputs(1), torch.arange(64).expand(4, -1) < 40
    first, second = (
        calibrated(dense, [{"x": x.where(mask[..., None], filler), "attention_mask": mask}])
        for filler in (torch.randn_like(x), torch.zeros_like(x))
    )
    assert_same(first, second)


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(torch.zeros(256, WIDTH), id="dead"),
        pytest.param(torch.ones(3, WIDTH), id="too-few"),
        pytest.param(torch.full((256, WIDTH), math.nan), id="nan"),
        pytest.param(torch.full((256, WIDTH), 1e30), id="overflow"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*reruns all earlier ones")
def test_useless_inputs_fall_back_to_the_search(x):
    dense = nn.Linear(WIDTH, 64)
    with pytest.warns(UserWarning, match="1 of 1 layers"):
        model = calibrated(dense, [x])
    assert_same(model, quantized(dense, method="search"))


def test_singular_inputs_do_little_harm_elsewhere():
    dense, x = nn.Linear(WIDTH, 64), torch.randn(512, WIDTH)
    one_direction = torch.randn(256, 1) * torch.randn(WIDTH) * (torch.arange(WIDTH) % 2)
    assert error(calibrated(dense, [one_direction]), dense, x) < 1.3 * error(quantized(dense), dense, x)


def test_layers_that_are_never_called_get_the_search():
    dense = Stack()
    dense.spare, dense.blocks[1].spare = nn.Linear(64, 64), nn.Linear(64, 64)
    with pytest.warns(UserWarning, match="2 of 11 layers"):
        model, searched = calibrated(dense, inputs(1)), quantized(dense, method="search")
    for name in "spare", "blocks.1.spare":
        assert_same(model.get_submodule(name), searched.get_submodule(name))


def test_shared_weights_modes_and_inputs_stay():
    dense, batches = Stack(), inputs(1)
    dense.blocks[2].up.weight, before = dense.blocks[0].up.weight, batches[0].clone()
    dense.blocks[1].eval()
    model = calibrated(dense, batches, skip="down")
    assert model.blocks[2].up.weight is model.blocks[0].up.weight
    assert [block.drop.training for block in model.blocks] == [True, False, True]
    assert torch.equal(model.blocks[0].down.weight, dense.blocks[0].down.weight)
    assert torch.equal(batches[0], before)


def test_a_failing_batch_leaves_the_model_as_it_was():
    model = Stack()
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError):
        bnb_core.quantize(model, method="calibrated", calibration=[*inputs(1), torch.ones(2, 5)], progress=False)
    assert_same(model, before)
    assert not any("forward" in vars(each) or each._forward_pre_hooks for each in model.modules())


@pytest.mark.gpu
def test_a_model_on_the_cpu_calibrates_on_a_gpu():
    dense, (x, *batches) = Stack(), inputs(5)
    model = calibrated(dense, batches, device="cuda")
    assert all(each.is_cuda for each in model.parameters())
    on_cpu = error(calibrated(dense, batches), dense, x)
    assert error(model, dense.cuda(), x.cuda()) == pytest.approx(on_cpu, rel=0.2)


def test_the_search_makes_an_empty_model_ready_to_load():
    assert isinstance(quantized(nn.Linear(64, 64, device="meta"), method="search"), Linear4bit)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"method": "gptq"}, ValueError, "method must be"),
        ({"method": "search", "bits": 8}, ValueError, "only to bits=4"),
        ({"method": "calibrated"}, ValueError, "needs calibration="),
        ({"calibration": [torch.ones(1, 64)]}, ValueError, "pass method='calibrated'"),
        ({"method": "calibrated", "calibration": []}, ValueError, "calibration is empty"),
        ({"method": "calibrated", "calibration": torch.ones(1, 64)}, TypeError, "put a single batch in a list"),
        ({"method": "calibrated", "calibration": ["words"]}, TypeError, "tokenized first"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        quantized(nn.Linear(64, 64), **options)
