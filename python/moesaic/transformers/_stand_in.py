"""Parameters whose values live only in packed storage."""

from __future__ import annotations

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..experts import Activation, Experts
from ._layout import Layout, copy_back, for_packing


class Store:
    """The packed form of one module's tensors, which can give them back and take new values."""

    def __init__(self, tensors: dict[str, Tensor], layout: Layout, activation: Activation) -> None:
        self.layout = layout
        self.shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        weights = self._weights(tensors)
        math = None if weights["down"].input_scale is None else "fp8"
        self.experts = Experts(**weights, activation=activation, math=math, gates_on_input=layout.gates_on_input)

    def _weights(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {"gate": None} | {name: for_packing(view) for name, view in self.layout.views(tensors).items()}

    def empty(self, device: torch.device | str) -> dict[str, Tensor]:
        return {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in self.shapes.items()}

    def read(self) -> dict[str, Tensor]:
        tensors = self.empty(self.experts.device)
        unpacked: dict[str, Any] = dict(self.experts.unpack())
        for name, view in self.layout.views(tensors).items():
            copy_back(unpacked[name], view)
        return tensors

    def write(self, tensors: dict[str, Tensor]) -> None:
        self.experts.reload(**self._weights(tensors))


class StandIn(Tensor):
    """Has the shape, type and device of a packed tensor, or of a view of one, and takes no memory.

    An operation that reads it unpacks the values, and one that writes to it packs them again. So code that knows
    nothing of moesaic stays right, and no weight is ever stale.
    """

    _store: Store
    _name: str
    _geometry: Tensor

    def __new__(cls, store: Store, name: str, geometry: Tensor) -> Self:
        """`geometry` is a meta tensor: the whole of `name`, or a view of it."""
        self = cls._make_wrapper_subclass(
            cls,
            geometry.shape,
            geometry.stride(),
            geometry.storage_offset(),
            dtype=geometry.dtype,
            device=store.experts.device,
        )
        self._store, self._name, self._geometry = store, name, geometry
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view:
            return args[0]._view(func, *args[1:], **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot reshape a weight that moesaic has packed")
        stores = {leaf._store for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        values = {store: store.read() for store in stores}
        plain_args, plain_kwargs = tree_map_only(cls, lambda leaf: leaf._within(values[leaf._store]), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)

        schema = func._schema.arguments
        given = dict(zip((p.name for p in schema), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in schema if p.alias_info is not None and p.alias_info.is_write]
        for store in {leaf._store for leaf in tree_leaves(written) if isinstance(leaf, cls)}:
            store.write(values[store])
        return written[0] if len(written) == 1 and isinstance(written[0], cls) else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """PyTorch's own setter would swap the memory without any operation that could be seen here."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(f"{self!r} cannot change its shape, type or device; assign a new Parameter instead")
        self.detach().copy_(values.detach())

    def _view(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        # A view must be an inference tensor exactly if its base is one.
        with torch.inference_mode(self.is_inference()):
            views = func(self._geometry, *args, **kwargs)
            return tree_map_only(Tensor, lambda view: StandIn(self._store, self._name, view), views)

    def _within(self, tensors: dict[str, Tensor]) -> Tensor:
        whole = tensors[self._name].view(self.dtype)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self._name} {list(self.shape)} {self.dtype}, packed by moesaic on {self.device}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, nn.Parameter):
            return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return parameter, (self._store, self._name, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return self.detach().clone()
        return parameter(copy.deepcopy(self._store, memo), self._name, self.requires_grad)


def parameter(store: Store, name: str, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(StandIn(store, name, store.empty("meta")[name]), requires_grad)
