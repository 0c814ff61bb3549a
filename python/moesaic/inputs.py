"""What a forward pass takes besides plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import _ops
from ._native import command, crossing, device_name


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stands in for x. `format` is "fp8_tensor", "fp8_token", "fp8_block", "mxfp8" or "nvfp4"."""

    data: Tensor
    scale: Tensor
    format: str
    global_scale: Tensor | None = None


@dataclass(frozen=True, eq=False)
class PackedIds:
    """Stands in for ids and gates, as in FlashInfer: int32 [T, k], the expert in the high half, a BF16 gate below."""

    data: Tensor


def quantize_activations(
    x: Tensor,
    format: str,
    *,
    static_scale: float | None = None,
    power_of_two_scales: bool = False,
    token_count: Tensor | None = None,
) -> Quantized:
    """Rounds [T, H] activations to `format`, on their device.

    `static_scale` is a calibrated scale for fp8_tensor or global scale for nvfp4; without it, one is taken from the
    whole batch. Rows from `token_count` on, one int32 on the device, count as zeros.
    """
    data, scale, global_scale = _ops.quantize_input(x, format, power_of_two_scales, static_scale, token_count)
    return Quantized(data, scale, format, global_scale if format == "nvfp4" else None)


class Workspace(nn.Module):
    """Temporary memory for calls that run one after another. Layers may share one; calls that can overlap may not."""

    # A module's buffer, which torch.compile's CUDA graphs use in place.
    _memory: Tensor

    def __init__(self, nbytes: int, device: torch.device | str | int) -> None:
        """`nbytes` is what `workspace_bytes` gave. The workspace is ready in the order of the current stream."""
        super().__init__()
        memory = command("workspace", nbytes=nbytes, device=device_name(device))
        self.register_buffer("_memory", memory, persistent=False)

    @property
    def nbytes(self) -> int:
        return self._memory.numel()

    @property
    def device(self) -> torch.device:
        return self._memory.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (target := fn(self._memory.new_empty(1)).device) != self.device:
            self._memory = torch.zeros_like(self._memory, device=target)
        return self

    def extra_repr(self) -> str:
        return f"nbytes={self.nbytes}, device='{self.device}'"


def memory_of(workspace: Workspace | None) -> Tensor | None:
    if workspace is None:
        return None
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace must be a moesaic.Workspace, not {type(workspace).__name__}")
    return workspace._buffers["_memory"]


def _fp8_as_bytes(name: str, tensor: Tensor) -> Tensor:
    if (found := getattr(tensor, "dtype", type(tensor))) != torch.float8_e4m3fn:
        raise TypeError(f"{name} has type {found}, but must be torch.float8_e4m3fn")
    return tensor.view(torch.uint8)


def split_input(x: Tensor | Quantized, out_dtype: torch.dtype | None) -> tuple[Tensor, tuple[Any, ...]]:
    """x's elements, and the operators' last arguments, which are left out where they can be."""
    if out_dtype is not None and out_dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"out_dtype is {out_dtype}, but must be torch.bfloat16 or torch.float16")
    if isinstance(x, Quantized):
        if x.format == "nvfp4":
            data, scale = crossing(x.data), _fp8_as_bytes("x.scale", x.scale)
        else:
            data, scale = _fp8_as_bytes("x.data", x.data), crossing(x.scale)
        return data, (scale, x.global_scale, x.format, out_dtype)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor or moesaic.Quantized, not {type(x).__name__}")
    return x, () if out_dtype is None else (None, None, None, out_dtype)


def output_dtype(x: Tensor | Quantized, out_dtype: torch.dtype | None) -> torch.dtype | None:
    if out_dtype is None and isinstance(x, Quantized):
        raise ValueError("quantised x needs out_dtype or out")
    return out_dtype
