"""Time per generated token on the CPU, for the demo's model in NF4 with nested scales."""

import functools
import itertools
import statistics
import time
from types import ModuleType

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("bfloat16", "float32")


def load(library: ModuleType, dtype: torch.dtype) -> torch.nn.Module:
    if library.__name__ == "bnb_core":
        return library.quantize(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), progress=False)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, quantization_config=config, device_map="cpu")


def milliseconds_per_token(model: torch.nn.Module, tokens: int) -> float:
    """The median time between one token and the next."""
    prompt = AutoTokenizer.from_pretrained(MODEL)("The sky is blue because", return_tensors="pt")
    times = []

    def never_stop(ids: torch.Tensor, scores: object) -> torch.Tensor:
        times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool)

    model.generate(
        **prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, stopping_criteria=[never_stop]
    )
    return 1e3 * statistics.median(end - start for start, end in itertools.pairwise(times))


def measure(library: ModuleType, tokens: int) -> list[float]:
    return [milliseconds_per_token(load(library, getattr(torch, dtype)), tokens) for dtype in DTYPES]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    ours, theirs = harness.measure_both(options, functools.partial(measure, tokens=options.tokens))
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    rows = [
        (dtype, f"{mine:.1f}", *((f"{other:.1f}", f"{mine / other:.2f}") if other else ("", "")))
        for dtype, mine, other in zip(DTYPES, ours, theirs or [None] * len(DTYPES), strict=True)
    ]
    harness.print_table(["Model dtype", "bnb-core, ms", "bitsandbytes, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
