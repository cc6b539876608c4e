"""The arguments of `quantize`, `evaluate` and `tune`. Parsing them imports no torch."""

import argparse
import re
from collections.abc import Callable

_FILE = 'plain text, or JSON Lines with "text" or "messages"'


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return count


def _add_shared(command: argparse.ArgumentParser, samples: int) -> None:
    add = command.add_argument
    add("--samples", type=_at_least(1), default=samples, metavar="N", help="most rows of text to use (%(default)s)")
    add("--length", type=_at_least(16), default=2048, metavar="N", help="most tokens in a row (%(default)s)")
    add("--device", help="where to compute (a GPU if there is one, else cpu)")
    add("--trust-remote-code", action="store_true", help="run the Python files that come with the model")
    add("--traceback", action="store_true", help="on an error, show where it came from")


def add_quantize(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a model's folder, or its name on the Hugging Face hub")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--method", choices=["nearest", "search", "calibrated"], help="for 4 bits: calibrated with a FILE, else search")
    add("--calibration", metavar="FILE", help=f"{_FILE}; a part is held out to measure the quality")
    add("--bits", type=int, choices=[4, 8], default=4, help="nested NF4, or LLM.int8 (%(default)s)")
    add("--skip", nargs="+", action="extend", default=[], metavar="NAME", help="modules to leave alone, or globs")
    _add_shared(command, 128)


def add_evaluate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("quantized", metavar="QUANTIZED", help="a model's folder, or its name on the Hugging Face hub")
    add("--against", required=True, metavar="MODEL", help="the model that it was made from")
    add("--text", required=True, metavar="FILE", help=_FILE)
    add("--json", action="store_true", help="print the findings as JSON")
    _add_shared(command, 32)


def _shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9][0-9]{0,6}) *[x×] *([1-9][0-9]{0,6})", text.strip().lower()):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"{text!r} is not a shape; write outputs by inputs, as 14336x4096")


def add_tune(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model's folder, or its name on the hub (Llama 3 8B's shapes)")
    add("--shape", type=_shape, action="append", default=[], metavar="NxK", help="a weight's outputs by inputs")
    add("--blocksize", type=int, choices=[32, 64], default=64, help="64 also serves larger ones (%(default)s)")
    add("--seconds", type=_at_least(1), default=40, metavar="N", help="about how long to measure at most (%(default)s)")
    add("--device", default="cuda", help="the GPU (%(default)s)")
    add("--trust-remote-code", action="store_true", help="run the Python files that come with the model")
    add("--traceback", action="store_true", help="on an error, show where it came from")


def method_of(args: argparse.Namespace) -> str:
    has_text = args.calibration is not None
    method: str = args.method or ("nearest" if args.bits == 8 else "calibrated" if has_text else "search")
    if method != "nearest" and args.bits == 8:
        raise ValueError(f"--method {method} applies only to --bits 4; leave one of them out")
    if method == "calibrated" and not has_text:
        raise ValueError("--method calibrated needs text: add --calibration FILE, or use --method search")
    return method
