"""Where a transformers module keeps each of our tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..weights import Weights

_FP8_BLOCK = 128
TENSOR_NAMES = frozenset(
    projection + suffix
    for projection in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_blocks", "_scales", "_scale_inv", "_bias", "_activation_scale")
)


@dataclass(frozen=True)
class Layout:
    """How the tensors of one module are arranged. Their names tell the rest."""

    format: str
    transposed: bool = False
    interleaved: bool = False
    gates_on_input: bool = False

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, Weights]:
        """Each projection as views of the tensors, so that the same views serve for packing and for unpacking."""
        down = self._projection(tensors, "down_proj")
        if "up_proj" in tensors:
            return {"up": self._projection(tensors, "up_proj"), "down": down}
        both = self._projection(tensors, "gate_up_proj")
        return {"gate": self._half(both, 0), "up": self._half(both, 1), "down": down}

    def _projection(self, tensors: Mapping[str, Tensor], name: str) -> Weights:
        data = tensors[name] if name in tensors else tensors[f"{name}_blocks"].flatten(2)
        scale = tensors.get(f"{name}_scale_inv", tensors.get(f"{name}_scales"))
        if self.format == "mxfp4":
            data = data.view(torch.uint8)
        if self.format == "fp8_tensor" and scale is not None:
            scale = scale.view(len(data), -1).squeeze(1)
        return Weights(
            data.mT if self.transposed else data,
            self.format,
            scale,
            bias=tensors.get(f"{name}_bias"),
            input_scale=tensors.get(f"{name}_activation_scale"),
        )

    def _half(self, both: Weights, which: int) -> Weights:
        if self.format == "fp8_block" and both.data.shape[1] % (2 * _FP8_BLOCK):
            width = both.data.shape[1] // 2
            raise ValueError(f"gate and up share a block of scales: their width {width} is no multiple of {_FP8_BLOCK}")
        halves: dict[str, Any] = {
            name: tensor[:, which::2] if self.interleaved else tensor.chunk(2, dim=1)[which]
            for name, tensor in both.tensors().items()
            if tensor.dim() > 1 and name != "input_scale"
        }
        if self.format == "fp8_tensor" and "scale" in halves:
            halves["scale"] = halves["scale"].squeeze(1)
        return replace(both, **halves)


def for_packing(weights: Weights) -> Weights:
    """Gives scales the types that the library takes, without changing a value."""
    scale, input_scale = weights.scale, weights.input_scale
    if scale is not None and scale.dtype != torch.uint8:
        if weights.format == "mxfp4":
            scale = scale.to(torch.float8_e8m0fnu)
            if weights.scale is not None and not torch.equal(scale.float(), weights.scale.float()):
                raise ValueError("the scales of FP4 experts must be powers of two")
        elif weights.format != "fp8_block" or scale.dtype != torch.float8_e8m0fnu:
            scale = scale.float()
    return replace(weights, scale=scale, input_scale=None if input_scale is None else input_scale.float())


def copy_back(source: Weights, target: Weights) -> None:
    """The inverse of `for_packing`."""
    for name, tensor in target.tensors().items():
        values = source.tensors()[name]
        if values.itemsize == tensor.itemsize == 1:
            tensor.view(torch.uint8).copy_(values.view(torch.uint8))
        else:
            tensor.copy_(values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values)
