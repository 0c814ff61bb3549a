"""Packing a module's experts in place, and running them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..experts import Activation
from ._activation import ACTIVATION_ATTRIBUTES, identify
from ._layout import TENSOR_NAMES, Layout
from ._stand_in import StandIn, Store, parameter

_PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def _own_tensors(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False))


def _refuse_what_would_be_dropped(module: nn.Module) -> None:
    """Another tensor, or another of transformers' `has_` switches, stands for a step that our experts lack."""
    tensors = [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in TENSOR_NAMES]
    switches = [name for name, value in vars(module).items() if name.startswith("has_") and value is True]
    if unknown := tensors + [name for name in switches if name not in ("has_gate", "has_bias")]:
        raise ValueError(f"{type(module).__name__} has {', '.join(unknown)}, which moesaic would not apply")


def _format_of(module: Any) -> str | None:
    _refuse_what_would_be_dropped(module)
    tensors = _own_tensors(module)
    if "down_proj_blocks" in tensors:
        return "mxfp4"
    dtype = tensors["down_proj"].dtype
    if not isinstance(module, FP8Experts) or dtype.itemsize > 1:
        return _PLAIN_FORMATS.get(dtype)
    if dtype == torch.int8:
        return "mxfp4"
    if module.block_size is not None and list(module.block_size) != [128, 128]:
        raise ValueError(f"weight_block_size is {module.block_size}, but moesaic takes [128, 128] only")
    return "fp8_tensor" if module.block_size is None else "fp8_block"


def can_pack(module: nn.Module) -> bool:
    """False while its weights are absent or in float32, which a later `.to()` may change."""
    return _format_of(module) is not None and not any(tensor.is_meta for tensor in _own_tensors(module).values())


def _layout_of(module: Any) -> Layout:
    name, tensors = type(module).__name__, _own_tensors(module)
    for tensor_name, tensor in tensors.items():
        if type(tensor) is not nn.Parameter or tensor.is_meta:
            kind = f"a {type(tensor).__name__} on {tensor.device}"
            raise ValueError(f"{name}.{tensor_name} is {kind}; moesaic packs plain parameters that hold their values")
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        raise ValueError(f"{name} is offloaded; moesaic keeps its experts on one device")
    if (format := _format_of(module)) is None:
        dtype = tensors["down_proj"].dtype
        raise TypeError(f"{name} holds {dtype} weights; load the model with dtype=torch.bfloat16 or torch.float16")
    return Layout(format, module.is_transposed, not module.is_concatenated, getattr(module, "gates_on_input", False))


def _activation_of(module: Any, layout: Layout) -> Activation:
    def theirs(gate: Tensor, up: Tensor) -> Any:
        if not module.has_gate:
            return module.act_fn(up)
        return module._apply_gate(torch.stack([gate, up], dim=2 if layout.interleaved else 1).flatten(1))

    return identify(module, theirs, module.has_gate)


def _replace(module: nn.Module, name: str, new: nn.Parameter) -> None:
    """Keeps the parameter's identity where PyTorch can, so that references taken earlier still reach the weight."""
    with contextlib.suppress(RuntimeError):
        old = module.get_parameter(name)
        torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
        new = old
    module._parameters[name] = new


@torch.compiler.disable(reason="call moesaic.transformers.convert(model) before compiling")  # type: ignore[untyped-decorator, no-untyped-call]
def pack(module: Any) -> None:
    """Moves the weights into packed storage and leaves stand-ins. A failure leaves the weights as they were."""
    if isinstance(module, Packed):
        if module.is_current():
            return
        module.release()
    with torch.inference_mode(False), torch.no_grad():
        layout = _layout_of(module)
        values = {name: tensor.detach() for name, tensor in _own_tensors(module).items()}
        store = Store(values, layout, _activation_of(module, layout))
        del values
        for name, tensor in _own_tensors(module).items():
            _replace(module, name, parameter(store, name, tensor.requires_grad))
    module.__dict__["_store"] = store
    module.__class__ = _packed_class(module.__class__)


def run(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The experts function, in the form that transformers' registries take."""
    compiling = torch.compiler.is_compiling()
    if not (isinstance(module, Packed) and (compiling or module.is_current())):
        pack(module)
    x, gates, experts = hidden_states, top_k_weights, module._store.experts
    if x.dtype == torch.float32:  # as under autocast
        x = x.to(torch.float16 if experts.spec.format == "fp16" else torch.bfloat16)
    if not compiling and torch.is_grad_enabled() and not x.requires_grad and module.wants_gradient():
        x = x.detach().requires_grad_()  # so that backward() reaches the refusal
    y: Tensor = experts.forward(x, top_k_index, gates)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


class Packed(nn.Module):
    """Mixed into a module's class for as long as its weights are packed."""

    _store: Store
    _plain_class: type[nn.Module]

    def is_current(self) -> bool:
        """Whether no parameter was swapped behind the module's back."""
        tensors = self._parameters
        return all(getattr(tensors.get(name), "_store", None) is self._store for name in self._store.shapes)

    def wants_gradient(self) -> bool:
        return any(tensor.requires_grad for tensor in _own_tensors(self).values())

    def release(self) -> None:
        """Gives the module its plain weights back."""
        with torch.inference_mode(False), torch.no_grad():
            values = self._store.read()
            for name, tensor in _own_tensors(self).items():
                if isinstance(tensor, StandIn):
                    value = values[name] if tensor._store is self._store else tensor.clone()
                    _replace(self, name, nn.Parameter(value, tensor.requires_grad))
        self.__class__ = self._plain_class  # type: ignore[assignment]
        del self._store

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._store.shapes or name in ACTIVATION_ATTRIBUTES:
            self.release()  # the next call packs again
        nn.Module.__setattr__(self, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        samples = [torch.empty(1, dtype=t.dtype, device=t.device) for t in _own_tensors(self).values()]
        if all(fn(sample) is sample for sample in samples):
            return self
        self.release()
        self._apply(fn, recurse)
        if can_pack(self):
            pack(self)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        for name, values in self._store.read().items():
            if isinstance(destination.get(prefix + name), StandIn):
                destination[prefix + name] = values.cpu() if _is_crowded(values.device) else values

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed, (self._plain_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def _is_crowded(device: torch.device) -> bool:
    """A second copy of a large model's experts does not fit beside the first, so a state dict spills to the host."""
    if device.type != "cuda":
        return False
    return bool(torch.cuda.memory_allocated(device) > torch.cuda.get_device_properties(device).total_memory // 2)


@functools.cache
def _packed_class(plain: type) -> type[Packed]:
    return type(plain.__name__, (Packed, plain), {"_plain_class": plain})


def _new_packed(plain: type) -> Packed:
    return object.__new__(_packed_class(plain))
