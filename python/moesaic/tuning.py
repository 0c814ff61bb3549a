"""Choices that change how long a call takes, and never its output."""

from __future__ import annotations

import os

import torch

from ._native import command, device_name
from .checkpoint import metadata_folder


def tune(
    model: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cuda",
    format: str | None = None,
    math: str | None = None,
    tp: int = 1,
    ep: int = 1,
    max_tokens: int | None = None,
) -> str:
    """What `moesaic tune` does: times the candidate schedules on this GPU, saves the best, and returns them as text.

    `model` is a preset, a config.json, a checkpoint folder or a hub id. Later calls and processes use the choices.
    """
    name = metadata_folder(model, revision=None) if "/" in os.fspath(model) else os.fspath(model)
    variant = {"format": format, "math": math, "tp": tp, "ep": ep}
    return str(command("tune", model=name, device=device_name(device), max_tokens=max_tokens, **variant))


def saved_tuning() -> str:
    """All the choices that `tune` has saved, as text."""
    return str(command("saved_tuning"))


def set_dependent_launch(enabled: bool) -> None:
    """Whether our kernels may start while the one before them drains. On by default, for the whole process.

    A graph keeps the setting that it was captured with.
    """
    command("dependent_launch", enabled=enabled)


def set_max_sms(count: int | None) -> None:
    """Keeps the experts of later calls to so many SMs, and leaves the rest to other streams. No bit changes."""
    command("max_sms", count=count)
