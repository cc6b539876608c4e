"""Over shapes, strides, dtypes and block sizes: each device against float64, and the kernels against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bnb_core.functional as F
from bnb_core.ops.gather import gather_4bit
from bnb_core.ops.int8 import int8_linear
from optim.runs import FAMILIES, make
from properties.strategies import batches, blocksizes, dtypes, quant_types, quick, sizes, tensors

shapes = st.tuples(sizes) | st.tuples(st.integers(0, 9), sizes) | st.tuples(*[st.integers(1, 6)] * 4)
scales = st.sampled_from([1.0, 1e-3, 1e3])
# A power of two, so that whether a gradient cancels the decay does not depend on fused multiply-adds.
DECAY = 0.125


def exact(tensor):
    return tensor.detach().cpu().double()


def decoded(packed, state):
    """A 4-bit tensor in float64, from the definition of the stored format."""
    absmax = exact(state.absmax)
    if state.nested:
        second = exact(state.state2.absmax).repeat_interleave(256)[: len(absmax)]
        absmax = exact(state.state2.code)[absmax.long()] * second + exact(state.offset)
    count, pairs = state.shape.numel(), packed.cpu().long()
    codes = torch.cat([pairs >> 4, pairs & 15], 1).flatten()[:count]
    return (exact(state.code)[codes] * absmax.repeat_interleave(state.blocksize)[:count]).view(state.shape)


def assert_product(y, x, weight, bias, dtype, eps):
    """Each result may be off by a few roundings of itself and of a typical partial sum."""
    bias = torch.zeros(len(weight)) if bias is None else exact(bias)
    expected, typical = x @ weight.T + bias, (x.square() @ weight.square().T).sqrt() + bias.abs()
    assert (y.shape, y.dtype) == (expected.shape, dtype)
    assert ((exact(y) - expected).abs() <= eps * (expected.abs() + 4 * typical) + 1e-6).all()


@quick
@given(st.data(), shapes, dtypes, scales, blocksizes, st.sampled_from(["nf4", "fp4", "blockwise"]))
def test_a_round_trip_gives_the_nearest_value(device, data, shape, dtype, scale, blocksize, kind):
    x = data.draw(tensors(shape, dtype, device, scale))
    codes, state = getattr(F, f"quantize_{kind}")(x, blocksize=blocksize)
    y = getattr(F, f"dequantize_{kind}")(codes, state)
    assert (y.shape, y.dtype, y.device) == (x.shape, dtype, x.device)

    values = exact(x).flatten()
    blocks = torch.nn.functional.pad(values, (0, -len(values) % blocksize)).view(-1, blocksize)
    assert torch.equal(exact(state.absmax), blocks.abs().amax(1))
    absmax = exact(state.absmax).repeat_interleave(blocksize)[: len(values)]
    best = (absmax[:, None] * exact(state.code) - values[:, None]).abs().amin(1)
    # FP4's thresholds are midpoints cut to six digits.
    slack = (torch.finfo(dtype).eps + 1e-5) * absmax + 1e-7
    assert ((exact(y).flatten() - values).abs() <= best + slack).all()


@pytest.mark.gpu
@quick
@given(st.data(), shapes, dtypes, scales, blocksizes, st.sampled_from(["nf4", "fp4", "blockwise"]))
def test_block_kernels_give_the_references_bits(gpu, data, shape, dtype, scale, blocksize, kind):
    def round_trip(x):
        codes, state = getattr(F, f"quantize_{kind}")(x, blocksize=blocksize)
        return codes, state.absmax, getattr(F, f"dequantize_{kind}")(codes, state)

    x = data.draw(tensors(shape, dtype, "cuda", scale))
    torch.testing.assert_close(round_trip(x), round_trip(x.cpu()), rtol=0, atol=0, check_device=False)


@quick
@given(st.data(), batches, sizes, sizes, dtypes, blocksizes, quant_types, st.booleans())
def test_4bit_product_and_rows(device, data, batch, n, k, dtype, blocksize, quant_type, nested):
    weight = data.draw(tensors((n, k), torch.float32, device, k**-0.5))
    x, bias = data.draw(tensors((*batch, k), dtype, device)), data.draw(st.none() | tensors((n,), dtype, device))
    packed, state = F.quantize_4bit(weight, None, None, blocksize, nested, quant_type)
    expected = decoded(packed, state)
    y = F.matmul_4bit(x, packed, state, bias=bias)
    assert_product(y, exact(x), expected, bias, dtype, max(torch.finfo(dtype).eps, 4e-6))

    rows = torch.tensor(data.draw(st.lists(st.integers(0, n - 1), max_size=4)), dtype=torch.int64)
    found = gather_4bit(rows.to(device), packed, state.shape, quant_type, torch.float32, *state.scales())
    torch.testing.assert_close(exact(found), expected[rows], rtol=1e-5, atol=1e-6)


@quick
@given(st.data(), batches, sizes, sizes, dtypes, st.sampled_from([0.0, 1.0, 3.0]))
def test_int8_product(device, data, batch, n, k, dtype, threshold):
    weight, weight_scales, _ = F.int8_vectorwise_quant(data.draw(tensors((n, k), dtype, device, k**-0.5)))
    x, bias = data.draw(tensors((*batch, k), dtype, device)), data.draw(st.none() | tensors((n,), dtype, device))
    codes, row_scales, columns = F.int8_vectorwise_quant(x, threshold)

    values = exact(x).reshape(-1, k)
    outliers = values.abs() >= (threshold or torch.inf)
    assert outliers.any(0).nonzero().flatten().tolist() == (columns.tolist() if threshold else [])
    assert torch.equal(exact(row_scales), values.masked_fill(outliers, 0).abs().amax(1))
    step = exact(row_scales)[:, None] / 127
    seen = torch.where(outliers.any(0), values, exact(codes).view(-1, k) * step)
    assert ((seen - values).abs() <= 0.5001 * step).all()

    y = int8_linear(x, weight, weight_scales, bias, threshold)
    # Tensor cores take float32 outliers as tf32, which has float16's precision.
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    assert_product(y, seen.view(x.shape), exact(weight) * exact(weight_scales)[:, None] / 127, bias, dtype, eps)


def stepped(name, start, grads):
    param = torch.nn.Parameter(start)
    optimizer = make(name, [param], min_8bit_size=0, weight_decay=DECAY)
    for param.grad in grads:
        optimizer.step()
    return exact(param)


def draw_run(data, shape, dtype, device, steps):
    """A parameter, which cannot be an expanded tensor, and its gradients."""
    start = data.draw(tensors(shape, dtype, device).filter(lambda x: 0 not in x.stride()))
    return start, [data.draw(tensors(shape, dtype, device)) for _ in range(steps)]


@quick
@given(st.data(), shapes, dtypes, st.sampled_from([(8, 1), (32, 3)]))
def test_adamw_follows_torch_in_float64(device, data, shape, dtype, bits_and_steps):
    # A first step has not met the rounding of its state yet.
    bits, steps = bits_and_steps
    start, grads = draw_run(data, shape, dtype, device, steps)
    expected = torch.nn.Parameter(exact(start))
    optimizer = torch.optim.Adam([expected], lr=1e-2)
    for grad in grads:
        expected.grad = exact(grad)
        optimizer.step()
        expected.data *= 1 - 1e-2 * DECAY
    rounding = steps * torch.finfo(dtype).eps
    found = stepped(f"AdamW{bits}bit", start, grads)
    torch.testing.assert_close(found, expected.detach(), rtol=2 * rounding, atol=0.05 * rounding + 1e-6)


@pytest.mark.gpu
@quick
@given(st.data(), shapes, dtypes, st.sampled_from(FAMILIES), st.sampled_from([8, 32]))
def test_optimizer_kernels_follow_the_reference(gpu, data, shape, dtype, family, bits):
    start, grads = draw_run(data, shape, dtype, "cuda", 1)
    expected = stepped(f"{family}{bits}bit", start.to("cpu", copy=True), [grad.cpu() for grad in grads])
    rounding = torch.finfo(dtype).eps
    found = stepped(f"{family}{bits}bit", start, grads)
    torch.testing.assert_close(found, expected, rtol=4 * rounding, atol=0.05 * rounding + 1e-6)
