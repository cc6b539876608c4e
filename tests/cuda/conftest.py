import copy

import pytest

from bnb_core.plugins.table.matmul4 import HOPPER, PORTABLE

RTX_SHARED_BYTES = 99 * 1024


@pytest.fixture(params=["best", "portable", "general"])
def route(gpu, request):
    """The GPU as it is, as an RTX card would be served, and as one before sm_80 would."""
    if request.param == "best":
        return gpu
    lesser = copy.copy(gpu)
    lesser.families -= {HOPPER} if request.param == "portable" else {HOPPER, PORTABLE}
    lesser.starts_early = False
    lesser.shared_per_block = min(gpu.shared_per_block, RTX_SHARED_BYTES)
    lesser.shared_per_multiprocessor = lesser.shared_per_block + 1024
    return lesser
