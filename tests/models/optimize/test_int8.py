"""`optimize(model, int8=True)`, against plain peft with exact products."""

import copy
import math

import pytest
import torch

import bnb_core
from bnb_core.backends import Backend, backend_on, using
from bnb_core.models.optimize.cuda_graphs import PATIENCE
from models.optimize.families import DECODER, adapted, assert_same_step, batch, checkpointed, loss_of, obstacles, step
from models.optimize.test_cuda_graphs import replayed

ROWS, LENGTH, TOLERANCE = 32, 64, 6e-2


@pytest.fixture
def products(device, monkeypatch):
    """How many columns the low-rank term of each int8 product had."""
    backend, ranks = Backend() if device == "cpu" else backend_on(torch.empty(0, device=device).device), []
    if device == "cuda" and "rotated" not in getattr(backend, "families", ()):
        pytest.skip("this GPU keeps the exact product")
    multiply = backend.rotated_product

    def record(rows, weight, bias, dtype, extra=None, total=None):
        ranks.append(0 if extra is None else extra.left.shape[1])
        return multiply(rows, weight, bias, dtype, extra, total)

    monkeypatch.setattr(backend, "rotated_product", record)
    with using(backend, device):
        yield ranks


def models(device, compiler=None, dtype=torch.float32, layers=1, **options):
    plain = adapted("llama", device, dtype, layers, **options).eval()
    return plain, bnb_core.optimize(copy.deepcopy(plain), int8=True, compiler=compiler)


def long_batch(device):
    return batch("llama", device, rows=ROWS, length=LENGTH)


def wide_llama(monkeypatch):
    """Its k and v get 64 outputs, the fewest that can be rotated."""
    monkeypatch.setitem(DECODER, "num_key_value_heads", 4)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_both_passes_round_and_stay_near(device, products, monkeypatch, dropout):
    wide_llama(monkeypatch)
    plain, fast = (model.train() for model in models(device, lora_dropout=dropout))
    assert_same_step(plain, fast, long_batch(device), tolerance=TOLERANCE)
    # The inputs of q, k and v need no gradient. What dropout has passed, autograd differentiates.
    assert products == [4] * 7 + [0 if dropout else 4] * 4


@pytest.mark.torch_since("2.8")
def test_compiled_siblings_share_their_terms_and_are_replayed(device, compiler, products, monkeypatch):
    wide_llama(monkeypatch)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    plain, fast = (checkpointed(model.train()) for model in models(device, compiler, dtype=dtype, layers=2))
    for _ in range(PATIENCE + 2 if device == "cuda" else 1):
        assert_same_step(plain, fast, long_batch(device), tolerance=TOLERANCE)
    assert set(products) == {0, 4, 8, 12}
    assert obstacles(fast) == {}
    assert bool(replayed(fast)) == (device == "cuda")


def test_layers_that_cannot_be_rotated_stay_exact_beside_the_others(device, products):
    plain, fast = models(device)
    assert_same_step(plain, fast, long_batch(device), tolerance=TOLERANCE)
    routes = bnb_core.explain(fast, rows=ROWS * LENGTH).routes
    exact = {name.split(".")[-2] for name, route in routes.items() if "int8" not in (route.plan or "")}
    assert exact == {"k_proj", "v_proj"}
    assert len(products) == 5 + 4


def test_prompts_round_but_short_calls_do_not_and_it_can_be_undone(device, products):
    (plain, fast), tokens = models(device), long_batch(device)["input_ids"]
    with torch.no_grad():
        assert torch.equal(fast(tokens[:1]).logits, plain(tokens[:1]).logits)
        assert not products
        exact = plain(tokens).logits
        assert 0 < (fast(tokens).logits - exact).norm() < TOLERANCE * exact.norm()
        assert torch.equal(bnb_core.optimize(fast)(tokens).logits, exact)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_an_overflow_reaches_every_gradient_upstream(device, products):
    _, fast = models(device, layers=2)
    first_block = fast.get_base_model().model.layers[0]

    def overflowing(model, inputs):
        def spoil(module, args, output):
            output.register_hook(lambda grad: grad.index_fill(1, torch.tensor([3], device=device), math.inf))

        with first_block.mlp.register_forward_hook(spoil):
            return loss_of(model, inputs)

    gradients = step(fast, long_batch(device), overflowing)[1]
    assert products
    assert all(gradient.isfinite().all() == (".layers.1." in name) for name, gradient in gradients.items())
