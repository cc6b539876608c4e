"""State in unified memory. The tensors are small: asking for more than the GPU has free can hang it."""

import copy
import ctypes

import pytest
import torch

from bnb_core import functional as F
from bnb_core.backends.cuda.optim import launch as launcher
from bnb_core.plugins.cuda import driver
from optim.runs import assert_same, contents, make, members, parameters, through_a_file, train

SHAPES = [(100_000,), (99_999,), (301, 401)]
IS_MANAGED = 8  # CUpointer_attribute


def is_managed(address):
    answer = ctypes.c_uint()
    failed = driver.library().cuPointerGetAttribute(ctypes.byref(answer), IS_MANAGED, ctypes.c_uint64(address))
    return not failed and bool(answer.value)


def which_are_paged(optimizer):
    return [is_managed(optimizer.state[p]["state1"].data_ptr()) for p in members(optimizer)]


def test_the_cpu_warns_once():
    with pytest.warns(UserWarning, match="allocated normally") as caught:
        train(make("PagedAdamW8bit", parameters("cpu")), range(2))
    assert len(caught) == 1


def test_refused_without_unified_memory():
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        F.get_paged(4, device="cpu")
    with pytest.raises(ValueError, match="get_paged"):
        F.prefetch_tensor(torch.zeros(4))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "AdEMAMix8bit", "Lion8bit"])
def test_paging_changes_no_number(name, device, monkeypatch):
    monkeypatch.setattr(launcher, "_PAGED_BYTES_PER_LAUNCH", 1)
    paged, plain = (make(prefix + name, parameters(device, shapes=SHAPES)) for prefix in ("Paged", ""))
    train(paged, [0])
    F.GlobalPageManager.get_instance().prefetch_all(to_cpu=True)
    train(paged, [1])
    train(plain, [0, 1])
    assert_same(contents(paged), contents(plain))


@pytest.mark.gpu
def test_large_states_are_paged_also_after_loading_and_copying(gpu):
    optimizer = make("PagedAdamW8bit", parameters("cuda", shapes=SHAPES))
    state = optimizer.state[train(optimizer, [0])[0]]["state2"]
    assert (state.is_paged, state.page_deviceid) == (True, 0)
    assert which_are_paged(optimizer) == [True, False, True]
    saved = through_a_file(optimizer.state_dict())
    assert not hasattr(saved["state"][0]["__bnb_optimizer_quant_state__"]["state2"], "is_paged")
    optimizer.load_state_dict(saved)
    assert which_are_paged(optimizer) == [True, False, True]
    train(duplicate := copy.deepcopy(optimizer), [1])
    assert which_are_paged(duplicate) == [True, False, True]


@pytest.mark.gpu
def test_memory_is_freed_with_the_optimizer(gpu):
    manager = F.GlobalPageManager.get_instance()
    others = {tensor.data_ptr() for tensor in manager.paged_tensors}
    train(optimizer := make("PagedLion8bit", parameters("cuda", shapes=SHAPES)), [0])
    addresses = {tensor.data_ptr() for tensor in manager.paged_tensors} - others
    assert [is_managed(address) for address in addresses] == [True, True]
    del optimizer
    assert not any(map(is_managed, addresses))
    assert not addresses & {tensor.data_ptr() for tensor in manager.paged_tensors}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 5), (0,), ()], ids=str)
def test_a_view_keeps_paged_memory(shape, gpu):
    tensor = F.get_paged(*shape, dtype=torch.bfloat16).fill_(2)
    F.prefetch_tensor(tensor, to_cpu=True)
    view = tensor.view(-1)
    del tensor
    assert_same(view, torch.full(shape, 2, dtype=torch.bfloat16, device="cuda").view(-1))
