"""Measures what quantizing has cost a model."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._torch.trees import map_tensors, tensors_in
from ..nn import Embedding4bit, Embedding8bit, Experts4bit, Linear4bit, Linear8bitLt
from .batches import Batch, evaluating, read_batches

QUANTIZED = Linear4bit, Linear8bitLt, Experts4bit, Embedding4bit, Embedding8bit
_IGNORED_LABEL = -100
# Distributions are compared in float32, this many logits at a time.
_LOGITS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Evaluation:
    """`kl_divergence` is the mean of KL(reference ‖ model) over `tokens` predictions, in nats. Sizes are in bytes.

    `layer_errors` has, worst first, each quantized layer's squared error on the inputs that it has in the reference,
    as a share of its squared output. The perplexities are None where the batches hold nothing to predict.
    """

    perplexity: float | None
    reference_perplexity: float | None
    kl_divergence: float
    top_token_agreement: float
    tokens: int
    size: int
    reference_size: int
    layer_errors: dict[str, float]

    def __str__(self) -> str:
        rows = [("Size", describe_sizes(self.size, self.reference_size))]
        if self.perplexity is not None:
            rows.append(("Perplexity", f"{self.perplexity:.3f}, from {self.reference_perplexity:.3f}"))
        rows.append(("KL divergence", f"{self.kl_divergence:.4f} nats, over {self.tokens:,} tokens"))
        rows.append(("Same top token", f"{self.top_token_agreement:.1%}"))
        for place, (name, error) in enumerate(list(self.layer_errors.items())[:5]):
            rows.append(("" if place else "Worst layers", f"{error:.2%} error in {name or 'the layer'}"))
        return "\n".join(f"{label:16}{text}" for label, text in rows)


def describe_sizes(size: int, original: int) -> str:
    unit, name = (1e9, "GB") if original >= 1e9 else (1e6, "MB") if original >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}, from {original / unit:.1f} {name} ({size / max(original, 1):.0%})"


def stored_size(model: nn.Module) -> int:
    """The bytes of a model's `state_dict`, in which a tied weight counts once."""
    tensors = {
        id(each) if each.is_meta else (each.device, each.data_ptr()): each.numel() * each.element_size()
        for each in tensors_in(dict(model.state_dict(keep_vars=True)))
    }
    return sum(tensors.values())


def evaluate(model: nn.Module, reference: nn.Module, batches: Iterable[Any], *, progress: bool = True) -> Evaluation:
    """Compare `model` with the unquantized `reference` on `batches` of their inputs: tensors, tuples or dicts.

    Both must return logits, alone, first in a tuple, or as `logits`. The perplexity is that of each next input
    token, or comes from the models' `loss` if there are `labels` other than the inputs, as for T5 or BERT.
    Padding is left out, by `attention_mask` or by labels of -100. The models may be on different devices.
    """
    if model is reference:
        raise ValueError("The model and the reference are one object; quantize works in place, so load a second copy")
    inputs = read_batches("batches", batches)
    sums: dict[str, float] = defaultdict(float)
    layers: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    with evaluating(model, reference), torch.no_grad():
        for batch in tqdm(inputs, desc="Evaluating", unit="batch", disable=not progress):
            with _layer_errors(model, reference, batch, layers):
                for name, value in _compare(batch, batch.run(model), batch.run(reference)):
                    sums[name] += value
    if not sums["tokens"]:
        raise ValueError("The batches hold only padding, so there is nothing to compare")

    def perplexity(name: str) -> float | None:
        return float(torch.tensor(sums[name] / sums["targets"], dtype=torch.float64).exp()) if sums["targets"] else None

    errors = {name: error / energy for name, (error, energy) in layers.items() if energy}
    return Evaluation(
        perplexity("loss"),
        perplexity("reference_loss"),
        sums["divergence"] / sums["tokens"],
        sums["agreed"] / sums["tokens"],
        int(sums["tokens"]),
        stored_size(model),
        stored_size(reference),
        dict(sorted(errors.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])),
    )


