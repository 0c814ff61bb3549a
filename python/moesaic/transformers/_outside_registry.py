"""Blocks that transformers does not send through its experts registries."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssMLP
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from ._packing import run


class _Experts(nn.Module):
    """Has the attributes that the registries' decorator gives to other experts."""

    has_gate = True
    is_transposed = False
    is_concatenated = True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run(self, hidden_states, top_k_index, top_k_weights)


class Llama4Experts(_Experts):
    is_transposed = True
    gates_on_input = True
    _apply_gate = _default_apply_gate

    def __init__(self, source: Llama4TextExperts) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.act_fn = source.gate_up_proj, source.down_proj, source.act_fn


class Llama4Moe(Llama4TextMoe):
    """Sends a token to its own experts, where the original sends it to all of them."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        gates, ids = scores.topk(self.top_k, dim=1)
        return self.shared_expert(x) + self.experts(x, ids, gates), logits


class Mxfp4Experts(_Experts):
    """Holds gpt-oss's tensors under the names and in the shapes of its checkpoints."""

    is_concatenated = False
    _apply_gate = GptOssExperts._apply_gate

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.alpha, self.limit = source.alpha, source.limit
        hidden, width = source.hidden_size, source.intermediate_size
        for name, outputs, inputs in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
            blocks = _unswizzled(getattr(source, name))[:, :outputs, : inputs // 2]
            blocks = blocks.reshape(-1, outputs, inputs // 32, 16)
            scales = _unswizzled(getattr(source, f"{name}_precision_config").weight_scale)[:, :outputs, : inputs // 32]
            for suffix, tensor in (("blocks", blocks), ("scales", scales), ("bias", getattr(source, f"{name}_bias"))):
                self.register_parameter(f"{name}_{suffix}", nn.Parameter(tensor.detach().contiguous(), False))


def _unswizzled(tensor: Any) -> Tensor:
    """One of Triton's tensors as bytes, [E, outputs, inputs], perhaps with padding."""
    plain: Tensor = tensor.storage.layout.unswizzle_data(tensor.storage.data)
    return plain.mT.view(torch.uint8)


def adapt(block: Any) -> None:
    """If `block` is one of these, gives it experts that take (x, ids, gates), and a forward that calls them so."""
    experts = getattr(block, "experts", None)
    if type(block) is Llama4TextMoe and type(experts) is Llama4TextExperts:
        block.add_module("experts", Llama4Experts(experts))
        block.__class__ = Llama4Moe
    elif isinstance(experts, Mxfp4GptOssExperts):
        block.experts = Mxfp4Experts(experts)
        block.__class__ = GptOssMLP
    else:
        return
    # transformers and accelerate bind a forward to the instance. Under accelerate's hook it is called _old_forward.
    if "_old_forward" in vars(block):
        block._old_forward = type(block).forward.__get__(block)
    else:
        vars(block).pop("forward", None)


def needs_no_registry(module: nn.Module) -> bool:
    return isinstance(module, _Experts)
