"""llama.cpp's product with an IQ4_NL weight, through the C interface of its ggml libraries."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

_F32, _IQ4_NL = 0, 20
_BYTES_PER_WEIGHT = 18 / 32


class _Context(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, and then those of the parameters.
_SIGNATURES = {
    "init": (c_void_p, _Context),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Ggml:
    """`folder` holds libggml-cpu. Nothing is ever freed."""

    def __init__(self, folder: str) -> None:
        library = ctypes.CDLL(str(min(Path(folder).glob("libggml-cpu.*"))))
        self._c = {name: ctypes.CFUNCTYPE(*types)((f"ggml_{name}", library)) for name, types in _SIGNATURES.items()}
        self._backend = self._c["backend_cpu_init"]()
        self._c["backend_cpu_set_n_threads"](self._backend, torch.get_num_threads())
        self._plain = self._c["backend_cpu_buffer_type"]()
        address = self._c["backend_reg_get_proc_address"](
            self._c["backend_cpu_reg"](), b"ggml_backend_dev_get_extra_bufts"
        )
        extras = iter(ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(None))
        kinds = {self._c["backend_buft_name"](kind): kind for kind in iter(extras.__next__, None)}
        self._repacked = kinds[b"CPU_REPACK"]

    def _context(self) -> int:
        return self._c["init"](_Context(1 << 20, None, True))

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """The bytes of a float32 matrix in IQ4_NL."""
        blocks = torch.empty(len(weight), int(weight.shape[1] * _BYTES_PER_WEIGHT), dtype=torch.uint8)
        self._c["quantize_chunk"](_IQ4_NL, weight.data_ptr(), blocks.data_ptr(), 0, *weight.shape, None)
        return blocks

    def weight(self, blocks: torch.Tensor, repack: bool) -> int:
        """A copy of `blocks`. By default llama.cpp repacks weights as it loads them."""
        context, (n, row_bytes) = self._context(), blocks.shape
        tensor = self._c["new_tensor_2d"](context, _IQ4_NL, int(row_bytes / _BYTES_PER_WEIGHT), n)
        self._c["backend_alloc_ctx_tensors_from_buft"](context, self._repacked if repack else self._plain)
        self._c["backend_tensor_set"](tensor, blocks.data_ptr(), 0, blocks.nbytes)
        return tensor

    def product(self, weight: int, x: torch.Tensor, n: int) -> Callable[[], torch.Tensor]:
        """Computes x·Wᵀ for a float32 `x`. Only its first call copies out the result."""
        context, out = self._context(), torch.empty(len(x), n)
        rows = self._c["new_tensor_2d"](context, _F32, x.shape[1], len(x))
        result, graph = self._c["mul_mat"](context, weight, rows), self._c["new_graph"](context)
        self._c["build_forward_expand"](graph, result)
        self._c["backend_alloc_ctx_tensors_from_buft"](context, self._plain)
        self._c["backend_tensor_set"](rows, x.data_ptr(), 0, x.nbytes)

        def compute() -> torch.Tensor:
            self._c["backend_graph_compute"](self._backend, graph)
            return out

        compute()
        self._c["backend_tensor_get"](result, out.data_ptr(), 0, out.nbytes)
        return compute
