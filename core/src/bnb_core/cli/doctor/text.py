"""The doctor's findings, for a person."""

from collections.abc import Iterator

from ...plugins.cuda.remedy import PIN_VARIABLE
from .diagnosis import Findings


def render(findings: Findings) -> str:
    rows = "\n".join(f"{label:<10}{value}" for label, value in _rows(findings))
    devices = [
        ("CPU", findings["cpu"] or {}),
        *((gpu["name"], gpu) for gpu in findings["gpus"] + findings["other_gpus"]),
    ]
    tables = ["\n".join(_speeds(name, device["bench"])) for name, device in devices if "bench" in device]
    return "\n\n".join([rows, *tables, _conclusion(findings)])


def _rows(findings: Findings) -> Iterator[tuple[str, str]]:
    torch, driver = findings["torch"], findings["driver"]
    yield "bnb-core", findings["core"]
    yield "system", findings["system"]
    built_for = f"CUDA {torch['cuda']}" if torch["cuda"] else torch["other_build"]
    build = f"built for {built_for}" if built_for else torch["version"] and "built without CUDA"
    yield "torch", ", ".join(filter(None, [torch["version"], build, torch["error"] and "cannot be imported"]))
    supports = f"supports CUDA {driver['cuda']}" if driver["cuda"] else "none found"
    if driver["cuda"] or not torch["other_build"]:
        yield "driver", f"{supports} ({driver['error']})" if driver["error"] else supports
    if findings["pin"]:
        yield "pin", f"{PIN_VARIABLE}={findings['pin']}"
    if cpu := findings["cpu"]:
        yield "CPU", f"{cpu['level']} kernels" if cpu["level"] else "no kernels"
        yield "  bnb-cpu", f"{'selected' if cpu['level'] else 'skipped'}: {cpu['reason']}"
        yield from _trial_rows(cpu)
    for index, gpu in enumerate(findings["gpus"]):
        yield f"GPU {index}", f"{gpu['name']}, {gpu['arch'] or 'any architecture'}"
        yield from _verdict_rows(gpu)
        yield from _trial_rows(gpu)
    for gpu in findings["other_gpus"]:
        yield gpu["device"], gpu["name"]
        yield from _trial_rows(gpu)
    if not findings["gpus"] + findings["other_gpus"]:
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


def _trial_rows(verdict: Findings) -> Iterator[tuple[str, str]]:
    if triton := verdict.get("triton"):
        yield "  triton", f"{'selected' if triton['usable'] else 'skipped'}: {triton['reason']}"
    if not verdict["trial"]:
        return
    evidence = verdict["evidence"]
    if not evidence["operations"]:
        yield "  trials", "could not start" if evidence["failure"] else "passed: the reference runs every operation"
        return
    yield "  trials", f"{verdict['trial']} by the backend {evidence['backend']}, against the reference on the CPU"
    width = max(len(each["name"]) for each in evidence["operations"]) + 2
    for each in evidence["operations"]:
        state = f"{each['failed']} of {each['runs']} FAILED" if each["failed"] else f"{each['runs']} runs"
        difference = f"within {each['difference']:.0e}" if each["difference"] else "" if each["failed"] else "exact"
        yield "", f"{each['name']:<{width}}{state:<10} {difference:<14}{' '.join(each['families'])}".rstrip()
    if evidence["not_run"]:
        yield "  not run", " ".join(evidence["not_run"])
    if (tuned := evidence.get("tuned")) is not None:
        yield "  plans", f"tuned for {len(tuned)} shape(s)" if tuned else "default; bnb-core tune may find faster ones"


def _speeds(name: str, bench: Findings) -> Iterator[str]:
    """A Markdown table, whose columns also line up as plain text."""
    yield f"Speed over {bench['dtype']} on {name}, by {bench['clock']} time:\n"
    header = ["Weight".rjust(10), "Rows", f"{bench['dtype']}, us", "  NF4", " int8"]
    lines = [header, ["-" * (len(title) - 1) + ":" for title in header]]
    for row in bench["rows"]:
        speeds = (f"{row['dense'] / row[each]:.2f}" for each in ("nf4", "int8"))
        lines.append([f"{row['n']}x{row['k']}", str(row["m"]), f"{row['dense']:.1f}", *speeds])
    for cells in lines:
        yield f"| {' | '.join(cell.rjust(len(title)) for cell, title in zip(cells, header, strict=True))} |"


def _on_the_cpu(cpu: Findings) -> str:
    if cpu["level"]:
        return f"the CPU's {cpu['level']} kernels run."
    return "the much slower reference path runs." + (f" For the CPU's kernels, run: {cpu['fix']}" if cpu["fix"] else "")


def _conclusion(findings: Findings) -> str:
    if findings["problem"]:
        others = (
            gpu["problem"]
            for gpu in findings["gpus"] + findings["other_gpus"]
            if gpu["problem"] not in (None, findings["problem"])
        )
        return "\n\n".join(dict.fromkeys([findings["problem"], *others]))
    if findings["other_gpus"] and not (findings["gpus"] and findings["torch"]["cuda"]):
        return "Every GPU that this torch can use passed its trials."
    if (build := findings["torch"]["other_build"]) and not findings["gpus"]:
        return f"This torch is built for {build}, but finds no GPU, so {_on_the_cpu(findings['cpu'])}"
    if not findings["gpus"]:
        later = f"\nFor a GPU, this torch would need: {findings['fix']}" if findings["fix"] else ""
        return f"There is no NVIDIA GPU, so {_on_the_cpu(findings['cpu'])}{later}"
    if not findings["torch"]["cuda"]:
        return "This torch cannot use an NVIDIA GPU. For the GPU's kernels, install a CUDA build."
    notes = dict.fromkeys(gpu["note"] for gpu in findings["gpus"] if gpu["note"])
    return "\n\n".join(["Every GPU has a plugin.", *notes])
