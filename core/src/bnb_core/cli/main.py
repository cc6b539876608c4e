"""The command line: `bnb-core`, or `python -m bnb_core`."""

import argparse
import json
import re
from collections.abc import Sequence

from ..plugins.cuda.advice import cuda_of_driver
from ..plugins.cuda.versions import CudaVersion, parse, toolkit_of
from . import failures, job_options
from .doctor.diagnosis import diagnose
from .doctor.text import render


def _toolkit(text: str) -> str:
    # A driver's release, such as 550, would otherwise pass for CUDA 55.0.
    if (toolkit := toolkit_of(text)) and parse(toolkit) < (30, 0):
        return toolkit
    raise argparse.ArgumentTypeError(f"{text!r} is not a CUDA version; write it as 12.4")


def _driver(text: str) -> CudaVersion:
    release = re.fullmatch(r"([3-9][0-9]{2})(\.[0-9]+){0,2}", text.strip())
    return (release and cuda_of_driver(int(release[1]))) or parse(_toolkit(text))


def _capability(text: str) -> int:
    if match := re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])a?", text.strip().lower()):
        return int(match[1] + match[2])
    raise argparse.ArgumentTypeError(f"{text!r} is not an architecture; write it as sm_90 or 9.0")


def _job(args: argparse.Namespace) -> None:
    if args.command == "tune":
        from .tune.job import tune  # imports torch

        return tune(args)
    if args.command == "quantize":
        args.method = job_options.method_of(args)
    from . import jobs  # imports torch and transformers, which the doctor must work without

    getattr(jobs, args.command)(args)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bnb-core")
    commands = parser.add_subparsers(dest="command", required=True)
    job_options.add_quantize(commands.add_parser("quantize", help="quantize a model from disk to disk"))
    job_options.add_evaluate(commands.add_parser("evaluate", help="measure what quantizing has cost a model"))
    job_options.add_tune(commands.add_parser("tune", help="measure and store the fastest 4-bit plans for this GPU"))
    doctor = commands.add_parser(
        "doctor",
        help="show which plugin serves each GPU, and check every family of kernels",
        epilog="Exits 1 when a GPU has no usable plugin, a pin cannot be met, or torch or a trial fails.",
    )
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument("--bench", action="store_true", help="also time the products against 16-bit ones")
    other = doctor.add_argument_group("to answer for another machine")
    other.add_argument("--torch-cuda", type=_toolkit, metavar="12.4", help="torch.version.cuda")
    other.add_argument("--arch", type=_capability, metavar="sm_90", help="the GPU's compute capability")
    other.add_argument("--driver", type=_driver, metavar="12.0", help="nvidia-smi's CUDA or driver version")
    args = parser.parse_args(arguments)
    if args.command != "doctor":
        return failures.run(lambda: _job(args), args.traceback)
    if args.bench and (args.torch_cuda or args.arch or args.driver):
        doctor.error("--bench times this machine, so leave out --torch-cuda, --arch and --driver")
    findings = diagnose(args.torch_cuda, args.arch, args.driver, args.bench)
    print(json.dumps(findings, indent=2) if args.json else render(findings))
    return 0 if findings["ok"] else 1
