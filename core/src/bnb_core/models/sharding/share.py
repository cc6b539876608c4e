"""One process's share of a layer under tensor parallelism, and the exchanges that make the layer whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ...formats.scales import Scales
from ...formats.weight4 import Weight4
from ...ops.checks import BLOCK_SIZES

_MOST_RANKS_TO_SUGGEST = 64


@dataclass(frozen=True)
class Share:
    """An equal part of a weight's dimension `dim`: its rows or experts, or its columns.

    A layer that is split by rows gives its own part of the output, and one that is split by columns takes its own
    part of the input, unless it has `whole_ends`. Rows can be several `parts`, such as a gate's and a projection's,
    each of which is split.
    """

    mesh: DeviceMesh
    dim: int = 0
    whole_ends: bool = False
    parts: int = 1

    def ranges(self, size: int) -> list[tuple[int, int]]:
        """This rank's indices in a dimension of `size`."""
        length = size // self.parts // self.mesh.size()
        first = self.mesh.get_local_rank() * length
        return [(start, start + length) for start in range(first, size, size // self.parts)]

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's part of a tensor that every rank holds. Its gradient is the whole one on every rank."""
        whole = self.enter(whole)
        pieces = [whole.narrow(dim, start, stop - start) for start, stop in self.ranges(whole.shape[dim])]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    def enter(self, whole: Tensor) -> Tensor:
        """A tensor that every rank holds and uses for its own part, so that its gradients have to be added up."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        return DTensor.from_local(whole, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def total(self, part: Tensor) -> Tensor:
        return DTensor.from_local(part, self.mesh, [Partial()]).full_tensor()

    def linear(self, x: Tensor, product: Callable[[Tensor], Tensor], bias: Tensor | None) -> Tensor:
        """A linear layer, from the `product` with this rank's part of its weight and from its whole bias."""
        if self.dim == 1:
            y = self.total(product(self.take(x, -1) if self.whole_ends else x))
            return y if bias is None else y + bias.to(y.dtype)
        y = product(self.enter(x))
        y = y if bias is None else y + self.take(bias, 0).to(y.dtype)
        return DTensor.from_local(y, self.mesh, [Shard(y.ndim - 1)]).full_tensor() if self.whole_ends else y

    def check(self, name: str, shape: Sequence[int], blocksize: int) -> None:
        """Refuse to split a 4-bit weight unevenly, or inside a block."""

        def works(ranks: int, blocksize: int) -> bool:
            length, rest = divmod(shape[self.dim], self.parts * ranks)
            return not rest and not length * math.prod(shape[self.dim + 1 :]) % blocksize

        ranks = self.mesh.size()
        if works(ranks, blocksize):
            return
        sizes = [size for size in range(2, _MOST_RANKS_TO_SUGGEST + 1) if works(size, blocksize)]
        blocksizes = [size for size in BLOCK_SIZES if works(ranks, size)]
        what = "experts" if len(shape) == 3 else ("rows", "columns")[self.dim]
        raise ValueError(
            f"The {shape[self.dim]} {what} of {name} cannot be split among {ranks} ranks in equal parts that hold "
            f"whole blocks of {blocksize}. "
            + (f"These numbers of ranks work: {', '.join(map(str, sizes))}" if sizes else "No number of ranks works")
            + (f". For {ranks} ranks, quantize with blocksize={max(blocksizes)}" if blocksizes else "")
        )

    def cut(self, weight: Weight4) -> Weight4:
        """A copy of this rank's part. Its scales are plain, since groups of nested ones run across the cuts."""
        whole = weight._replace(scales=Scales(weight.scales.blocksize, weight.scales.plain()))
        return Weight4.cat([whole.slice(self.dim, *each) for each in self.ranges(weight.shape[self.dim])], self.dim)

    def whole_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size(size * self.mesh.size() if dim == self.dim else size for dim, size in enumerate(shape))

    def spread(self, local: Tensor, shape: Sequence[int]) -> DTensor:
        """The codes or scales of a part of `shape`, as a matrix whose elements are in the whole weight's order."""
        rows = shape[0] if self.dim else self.parts
        return DTensor.from_local(local.view(rows, -1), self.mesh, [Shard(1)])
