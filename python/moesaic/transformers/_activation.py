"""Which of our activations a module computes, established by running both."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..experts import Activation, Experts
from ..weights import Weights

_KINDS = ("silu", "silu_step", "gelu", "gelu_tanh", "relu2", "relu", "identity")
_ALPHA_NAMES = ("alpha", "swiglu_alpha")
_LIMIT_NAMES = ("limit", "swiglu_limit")
ACTIVATION_ATTRIBUTES = ("act_fn", "_apply_gate", *_ALPHA_NAMES, *_LIMIT_NAMES)


def _probe() -> tuple[Tensor, Tensor]:
    """Every pair of 32 values, which reach far enough to meet any clamp."""
    sizes = [0.125, 0.5, 1, 1.5, 2, 2.75, 3.5, 5, 6.5, 9, 13, 24, 50, 120, 1024, 32768]
    values = torch.tensor([sign * size for size in sizes for sign in (-1, 1)], dtype=torch.float32, device="cpu")
    gate, up = torch.meshgrid(values, values, indexing="ij")
    return gate, up


def _ours(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """The activation, as computed by an expert whose weights only pass values along."""
    width = up.shape[1]
    first, second = torch.eye(2 * width, dtype=torch.bfloat16, device="cpu")[None].chunk(2, dim=1)
    expert = Experts(None if gate is None else Weights(second), Weights(first), Weights(first.mT), activation)
    x = torch.cat([up, up if gate is None else gate], dim=1).bfloat16()
    return expert.forward(x, torch.zeros_like(up[:, :1], dtype=torch.int32))[:, :width].float()


def _numbers(module: nn.Module, names: tuple[str, ...]) -> list[float]:
    values = (getattr(module, name, None) for name in names)
    return [value for value in values if isinstance(value, int | float) and value > 0]


def identify(module: nn.Module, theirs: Callable[[Tensor, Tensor], Tensor], gated: bool) -> Activation:
    """The activation that equals `theirs(gate, up)`. The module's attributes only suggest what to try."""
    gate, up = _probe()
    expected = theirs(gate.clone(), up.clone())
    # bfloat16's rounding, and float32's cancellation in the far tail of a GELU.
    allowed = expected.abs() * 2**-7 + 1e-6 * (up.abs() + 1)
    shapes = [(None, None), *((alpha, beta) for alpha in _numbers(module, _ALPHA_NAMES) for beta in (1.0, None))]
    for kind, (alpha, beta), limit in itertools.product(_KINDS, shapes, [*_numbers(module, _LIMIT_NAMES), None]):
        candidate = Activation(kind, alpha, beta, limit)
        try:
            found = _ours(candidate, gate if gated else None, up)
        except ValueError:  # this kind takes no such parameter
            continue
        if found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all()):
            return candidate
    name = f"{type(module).__name__}.{'_apply_gate' if gated else 'act_fn'}"
    raise ValueError(f"{name} (act_fn: {getattr(module, 'act_fn', None)}) is not an activation that moesaic computes")
