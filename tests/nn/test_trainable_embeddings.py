import copy
import math

import pytest
import torch

from bnb_core import nn, optim

LAYERS = [nn.Embedding, nn.StableEmbedding]


@pytest.mark.parametrize("layer", LAYERS)
def test_xavier_initialisation_with_a_zero_padding_row(layer):
    weight = layer(200, 64, padding_idx=-1).weight
    assert 0.99 < weight.abs().max() / math.sqrt(6 / (200 + 64)) <= 1
    assert not weight[-1].any()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["original", "copy"])
def test_only_its_own_table_gets_32bit_state(device, layer, duplicate):
    def state_dtypes(table):
        model = duplicate(torch.nn.Sequential(table, torch.nn.Linear(64, 64)).to(device))
        optimizer = optim.AdamW8bit(model.parameters())
        model(torch.arange(8, device=device)).square().sum().backward()
        optimizer.step()
        return [optimizer.state[each.weight]["state1"].dtype for each in model]

    table = layer(200, 64)
    assert state_dtypes(table) == [torch.float32, torch.uint8]
    assert state_dtypes(torch.nn.Embedding(200, 64)) == [torch.uint8, torch.uint8]


def test_stable_embedding_normalises_in_float32():
    layer, rows = nn.StableEmbedding(20, 64, dtype=torch.bfloat16), torch.arange(5)
    expected = torch.nn.functional.layer_norm(layer.weight[:5].float(), [64])
    assert torch.equal(layer(rows), expected.bfloat16())
    assert list(layer.state_dict()) == ["weight", "norm.weight", "norm.bias"]
    torch.testing.assert_close(layer.half()(rows), expected.half())


@pytest.mark.parametrize("layer", LAYERS)
def test_torchs_options_are_honoured(layer):
    table = layer(4, 8, 0, max_norm=0.5, sparse=True, _weight=torch.ones(4, 8))
    table(torch.tensor([0, 1])).sum().backward()
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.norm(dim=1), torch.tensor([0.5, 0.5, 8**0.5, 8**0.5]))
