"""Writes checkpoints with whichever `bitsandbytes` is imported, and reads those of the other.

Usage: python -m integration.crossing OWN_FOLDER OTHER_FOLDER DEVICE
"""

import math
import sys
from importlib import metadata
from pathlib import Path

import torch

import bitsandbytes as bnb
from integration.causal_lm import load, loss, text

SCHEMES = ["nested", "int8"]
OPTIMIZERS = {
    "AdamW8bit": {},
    "PagedAdamW8bit": {},
    "AdamW32bit": {},
    "Lion8bit": {},
    "AdEMAMix8bit": {"t_alpha": 8, "t_beta3": 8},
    "SGD8bit": {"momentum": 0.9},
    "RMSprop8bit": {},
    "Adagrad8bit": {},
    "LAMB32bit": {},
    "LARS32bit": {"momentum": 0.9},
}


def _dtype(device):
    """Many CPUs are slow in bfloat16."""
    return torch.float32 if device == "cpu" else torch.bfloat16


def _perplexity(model, device):
    rows = text(8, 256, device)
    return math.exp(sum(loss(model, row[None]) for row in rows) / len(rows))


def _later(device):
    """The seeds of the steps after a checkpoint.

    The first step shows how the state was read. Further ones show how it is stored again, which upstream's CPU
    path, unlike its kernels and ours, does by a coarse look-up.
    """
    return range(4, 5 if device == "cpu" else 7)


def _steps(optimizer, params, seeds):
    """Step with gradients that depend only on the seeds, and return the parameters."""
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for p in params:
            p.grad = (torch.randn(p.shape, generator=generator) * torch.logspace(-3, -1, p.shape[-1])).to(p.device)
        optimizer.step()
    return [p.detach().cpu().clone() for p in params]


def _optimizer(name, values, device):
    params = [torch.nn.Parameter(value.to(device, copy=True)) for value in values]
    return getattr(bnb.optim, name)(params, lr=1e-3, **OPTIMIZERS[name]), params


def write(folder, device):
    """Returns each model's perplexity, and each optimizer's parameters at the checkpoint and some steps later."""
    results = {}
    for scheme in SCHEMES:
        model = load(scheme, device, _dtype(device))
        model.save_pretrained(folder / scheme)
        results[scheme] = _perplexity(model, device)
    for name in OPTIMIZERS:
        torch.manual_seed(0)
        # Upstream's CPU path clips LAMB by another norm than its kernels do. Large parameters are not clipped.
        scale = 10 if name.startswith("LAMB") and device == "cpu" else 0.1
        # One is large enough to be paged, and one too small for 8-bit state.
        optimizer, params = _optimizer(name, [torch.randn(400, 256) * scale, torch.randn(100) * scale], device)
        saved = _steps(optimizer, params, range(4))
        torch.save((saved, optimizer.state_dict()), folder / f"{name}.pt")
        results[name] = saved, _steps(optimizer, params, _later(device))
    return results


def read(folder, device):
    """Returns the perplexity of each saved model, and the parameters some steps after each optimizer's checkpoint."""
    results = {scheme: _perplexity(load(None, device, _dtype(device), folder / scheme), device) for scheme in SCHEMES}
    for name in OPTIMIZERS:
        values, state = torch.load(folder / f"{name}.pt", weights_only=True)
        optimizer, params = _optimizer(name, values, device)
        optimizer.load_state_dict(state)
        results[name] = _steps(optimizer, params, _later(device))
    return results


def _core_beside_it():
    """The core's result for upstream's own packed weight, in one process with both."""
    import bnb_core

    packed, state = bnb.functional.quantize_nf4(torch.randn(8, 64))
    ours = torch.ops.bnb_core.dequantize_4bit(packed, state.absmax, 64, "nf4", [8, 64], torch.float32)
    return bnb_core.nn.Linear4bit is not bnb.nn.Linear4bit and ours.equal(bnb.functional.dequantize_4bit(packed, state))


if __name__ == "__main__":
    own, other, device = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    report = {"written": write(own, device), "read": read(other, device), "core_was_used": "bnb_core" in sys.modules}
    report |= {"versions": (bnb.__version__, metadata.version("bitsandbytes")), "core_works": _core_beside_it()}
    torch.save(report, own / "report.pt")
