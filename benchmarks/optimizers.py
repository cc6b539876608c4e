"""Wall time of one optimizer step, beside torch's fused AdamW and bitsandbytes."""

import statistics
from time import perf_counter

import torch

import harness

WORKLOADS = {"60 × 4096×4096": [(4096, 4096)] * 60, "448 × 16×4096": [(16, 4096)] * 448}
FAMILIES = ("AdamW", "AdEMAMix", "LAMB", "Lion", "SGD", "LARS", "RMSprop", "Adagrad")
# bitsandbytes has no CUDA kernels for these.
NOT_UPSTREAM = ("LAMB8bit", "LARS8bit")


def parameters(shapes, dtype):
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda").mul_(0.02)) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p).mul_(0.01)
    return params


def milliseconds(optimizer, rounds=7):
    """From an idle GPU until it is idle again, so the host's time counts in full."""
    optimizer.step()
    return harness.wall_time(optimizer.step, calls=1, rounds=rounds) / 1e3


def state_bytes(optimizer):
    tensors = {t.data_ptr(): t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)}
    return sum(t.nbytes for t in tensors.values()) / sum(p.numel() for p in optimizer.state)


def measure_adamw(library, params):
    optimizer = library.optim.AdamW8bit(params)
    found = {"time": milliseconds(optimizer, rounds=31), "bytes": state_bytes(optimizer)}
    if library.__name__ == "bnb_core":
        found["graph"] = harness.gpu_time([optimizer.step]) / 1e3
        found["torch"] = milliseconds(torch.optim.AdamW(params, fused=True), rounds=31)
    return found


def measure_families(library, params):
    times = {}
    for family in FAMILIES:
        options = {"lr": 1e-4, "momentum": 0.9} if family in ("SGD", "LARS") else {"lr": 1e-4}
        if library.__name__ == "bnb_core" or f"{family}8bit" not in NOT_UPSTREAM:
            times[f"{family}8bit"] = milliseconds(getattr(library.optim, f"{family}8bit")(params, **options))
        times[f"{family}, 32-bit"] = milliseconds(getattr(library.optim, family)(params, **options))
    return times


def measure_variants(library):
    """What each option costs, on few enough parameters that paging is safe."""
    params = parameters([(4096, 4096)] * 15, torch.bfloat16)
    times = {"plain": milliseconds(library.optim.AdamW8bit(params))}
    if library.__name__ == "bnb_core":
        times["paged, all resident"] = milliseconds(library.optim.PagedAdamW8bit(params))
        times["stochastic rounding"] = milliseconds(library.optim.AdamW8bit(params, stochastic_rounding=True))
        times["skip_zeros"] = milliseconds(library.optim.AdamW8bit([{"params": params, "skip_zeros": True}]))
        for p in params:
            p.data, p.grad = (t.view(-1, 4096, 2, 2).contiguous(memory_format=torch.channels_last) for t in (p, p.grad))
        times["channels-last"] = milliseconds(library.optim.AdamW8bit(params))
    return times


def offload(optimizer):
    """Replace each state tensor by a copy that has been to the host, as an offloading trainer does."""
    for state in optimizer.state.values():
        state.update({key: value.cpu().cuda() for key, value in state.items() if torch.is_tensor(value)})


def after(work, optimizer, rounds=5):
    """Milliseconds of a step that follows `work`."""
    seconds = []
    for _ in range(rounds):
        work()
        torch.cuda.synchronize()
        start = perf_counter()
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(perf_counter() - start)
    return statistics.median(seconds) * 1e3


def measure_offloading(library):
    """Only the step is timed. The copies leave the CPU's caches cold, so one case makes them for another optimizer."""
    optimizer, other = (library.optim.AdamW8bit(parameters(WORKLOADS["448 × 16×4096"], torch.bfloat16)) for _ in "12")
    other.step()
    offload(other)
    # They take turns, since the host's speed drifts.
    turns = [[milliseconds(each) for each in (optimizer, other)] for _ in range(15)]
    times = dict(zip(("never", "once"), map(statistics.median, zip(*turns, strict=True)), strict=True))
    times["never, but another's before every step"] = after(lambda: offload(other), optimizer)
    return times | {"before every step": after(lambda: offload(other), other)}


def measure_muon(library, params):
    kinds = [library.optim.Muon8bit, *([torch.optim.Muon] if hasattr(torch.optim, "Muon") else [])]
    return [milliseconds(kind(params), rounds=3) for kind in kinds]


def measure(library):
    found = {"adamw": {}, "families": {}, "muon": {}}
    for workload, shapes in WORKLOADS.items():
        for dtype in ("bfloat16", "float32"):
            found["adamw"][f"{workload}, {dtype}"] = measure_adamw(library, parameters(shapes, getattr(torch, dtype)))
        # float16 is the 16-bit type that all of bitsandbytes' kernels take.
        found["families"][workload] = measure_families(library, parameters(shapes, torch.float16))
        if library.__name__ == "bnb_core":
            found["muon"][workload] = measure_muon(library, parameters(shapes, torch.bfloat16))
    torch.cuda.empty_cache()
    found["variants"] = measure_variants(library)
    return found | ({"offloading": measure_offloading(library)} if library.__name__ == "bnb_core" else {})


def beside(ours, other):
    return "–" if other is None else f"{other:.2f} ({other / ours:.1f}×)"


def main():
    ours, theirs = harness.measure_both(harness.parser(__doc__).parse_args(), measure)

    def upstream(*keys):
        found = theirs
        for key in keys:
            found = found and found.get(key)
        return found

    print(f"{harness.card()}. Milliseconds; in brackets, how many times as long as ours.\n")
    harness.print_table(
        ["Parameters", "`AdamW8bit`", "torch's fused AdamW", "bitsandbytes", "Ours in a graph", "State bytes each"],
        (
            [
                *(name, f"{row['time']:.2f}", beside(row["time"], row["torch"])),
                *(beside(row["time"], upstream("adamw", name, "time")), f"{row['graph']:.2f}", f"{row['bytes']:.3f}"),
            ]
            for name, row in ours["adamw"].items()
        ),
    )
    rows = {}
    for workload, times in ours["families"].items():
        for name, time in times.items():
            rows.setdefault(name, [name]).extend([f"{time:.2f}", beside(time, upstream("families", workload, name))])
    header = [column for workload in WORKLOADS for column in (workload, "bitsandbytes")]
    harness.print_table(["float16 parameters", *header], rows.values())
    harness.print_table(
        ["`AdamW8bit`, 15 × 4096×4096, bfloat16", "Ours", "bitsandbytes"],
        ([name, f"{time:.2f}", beside(time, upstream("variants", name))] for name, time in ours["variants"].items()),
    )
    harness.print_table(
        ["bfloat16 parameters", "`Muon8bit`", "torch's Muon"],
        ([name, f"{ms:.2f}", beside(ms, next(iter(others), None))] for name, (ms, *others) in ours["muon"].items()),
    )
    plain = ours["offloading"]["never"]
    harness.print_table(
        ["State offloaded, 448 × 16×4096", "`AdamW8bit`", "Against never (once: at most 1.5×)"],
        ([name, f"{ms:.2f}", f"{ms / plain:.2f}×"] for name, ms in ours["offloading"].items()),
    )


if __name__ == "__main__":
    main()
