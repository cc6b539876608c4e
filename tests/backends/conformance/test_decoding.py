"""The operators of a decoding step against float64."""

import pytest
import torch

from backends.conformance.test_products import four_bit, shifted
from bnb_core.formats.projection import Projection
from bnb_core.ops.checks import FLOATS
from bnb_core.ops.decoding import attend, flat_layers, project_4bit
from closeness import TOLERANCE, assert_near


def projection(x, n, rank=0, bias=False, residual=False, adapter_dtype=torch.float32, **options):
    """A layer, and its exact result."""
    device, k = x.device, x.shape[-1]
    weight, dense = four_bit(device, n, k, **{"quant_type": "nf4"} | options)
    layer, exact = Projection(weight), x.double() @ dense.T
    if bias:
        layer = layer._replace(bias=torch.randn(n).to(x) / 4)
        exact += layer.bias
    if residual:
        layer = layer._replace(residual=torch.randn(exact.shape).to(x))
        exact += layer.residual
    if rank:
        down, up = (
            (torch.randn(shape) / shape[1] ** 0.5).to(device, adapter_dtype) for shape in ((rank, k), (n, rank))
        )
        layer = layer._replace(down=down, up=up, scaling=0.75)
        exact += 0.75 * x.double() @ down.double().T @ up.double().T
    return layer, exact


def assert_projects(x, *layers):
    layers, exacts = zip(*layers, strict=True)
    results = project_4bit(x, *flat_layers(layers))
    for result, exact in zip(results, exacts, strict=True):
        assert result.dtype is x.dtype
        assert_near(result, exact, 2 * TOLERANCE[x.dtype])
    assert all(map(torch.equal, results, project_4bit(x, *flat_layers(layers))))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [1, 3, 8, 13, 32, 40])
def test_layers_that_share_an_input(device, rows, dtype):
    x = torch.randn(rows, 1, 320).to(device, dtype)
    assert_projects(x, projection(x, 200, residual=True, bias=True))
    assert_projects(
        x, projection(x, 192, rank=16), projection(x, 35, bias=True), projection(x, 64, rank=3, residual=True)
    )


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([{"rank": 70, "adapter_dtype": torch.bfloat16}], id="a-wide-16-bit-adapter"),
        pytest.param([{"quant_type": "fp4"}, {}], id="two-types"),
        pytest.param([{"compress_statistics": False}, {"blocksize": 128}], id="other-scales"),
        pytest.param([{"blocksize": 32}, {}], id="small-blocks"),
        pytest.param([{"rank": 8}] * 5, id="more-than-one-launch-takes"),
    ],
)
def test_unusual_layers(device, options):
    x = torch.randn(2, 256).to(device, torch.bfloat16)
    for each in x, shifted(x):
        assert_projects(each, *(projection(x, 96, **layer) for layer in options))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 27])
@pytest.mark.parametrize(("sizes", "k"), [((4096, 1024, 1024), 1024), ((14336, 14336), 256), ((1024,), 14336)])
def test_layers_that_fill_the_gpu(gpu, sizes, k, rows):
    x = torch.randn(rows, k).to("cuda", torch.bfloat16)
    assert_projects(x, *(projection(x, n, rank=16, residual=True) for n in sizes))


def test_a_wrong_operand_is_refused(device):
    x = torch.randn(2, 64, device=device)
    layer, _ = projection(x, 32, rank=4, residual=True)
    for name, wrong in ("residual", layer.residual[:1]), ("B", layer.up[:8]), ("A", layer.down[:, :8]):
        field = {"A": "down", "B": "up"}.get(name, name)
        with pytest.raises(ValueError, match=f"{name} must be"):
            project_4bit(x, *flat_layers([layer._replace(**{field: wrong})]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("batch", "heads", "group", "width", "places"),
    [(1, 2, 4, 128, 150), (3, 1, 3, 64, 700), (2, 1, 11, 256, 300), (2, 3, 1, 64, 1), (2, 2, 2, 40, 20)],
)
def test_attention_stores_a_token_and_reads_what_the_mask_shows(device, batch, heads, group, width, places, dtype):
    for place in sorted({0, places // 3, places - 1}):
        query, key, value, keys, values = (
            torch.randn(batch, count, length, width).to(device, dtype)
            for count, length in [(heads * group, 1), (heads, 1), (heads, 1), (heads, places), (heads, places)]
        )
        mask = torch.rand(batch if place else 1, 1, 1, places, device=device) < 0.7
        mask[-1, ..., : place // 2] = False  # padding
        mask[..., place], mask[..., place + 1 :] = True, False
        wanted = [each.clone() for each in (keys, values)]
        wanted[0][:, :, place : place + 1], wanted[1][:, :, place : place + 1] = key, value
        result = attend(query, key, value, keys, values, torch.tensor([place], device=device), mask, 0.2)
        assert torch.equal(keys, wanted[0])
        assert torch.equal(values, wanted[1])
        keys, values = (each.double().repeat_interleave(group, 1) for each in wanted)
        exact = (0.2 * query.double() @ keys.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ values
        assert_near(result, exact, 2 * TOLERANCE[dtype])
