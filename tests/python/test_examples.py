"""The examples in the documentation run as they are printed."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def only_this_device(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with torch.random.fork_rng(devices=[0] if device == "cuda" else []):
        torch.manual_seed(0)
        yield device


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md", "docs/migrating.md"])
def test_page(page, only_this_device, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(compile(code, page, "exec"), names)
    assert names["y"].device.type == only_this_device


@pytest.mark.slow
def test_block_from_checkpoint(only_this_device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(ROOT / "examples/demo/checkpoint"), "0"])
    runpy.run_path(str(ROOT / "examples/python/block_from_checkpoint.py"))
    assert capsys.readouterr().out.endswith(f"on {only_this_device}\n")
