"""The compiled library, and how arguments and errors cross to and from it."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

torch.ops.load_library(str(Path(__file__).with_name("libmoesaic_torch.so")))  # type: ignore[no-untyped-call]

_ERRORS = {error.__name__: error for error in (ValueError, TypeError, torch.OutOfMemoryError)}
_DTYPE_NAMES = {"e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}


def crossing(tensor: Tensor) -> Tensor:
    """PyTorch's stable ABI has no E8M0 and no FP4 type, so those cross as bytes."""
    if isinstance(tensor, Tensor) and tensor.dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
        return tensor.view(torch.uint8)
    return tensor


def listed(values: Iterable[Any] | Tensor | None) -> list[Any] | None:
    if values is None:
        return None
    return values.tolist() if isinstance(values, Tensor) else list(values)


def retyped(error: Exception) -> Exception:
    """The error with its proper type, where only its text could cross."""
    text = str(error)
    kind, _, rest = text.partition(": ")
    if kind in _ERRORS:
        return _ERRORS[kind](rest)
    if "Expected a value of type" in text:
        return TypeError(text.partition("\n")[0])
    return error


def command(name: str, **arguments: object) -> Any:
    """Runs one of the functions in shim/commands.cpp."""
    tensors: list[Tensor] = []

    def encode(value: object) -> object:
        if isinstance(value, Tensor):
            if value.device.type not in ("cpu", "cuda"):
                raise ValueError(f"a tensor is on {value.device}, but must be on the CPU or on a CUDA device")
            tensors.append(crossing(value.detach()))
            return {"tensor": len(tensors) - 1}
        if dataclasses.is_dataclass(value):
            return vars(value)
        if isinstance(value, numbers.Real):  # NumPy's scalars
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        raise TypeError(f"moesaic takes no argument of type {type(value).__name__}")

    def decode(fields: dict[str, Any]) -> object:
        if "tensor" not in fields:
            return fields
        dtype: torch.dtype = getattr(torch, _DTYPE_NAMES.get(fields["dtype"], fields["dtype"]))
        count = math.prod(fields["shape"]) * dtype.itemsize
        return results[fields["tensor"]][:count].view(dtype).view(fields["shape"]).detach()

    text = json.dumps(arguments, default=encode, allow_nan=False)
    try:
        answer, results = torch.ops.moesaic._command.default(name, text, tensors)
    except (ValueError, RuntimeError) as error:
        raise retyped(error) from None
    return json.loads(answer, object_hook=decode)


def device_name(device: torch.device | str | int) -> str:
    """Names the device in full, since PyTorch alone knows which one "cuda" means."""
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}: {error}") from None
    if chosen.type == "cuda" and chosen.index is None and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    return "cpu" if chosen.type == "cpu" else str(chosen)


CONSTANTS: dict[str, Any] = command("constants")
