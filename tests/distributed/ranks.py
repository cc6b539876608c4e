"""Real processes in one group, over the loopback interface, which many tests share."""

import importlib
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
_PATIENCE = timedelta(minutes=3)


def _serve(pipe, backend, store, rank, size):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
    dist.init_process_group(backend, f"file://{store}", _PATIENCE, size, rank)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((getattr(importlib.import_module(module), name)(*arguments), None))
        except BaseException:  # pytest's outcomes and torch's checkpoint errors are no `Exception`s
            pipe.send((None, f"On rank {rank}:\n{traceback.format_exc()}"))


class Ranks:
    """Starts its processes when they are first needed, and again after a failure."""

    def __init__(self, size, device, backend, folders):
        self.size, self.device, self._backend, self._folders = size, device, backend, folders
        self._processes, self._pipes = [], []

    def _start(self):
        context, store = multiprocessing.get_context("spawn"), self._folders.mktemp("group") / "store"
        for rank in range(self.size):
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(far, self._backend, store, rank, self.size), daemon=True)
            process.start()
            far.close()
            self._processes.append(process)
            self._pipes.append(near)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def run(self, function, *arguments):
        """Each rank's result of `function(device, *arguments)`. The function is one of this folder's."""
        if not self._processes:
            self._start()
        module = f"distributed.{function.__module__.rpartition('.')[2]}"
        for pipe in self._pipes:
            pipe.send((module, function.__name__, (self.device, *arguments)))
        results = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, _PATIENCE.total_seconds())
                assert ready, "the ranks hang"
                results[ready[0]], error = ready[0].recv()
                if error:
                    pytest.fail(error, pytrace=False)
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in self._pipes]
