"""What calibration learns about the inputs of a weight."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..layer_search import dense_stack, expert_projections

# With fewer tokens than this, a layer or an expert is treated as if its inputs were unknown.
FEWEST_TOKENS = 64
_ROWS_AT_ONCE = 4096
# What a column's energy gains in damping: this share of itself, and this share of the columns' mean.
_OWN_SHARE, _MEAN_SHARE = 0.2, 0.3


class Moments(Protocol):
    """For a stack of weights, or a single one, the damped second moments of the inputs."""

    def energies(self) -> Tensor:
        """The diagonals of all the matrices: (stack, in_features)."""

    def matrices(self, first: int, end: int) -> Tensor:
        """A new tensor of (end - first, in_features, in_features)."""


def is_informative(energy: Tensor, tokens: int) -> bool:
    return tokens >= FEWEST_TOKENS and 0 < float(energy.mean()) < torch.inf


def _damped_energy(energy: Tensor, tokens: int) -> Tensor:
    """A matrix's new diagonal, once it has been divided by the mean of its old one.

    Inputs of another kind than the calibration's have other correlations, and use columns that it left quiet. So
    correlations are shrunk, the more so the fewer tokens there were, and every column gets some of the mean energy.
    """
    if not is_informative(energy, tokens):
        return torch.ones_like(energy)
    return energy / energy.mean() * (1 + _OWN_SHARE + len(energy) / (2 * tokens)) + _MEAN_SHARE


def _damped(gram: Tensor, tokens: int) -> Tensor:
    energy = gram.diagonal()
    matrix = gram / energy.mean() if is_informative(energy, tokens) else torch.zeros_like(gram)
    matrix.diagonal().copy_(_damped_energy(energy, tokens))
    return matrix


def _to_median(rows: Tensor) -> Tensor:
    """A column of factors that shorten the longer rows to the median length of those that are not zero.

    A few tokens, such as a text's first, have activations thousands of times as large, and would drown all others.
    """
    lengths: Tensor = rows.norm(dim=1, keepdim=True)
    return (lengths.where(lengths > 0, torch.nan).nanmedian() / lengths).nan_to_num(1).clamp(max=1)


class LayerMoments:
    """Sums over the inputs x that a linear layer gets in the quantized model, and y in the original one."""

    def __init__(self, weight: Tensor) -> None:
        self.tokens = 0
        self._gram = weight.new_zeros(weight.shape[1], weight.shape[1], dtype=torch.float32)  # xᵀx
        self._drift = torch.zeros_like(self._gram)  # xᵀ(y - x)
        self._shortfall: Tensor | None = None

    def add(self, x: Tensor, y: Tensor | None, shortfall: Tensor | None = None) -> None:
        """`shortfall` is what the block's result lacks of the original's, if the layer's result is added to that."""
        x = x.to(self._gram)
        factors = _to_median(x)
        scaled = x * factors
        self.tokens += len(x)
        self._gram.addmm_(scaled.T, scaled)
        if y is not None and y.shape == x.shape:
            drift = y.to(x) - x
            # Where a router has chosen differently, the two rows are not the same token.
            same = drift.square().sum(1, keepdim=True) < x.square().sum(1, keepdim=True) / 2
            self._drift.addmm_(scaled.T, (drift * factors).where(same, 0.0))
        if shortfall is not None:
            term = scaled.T @ (shortfall * _to_median(shortfall) * factors).nan_to_num(0, 0, 0)
            self._shortfall = term if self._shortfall is None else self._shortfall.add_(term)

    @property
    def is_informative(self) -> bool:
        return is_informative(self._gram.diagonal(), self.tokens)

    def energies(self) -> Tensor:
        return _damped_energy(self._gram.diagonal(), self.tokens)[None]

    def matrices(self, first: int, end: int) -> Tensor:
        return _damped(self._gram, self.tokens)[None]

    def corrected(self, weight: Tensor) -> Tensor:
        """The float32 weight that best turns x into the original layer's results, and so undoes earlier errors."""
        factor, failed = torch.linalg.cholesky_ex(self.matrices(0, 1)[0])
        missing = self._drift @ weight.T
        if self._shortfall is not None:
            # It also has the errors that went past this layer. Undoing half of those fits the calibration's text less.
            missing.lerp_(self._shortfall, 0.5)
        change = torch.cholesky_solve(missing / self._gram.diagonal().mean(), factor)
        return weight if failed else weight + change.T


class Routed:
    """The tokens that fused experts were given. They take less memory than every expert's matrices would."""

    def __init__(self) -> None:
        self._calls: list[list[Tensor]] = []

    def add(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
        call = hidden_states, top_k_index, top_k_weights
        self._calls.append([each.reshape(-1, each.shape[-1]).to("cpu", copy=True) for each in call])

    def rows(self, expert: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of an expert's tokens at a time, with a column of the router's weights."""
        if len(self._calls) > 1:
            self._calls = [[torch.cat(each) for each in zip(*self._calls, strict=True)]]
        for hidden, index, weights in self._calls:
            for places in (index == expert).nonzero().split(_ROWS_AT_ONCE):
                tokens, slots = places.unbind(1)
                yield hidden[tokens].to(device), weights[tokens, slots, None].to(device)


class ExpertMoments:
    """Those of one of the two projections of fused `experts`, in which a token counts as much as the router says."""

    def __init__(self, routed: Routed, experts: nn.Module, projection: str) -> None:
        self._routed, self._experts, self._stack = routed, experts, dense_stack(experts, projection)
        self._is_first = projection == expert_projections(experts)[0]

    def energies(self) -> Tensor:
        sums = (self._sum(each, lambda x: x.square().sum(0)) for each in range(len(self._stack)))
        return torch.stack([_damped_energy(*each) for each in sums])

    def matrices(self, first: int, end: int) -> Tensor:
        return torch.stack([_damped(*self._sum(each, lambda x: x.T @ x)) for each in range(first, end)])

    def _sum(self, expert: int, term: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        total, tokens = term(self._stack.new_zeros(0, self._stack.shape[2], dtype=torch.float32)), 0
        for x, weights in self._routed.rows(expert, self._stack.device):
            total += term((x if self._is_first else self._activations(expert, x)).float() * weights)
            tokens += len(x)
        return total, tokens

    def _activations(self, expert: int, x: Tensor) -> Tensor:
        experts: Any = self._experts
        name = expert_projections(experts)[0]
        weight, bias = dense_stack(experts, name)[expert], experts._parameters.get(f"{name}_bias")
        x = nn.functional.linear(x.to(weight.dtype), weight, None if bias is None else bias[expert])
        activations: Tensor = experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)
        return activations
