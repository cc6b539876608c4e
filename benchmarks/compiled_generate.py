"""Times compiled greedy decoding of a Llama-8B-shaped model with a static cache, in bfloat16 and NF4.

Every variant is compiled the same way: inductor compiles one block with fullgraph=True, all blocks run that code,
and one CUDA graph holds the whole step. The variants compile side by side, each in its own process, and are then
timed one at a time. Together they need about 65 GB of GPU memory; --batches 1 halves that.
"""

import importlib
import json
import statistics
import subprocess
import sys
import time

import torch

import harness
import llama

CACHE_LENGTH, NEW_TOKENS, ROUNDS = 256, 64, 3
DENSE, OURS, UPSTREAM = "bfloat16", "bnb_core", "bitsandbytes"
FAILED = {"rate": torch.nan, "error": torch.nan}
READY = "ready to be timed\n"


def layer_maker(variant):
    if variant == DENSE:
        return llama.dense_layer
    library = importlib.import_module(variant)
    return lambda weight: harness.nf4_layer(library, weight)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.no_grad()
def work(options):
    """Build and compile one variant, wait for a line of input, and then time it."""
    torch.manual_seed(0)
    torch._dynamo.config.error_on_recompile = True
    (batch,), shape = options.batches, llama.SHAPES[options.shape]
    with torch.device(options.device):
        model = llama.Llama(shape, layer_maker(options.worker), batch, CACHE_LENGTH)
        first_tokens, first_position = torch.randint(shape.vocabulary, (batch,)), CACHE_LENGTH - NEW_TOKENS
        tokens, position = first_tokens.clone(), torch.tensor([first_position])
    eager_logits = model(tokens, position)
    logits = torch.empty_like(eager_logits)
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=False)

    def step():
        logits.copy_(model(tokens, position))
        tokens.copy_(logits.argmax(dim=-1))
        position.add_(1)

    step()
    run = captured(step) if options.device == "cuda" else step

    def seconds_for(count):
        tokens.copy_(first_tokens)
        position.fill_(first_position)
        start = time.perf_counter()
        for _ in range(count):
            run()
            tokens.tolist()  # as a server does, to stream them
        return time.perf_counter() - start

    seconds_for(1)
    error = harness.relative_error(logits, eager_logits)
    print(READY, end="", flush=True)
    input()
    seconds = statistics.median(seconds_for(NEW_TOKENS) for _ in range(ROUNDS))
    print(json.dumps({"rate": batch * NEW_TOKENS / seconds, "error": error}))


def start(variant, batch, options):
    environment = harness.environment(options.upstream if variant == UPSTREAM else None)
    arguments = "--worker", variant, "--batches", str(batch), "--shape", options.shape, "--device", options.device
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__, *arguments], env=environment, **pipes)


def finish(worker):
    """Its result, or None if it failed, which must not cost the others theirs."""
    output = worker.communicate("\n")[0]
    return None if worker.returncode else json.loads(output.splitlines()[-1])


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--shape", choices=llama.SHAPES, default="8b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.worker:
        work(options)
        return
    names = {DENSE: "bfloat16", OURS: "NF4"} | ({UPSTREAM: "bitsandbytes NF4"} if options.upstream else {})
    workers = {(batch, variant): start(variant, batch, options) for batch in options.batches for variant in names}
    for worker in workers.values():
        next((line for line in worker.stdout if line == READY), None)
    results = {key: finish(worker) for key, worker in workers.items()}
    print(f"{harness.card() if options.device == 'cuda' else 'CPU'}; {llama.SHAPES[options.shape]}\n")
    rows = []
    for (batch, variant), result in results.items():
        result, dense = result or FAILED, (results[batch, DENSE] or FAILED)["rate"]
        rate = result["rate"]
        figures = f"{1e3 * batch / rate:.2f}", f"{rate:.0f}", f"{rate / dense:.2f}×", f"{result['error']:.1%}"
        rows.append([batch, names[variant], *figures])
    header = ["Batch", "Format", "ms per step", "Tokens per second", "Against bfloat16", "Logits off eager by"]
    harness.print_table(header, rows)
    if None in results.values():
        sys.exit("Some variants failed; their errors are above")


if __name__ == "__main__":
    main()
