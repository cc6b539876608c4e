"""The interface of a backend, which is also the reference."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import rotation
from ..formats.optimizer_step import Batch, Settings
from ..formats.projection import Projection
from ..formats.scales import Nested, Scales
from ..formats.weight4 import Epilogue, Form4, Weight4
from ..formats.weight8 import OutlierList, Weight8
from .reference import blockwise, composed, decoding, four_bit, gather, int8, optim, rotated

# A prepared product takes the operands that it was prepared with: (x, weight, starts, epilogue) or (x, weight, bias).
# It serves any contiguous `x` of that dtype, device and width, whatever its rows and alignment, and any such `starts`,
# for as long as the other operands lie at the same addresses. It holds no tensor, and its result is never a view.
Product = Callable[[Tensor, Weight4, Tensor | None, Epilogue | None], Tensor]
Int8Product = Callable[[Tensor, Weight8, Tensor | None], tuple[Tensor, Tensor | OutlierList | None]]


class Route(NamedTuple):
    """What would serve a call."""

    backend: str
    plugin: str | None = None
    kernel: str | None = None
    plan: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._asdict().items() if value)


class Backend:
    """Every operation in plain PyTorch, without state. A subclass overrides what it speeds up and inherits the rest.

    Tensors are contiguous, on one device, and have memory. Any size may be zero unless a method says otherwise.
    """

    name = "reference"
    plugin: str | None = None
    # Besides that of the input, the dtypes in which products take a bias. They round it to the input's first.
    bias_dtypes: tuple[torch.dtype, ...] = ()

    def new_empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for a result, on the device of `like`."""
        return like.new_empty(shape, dtype=dtype)

    # Blocks

    def quantize_4bit(self, x: Tensor, form: Form4) -> Weight4:
        """The codes are a uint8 vector, and the scales are plain. An override must heed `form.search`."""
        packed, absmax = four_bit.quantize_4bit(x, form.blocksize, form.quant_type, form.search)
        return Weight4(packed, Scales(form.blocksize, absmax), x.shape, form.quant_type)

    def dequantize_4bit(self, weight: Weight4, out: Tensor) -> None:
        four_bit.decode(weight, out)

    def quantize_8bit(self, x: Tensor, codebook: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
        """The codes of `x`, in its shape, and each block's absmax."""
        return blockwise.quantize_8bit(x, codebook, blocksize)

    def dequantize_8bit(self, codes: Tensor, scales: Scales, codebook: Tensor, out: Tensor) -> None:
        blockwise.dequantize_8bit(codes, scales, codebook, out)

    def quantize_scales(self, scales: Tensor, codebook: Tensor, group: int) -> Nested:
        return blockwise.quantize_scales(scales, codebook, group, self.quantize_8bit)

    # Embeddings. `out` is not empty, and an index outside the table must fail.

    def gather_4bit(self, rows: Tensor, weight: Weight4, out: Tensor) -> None:
        gather.rows_4bit(rows, weight, out)

    def gather_int8(self, rows: Tensor, weight: Weight8, out: Tensor) -> None:
        gather.rows_int8(rows, weight, out)

    # The 4-bit product

    def prepare_matmul4(
        self,
        x: Tensor,
        weight: Weight4,
        *,
        transposed: bool = False,
        starts: Tensor | None = None,
        epilogue: Epilogue | None = None,
        int8: bool = False,
    ) -> Product:
        """x·Wᵀ, or x·W if `transposed`, whatever autocast is set to.

        With `starts`, W is a stack of experts, the rows of x from `starts[e - 1]` on go to expert e, and there is no
        epilogue. The transposed and the grouped product here are built on this backend's other methods.
        `int8` permits rounding both operands to 8 bits, and a backend without such a kernel ignores it.
        """
        if starts is not None:
            return functools.partial(composed.by_expert, self, transposed)
        if transposed:
            return functools.partial(composed.transposed_product, self)
        return four_bit.product

    def adapted_4bit(
        self, x: Tensor, weight: Weight4, bias: Tensor | None, left: Tensor, right: Tensor, transposed: bool = False
    ) -> Tensor | None:
        """x·Wᵀ + bias, or x·W if `transposed`, plus left·rightᵀ. None unless one kernel can do all of that.

        `left` has a row for each row of `x`, and `right` one for each output. Both may have any strides.
        """
        return None

    def add_transposed_4bit(self, x: Tensor, weight: Weight4, total: Tensor) -> None:
        """Add x·W to `total`, with one rounding. Both are matrices of one dtype, and `x` may have any strides."""
        dense = x.new_empty(weight.shape)
        self.dequantize_4bit(weight, dense)
        total.addmm_(x, dense)

    # The 4-bit product on int8 tensor cores, as in `formats.rotation`. Only what `rotates` accepts comes here.

    # With fewer rows of input, rounding the weight takes longer than the product saves.
    fewest_rotated_rows = 512

    def rotates(self, rows: int, weight: Weight4) -> bool:
        """Whether a product that may round to 8 bits goes this way. A subclass needs kernels for that to pay."""
        return self.name == Backend.name and rows >= self.fewest_rotated_rows and rotation.fits(weight)

    def rotate_input(self, x: Tensor) -> Weight8:
        """Of a matrix. An override may append columns of zeros, and then `rotate_4bit` as many of any value."""
        return rotated.rotate_rows(x)

    def rotate_4bit(self, weight: Weight4, transposed: bool) -> Weight8:
        dense = weight.scales.absmax.new_empty(weight.shape, dtype=torch.float32)
        self.dequantize_4bit(weight, dense)
        return rotated.rotate_rows(dense.T if transposed else dense)

    def rotated_product(
        self, rows: Weight8, weight: Weight8, bias: Tensor | None, dtype: torch.dtype,
        extra: rotation.LowRank | None = None, total: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """rows·weightᵀ + bias + extra. Given `total`, an earlier result, it adds to that in place."""
        y = int8.product(*rows, *weight, None if bias is None else bias.detach().view(-1), dtype)
        return rotated.with_terms(y, extra, total)

    # A decoding step. No size is zero.

    def project_4bit(self, x: Tensor, layers: Sequence[Projection]) -> list[Tensor] | None:
        """The results of layers that read one input, or None if `prepare_matmul4` for each is as fast."""
        return None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, place: Tensor, mask: Tensor,
        scale: float,
    ) -> Tensor:  # fmt: skip
        """Store one token's `key` and `value` at `place` of the cache, and attend to the cache.

        All are (batch, heads, tokens, width), where several of the query's heads may share one of the others. The
        boolean `mask` is (batch or 1, 1, 1, places), and false beyond `place`.
        """
        return decoding.attend(query, key, value, keys, values, place, mask, scale)

    # LLM.int8. Tensors are matrices, but for scales and biases.

    def quantize_rows(self, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor | None]:
        """Codes, row scales, and the columns that hold an outlier, which are None without a threshold."""
        return int8.quantize_rows(x, threshold)

    def dequantize_rows(self, weight: Weight8, dtype: torch.dtype) -> Tensor:
        return int8.dequantize_rows(*weight, dtype)

    def integer_product(self, codes: Tensor, weight: Tensor, out: Tensor) -> None:
        """codes·weightᵀ in int32."""
        out.copy_(int8.integer_product(codes, weight))

    def scaled_product(
        self,
        rows: Weight8,
        weight: Weight8,
        bias: Tensor | None,
        dtype: torch.dtype,
        x: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor:
        """The product of quantized `rows`, plus that of the outlier `columns` of `x`, plus a bias of `dtype`."""
        return int8.product(*rows, *weight, bias, dtype, x, columns)

    def prepare_int8(self, x: Tensor, weight: Weight8, bias: Tensor | None, threshold: float) -> Int8Product:
        """A layer's whole product, for an `x` with any leading dimensions. It also gives the outlier columns."""
        return functools.partial(composed.int8_product, self, threshold)

    # Optimizers

    def prepare_step(self, settings: Settings, batch: Batch) -> optim.Step:
        return optim.Step(settings, batch)

    def is_capturing(self, device: torch.device) -> bool:
        """Whether work is being recorded into a graph instead of run."""
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    # Memory that moves to the host when the device runs short

    can_page = False

    def allocate_paged(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An uninitialised tensor, tagged `is_paged`."""
        raise RuntimeError(f"Paged memory needs an NVIDIA GPU and a CUDA build of torch; on {device}, use torch.empty")

    def prefetch(self, tensors: Sequence[Tensor], to_cpu: bool = False) -> None:
        """Start moving paged tensors to their device, or to the host. It is only a hint."""

    # For the doctor

    # The names of its kernels, or of their families. The doctor says which of them its trials ran.
    families: frozenset[str] = frozenset()

    def variants(self, used: set[str]) -> dict[str, "Backend"]:
        """Backends, by name, that together reach all `families` with small operands. They add those to `used`."""
        return {"": self}

    # For `bnb_core.explain`. None of these computes anything.

    def route_matmul4(self, x: Tensor, weight: Weight4, *, starts: Tensor | None = None) -> Route:
        return Route(Backend.name)

    def route_rotated(self, x: Tensor, weight: Weight4) -> Route:
        """For a matrix `x` that this backend `rotates`."""
        return Route(Backend.name, plan=rotation.DESCRIPTION)

    def route_int8(self, x: Tensor, weight: Weight8, threshold: float) -> Route:
        return Route(Backend.name)

    def route(self, method: str, dtype: torch.dtype) -> Route:
        """For `dequantize_4bit`, `gather_4bit` and `gather_int8`, with a result of `dtype`."""
        return Route(Backend.name)
