"""moesaic inside transformers. Importing this makes `experts_implementation="moesaic"` available."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ._outside_registry import adapt, needs_no_registry
from ._packing import Packed, can_pack, pack, run

__all__ = ["convert"]

_NAME = "moesaic"
_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model) -> _Model:
    """Makes every MoE block of a loaded model run its experts on moesaic, in place, and returns the model.

    Routers and shared experts stay as they are. Experts that moesaic cannot compute exactly are refused by name.
    """
    found = _experts_of(model)
    if not found:
        raise ValueError(f"{type(model).__name__} has no MoE block")
    for module in found:
        pack(module)
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_experts_implementation"):
            config._experts_implementation = _NAME  # type: ignore[union-attr]
    return model


def _is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated") and hasattr(module, "has_gate")


def _experts_of(model: nn.Module) -> list[Any]:
    for name in [name for name, module in model.named_modules() if hasattr(module, "experts")]:
        adapt(model.get_submodule(name))  # by name, so that each block's old weights are freed before the next
    for name, module in model.named_modules():
        looks_like_experts = name.endswith(".experts") or type(module).__name__.endswith("Experts")
        if looks_like_experts and not any(map(_is_experts, module.modules())):
            raise ValueError(f"{name} is a {type(module).__name__}, which moesaic cannot convert")
    return [module for module in model.modules() if _is_experts(module)]


def _follow_config(model: PreTrainedModel) -> None:
    """Packs the experts whose config names us, and gives the others their plain weights back."""
    chosen = _NAME in model.get_experts_implementation().values()
    found: list[Any] = _experts_of(model) if chosen else [m for m in model.modules() if isinstance(m, Packed)]
    for module in found:
        if needs_no_registry(module) or module.config._experts_implementation == _NAME:
            if can_pack(module):
                pack(module)
        elif isinstance(module, Packed):
            module.release()


def _then_follow_config(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(self_or_class: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self_or_class, *args, **kwargs)
        model = self_or_class if result is None else result
        _follow_config(model[0] if isinstance(model, tuple) else model)
        return result

    return wrapped


ALL_EXPERTS_FUNCTIONS.register(_NAME, run)
ALL_FP8_EXPERTS_FUNCTIONS.register(_NAME, run)

# A registry's function is first heard from inside a forward pass, which is too late if that pass is being compiled.
PreTrainedModel.from_pretrained = classmethod(_then_follow_config(PreTrainedModel.from_pretrained.__func__))  # type: ignore
PreTrainedModel.set_experts_implementation = _then_follow_config(PreTrainedModel.set_experts_implementation)  # type: ignore
