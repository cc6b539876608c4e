"""4-bit products to time, with enough distinct weights that the L2 cache stays cold."""

import copy
import functools
from types import ModuleType
from typing import Any

import torch

import harness


class Weights:
    """One random weight, and copies of its quantized form. The default format is NF4 with nested scales."""

    def __init__(
        self, library: ModuleType, n: int, k: int, dtype: torch.dtype = torch.bfloat16, **options: Any
    ) -> None:
        self.library, self.k, self.dtype = library, k, dtype
        self.dense = torch.randn(n, k, device="cuda", dtype=dtype) * 0.02
        options = {"quant_type": "nf4", "compress_statistics": True, **options}
        quantized = library.functional.quantize_4bit(self.dense, **options)
        self.copies = [copy.deepcopy(quantized) for _ in range(harness.copies_for_cold_cache(n * k // 2))]

    def input(self, m: int, transposed: bool = False) -> torch.Tensor:
        return torch.randn(m, len(self.dense) if transposed else self.k, device="cuda", dtype=self.dtype)

    def time(self, m: int, replays: int = 5) -> float:
        """GPU microseconds of one product."""
        x, multiply = self.input(m), self.library.matmul_4bit
        return harness.gpu_time([lambda w=w, s=s: multiply(x, w, s) for w, s in self.copies], replays)

    def transposed_time(self, m: int) -> float:
        """The product that carries a gradient back. Only bnb-core offers it by itself."""
        from bnb_core.ops.matmul4 import matmul4

        x, weights = self.input(m, True), [state.weight(packed) for packed, state in self.copies]
        return harness.gpu_time([lambda w=w: matmul4(x, w, None, True) for w in weights], 5)

    def dense_time(self, m: int, transposed: bool = False) -> float:
        x = self.input(m, transposed)
        copies = [self.dense.clone() for _ in range(harness.copies_for_cold_cache(self.dense.nbytes))]
        # The longer a burst of large products, the lower the clock. So this one is about as long as the 4-bit one.
        repeats = max(2, round(len(self.copies) / len(copies)))
        return harness.gpu_time([lambda w=w: x @ (w if transposed else w.t()) for w in copies] * repeats, 5)

    @functools.cached_property
    def _humming_layers(self) -> list[Any]:
        from humming.layer import HummingLayer

        (n, k), config = self.dense.shape, {"dtype": "int4", "group_size": 64}
        layers = [HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=self.dtype) for _ in self.copies]
        for layer in layers:
            layer.cuda().load_from_unquantized(self.dense)
            layer.transform()
        return layers

    def humming_time(self, m: int) -> float:
        """Humming's kernel for repacked int4, with groups of 64."""
        from humming.tune import get_heuristics_config

        # This is Humming's own choice. Naming it saves compiling those for every other m.
        x, choice = self.input(m), get_heuristics_config(self._humming_layers[0].humming_config, m)
        return harness.gpu_time([lambda w=w: w(x, tuning_config=choice) for w in self._humming_layers], 5)

    def tinygemm_time(self, m: int) -> float:
        """torch's int4 kernel, with groups of 64."""
        x, (n, k) = self.input(m), self.dense.shape
        packed = torch._convert_weight_to_int4pack(self.copies[0][0].view(n, k // 2), 8)
        scales = torch.randn(k // 64, n, 2, device="cuda", dtype=self.dtype)
        copies = [(packed.clone(), scales.clone()) for _ in self.copies]
        return harness.gpu_time([lambda w=w, s=s: torch._weight_int4pack_mm(x, w, 64, s) for w, s in copies], 5)

    def error(self, m: int) -> float:
        """Against the float64 product with the weight decoded to float32."""
        x, (packed, state) = self.input(m), self.copies[0]
        wide = copy.copy(state)
        wide.dtype = torch.float32
        exact = x.double() @ self.library.functional.dequantize_4bit(packed, wide).double().t()
        return harness.relative_error(self.library.matmul_4bit(x, packed, state), exact)