@contextlib.contextmanager
def _layer_errors(model: nn.Module, reference: nn.Module, batch: Batch, sums: dict[str, list[float]]) -> Iterator[None]:
    """Whenever a layer of the reference runs, its quantized twin gets the same input. Adds to two squared `sums`."""

    def compare(name: str, twin: nn.Module, layer: nn.Module, args: Any, kwargs: Any, exact: Tensor) -> None:
        device = next((each.device for each in twin.parameters() if not each.is_meta), exact.device)
        found = twin(*map_tensors(lambda each: each.to(device), (*args, *kwargs.values())))
        found, exact = batch.without_padding(found), batch.without_padding(exact).to(found.device, torch.float32)
        sums[name][0] += float((found - exact).square().sum())
        sums[name][1] += float(exact.square().sum())

    originals = dict(reference.named_modules())
    with contextlib.ExitStack() as hooks:
        for name, twin in model.named_modules():
            if isinstance(twin, QUANTIZED) and originals.get(name, twin) is not twin:
                hook = functools.partial(compare, name, twin)
                hooks.enter_context(originals[name].register_forward_hook(hook, with_kwargs=True))
        yield


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def _logits(result: Any) -> Tensor:
    logits = _field(result, "logits")
    if logits is None:
        logits = (
            next((each for each in tensors_in(result) if each.ndim), None)
            if isinstance(result, tuple | list)
            else result
        )
    if not (isinstance(logits, Tensor) and logits.is_floating_point() and logits.ndim):
        raise TypeError(f"The model returns a {type(result).__name__} without logits; pass a model that has its head")
    return logits


def _counted_and_targets(batch: Batch, logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each prediction, whether it counts, and the next input token if it is one of that."""
    places, named = logits.shape[:-1], batch.kwargs

    def fitting(value: Any) -> Tensor | None:
        return value.to(logits.device) if isinstance(value, Tensor) and value.shape == places else None

    decodes = "decoder_input_ids" in named
    ids = fitting(named.get("decoder_input_ids", named.get("input_ids", next(iter(batch.args), None))))
    mask, labels = (
        fitting(named.get("decoder_attention_mask" if decodes else "attention_mask")),
        fitting(named.get("labels")),
    )
    real = torch.ones(places, dtype=torch.bool, device=logits.device) if mask is None else mask.bool()
    counted = real if labels is None else labels != _IGNORED_LABEL
    targets = torch.full_like(counted, _IGNORED_LABEL, dtype=torch.int64)
    if ids is None or ids.is_floating_point() or ids.ndim < 2 or (ids >= logits.shape[-1]).any():
        return counted, targets
    # Labels that repeat the inputs are a causal model's. For any others, the model's own loss says how well it does.
    if labels is None or (not decodes and torch.equal(labels[counted], ids[counted])):
        counted = counted & real
        targets[..., :-1] = ids[..., 1:].long().where(counted[..., 1:] & real[..., :-1], _IGNORED_LABEL)
        counted |= targets != _IGNORED_LABEL  # the last token of a prompt predicts the first of its answer
    return counted, targets


def _compare(batch: Batch, result: Any, exact_result: Any) -> Iterator[tuple[str, float]]:
    """Terms of the sums over all batches."""
    logits, exact = _logits(result), _logits(exact_result)
    if logits.shape != exact.shape:
        raise ValueError(
            f"The model's logits are {tuple(logits.shape)} and the reference's {tuple(exact.shape)}; "
            "pass the model that was quantized as the reference"
        )
    counted, targets = _counted_and_targets(batch, logits)
    if _field(result, "loss") is not None and not (targets != _IGNORED_LABEL).any():
        yield "targets", (count := int(counted.sum()))
        yield "loss", float(_field(result, "loss")) * count if count else 0
        yield "reference_loss", float(_field(exact_result, "loss")) * count if count else 0

    logits, exact = logits.reshape(-1, logits.shape[-1]), exact.reshape(-1, logits.shape[-1])
    for rows in counted.flatten().nonzero()[:, 0].split(max(_LOGITS_AT_ONCE // logits.shape[1], 1)):
        q, p = (each[rows.to(each.device)].to(rows.device, torch.float32).log_softmax(1) for each in (logits, exact))
        wanted = targets.flatten()[rows]
        yield "tokens", len(rows)
        yield "divergence", float((p.exp() * (p - q)).where(p != -math.inf, 0.0).sum())
        yield "agreed", int(((p.argmax(1) == q.argmax(1)) & ~q[:, 0].isnan()).sum())
        yield "targets", int((wanted != _IGNORED_LABEL).sum())
        yield "loss", float(nn.functional.nll_loss(q, wanted, reduction="sum"))
        yield "reference_loss", float(nn.functional.nll_loss(p, wanted, reduction="sum"))
