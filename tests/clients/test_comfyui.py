"""What ComfyUI's NF4 node and Forge do. Neither is a package, so this subclass makes the same calls."""

import pytest
import torch

from clients import models


def offloading_weights(device):
    import bitsandbytes as bnb
    from bitsandbytes.nn.modules import Params4bit, QuantState

    def state_on(state, device):
        if state is None:
            return None
        tensors = {name: getattr(state, name) for name in ("absmax", "code", "offset")}
        settings = {name: getattr(state, name) for name in ("shape", "blocksize", "quant_type", "dtype")}
        moved = {name: None if tensor is None else tensor.to(device, copy=True) for name, tensor in tensors.items()}
        return QuantState(**moved, **settings, state2=state_on(state.state2, device))

    class Offloadable(Params4bit):
        """Quantizes itself on its first move, and takes a state of its own on each later one."""

        def to(self, device):
            if not self.bnb_quantized:
                return self._quantize(torch.device(device))
            attributes = {**vars(self), "quant_state": state_on(self.quant_state, device)}
            moved = Offloadable(torch.nn.Parameter.to(self, device), requires_grad=False, **attributes)
            self.module.quant_state = moved.quant_state
            self.data, self.quant_state = moved.data, moved.quant_state
            return moved

    dtype, results = models.dtype_for(device), {}
    dense, x = torch.randn(128, 256).to(dtype), torch.randn(2, 5, 256).to(dtype)

    def product(weight):
        return bnb.matmul_4bit(x.to(device), weight.t(), quant_state=weight.quant_state), weight.nbytes

    for nested in False, True:
        owner = torch.nn.Module()
        weight = Offloadable(dense, False, compress_statistics=nested, quant_type="nf4", module=owner).to(device)
        saved = {key: tensor.cpu() for key, tensor in weight.quant_state.as_dict(packed=True).items()}
        loaded = Offloadable.from_prequantized(weight.data.cpu(), saved, False, "cpu", module=torch.nn.Module())
        results[nested] = {
            "quantized": product(weight),
            "offloaded": product(weight.to("cpu").to(device)),
            "loaded": product(loaded.to(device)),
        }
    return results, x.float() @ dense.float().T


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["quantized", "offloaded", "loaded"])
def test_a_subclass_that_moves_itself(both, device, nested, name):
    (ours, exact), (theirs, _) = both(offloading_weights, device)
    y, size = ours[nested][name]
    assert size == 128 * 256 // 2
    assert models.error(y, exact) < 0.11
    assert models.error(y, theirs[nested][name][0]) < 0.01
