"""The two operations of a decoding step, in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from ...formats.projection import Projection


def add_terms(y: Tensor, x: Tensor, layer: Projection) -> Tensor:
    """Add the adapter's term and the residual to `y`, which is the product with its bias."""
    if layer.down is not None and layer.up is not None:
        y.add_(linear(linear(x.to(layer.down.dtype), layer.down), layer.up), alpha=layer.scaling)
    return y if layer.residual is None else y.add_(layer.residual)


def attend(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, place: Tensor, mask: Tensor, scale: float
) -> Tensor:
    keys.index_copy_(2, place, key)
    values.index_copy_(2, place, value)
    if place.is_cpu:  # on other devices, reading it would wait
        end = int(place) + 1
        keys, values, mask = keys[:, :, :end], values[:, :, :end], mask[..., :end]
    # The heads that share keys attend as one sequence, so that the cache is not copied for each.
    grouped = query.reshape(*keys.shape[:2], -1, query.shape[3])
    result = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    return result.contiguous().view(*query.shape[:3], -1)
