"""`vmap` over several models' parameters never decodes one model's weight by another's scales."""

import copy

import pytest
import torch
from torch.func import functional_call, stack_module_state

from nn.kinds import KINDS, arguments_for, each


@each(KINDS)
def test_stacked_weights_are_refused(device, build):
    first = build().to(device)
    second, arguments = copy.deepcopy(first), arguments_for(first, device)
    second.load_state_dict(build().to(device).state_dict())
    parameters, _ = stack_module_state([first, second])
    with pytest.raises(ValueError, match="stack of quantized weights"):
        torch.vmap(lambda each: functional_call(first, each, arguments))(parameters)


@each(KINDS, "4-bit", "int8")
def test_stacked_biases_share_a_weight(device, build):
    layer = build().to(device)
    arguments, biases = arguments_for(layer, device), torch.randn(2, *layer.bias.shape, device=device)

    def call(bias):
        return functional_call(layer, {"weight": layer.weight.detach(), "bias": bias}, arguments)

    torch.testing.assert_close(torch.vmap(call)(biases), torch.stack([call(bias) for bias in biases]))
