"""`functional.lib`, called with raw pointers as unsloth and axolotl call it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_void_p

import pytest
import torch

import bitsandbytes.functional as F
from bitsandbytes.functional import get_ptr, lib
from bnb_core._torch.devices import bytes_at
from bnb_core.backends import using
from closeness import assert_near
from triton_plugin import triton_backend

NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def stream_for(tensor, stream=None):
    return c_void_p((torch.cuda.current_stream() if stream is None else stream).cuda_stream if tensor.is_cuda else 0)


def quantized(n, k, device, dtype=torch.bfloat16, nested=False, quant_type="nf4"):
    return F.quantize_4bit(torch.randn(n, k, device=device, dtype=dtype), None, None, 64, nested, quant_type)


def decode(packed, absmax, out, stream=None, blocksize=64):
    function = getattr(lib, f"cdequantize_blockwise_{NAMES[out.dtype]}_nf4")
    pointers = map(get_ptr, (None, packed, absmax, out))
    function(*pointers, c_int(blocksize), c_int(out.numel()), stream_for(out, stream))
    return out


def multiply(x, packed, state, out, stream=None, rows=1):
    n, k = state.shape
    pointers = map(get_ptr, (x, packed, state.absmax, state.code, out))
    sizes, strides = map(c_int, (n, rows, k)), map(c_int, (n, (k + 1) // 2, n, state.blocksize))
    getattr(lib, f"cgemm_4bit_inference_naive_{NAMES[x.dtype]}")(*sizes, *pointers, *strides, stream_for(out, stream))
    return out


def test_all_eight_have_a_restype():
    functions = [value for name, value in vars(lib).items() if name.startswith(("cdequantize", "cgem"))]
    assert [function.restype for function in functions] == [None] * 8


@pytest.mark.parametrize("dtype", NAMES, ids=str)
@pytest.mark.parametrize("shape", [(96, 256), (7, 33)], ids=str)
def test_nested_decoding_in_two_calls(device, dtype, shape):
    packed, state = quantized(*shape, device, dtype, nested=True)
    second, absmax = state.state2, torch.empty(state.absmax.shape, device=device)
    pointers = map(get_ptr, (second.code, state.absmax, second.absmax, absmax))
    lib.cdequantize_blockwise_fp32(*pointers, c_int(second.blocksize), c_int(absmax.numel()), stream_for(absmax))
    absmax += state.offset
    buffer = torch.full((shape[0] * shape[1] + 1,), 9.0, device=device, dtype=dtype)
    assert torch.equal(decode(packed, absmax, buffer[:-1]).view(shape), F.dequantize_4bit(packed, state))
    assert buffer[-1] == 9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(("n", "k"), [(512, 1024), (7, 33)])
def test_product(device, dtype, quant_type, n, k):
    packed, state = quantized(n, k, device, torch.float32, quant_type=quant_type)
    x, out = torch.randn(1, 1, k, device=device, dtype=dtype), torch.empty(1, 1, n, device=device, dtype=dtype)
    expected = x.double() @ F.dequantize_4bit(packed, state).double().T
    with torch.inference_mode():
        assert_near(multiply(x, packed, state, out), expected, 0.005)
    # The same addresses again, with other contents.
    assert_near(multiply(x.neg_(), packed, state, out), -expected, 0.005)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_product_as_unsloth_calls_it_for_intel(device, dtype):
    packed, state = quantized(48, 128, device)
    x, out = torch.randn(128, device=device, dtype=dtype), torch.empty(48, device=device, dtype=dtype)
    pointers, function = (
        map(get_ptr, (x, packed, state.absmax, state.code, out)),
        f"cgemv_4bit_inference_{NAMES[dtype]}",
    )
    getattr(lib, function)(*map(c_int, (1, 48, 128)), *pointers, *map(c_int, (48, 64, 48, 64)), stream_for(out))
    assert torch.equal(out, multiply(x, packed, state, torch.empty_like(out)))


def test_a_view_of_an_address_needs_no_driver(device):
    x = torch.zeros(8, dtype=torch.uint8, device=device)
    bytes_at(x.data_ptr() + 2, 3, x.device).fill_(7)
    assert x.tolist() == [0, 0, 7, 7, 7, 0, 0, 0]


@pytest.mark.gpu
def test_pointers_as_on_rocm(monkeypatch):
    packed, state = quantized(512, 1024, "cuda", torch.float32)
    x, dense = torch.randn(1024, device="cuda", dtype=torch.bfloat16), F.dequantize_4bit(packed, state)
    with using(triton_backend(x.device), x.device):
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr(torch.version, "hip", "6.4")
        # Weights of other sizes than in any other test, which would have left launches of the CUDA backend.
        assert torch.equal(decode(packed, state.absmax, torch.empty_like(dense[:511])), dense[:511])
        state.shape = 496, 1024
        assert_near(multiply(x, packed, state, x.new_empty(496)), dense[:496].double() @ x.double())


def test_from_a_fresh_thread(device):
    packed, state = quantized(8, 64, device)
    out = torch.empty(8, 64, device=device, dtype=torch.bfloat16)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(decode, packed, state.absmax, out).result()
    assert torch.equal(out, F.dequantize_4bit(packed, state))


@pytest.mark.gpu
@pytest.mark.parametrize("given_is_default", [False, True])
def test_work_goes_to_the_given_stream(gpu, given_is_default):
    packed, state = quantized(512, 1024, "cuda")
    x = torch.randn(1024, device="cuda", dtype=torch.bfloat16)
    expected = F.dequantize_4bit(packed, state), multiply(x, packed, state, x.new_empty(512))
    late, outs = torch.zeros_like(packed), [torch.zeros_like(each) for each in expected]
    current, given = torch.cuda.default_stream(), torch.cuda.Stream()
    if given_is_default:
        current, given = given, current
    torch.cuda.synchronize()
    with torch.cuda.stream(given):
        # Work on any other stream would read the weight before it has arrived.
        torch.cuda._sleep(400_000_000)
        late.copy_(packed)
    with torch.cuda.stream(current):
        decode(late, state.absmax, outs[0], given)
        multiply(x, late, state, outs[1], given)
        assert torch.cuda.current_stream() == current
    torch.cuda.synchronize()
    assert all(map(torch.equal, outs, expected))


@pytest.mark.gpu
def test_graph_capture(gpu):
    packed, state = quantized(512, 1024, "cuda")
    x, graph = torch.randn(1024, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = multiply(x, packed, state, x.new_empty(512))
    x.normal_()
    graph.replay()
    assert torch.equal(out, multiply(x, packed, state, x.new_empty(512)))


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_host_pointers_beside_a_gpu(gpu, pinned):
    packed, state = quantized(8, 64, "cpu")
    out = torch.empty(8, 64, dtype=torch.bfloat16, pin_memory=pinned)
    assert torch.equal(decode(packed, state.absmax, out), F.dequantize_4bit(packed, state))
    for tensors in (packed.cuda(), state.absmax, out), (packed.cuda(), state.absmax, out.cuda()):
        with pytest.raises(RuntimeError, match="not on the same device as out"):
            decode(*tensors)


def test_nothing_to_decode(device):
    empty = torch.empty(0, device=device)
    assert decode(empty, empty, empty).numel() == 0


def test_refused():
    packed, state = quantized(8, 64, "cpu")
    out = torch.zeros(8, 64, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"absmax must point to torch\.float32"):
        decode(packed, None, out)
    with pytest.raises(ValueError, match="blocksize"):
        decode(packed, state.absmax, out, blocksize=48)
    with pytest.raises(ValueError, match="one row of input"):
        multiply(out, packed, state, out, rows=2)
    assert not out.any()


class Wrapped:
    """As torch's streams are."""

    def __init__(self, value):
        self._as_parameter_ = value


