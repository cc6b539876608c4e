"""A torch that drops a private function must fail here, or its fallback would be a slowdown that nobody sees."""

import pytest
import torch

from bnb_core._torch import dispatch, forms, private


class Watched(torch.nn.Parameter):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls += 1
        return super().__torch_function__(func, types, args, kwargs or {})


def test_plain_tensors_skips_a_subclass_hook():
    tensor, before = Watched(torch.ones(2)), Watched.calls
    with private.plain_tensors():
        tensor.data_ptr()
    assert Watched.calls == before
    tensor.data_ptr()
    assert Watched.calls == before + 1


def test_a_new_parameter_is_a_leaf_over_the_same_memory():
    data = torch.ones(2, requires_grad=True) * 2
    made = private.new_parameter(Watched, data, True)
    assert (type(made), made.is_leaf, made.data_ptr()) == (Watched, True, data.data_ptr())


def test_forms_are_compared_by_torchs_guards(monkeypatch):
    monkeypatch.delattr(forms, "_describe")
    same = forms.same_forms_as([torch.ones(2, 3), torch.ones(4)])
    assert same([torch.zeros(2, 3), torch.zeros(4)])
    assert not same([torch.zeros(3, 2).T, torch.zeros(4)])


@pytest.mark.torch_since("2.6")
def test_the_integer_product_is_torchs_with_avx512():
    assert (private.int_mm is not None) == (torch.backends.cpu.get_cpu_capability() == "AVX512")


@pytest.mark.torch_since("2.8")
def test_save_on_cpu_is_told_from_other_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert dispatch.saves_on_cpu()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            assert not dispatch.saves_on_cpu()
    assert not dispatch.saves_on_cpu()


@pytest.mark.torch_since("2.8")
def test_an_untraced_function_has_no_wrapper():
    def function(): ...

    assert private.untraced(function) is function


def test_a_default_device_is_not_a_watcher():
    assert not dispatch.is_watched()
    with torch.device("cpu"):
        assert not dispatch.is_watched()


def test_results_are_allocated_as_by_inductor():
    assert private.empty_on_gpu is torch._C._dynamo.guards._empty_strided_cuda


@pytest.mark.gpu
def test_the_stream_and_the_device_are_read_without_python():
    assert private.current_stream is torch._C._cuda_getCurrentRawStream
    assert private.current_device is torch._C._cuda_getDevice
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream(private.current_device()) == stream.cuda_stream
