import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from bnb_core._torch.deferred import deferred_linear
from bnb_core.ops import cross_entropy
from bnb_core.ops.cross_entropy import score, summed_cross_entropy

ROWS, WIDTH, WORDS = (3, 11), 32, 50


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 7 * WORDS)


def operands(device="cpu", dtype=torch.float32):
    x, weight, bias = (
        torch.randn(size, device=device).to(dtype) for size in ((*ROWS, WIDTH), (WORDS, WIDTH), (WORDS,))
    )
    labels = torch.randint(WORDS, ROWS, device=device)
    return x.requires_grad_(), weight / 4, bias, labels.masked_fill(labels % 4 == 0, -100)


def torch_loss(logits, labels, ignored):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), ignore_index=ignored, reduction="sum")


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


# What a model may do between its head and its loss, and whether the logits are still never computed whole.
CHANGES = {
    "nothing": (lambda logits: logits, True),
    "soft cap": (lambda logits: torch.tanh(logits / 3) * 3, True),
    "cast": (lambda logits: logits.double().contiguous().float(), True),
    "in place": (lambda logits: logits.div_(2), False),
    "in place on a view": (lambda logits: (logits[..., :5].zero_(), logits)[1], False),
    "in place when detached": (lambda logits: (logits.detach().mul_(2), logits)[1], False),
    "a tensor": (lambda logits: logits * torch.linspace(0, 2, WORDS), False),
    "its own gradient": (Reversed.apply, False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_loss_and_gradient_are_torchs(name):
    (x, *head, labels), (change, stays_deferred), chunks = operands(), CHANGES[name], []
    expected = torch_loss(change(F.linear(x, *head)), labels, -100)
    logits = change(deferred_linear(x, *head))
    loss = summed_cross_entropy(logits, labels, -100, lambda *args: chunks.append(len(args[0])) or score(*args))
    torch.testing.assert_close(
        (loss, *torch.autograd.grad(loss / 3, x)), (expected, *torch.autograd.grad(expected / 3, x))
    )
    assert chunks == [7, 7, 7, 7, 5]
    assert (getattr(logits, "_values_now", 0) is None) == stays_deferred


def test_the_loss_scalers_factor_does_not_overflow_float16(device):
    x, weight, bias, labels = operands(device, torch.float16)
    exact = torch_loss(F.linear(x.float(), weight.float(), bias.float()), labels, -100)
    loss = summed_cross_entropy(deferred_linear(x, weight, bias), labels, -100)
    (found,), (wanted,) = (torch.autograd.grad(each * 2**16 / labels.numel(), x) for each in (loss, exact))
    assert (found - wanted).float().norm() < 3e-3 * wanted.float().norm()


def test_a_mean_over_no_labels_leaves_the_gradient_zero(device):
    x, *head, labels = operands(device)
    loss = summed_cross_entropy(deferred_linear(x, *head), labels.fill_(-100), -100) / (labels != -100).sum()
    assert loss.isnan()  # as torch's is
    assert torch.equal(*torch.autograd.grad(loss, x), torch.zeros_like(x))


def test_a_second_derivative_is_refused():
    x, *head, labels = operands()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(summed_cross_entropy(deferred_linear(x, *head), labels, -100), x, create_graph=True)


def test_without_gradients_the_loss_is_the_same():
    x, *head, labels = operands()
    logits = F.linear(x.detach(), *head)
    torch.testing.assert_close(summed_cross_entropy(logits, labels, -100), torch_loss(logits, labels, -100))


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_outside_the_vocabulary_is_refused(label):
    x, *head, labels = operands()
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        summed_cross_entropy(deferred_linear(x, *head), labels.fill_(label), -100)


def test_too_few_labels_are_refused():
    x, *head, labels = operands()
    with pytest.raises(ValueError, match="a label for each position"):
        summed_cross_entropy(deferred_linear(x, *head), labels[:, 1:], -100)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: torch.cat([logits[:1], logits[1:]]),
        lambda logits: logits.to("cpu", torch.float64).float(),
    ],
)
def test_deferred_logits_read_like_any_tensor(read):
    x, *head, _ = operands()
    torch.testing.assert_close(read(deferred_linear(x, *head)), F.linear(x, *head))


def test_gradients_flow_through_the_loss_and_the_logits_together():
    x, *head, labels = operands()

    def gradient(linear, loss):
        logits = torch.tanh(linear(x, *head))
        return torch.autograd.grad(loss(logits, labels, -100) + logits.logsumexp(-1).square().sum(), x)

    torch.testing.assert_close(gradient(deferred_linear, summed_cross_entropy), gradient(F.linear, torch_loss))


def test_logits_of_a_changed_head_are_refused():
    x, weight, bias, _ = operands()
    logits = deferred_linear(x, weight, bias)
    weight.zero_()
    with pytest.raises(RuntimeError, match="changed in place since the forward"):
        logits.sum()
