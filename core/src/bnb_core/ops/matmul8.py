"""The whole LLM.int8 product, and its operators. Its gradients are those of the unquantized product."""

import logging
from collections.abc import Callable

from torch import Tensor, is_grad_enabled

from .._torch.autocast import without_autocast
from ..backends import backend_on
from ..formats.weight8 import OutlierList, Weight8
from .checks import check_memory
from .gradients import Derivative, differentiable
from .int8 import MAX_ROWS, checked_layer, int8_dequantize
from .library import needs_dispatcher, operator
from .prepared import recall, remember

Outliers = Tensor | OutlierList | None
_log = logging.getLogger("bnb_core")


def matmul8(
    x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float, master: Tensor | None = None
) -> tuple[Tensor, Outliers]:
    """x·Wᵀ + bias in the dtype of `x`, and the outlier columns, which a call through the dispatcher does not tell.

    `master` is the floating-point weight that `weight` was made from, if gradients are to go through it.
    """
    if needs_dispatcher(x, weight.codes, bias, master):
        if master is None:
            return int8_linear(x, *weight, bias, threshold), None
        return int8_linear_trainable(x, *weight, bias, threshold, master), None
    if not (is_grad_enabled() and _TRAINABLE.is_needed((x, None, None, bias, None, master))):
        return _product(x, weight, bias, threshold)
    found: list[Outliers] = []

    def run(x: Tensor, *rest: object) -> Tensor:
        y, outliers = _product(x, weight, bias, threshold)
        found.append(outliers)
        return y

    arguments = (_FROZEN, x, *weight, bias) if master is None else (_TRAINABLE, x, None, None, bias, None, master)
    return differentiable(run, *arguments), found[0]


def _product(x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> tuple[Tensor, Outliers]:
    (codes, scales), x, device, dtype, sizes = weight, x.contiguous(), x.device, x.dtype, x.shape
    backend = backend_on(device)
    if bias is not None and bias.dtype is not dtype and bias.dtype not in backend.bias_dtypes:
        check_memory("The bias", bias)
        bias = bias.to(dtype)
    operands = codes, scales, bias
    settings = backend, device, dtype, sizes and sizes[-1], float(threshold), codes.shape
    product: Callable[..., tuple[Tensor, Outliers]] | None
    product, facts = recall(scales, False, operands, settings)
    if product is None or not x.data_ptr() or x.numel() > MAX_ROWS:
        for name, tensor in ("The input", x), ("The weight", codes), ("SCB", scales), ("The bias", bias):
            check_memory(name, tensor)
        weight, bias = checked_layer(x, weight, bias, threshold)
        product = backend.prepare_int8(x, weight, bias, threshold)
        # An operand that was copied for this call does not last.
        if all(dense is given for dense, given in zip((*weight, bias), operands, strict=True)):
            remember(scales, False, facts, product)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("int8 %s by %s: %s", tuple(codes.shape), tuple(sizes), backend.route_int8(x, weight, threshold))
    return product(x, weight, bias)


def dense_product(v: Tensor, transposed: bool, weight: Weight8 | Tensor) -> Tensor:
    """v·Wᵀ, or v·W if `transposed`, without quantizing `v`."""
    dense = weight.type(v.dtype) if isinstance(weight, Tensor) else int8_dequantize(*weight, v.dtype)
    with without_autocast(v):  # torch.compile runs a backward under its forward's autocast
        return v @ (dense if transposed else dense.T)


_FROZEN = Derivative(lambda v, back, codes, scales, *_: dense_product(v, back, Weight8(codes, scales)), bias=3)
_TRAINABLE = Derivative(lambda v, back, *args: dense_product(v, back, args[-1]), bias=3, weight=5)
_LINEAR = "Tensor x, Tensor weight, Tensor scales, Tensor? bias, float threshold"


def _fake(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float, *master: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@operator(f"int8_linear({_LINEAR}) -> Tensor", _fake, derivative=_FROZEN, is_product=True)
def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    """x·Wᵀ + bias by LLM.int8, in the dtype of `x`. With kernels it never waits for the GPU."""
    return _product(x, Weight8(weight, scales), bias, threshold)[0]


@operator(f"int8_linear_trainable({_LINEAR}, Tensor master) -> Tensor", _fake, derivative=_TRAINABLE, is_product=True)
def int8_linear_trainable(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float, master: Tensor
) -> Tensor:
    """The same, with gradients through and for the floating-point weight that was quantized."""
    return _product(x, Weight8(weight, scales), bias, threshold)[0]
