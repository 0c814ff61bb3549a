"""Expert weights in the layout that checkpoints use, and what can be done to them before they are packed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
from torch import Tensor

from ._native import command


@dataclass(frozen=True, eq=False)
class Weights:
    """One projection of every expert. `data` is [E, outputs, inputs], with any strides.

    4-bit formats hold two inputs a byte, the even one low. docs/formats.md gives each format's tensors.
    """

    data: Tensor
    format: str = "bf16"
    scale: Tensor | None = None
    global_scale: Tensor | None = None
    zero_point: Tensor | None = None
    bias: Tensor | None = None
    input_scale: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str | int) -> Weights:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)


class ExpertWeights(TypedDict):
    """The three projections, ready for `Experts(**weights)` and `reload(**weights)`."""

    gate: Weights | None
    up: Weights
    down: Weights


def _weights_from(fields: dict[str, Any]) -> Weights:
    if fields["format"] in ("mxfp4", "mxfp8"):
        fields["scale"] = fields["scale"].view(torch.uint8)
    return Weights(**fields)


def expert_weights_from(reply: dict[str, Any]) -> ExpertWeights:
    gate = _weights_from(reply["gate"]) if reply["gate"] else None
    return {"gate": gate, "up": _weights_from(reply["up"]), "down": _weights_from(reply["down"])}


def quantize(
    tensor: Tensor,
    format: str,
    *,
    group: int | None = None,
    zero_points: bool = False,
    power_of_two_scales: bool = False,
) -> Weights:
    """Rounds [E, outputs, inputs] weights to `format`, on their device.

    `group` is the number of inputs that share an int4 or nvfp4 scale. `zero_points` is for int4, and
    `power_of_two_scales` for fp8_block.
    """
    return _weights_from(
        command(
            "quantize",
            weights=tensor,
            format=format,
            group=group,
            zero_points=zero_points,
            power_of_two_scales=power_of_two_scales,
        )
    )


def shard(gate: Weights | None, up: Weights, down: Weights, *, rank: int, ranks: int) -> ExpertWeights:
    """One tensor-parallel rank's share of every expert's width. The ranks' outputs sum to the whole layer's.

    Pads with zeros where the cut would split a scale block, and leaves the down bias to rank 0.
    """
    return expert_weights_from(command("shard", gate=gate, up=up, down=down, rank=rank, ranks=ranks))