@pytest.mark.parametrize(
    "pointer",
    [
        int,
        c_void_p,
        ctypes.c_uint64,
        lambda at: ctypes.cast(at, ctypes.POINTER(c_int)),
        lambda at: Wrapped(c_void_p(at)),
    ],
    ids=["int", "c_void_p", "c_uint64", "POINTER", "_as_parameter_"],
)
@pytest.mark.parametrize("number", [int, c_int, ctypes.c_int64, Wrapped])
def test_takes_what_ctypes_takes(device, pointer, number):
    packed, state = quantized(8, 64, device)
    stream = torch.cuda.current_stream() if device == "cuda" else None
    for _ in range(2):
        out = torch.zeros(8, 64, device=device, dtype=torch.bfloat16)
        addresses = [pointer(each.data_ptr()) for each in (packed, state.absmax, out)]
        lib.cdequantize_blockwise_bf16_nf4(None, *addresses, number(64), number(512), stream)
        assert torch.equal(out, F.dequantize_4bit(packed, state))


@pytest.mark.parametrize(
    "passed", [lambda array: array, ctypes.byref, ctypes.pointer], ids=["array", "byref", "pointer"]
)
def test_arrays_are_pointers_even_when_as_long_as_one(passed):
    packed, absmax, out = (ctypes.c_uint8 * 8)(0xF0), (ctypes.c_float * 2)(3), (ctypes.c_float * 2)()
    lib.cdequantize_blockwise_fp32_nf4(None, *map(passed, (packed, absmax, out)), c_int(64), c_int(2), c_void_p())
    assert list(out) == [3, -3]


