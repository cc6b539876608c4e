"""The functions of vLLM's plugin that call bitsandbytes. Stand-ins replace the engine, which takes gigabytes."""

import contextlib
import logging
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from clients import models

# Projections that the engine stacks into one weight.
ROWS, COLUMNS = (256, 64, 64), 256


class Engine:
    """Imports any module of `vllm`. A name that is not given here is an empty class."""

    def __init__(self, device):
        self.names = {
            "current_platform": SimpleNamespace(
                device_type=device, dispatch_key=None, is_rocm=lambda: False, is_cuda_alike=lambda: device == "cuda"
            ),
            "current_stream": torch.cuda.current_stream,
            "direct_register_custom_op": lambda op_name, op_func, **_: setattr(torch.ops.vllm, op_name, op_func),
            "init_logger": logging.getLogger,
            "register_weight_loader_v2_supported_method": lambda method: method,
            "set_default_torch_dtype": contextlib.nullcontext,
            "set_weight_attrs": lambda weight, attributes: vars(weight).update(attributes),
        }

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "vllm" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = self.look_up

    def look_up(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.names.setdefault(name, type(name, (), {}))


def read(generator, checkpoint, device):
    """What the plugin's loader makes of a checkpoint: its weights, and their states."""
    from vllm_bnb_plugin.bitsandbytes_loader import BitsAndBytesModelLoader

    loader, states = object.__new__(BitsAndBytesModelLoader), {}
    loader._hf_weight_iter = lambda *_: ((key, key, tensor) for key, tensor in checkpoint.items())
    loader.target_modules = [""]
    weights = [weight.to(device) for _, weight in getattr(loader, generator)(None, True, states)]
    return weights, loader._dequantize_dq(dict(enumerate(states.values())))


def stacked_products(generator, checkpoint, x, **options):
    from vllm_bnb_plugin.bitsandbytes import BitsAndBytesConfig, BitsAndBytesLinearMethod

    weights, states = read(generator, checkpoint, x.device)
    stacked = torch.nn.Parameter(torch.cat(weights), requires_grad=False)
    offsets = torch.tensor([0, *map(len, weights)]).cumsum(0)
    vars(stacked).update(bnb_quant_state=states, bnb_shard_offsets=offsets, matmul_state=[None] * 3, generation=0)
    method, layer = BitsAndBytesLinearMethod(BitsAndBytesConfig(**options)), SimpleNamespace(weight=stacked)
    # It makes its int8 states anew on the first two calls, and then keeps them.
    return torch.cat([method.apply(layer, rows) for rows in x.split([9, 1, 1, 5])]), stacked.nbytes


def serve(device):
    import bitsandbytes as bnb

    sys.meta_path.insert(0, Engine(device))
    from vllm_bnb_plugin.bitsandbytes import BitsAndBytesMoEMethod

    dense = torch.nn.ModuleList(torch.nn.Linear(COLUMNS, rows, False, dtype=torch.bfloat16) for rows in ROWS)
    x = torch.randn(16, COLUMNS).bfloat16()
    x[:, 7] *= 10

    def saved(kind, **options):
        layers = torch.nn.ModuleList(kind(COLUMNS, rows, False, **options) for rows in ROWS)
        layers.load_state_dict(dense.state_dict())
        return {key: tensor.cpu() for key, tensor in layers.to(device).state_dict().items()}

    four, eight = "_quantized_4bit_generator", "_quantized_8bit_generator"
    nf4, int8 = saved(bnb.nn.Linear4bit, quant_type="nf4"), saved(bnb.nn.Linear8bitLt, has_fp16_weights=False)
    whole = torch.cat([layer.weight.detach().float() for layer in dense])
    with torch.inference_mode():
        results = {
            "saved nf4": stacked_products(four, nf4, x.to(device)),
            "quantized on loading": stacked_products(four, dense.state_dict(), x.to(device)),
            "saved int8": stacked_products(eight, int8, x.to(device), load_in_8bit=True),
        }
        # Experts share one state, whose scales are laid end to end.
        weights, states = read(four, nf4, device)
        experts, scales = torch.cat(weights), torch.cat([state.absmax for state in states.values()])
        state = bnb.functional.QuantState(scales, tuple(whole.shape), states[0].code, 64, "nf4", torch.bfloat16)
        vars(experts).update(bnb_quant_state=state, experts_shape=(6, 64, COLUMNS))
        layer = SimpleNamespace(w13_weight=experts, w2_weight=experts)
        decoded, _ = BitsAndBytesMoEMethod._apply_4bit_dequnt(None, layer)
        results["experts"] = x.float() @ decoded.flatten(0, 1).float().cpu().T, experts.nbytes
    return results, x.float() @ whole.T


@pytest.mark.parametrize(
    ("name", "bits", "most"),
    [("saved nf4", 4, 0.11), ("quantized on loading", 4, 0.11), ("experts", 4, 0.11), ("saved int8", 8, 0.015)],
)
def test_products(both, device, name, bits, most):
    (ours, exact), (theirs, _) = both(serve, device)
    y, size = ours[name]
    assert 8 * size == bits * sum(ROWS) * COLUMNS
    assert models.error(y, exact) < most
    assert models.error(y, theirs[name][0]) < 0.01
