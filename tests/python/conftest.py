"""Fixtures that all Python tests share."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

import moesaic


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def command():
    """The path of the `moesaic` program that was built or installed with the package under test."""
    prefix = Path(moesaic.__file__).parent.parent
    folders = [prefix / "bin", prefix.parent, sysconfig.get_path("scripts")]
    path = shutil.which("moesaic", path=os.pathsep.join(map(str, folders)))
    assert path, f"no moesaic command in {folders}"
    return path
