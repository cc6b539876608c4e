"""Plans for the transposed 4-bit product of few tokens. The kernel's side of them is in matmul4_transposed.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from ....formats.sizes import ceil_div
from ....plugins.cuda.table.matmul4_large import (
    STAGE,
    TABLES_BYTES,
    TRANSPOSED,
    TRANSPOSED_COLUMNS,
    TRANSPOSED_SLOTS,
    TRANSPOSED_TOKENS,
)
from .large_plan import reads
from .plan import SHARED_RESERVED_PER_CTA, Limits, Problem

_MOST_GROUPS = 65535
# A split costs as much as a few stages.
_FEWEST_STAGES = 4


class TransposedPlan(NamedTuple):
    """Tiles of `tokens`, with the weight's rows dealt to `splits` CTAs. It serves any number of tokens."""

    tokens: int
    splits: int

    @property
    def shared_bytes(self) -> int:
        return TABLES_BYTES + TRANSPOSED_SLOTS * STAGE * (TRANSPOSED_COLUMNS // 2 + 2 * self.tokens + 8)

    def kernel(self, kind: str) -> str:
        return f"{TRANSPOSED}_{kind}_{self.tokens}"

    def serves(self, problem: Problem, limits: Limits) -> bool:
        return (
            TRANSPOSED in limits.families
            and reads(problem)
            and self.shared_bytes <= limits.shared_per_block
            and problem.k <= _MOST_GROUPS * TRANSPOSED_COLUMNS
            and (self.splits == 1 or problem.m * problem.k < 1 << 31)
        )

    def __str__(self) -> str:
        split = f"N split {self.splits} ways" if self.splits > 1 else "N not split"
        return f"tiles of {self.tokens} tokens by {TRANSPOSED_COLUMNS} columns, {split}"


def default(problem: Problem, limits: Limits) -> TransposedPlan:
    """The narrowest tile that holds an expert's tokens, with as many splits as fill the GPU once."""
    m, n, k, _, experts = problem
    busy = min(experts, m)
    # Routing is uneven, so leave room for more than an expert's share.
    share = m if experts == 1 else ceil_div(3 * m, 2 * busy)
    tokens = next((each for each in TRANSPOSED_TOKENS if share <= each), TRANSPOSED_TOKENS[-1])
    by_memory = limits.shared_per_multiprocessor // (TransposedPlan(tokens, 1).shared_bytes + SHARED_RESERVED_PER_CTA)
    resident = min(by_memory, 1 if tokens == TRANSPOSED_TOKENS[-1] else 2)
    ctas = max(busy, ceil_div(m, tokens)) * ceil_div(k, TRANSPOSED_COLUMNS)
    return TransposedPlan(tokens, max(1, min(resident * limits.multiprocessors // ctas, n // (_FEWEST_STAGES * STAGE))))


def candidates(problem: Problem, limits: Limits) -> Iterator[TransposedPlan]:
    """The default, and plans near it."""
    usual = default(problem, limits)
    splits = dict.fromkeys([usual.splits, ceil_div(usual.splits, 2), 2 * usual.splits])
    plans = (
        TransposedPlan(tokens, each) for tokens in dict.fromkeys([usual.tokens, *TRANSPOSED_TOKENS]) for each in splits
    )
    return (plan for plan in plans if plan.serves(problem, limits))
