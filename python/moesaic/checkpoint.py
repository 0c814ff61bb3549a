"""Blocks from Hugging Face checkpoints."""

from __future__ import annotations

import glob
import os
from pathlib import Path

import torch

from ._native import command, device_name
from .block import Block
from .experts import Experts
from .parallel import Parallel, key_of
from .router import Router


def load(
    checkpoint: str | os.PathLike[str],
    layer: int,
    device: torch.device | str | int | None = None,
    *,
    math: str | None = None,
    draft: bool = False,
    revision: str | None = None,
    parallel: Parallel | None = None,
) -> Block:
    """One MoE block of a checkpoint folder or hub id: router, experts and shared expert.

    `device` is PyTorch's default device if absent. `math` is "fp8" where the checkpoint declares FP8 activations, else
    the format's default. `draft` picks among the `mtp.*` blocks. Of a hub repository, at `revision`, only the shards
    that hold this block are downloaded. With `parallel`, every rank of its group loads its own share at the same time.
    """
    target = device_name(torch.get_default_device() if device is None else device)
    folder = metadata_folder(checkpoint, revision)
    if not os.path.exists(checkpoint):
        shards = command("layer_files", path=folder, layer=layer, draft=draft)
        # The folder is named after its commit, so shards and index agree even if the branch has moved since.
        _download(str(checkpoint), shards, revision=Path(folder).name)
    parts = command("load", path=folder, layer=layer, draft=draft, device=target, math=math, parallel=key_of(parallel))
    router = Router._blank()._adopt(parts.pop("router"), parts.pop("bias"), parts.pop("table"))
    experts, shared = (packed and Experts._blank()._adopt(**packed) for packed in map(parts.pop, ("experts", "shared")))
    return Block._blank()._adopt(router, experts, shared, parallel, **parts)


def metadata_folder(checkpoint: str | os.PathLike[str], revision: str | None) -> str:
    """The checkpoint itself if it is on disk. Otherwise it is a hub id, whose config and index are fetched."""
    if os.path.exists(checkpoint):
        if revision is not None:
            raise ValueError(f"revision is for hub ids, but {os.fspath(checkpoint)!r} is on disk")
        return os.fspath(checkpoint)
    if not isinstance(checkpoint, str):
        raise ValueError(f"checkpoint {os.fspath(checkpoint)!r} does not exist")
    return _download(checkpoint, command("metadata_files"), revision)


def _download(repository: str, files: list[str], revision: str | None) -> str:
    # Imported late: it takes longer than everything else here.
    from huggingface_hub import errors, snapshot_download

    try:
        return snapshot_download(repository, revision=revision, allow_patterns=[glob.escape(name) for name in files])
    except (
        errors.HFValidationError,
        errors.LocalEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        raise ValueError(f"checkpoint {repository!r} is no folder, and the hub did not give it: {error}") from error
