"""The doctor's findings, for a person."""

from collections.abc import Iterator

from ...plugins.cuda.remedy import PIN_VARIABLE
from .diagnosis import Findings


def render(findings: Findings) -> str:
    rows = "\n".join(f"{label:<10}{value}" for label, value in _rows(findings))
    return f"{rows}\n\n{_conclusion(findings)}"


def _rows(findings: Findings) -> Iterator[tuple[str, str]]:
    torch, driver = findings["torch"], findings["driver"]
    yield "bnb-core", findings["core"]
    build = f"built for CUDA {torch['cuda']}" if torch["cuda"] else torch["version"] and "built without CUDA"
    yield "torch", ", ".join(filter(None, [torch["version"], build, torch["error"] and "cannot be imported"]))
    supports = f"supports CUDA {driver['cuda']}" if driver["cuda"] else "none found"
    yield "driver", f"{supports} ({driver['error']})" if driver["error"] else supports
    if findings["pin"]:
        yield "pin", f"{PIN_VARIABLE}={findings['pin']}"
    if cpu := findings["cpu"]:
        yield "CPU", f"{cpu['level']} kernels" if cpu["level"] else "no kernels"
        yield "  bnb-cpu", f"{'selected' if cpu['level'] else 'skipped'}: {cpu['reason']}"
        yield from _trial_rows(cpu, "its kernels" if cpu["level"] else "the reference")
    for index, gpu in enumerate(findings["gpus"]):
        yield f"GPU {index}", f"{gpu['name']}, {gpu['arch'] or 'any architecture'}"
        yield from _verdict_rows(gpu)
        yield from _trial_rows(gpu, f"{gpu['selected']}'s kernels")
    if not findings["gpus"]:
        yield "GPU", "none found"
        yield from _verdict_rows(findings)


def _verdict_rows(verdict: Findings) -> Iterator[tuple[str, str]]:
    for candidate in verdict["candidates"]:
        state = (
            "selected" if candidate["name"] == verdict["selected"] else "usable" if candidate["usable"] else "skipped"
        )
        yield f"  {candidate['name']}", f"{state}: {candidate['reason']}"
    if not verdict["candidates"]:
        yield "  plugins", "none installed"


def _trial_rows(verdict: Findings, runner: str) -> Iterator[tuple[str, str]]:
    if verdict["trial"]:
        yield "  trial", f"{verdict['trial']}: NF4 quantized and dequantized by {runner}"


def _on_the_cpu(cpu: Findings) -> str:
    if cpu["level"]:
        return f"the CPU's {cpu['level']} kernels run."
    return "the much slower reference path runs." + (f" For the CPU's kernels, run: {cpu['fix']}" if cpu["fix"] else "")


def _conclusion(findings: Findings) -> str:
    if findings["problem"]:
        others = (gpu["problem"] for gpu in findings["gpus"] if gpu["problem"] not in (None, findings["problem"]))
        return "\n\n".join(dict.fromkeys([findings["problem"], *others]))
    if not findings["gpus"]:
        later = f"\nFor a GPU, this torch would need: {findings['fix']}" if findings["fix"] else ""
        return f"There is no NVIDIA GPU, so {_on_the_cpu(findings['cpu'])}{later}"
    if not findings["torch"]["cuda"]:
        return "This torch cannot use an NVIDIA GPU. For the GPU's kernels, install a CUDA build."
    notes = dict.fromkeys(gpu["note"] for gpu in findings["gpus"] if gpu["note"])
    return "\n\n".join(["Every GPU has a plugin.", *notes])
