"""How near a product must be to its exact value."""

import torch

# Relative error against float64. For bfloat16 this is about bitsandbytes' worst.
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 2e-6}


def assert_near(result, exact, tolerance=None):
    """Bounds the error's norm, and each element's error too, since a few wrong outputs hardly show in a norm."""
    assert result.shape == exact.shape
    if not exact.numel():
        return
    tolerance = tolerance or TOLERANCE[result.dtype]
    exact = exact.detach().double().reshape(-1, exact.shape[-1])
    error = result.detach().to(exact).reshape(exact.shape) - exact
    assert error.norm() <= tolerance * exact.norm()
    # An output's error is a rounding of its own, and the noise of a sum as large as is usual in its row or its column.
    usual = torch.maximum(*(exact.square().mean(dim, keepdim=True).sqrt() for dim in (0, 1)))
    wrong = error.abs() > tolerance * (2 * exact.abs() + 8 * usual)
    assert not wrong.any(), f"{int(wrong.sum())} outputs are off, the first at {wrong.nonzero()[0].tolist()}"
