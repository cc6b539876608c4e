"""Explains why the driver refused to load a plugin's kernels."""

import torch

from ....plugins import Plugin, PluginError
from ....plugins.cuda.advice import install_command
from ....plugins.cuda.driver import DriverError
from .memory import OUT_OF_MEMORY

# CUresult
_BAD_IMAGE = {200, 209, 218, 300, 500}  # invalid image, no binary for the GPU, invalid PTX or source, no such kernel
_NEEDS_COMPILER = {221, 222, 223}  # the driver's PTX compiler is missing, too old or disabled


def load_failure(error: DriverError, plugin: Plugin, family: str) -> RuntimeError:
    """The exception to raise. Nothing is remembered of a failure, so the operation can be tried again."""
    failed = f"The driver could not load the {family} kernels of bnb-{plugin.name}: {error}."
    update = f"Update the NVIDIA driver to one for CUDA {plugin.manifest.support.toolkit} or newer"
    if error.status == OUT_OF_MEMORY:
        # Callers that retry with a smaller batch look for this class and these words.
        return torch.cuda.OutOfMemoryError(f"CUDA out of memory. {failed} Free some GPU memory, and try again.")
    if error.status in _NEEDS_COMPILER:
        return PluginError(f"{failed} {update}, with its PTX compiler installed and enabled.")
    if error.status in _BAD_IMAGE:
        return PluginError(f"{failed} {update}, or reinstall the plugin: {install_command(plugin.name, again=True)}")
    return PluginError(
        f"{failed} An earlier CUDA error in this process can cause this. Restart it, and if the error returns, run: "
        "python -m bnb_core doctor"
    )
