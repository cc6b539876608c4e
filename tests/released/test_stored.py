"""What users stored with a release opens whole, and computes what it did then."""

import functools
import gzip
import io
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from bnb_core.backends.cuda.runtime.gpu import gpu_at
from bnb_core.nn import Linear8bitLt
from released import subjects

pytestmark = pytest.mark.parametrize("release", sorted(each.name for each in Path(__file__).parent.glob("format*")))


def opened(data, **options):
    return torch.load(io.BytesIO(data), **{"weights_only": True, **options})


@functools.cache
def stored(release):
    """What users saved is held as bytes, which torch 2.4 does not count among weights."""
    return opened(gzip.decompress((Path(__file__).parent / release / "stored.pt.gz").read_bytes()), weights_only=False)


def tf32_error(layer, record):
    """What tensor cores add to the record, which a CPU made: they round a float32 input's outlier columns to tf32."""
    (x,), saved = record["arguments"], opened(record["state_dict"])
    rounded = ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    is_outlier = (x.abs() >= layer.state.threshold).any(0)
    return ((rounded - x) * is_outlier) @ saved["weight"].T.float() * saved["SCB"] / 127


def check_module(module, record, device):
    output, expected = module.to(device)(*(argument.to(device) for argument in record["arguments"])), record["output"]
    has_tf32 = device == "cuda" and gpu_at(0).arch >= 80
    if has_tf32 and isinstance(module, Linear8bitLt) and module.state.threshold:
        expected = expected + tf32_error(module, record)
    assert_close(output.cpu(), expected, rtol=1e-4, atol=1e-5)
    saved = dict(module.state_dict()), dict(opened(record["state_dict"]))
    assert_close(*saved, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("name", subjects.MODULES)
def test_state_dict_of_a_module(release, name, device):
    record, module = stored(release)[name], subjects.MODULES[name][0]()
    module.load_state_dict(opened(record["state_dict"]))
    check_module(module, record, device)


@pytest.mark.parametrize("name", sorted(subjects.MODULES.keys() - subjects.UNPICKLABLE))
def test_pickled_module(release, name, device):
    record = stored(release)[name]
    check_module(opened(record["pickle"], weights_only=False), record, device)


def check_next_step(optimizer, record, device):
    after = subjects.step(optimizer, [grad.to(device) for grad in record["grads"]])
    for found, before, expected in zip(after, record["before"], record["after"], strict=True):
        assert_close(found.cpu() - before, expected - before, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", subjects.OPTIMIZERS)
def test_state_dict_of_an_optimizer(release, name, device):
    record = stored(release)[name]
    optimizer = subjects.OPTIMIZERS[name]([torch.nn.Parameter(each.to(device, copy=True)) for each in record["before"]])
    optimizer.load_state_dict(opened(record["state_dict"]))
    check_next_step(optimizer, record, device)


@pytest.mark.parametrize("name", subjects.OPTIMIZERS)
def test_pickled_optimizer(release, name, device):
    record = stored(release)[name]
    check_next_step(opened(record["pickle"], weights_only=False, map_location=device), record, device)
