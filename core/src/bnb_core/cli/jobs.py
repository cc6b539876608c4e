"""The commands `quantize` and `evaluate`, once their arguments are parsed."""

import argparse
import dataclasses
import json
import logging
import math
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars
from packaging.version import Version

from .._torch.devices import default_kind
from ..hf.quantizer import OLDEST_TO_LOAD
from ..hf.streaming.job import Job
from ..hf.streaming.original import Checkpoint, Original
from ..hf.streaming.samples import Samples
from ..hf.streaming.shards import check_empty, staged
from ..models import evaluation

_FEWEST_TO_CALIBRATE, _FEWEST_TO_EVALUATE = 1024, 32
# One row in this many is held out, and at most this many rows.
_HELD_OUT = 8


def quantize(args: argparse.Namespace) -> None:
    check_empty(Path(args.out))
    device, checkpoint = _start(args.device), _unquantized(args.model, args.trust_remote_code)
    calibration, held_out = [], []
    if args.calibration is not None:
        spare = max(min(args.samples // (_HELD_OUT - 1), _HELD_OUT), 1)
        samples = Samples(
            checkpoint, args.calibration, args.samples + spare, args.length, _FEWEST_TO_CALIBRATE, _HELD_OUT
        )
        cut = max(len(samples.rows) - min(spare, max(len(samples.rows) // _HELD_OUT, 1)), 1)
        if samples.is_generative:
            held_out = samples.batches(samples.rows[cut:], with_logits=True)
        calibration = samples.batches(samples.rows[: cut if held_out else args.samples], with_logits=False)
    with staged(Path(args.out)) as folder:
        job = Job(checkpoint, folder, args.bits, args.skip, device)
        job.write(args.method, calibration)
        report = f"{'Size':16}{evaluation.describe_sizes(job.size, job.original_size)}"
        if held_out:
            report = f"On text that was held out:\n{job.evaluate(held_out)}"
        job.write_config()
    print(f"Wrote {args.out}, in {args.bits} bits, by the method {args.method!r}.\n{report}")


def evaluate(args: argparse.Namespace) -> None:
    device, quantized = _start(args.device), Checkpoint(args.quantized, args.trust_remote_code)
    against = _unquantized(args.against, args.trust_remote_code)
    if (kind := quantized.config.model_type) != (other := against.config.model_type):
        raise ValueError(
            f"{args.quantized} is a {kind} and {args.against} a {other}; pass the model that it was made from"
        )
    if unlike := _shapes(quantized) ^ _shapes(against):
        raise ValueError(
            f"{args.quantized} and {args.against} differ in the shapes of their weights, such as {min(unlike)[0]}; "
            "pass the model that it was made from"
        )
    samples = Samples(against, args.text, args.samples, args.length, _FEWEST_TO_EVALUATE)
    model = quantized.load(device_map={"": device})
    with tempfile.TemporaryDirectory() as scratch:
        original = Original(against, Path(scratch))
        with original.runnable(device):
            found = evaluation.evaluate(model, original.model, samples.batches(samples.rows, with_logits=True))
    if not samples.is_generative:
        found = dataclasses.replace(found, perplexity=None, reference_perplexity=None)
    print(json.dumps(_finite(dataclasses.asdict(found)), indent=2) if args.json else found)


def _shapes(checkpoint: Checkpoint) -> set[tuple[str, torch.Size]]:
    return {(key, each.shape) for key, each in checkpoint.skeleton().state_dict().items()}


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _unquantized(name: str, trust_remote_code: bool) -> Checkpoint:
    checkpoint = Checkpoint(name, trust_remote_code)
    if checkpoint.is_quantized:
        raise ValueError(f"{name} is already quantized; pass the model that it was made from")
    return checkpoint


def _start(device: str | None) -> torch.device:
    """Silences transformers and accelerate, but for downloads, and tries the device."""
    if Version(transformers.__version__) < Version(OLDEST_TO_LOAD):
        raise ValueError(
            f"This command needs transformers {OLDEST_TO_LOAD} or later, but this is {transformers.__version__}. "
            "Run: pip install -U transformers"
        )
    transformers.logging.set_verbosity_error()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    enable_progress_bars()
    device = device or default_kind()
    try:
        probe = torch.zeros((), device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"Cannot use --device {device}; try cpu, cuda or xpu. torch says: {error}") from error
    return probe.device
