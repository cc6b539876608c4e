"""Code books: the values that quantized codes stand for."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.types import Device

from .._torch.devices import default_kind
from .._torch.dispatch import is_watched
from .four_bit_types import FOUR_BIT_TYPES

BOOK_SIZE = 256
_CPU = torch.device("cpu")
# Adding zero gives the +0 that stored tables have where FP4 decodes to -0.
_STORED_4BIT = {name: tuple(value + 0.0 for value in kind.values) for name, kind in FOUR_BIT_TYPES.items()}


def _float32(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float32, device=_CPU)


def _padded_and_sorted(values: list[float]) -> Tensor:
    return _float32(sorted(values + [0.0] * (BOOK_SIZE - len(values))))


def _check_bits(total_bits: int) -> None:
    if not 1 < total_bits <= 8:
        raise ValueError(f"total_bits must be from 2 to 8, as a code is at most one byte, but it is {total_bits}")


def create_dynamic_map(signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8) -> Tensor:
    """The dynamic book: each decade below 1 is split evenly, into twice as many cells as the decade below it."""
    _check_bits(total_bits)
    if signed:  # more decades than the bits can tell apart mean as many as they can
        max_exponent_bits = min(max_exponent_bits, total_bits - 1)
    spare_bits = total_bits - 1 - max_exponent_bits
    if max_exponent_bits < 1 or spare_bits < 0 or (spare_bits and not signed):
        allowed = "at least 1" if signed else total_bits - 1
        raise ValueError(f"max_exponent_bits must be {allowed} for this book, but it is {max_exponent_bits}")

    def centres(cells: int, scale: float) -> list[float]:
        # Stored books were computed in float32; float64 would change a quarter of the entries.
        edges = torch.linspace(0.1, 1, cells + 1, dtype=torch.float32, device=_CPU)
        return (scale * ((edges[:-1] + edges[1:]) / 2)).tolist()

    values = centres(2**spare_bits - 1, 1)
    for decade in range(max_exponent_bits):
        values += centres(2 ** (decade + spare_bits + (not signed)), 10 ** (decade + 1 - max_exponent_bits))
    if signed:
        values += [-value for value in values]
    return _padded_and_sorted([*values, 0.0, 1.0])


def create_normal_map(offset: float = 0.9677083, use_extra_value: bool = True) -> Tensor:
    """Evenly spaced quantiles of the normal distribution, from `offset` to the median: the source of NF4."""
    if not 0.5 < offset < 1:
        raise ValueError(f"offset is the outermost probability and must lie between 0.5 and 1, but it is {offset}")

    def quantiles(count: int) -> Tensor:
        probabilities = torch.linspace(offset, 0.5, count + 1, dtype=torch.float32, device=_CPU)[:-1]
        found: Tensor = torch.special.ndtri(probabilities.double())
        return found

    book = _padded_and_sorted(torch.cat([quantiles(8 if use_extra_value else 7), -quantiles(7)]).tolist())
    return book / book.max()


def create_fp8_map(signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8) -> Tensor:
    """The values of a small floating-point type, scaled so that the largest is 1."""
    _check_bits(total_bits)
    if exponent_bits < 1 or precision_bits < 0 or signed + exponent_bits + precision_bits != total_bits:
        raise ValueError(
            f"{int(signed)} sign, {exponent_bits} exponent and {precision_bits} precision bits do not make "
            f"a type of {total_bits} bits; they must add up, with at least one exponent bit"
        )
    bias = 2 ** (exponent_bits - 1)
    fractions = [mantissa / 2**precision_bits for mantissa in range(2**precision_bits)]
    values = [fraction * 2.0**-bias for fraction in fractions]
    values += [(1 + f) * 2.0 ** (bias + 1 - field) for field in range(1, 2**exponent_bits) for f in fractions]
    if signed:
        values += [-value for value in values]
    largest = max(values)
    # Dividing before rounding keeps an 8-bit exponent from overflowing float32.
    return _padded_and_sorted([value / largest for value in values])


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> Tensor:
    """Evenly spaced values up to 1. A book of fewer than 256 has zeros inserted in its middle."""
    _check_bits(total_bits)
    count = 2**total_bits - (signed and (add_zero or total_bits < 8))
    values = torch.linspace(-1 if signed else 0, 1, count, dtype=torch.float32, device=_CPU).tolist()
    return _float32(values[: count // 2] + [0.0] * (BOOK_SIZE - count) + values[count // 2 :])


def get_4bit_type(typename: str, device: Device = None, blocksize: int = 64) -> Tensor:
    """The 16 values of "nf4" or "fp4", in code order. They are the same for every `blocksize`."""
    if typename not in FOUR_BIT_TYPES:
        raise NotImplementedError(f"There is no 4-bit type {typename!r}; use 'nf4' or 'fp4'")
    if device is None:
        device = default_kind()
    return torch.tensor(_STORED_4BIT[typename], dtype=torch.float32, device=device)


# Plain numbers, which a tracer treats as constants.
_VALUES = {
    "signed": tuple(create_dynamic_map(signed=True).tolist()),
    "unsigned": tuple(create_dynamic_map(signed=False).tolist()),
    **_STORED_4BIT,
}
_shared: dict[tuple[str, torch.device], Tensor] = {}


def shared_book(name: str, device: torch.device) -> Tensor:
    """A dynamic book ("signed", "unsigned") or a 4-bit one ("nf4", "fp4") on a tensor's `device`.

    All callers get the same tensor, so clone it before changing or saving it. Safe during graph capture.
    """
    if torch.compiler.is_compiling():
        return torch.tensor(_VALUES[name], dtype=torch.float32, device=device)
    book = _shared.get((name, device))
    if book is not None:
        return book
    with torch.inference_mode(False):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A capture forbids copying from the host. Its result exists only on replay, so it cannot be kept.
            book = torch.empty(len(_VALUES[name]), dtype=torch.float32, device=device)
            for slot, pair in zip(
                book.view(torch.int64), _float32(_VALUES[name]).view(torch.int64).tolist(), strict=True
            ):
                slot.fill_(pair)
            return book
        book = torch.tensor(_VALUES[name], dtype=torch.float32, device=device)
    # What a mode or a transform makes must not outlive it.
    return book if is_watched() else _shared.setdefault((name, device), book)
