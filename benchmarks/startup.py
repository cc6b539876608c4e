"""The time that a library adds to torch's import, and the time of its first operations. Each run is a new process."""

import gc
import importlib
import os
import statistics
import time

import torch

import harness

RUNS = 3


def measure(library):
    # torch's import leaves a full collection due, which whatever allocates next would pay for.
    gc.collect()
    start = time.perf_counter()
    for module in "nn", "functional":
        importlib.import_module(f"{library}.{module}")
    result = {"seconds": [time.perf_counter() - start], "initialised": torch.cuda.is_initialized()}
    if torch.cuda.is_available():
        bnb = importlib.import_module(library)
        # torch's own start on the GPU is over before the clock starts.
        weight = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
        x = weight[:1].clone()
        torch.cuda.synchronize()
        start = time.perf_counter()
        packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        torch.cuda.synchronize()
        middle = time.perf_counter()
        bnb.matmul_4bit(x, packed.t(), state)
        torch.cuda.synchronize()
        result["seconds"] += [middle - start, time.perf_counter() - middle]
    return result


def main():
    options = harness.parser(__doc__).parse_args()
    if options.worker:
        harness.finish_worker(measure(options.worker))
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes may otherwise spend its import on the network
    rows = []
    for library, path in [("bnb_core", None), *([("bitsandbytes", options.upstream)] if options.upstream else [])]:
        runs = [harness.in_own_process(library, path) for _ in range(RUNS)]
        medians = map(statistics.median, zip(*(run["seconds"] for run in runs), strict=True))
        rows.append([library, "yes" if runs[0]["initialised"] else "no", *(f"{each * 1e3:.0f}" for each in medians)])
    header = ["Library", "Initialises CUDA", "Import after torch (ms)", "First quantize (ms)", "First product (ms)"]
    print(harness.card() if torch.cuda.is_available() else f"No GPU, torch {torch.__version__}", end="\n\n")
    harness.print_table(header[: len(rows[0])], rows)


if __name__ == "__main__":
    main()
