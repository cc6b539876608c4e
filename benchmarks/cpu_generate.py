"""Tokens a second on the CPU for the demo's model: in NF4 with nested scales, and unquantized."""

import itertools
import statistics
import time
from types import ModuleType

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, BitsAndBytesConfig

import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def load(library: ModuleType | None, dtype: torch.dtype) -> torch.nn.Module:
    if library is None or library.__name__ == "bnb_core":
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        return library.quantize(model, progress=False) if library else model
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, quantization_config=config, device_map="cpu")


def seconds_between_tokens(model: torch.nn.Module, prompt: BatchEncoding, tokens: int) -> list[float]:
    times = []

    def never_stop(ids: torch.Tensor, scores: object) -> torch.Tensor:
        times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool)

    model.generate(
        **prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, stopping_criteria=[never_stop]
    )
    return [end - start for start, end in itertools.pairwise(times)]


def measure(libraries: dict[str, ModuleType | None], tokens: int, rounds: int) -> dict[str, list[float]]:
    """Tokens a second in each dtype, by the median token of the best round. The models take turns."""
    prompt = AutoTokenizer.from_pretrained(MODEL)("The sky is blue because", return_tensors="pt")
    models = {(name, dtype): load(each, DTYPES[dtype]) for name, each in libraries.items() for dtype in DTYPES}
    best = dict.fromkeys(models, 0.0)
    for _, (key, model) in itertools.product(range(rounds), models.items()):
        best[key] = max(best[key], 1 / statistics.median(seconds_between_tokens(model, prompt, tokens)))
    return {name: [best[name, dtype] for dtype in DTYPES] for name in libraries}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.worker:
        harness.finish_worker(measure({"NF4, bitsandbytes": __import__(options.worker)}, options.tokens, 1))

    import bnb_core

    backend = bnb_core.backends.backend_on(torch.device("cpu"))
    rows = measure({"NF4": bnb_core, "Unquantized": None}, options.tokens, options.rounds)
    rows |= harness.in_own_process("bitsandbytes", options.upstream) if options.upstream else {}
    print(f"{getattr(backend, 'level', backend.name)}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    table = [(name, *(f"{each:.1f}" for each in speeds)) for name, speeds in rows.items()]
    harness.print_table(["Tokens a second", *DTYPES], table)


if __name__ == "__main__":
    main()
