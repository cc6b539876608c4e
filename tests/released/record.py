"""Records a release, with that release's core on the path: `python -m released.record NUMBER`, from tests/.

The files in a release's folder never change afterwards.
"""

import gzip
import io
import json
import sys
from pathlib import Path

import torch

from released import names, subjects


def _saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _module(name):
    make, make_arguments = subjects.MODULES[name]
    module, arguments = make().to("cpu"), make_arguments()
    output = module(*arguments).detach()
    pickled = None if name in subjects.UNPICKLABLE else _saved(module)
    return {"state_dict": _saved(module.state_dict()), "pickle": pickled, "arguments": arguments, "output": output}


def _optimizer(name):
    optimizer = subjects.OPTIMIZERS[name](params := subjects.parameters())
    for _ in range(2):
        before = subjects.step(optimizer, [torch.randn_like(param) for param in params])
    optimizer.zero_grad()
    saved = {"state_dict": _saved(optimizer.state_dict()), "pickle": _saved(optimizer), "before": before}
    grads = [torch.randn_like(param) for param in params]
    return {**saved, "grads": grads, "after": subjects.step(optimizer, grads)}


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format{sys.argv[1]}"
    folder.mkdir()
    torch.manual_seed(0)
    stored = {name: _module(name) for name in subjects.MODULES} | {
        name: _optimizer(name) for name in subjects.OPTIMIZERS
    }
    (folder / "stored.pt.gz").write_bytes(gzip.compress(_saved(stored), mtime=0))
    (folder / "names.json.gz").write_bytes(gzip.compress(json.dumps(names.describe()).encode(), mtime=0))
