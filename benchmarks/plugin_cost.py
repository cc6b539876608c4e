"""What the packaging costs. Each step prints Markdown tables.

build FOLDER   builds every plugin from a cold cache, and one of them with each compressor and mode
load FOLDER    times unpacking those wheels, and loading them where there is a GPU; needs no build tool
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from bnb_core.cli.doctor.machine import probe_driver
from bnb_core.plugins import Plugin
from bnb_core.plugins.cuda import driver
from bnb_core.plugins.cuda.library import LIBRARY_FILE
from bnb_core.plugins.cuda.manifest import MANIFEST_FILE, Manifest
from bnb_core.plugins.cuda.table import FAMILIES
from harness import print_table

ROOT = Path(__file__).parents[1]
VARIANTS = list(itertools.product(("host", "toolkit"), ("none", "speed", "balance", "size")))
REPEATS = 5


def kilobytes(size):
    return f"{size / 1e3:,.0f}"


def milliseconds(seconds):
    return f"{seconds * 1e3:.1f}"


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_time(work):
    return statistics.median(timed(work) for _ in range(REPEATS))


def build_wheel(source, folder, **variables):
    """Returns the wheel, and the seconds that it took with its isolated environment."""
    for old in folder.glob("*.whl"):
        old.unlink()
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, source]
    seconds = timed(lambda: subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True))
    return next(folder.glob("*.whl")), seconds


def read_wheel(wheel):
    """The package's name, its manifest's text and its library."""
    package = wheel.name.partition("-")[0]
    with zipfile.ZipFile(wheel) as archive:
        return package, archive.read(f"{package}/{MANIFEST_FILE}"), archive.read(f"{package}/{LIBRARY_FILE}")


def build(folder, plugin):
    core = build_wheel(ROOT / "core", folder / "core")[0].stat().st_size
    plugins, variants = [], []
    with tempfile.TemporaryDirectory() as cache:
        for source in sorted(ROOT.glob("plugins/cu*")):
            (wheel, cold), (_, warm) = (build_wheel(source, folder / source.name, BNB_BUILD_CACHE=cache) for _ in "12")
            manifest = Manifest.loads(*read_wheel(wheel)[1:])
            code = sum(image.size for images in manifest.images.values() for image in images.values())
            sizes = code, wheel.stat().st_size, wheel.stat().st_size + core
            plugins.append([source.name, len(manifest.support.archs), *map(kilobytes, sizes), round(cold), round(warm)])
        for compressor, mode in VARIANTS:
            options = {"BNB_COMPRESSOR": compressor, "BNB_COMPRESS_MODE": mode, "BNB_BUILD_CACHE": cache}
            wheel, _ = build_wheel(ROOT / "plugins" / plugin, folder / f"{compressor}-{mode}", **options)
            _, text, library = read_wheel(wheel)
            lowest = Manifest.loads(text, library).support.lowest_driver
            variants.append([compressor, mode, kilobytes(len(library)), kilobytes(wheel.stat().st_size), lowest])
    print(f"Built on {os.cpu_count()} cores. The core's wheel is {kilobytes(core)} kB.\n")
    header = ["Plugin", "Architectures", "Code (kB)", "Wheel (kB)", "With the core (kB)", "Build (s)", "Rebuild (s)"]
    print_table(header, plugins)
    print_table([f"Compressor ({plugin})", "Mode", "Library (kB)", "Wheel (kB)", "Lowest driver"], variants)


def load(folder):
    cards = probe_driver().cards
    device, capability = (driver.Device(0), cards[0].capability) if cards else (None, 90)

    def load_first_kernel(family, image):
        device.load_function(device.load_module(image), FAMILIES[family].kernels[0].name)

    rows = []
    for compressor, mode in VARIANTS:
        wheel = next((folder / f"{compressor}-{mode}").glob("*.whl"), None)
        if wheel is None:
            sys.exit(f"{folder} has no {compressor}-{mode} wheel. Run the build step first.")
        package, text, library = read_wheel(wheel)
        check = functools.partial(Manifest.loads, text, library)
        plugin = Plugin(package.removeprefix("bnb_"), check(), library)
        unpacking, loading = [], []
        for family in plugin.families_for(capability):
            unpack = functools.partial(plugin.image, family, capability)
            unpacking.append(median_time(unpack))
            if device:
                loading.append(median_time(functools.partial(load_first_kernel, family, unpack())))
        spans = (f"{milliseconds(min(t))}–{milliseconds(max(t))}" if t else "no GPU" for t in (unpacking, loading))
        rows.append([compressor, mode, milliseconds(median_time(check)), *spans])
    print(f"{cards[0].name if cards else 'No GPU'}, sm_{capability}. From the quickest family to the slowest.\n")
    print_table([f"Compressor ({plugin.name})", "Mode", "Check (ms)", "Unpack (ms)", "Driver load (ms)"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "load"])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build" / "plugin-cost", help="for the wheels")
    parser.add_argument("--plugin", default="cu128", help="the plugin to build in every mode (default: cu128)")
    args = parser.parse_args()
    if args.step == "build":
        build(args.folder, args.plugin)
    else:
        load(args.folder)


if __name__ == "__main__":
    main()
