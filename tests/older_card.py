"""Shows this machine's GPU to bnb-core as an older card, for `make test-archs`.

BNB_TEST_CARD=75/28 means sm_75 with 28 multiprocessors. It needs a plugin built for that architecture alone, whose PTX
the driver compiles. Kernels are then loaded with that card's limit of shared memory, so the driver refuses a launch
that asks for more. Processes that a test starts run the same PTX, but see the real card.
"""

import os

import torch

from bnb_core.plugins import Plugin
from bnb_core.plugins.cuda import driver

VARIABLE = "BNB_TEST_CARD"
# KiB of shared memory for a CTA, and for a multiprocessor.
SHARED_KIB = {60: (48, 64), 75: (64, 64), 80: (163, 164), 89: (99, 100)}


def architecture():
    """The one that bnb-core should report for the first GPU."""
    return os.environ.get(VARIABLE, "").partition("/")[0] or "{}{}".format(*torch.cuda.get_device_capability(0))


def pose_if_asked():
    if not (card := os.environ.get(VARIABLE)):
        return
    arch, multiprocessors = map(int, card.split("/"))
    real_attribute, real_image, real_capability = driver.Device.attribute, Plugin.image, driver.Device(0).capability
    attributes = {
        driver.MULTIPROCESSOR_COUNT: multiprocessors,
        driver.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: SHARED_KIB[arch][0] << 10,
        driver.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: SHARED_KIB[arch][1] << 10,
    }

    def image(plugin, family, capability):
        assert plugin.arch_for(real_capability) == arch, f"{VARIABLE}={card} needs a plugin for {arch} alone"
        return real_image(plugin, family, real_capability)

    driver.Device.capability = arch
    driver.Device.attribute = lambda device, which: attributes.get(which) or real_attribute(device, which)
    Plugin.image = image