def test_the_compiler_steps_around_it_as_around_c(device):
    """unsloth compiles each block, with these calls inside."""
    packed, state = quantized(8, 64, device, torch.float32)
    stream, graphs = stream_for(packed), []

    def block(x):
        out = x.new_empty(8, 64)
        F.is_on_gpu([x, out])
        lib.cdequantize_blockwise_fp32_nf4(None, get_ptr(packed), get_ptr(state.absmax), get_ptr(out), 64, 512, stream)
        return x @ out.T

    compiled = torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph)
    for x in torch.randn(2, 3, 64, device=device):
        torch.testing.assert_close(compiled(x), x @ F.dequantize_4bit(packed, state).T)
    assert 1 <= len(graphs) <= 2


def test_a_tensor_is_not_a_pointer():
    with pytest.raises(ctypes.ArgumentError, match="get_ptr"):
        lib.cdequantize_blockwise_fp32_nf4(None, *[torch.ones(64)] * 3, 64, 64, None)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (16, 32768), (512, 96), (24, 50)])
def test_repeats_make_no_tensors_and_ask_the_driver_nothing(gpu, monkeypatch, n, k):
    packed, state = quantized(n, k, "cuda")
    x, dense = torch.randn(k, device="cuda", dtype=torch.bfloat16), F.dequantize_4bit(packed, state)
    outs = torch.empty_like(dense), x.new_empty(n)
    # The first call binds, the second is recorded, and the rest are replays.
    for _ in range(4):
        assert torch.equal(decode(packed, state.absmax, outs[0].zero_()), dense)
        exact = dense.float() @ x.normal_().float()
        assert_near(multiply(x, packed, state, outs[1]), exact, 0.006)
        monkeypatch.setattr("bnb_core.backends.cuda.pointers.gpu_of", None)


@pytest.mark.gpu
def test_a_replay_keeps_its_own_arguments(gpu):
    x = torch.randn(1024, device="cuda", dtype=torch.bfloat16)
    layers = [(*quantized(512, 1024, "cuda"), x.new_empty(512, 1024), x.new_empty(512)) for _ in range(3)]
    for packed, state, dense, y in layers * 4:
        assert torch.equal(decode(packed, state.absmax, dense.zero_()), F.dequantize_4bit(packed, state))
        exact = dense.float() @ x.normal_().float()
        assert_near(multiply(x, packed, state, y), exact, 0.006)


@pytest.mark.gpu
def test_unaligned_addresses(gpu):
    packed, state = quantized(512, 1024, "cuda")
    x, out = (torch.randn(size + 1, device="cuda", dtype=torch.bfloat16)[1:] for size in (1024, 512))
    exact = F.dequantize_4bit(packed, state).float() @ x.float()
    assert_near(multiply(x, packed, state, out), exact, 0.006)
