"""Two processes in one group, for a job that needs them. With one GPU they share it."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from clients.sides import hide_upstreams_source
from distributed.ranks import LOOPBACK


def _rank(rank, function, arguments):
    hide_upstreams_source()
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    try:
        torch.save(function(*arguments), f"rank{rank}.pt")
    except Exception:
        # torch would format the traceback itself.
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    dist.barrier()
    # A thread of gloo that frees a tensor while Python shuts down would abort the process.
    os._exit(0)


def on_two_ranks(function, *arguments):
    """Each rank's result of `function(*arguments)`."""
    torch.multiprocessing.spawn(_rank, (function, arguments), nprocs=2)
    return [torch.load(f"rank{rank}.pt", map_location="cpu") for rank in range(2)]
