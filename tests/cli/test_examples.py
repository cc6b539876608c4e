"""The examples compute on the GPU that there is."""

import argparse
import runpy
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("name", ["demo", "qlora"])
@pytest.mark.parametrize("kind", ["cuda", "xpu", "cpu"])
def test_the_default_device(monkeypatch, name, kind):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: kind == "cuda")
    monkeypatch.setattr(torch.xpu, "is_available", lambda: kind == "xpu")
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser: sys.exit(parser.get_default("device")))
    with pytest.raises(SystemExit, match=kind):
        main()
