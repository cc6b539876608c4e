"""Every operator passes all of `torch.library.opcheck`."""

import importlib

import pytest
import torch

import bnb_core.functional as F
from bnb_core._torch.versions import COMPILES_LAYERS
from bnb_core.formats.projection import Projection
from bnb_core.ops.decoding import flat_layers
from bnb_core.ops.library import OPERATORS
from bnb_core.ops.lora import flat_weight

NAMES = [operator.schema.partition("(")[0] for operator in OPERATORS]
# Those of `optimize`.
NAMES += ["lora_gemm_4bit", "lora_gemm_4bit_transposed", "project_4bit", "attend"]
if COMPILES_LAYERS:
    importlib.import_module("bnb_core._torch.overwriting")
    NAMES.append("stored_over")
ADAM = {"optimizer_name": "adam", "beta1": 0.9, "beta2": 0.99, "beta3": 0.0, "alpha": 0.0, "eps": 1e-8, "step": 2}
ADAM |= {"lr": 0.01, "weight_decay": 0.1, "gnorm_scale": 1.0, "max_unorm": 0.0, "param_norm": 0.0, "unorm_vec": None}


def optimizer_arguments(operator, w, eight_bit):
    given = ADAM | {"g": w.flip(0), "p": w}
    for number, signed in (1, True), (2, False):
        given[f"state{number}"] = torch.ones_like(w, dtype=torch.uint8 if eight_bit else torch.float32)
        given[f"absmax{number}"] = torch.ones(2, device=w.device)
        given[f"qmap{number}"] = F.create_dynamic_map(signed).to(w.device)
    return tuple(given.get(argument.name, argument.default_value) for argument in operator._schema.arguments)


def arguments(name, device):
    w, x = (torch.randn(count, 64, device=device, dtype=torch.bfloat16) for count in (8, 3))
    if name.startswith("optimizer_update"):
        return optimizer_arguments(getattr(torch.ops.bnb_core, name).default, w, "8bit" in name)
    packed, state = F.quantize_nf4(w)
    nested = F.quantize_nf4(w, compress_statistics=True)[1]
    second_level = nested.absmax, nested.state2.code, nested.offset
    codes, blockwise = F.quantize_blockwise(w, blocksize=64)
    (x8, x_scales, _), (w8, w_scales, _) = F.int8_vectorwise_quant(x), F.int8_vectorwise_quant(w)
    indices, bias = torch.tensor([3, 1], device=device), w[:, 0]
    weight, hidden = state.weight(packed), x[:, :2].contiguous()
    token, cache = x[:2].view(1, 2, 1, 64), w.view(1, 2, 4, 64)
    mask = torch.ones(1, 1, 1, 4, dtype=torch.bool, device=device)
    return {
        "lora_gemm_4bit": (x, hidden, [w[:, :2].contiguous()], [None], *flat_weight(weight)),
        "lora_gemm_4bit_transposed": ([x[:, :8].contiguous()], hidden, w[:2], *flat_weight(weight)),
        "project_4bit": (x, *flat_layers([Projection(weight, None, None, None, None, 1.0)])),
        "attend": (token, token.flip(1), token.flip(3), cache.clone(), cache.flip(2), indices[1:], mask, 0.1),
        "stored_over": ([x], [x.clone()]),
        "quantize_4bit": (w.t(), 64, "fp4", torch.int8),
        "search_4bit": (w.t(), 64, "nf4", torch.int8),
        "dequantize_4bit": (packed, state.absmax, 64, "nf4", [8, 64], torch.float16),
        "quantize_blockwise": (w.t(), blockwise.code, 64),
        "dequantize_blockwise": (codes, blockwise.absmax, blockwise.code, 64, torch.bfloat16),
        "gemv_4bit": (x, packed, [8, 64], state.absmax, state.code, 64),
        "gemm_4bit": (x, packed, [8, 64], nested.state2.absmax, 64, "nf4", bias, *second_level),
        "gemm_4bit_transposed": (x[:, :8], packed, [8, 64], "nf4", w[0], state.code, *nested.scales()),
        "gemm_4bit_int8": (x, packed, [8, 64], "nf4", bias, False, *nested.scales()),
        "grouped_gemm_4bit": (x, packed, [2, 4, 64], indices[1:].int(), "nf4", False, *nested.scales()),
        "gather_4bit": (indices, packed, [8, 64], "nf4", torch.float16, *nested.scales()),
        "gather_int8": (indices, w8, w_scales, torch.float16),
        "int8_vectorwise_quant": (x, 2.0),
        "int8_double_quant": (x, 2.0),
        "int8_vectorwise_dequant": (w8, w_scales),
        "int8_dequantize": (w8, w_scales, torch.bfloat16),
        "int8_linear_matmul": (x8, w8),
        "int8_mm_dequant": (F.int8_linear_matmul(x8, w8), x_scales, w_scales),
        "int8_scaled_mm": (x8, w8, x_scales, w_scales),
        "int8_mixed_scaled_mm": (x, x8, w8, x_scales, w_scales, indices),
        "int8_linear": (x[None], w8, w_scales, bias, 2.0),
        "int8_linear_trainable": (x[None], w8, w_scales, bias, 2.0, w),
    }[name]


def test_no_operator_is_left_out():
    registered = [each.partition("::") for each in torch._C._dispatch_get_all_op_names()]
    assert {name for namespace, _, name in registered if namespace == "bnb_core"} == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    name, _, overload = name.partition(".")
    packet, inputs = getattr(torch.ops.bnb_core, name), arguments(name, device)
    if overload:
        inputs += (torch.zeros_like(packet(*inputs)),)
    assert set(torch.library.opcheck(getattr(packet, overload or "default"), inputs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [name for name in NAMES if "." not in name and "optimizer" not in name])
def test_opcheck_with_gradients(device, name):
    """Activations, biases and weights to train are the tensors in bfloat16."""
    inputs = [
        each.detach().requires_grad_() if getattr(each, "dtype", None) is torch.bfloat16 else each
        for each in arguments(name, device)
    ]
    if name == "attend":  # it writes to the cache
        inputs[3:5] = (each.detach() for each in inputs[3:5])
    assert set(torch.library.opcheck(getattr(torch.ops.bnb_core, name).default, tuple(inputs)).values()) == {"SUCCESS"}
