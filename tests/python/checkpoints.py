"""Tiny checkpoints that transformers saved, and what it means for a block to match transformers' own."""

import atexit
import functools
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers
from layers import ERROR_LIMITS
from safetensors.torch import load_file, save_file

import moesaic

# No multiples of 64, so every tile and every FP8 block has a ragged edge.
HIDDEN, WIDTH = 288, 160
EXPERTS, VOCABULARY, TOKENS = 6, 64, 37


@dataclass(frozen=True)
class Family:
    """A configuration of transformers', and the block that is tested."""

    model_type: str
    settings: dict = field(default_factory=dict)
    attribute: str = "mlp"
    layer: int = 1
    width_key: str = "moe_intermediate_size"


def _like_mixtral(model_type, attribute="mlp", **settings):
    return Family(model_type, {"num_local_experts": EXPERTS, **settings}, attribute, width_key="intermediate_size")


_LATENT_ATTENTION = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.75}
_DEEPSEEK = {**_GROUPED, **_LATENT_ATTENTION, "first_k_dense_replace": 1, "n_shared_experts": 2}
_QWEN = {"num_experts": EXPERTS, "shared_expert_intermediate_size": 224}
_ATTENTION_ONLY = {"layer_types": ["full_attention"] * 2}
_V4 = {
    "n_routed_experts": EXPERTS,
    "num_hash_layers": 1,
    "swiglu_limit": 1.5,
    "q_lora_rank": 8,
    "o_lora_rank": 8,
    "o_groups": 2,
    "qk_rope_head_dim": 8,
    "num_key_value_heads": 1,
    "layer_types": ["sliding_attention"] * 2,
}

FAMILIES = {
    "mixtral": _like_mixtral("mixtral"),
    "olmoe": Family("olmoe", {"num_experts": EXPERTS, "hidden_act": "gelu"}, width_key="intermediate_size"),
    "qwen2": Family("qwen2_moe", {**_QWEN, "mlp_only_layers": [0]}),
    "qwen3": Family("qwen3_moe", {"num_experts": EXPERTS, "norm_topk_prob": True, "decoder_sparse_step": 2}),
    "qwen3-next": Family("qwen3_next", {**_QWEN, **_ATTENTION_ONLY}),
    "qwen3.5": Family("qwen3_5_moe_text", {**_QWEN, **_ATTENTION_ONLY}),
    "deepseek-v2": Family("deepseek_v2", {**_DEEPSEEK, "topk_method": "group_limited_greedy"}),
    "deepseek-v2-lite": Family("deepseek_v2", {**_DEEPSEEK, "topk_method": "greedy"}),
    "deepseek-v3": Family("deepseek_v3", _DEEPSEEK),
    "glm-4.5": Family("glm4_moe", {"n_routed_experts": EXPERTS, "norm_topk_prob": False}),
    "deepseek-v4": Family("deepseek_v4", _V4),
    "deepseek-v4-hash": Family("deepseek_v4", _V4, layer=0),
    "gpt-oss": _like_mixtral("gpt_oss"),
    "llama4": _like_mixtral(
        "llama4_text", "feed_forward", num_experts_per_tok=1, interleave_moe_layer_step=2, intermediate_size_mlp=32
    ),
    "granite": _like_mixtral("granitemoe", "block_sparse_moe"),
    "granite-shared": _like_mixtral("granitemoeshared", "block_sparse_moe", shared_intermediate_size=288),
    "minimax-m2": _like_mixtral("minimax_m2"),
    "nemotron-h": Family(
        "nemotron_h",
        {**_GROUPED, "layers_block_type": ["mlp", "moe"], "moe_shared_expert_intermediate_size": 224},
        "mixer",
    ),
}


@functools.cache
def _scratch():
    folder = tempfile.mkdtemp(prefix="moesaic-checkpoints-")
    atexit.register(shutil.rmtree, folder)
    return folder


def new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch()))


def write(tensors, config):
    folder = new_folder()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@dataclass(frozen=True)
class Checkpoint:
    """A folder, and the float32 model that it stands for."""

    folder: Path
    family: Family
    model: torch.nn.Module
    dtype: torch.dtype

    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    def rewritten(self, tensors=None, config=None):
        """The same model from other files."""
        return replace(self, folder=write(tensors or self.tensors(), config or self.config()))

    def inputs(self):
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(1, TOKENS, self.model.config.hidden_size, generator=generator).to(self.dtype)
        ids = {"token_ids": torch.randint(VOCABULARY, (1, TOKENS), generator=generator)}
        return x, ids if getattr(self._block(), "is_hash", False) else {}

    def load(self, device, **options):
        return moesaic.load(self.folder, **{"layer": self.family.layer, **options}, device=device)

    def _block(self):
        return getattr(self.model.model.layers[self.family.layer], self.family.attribute)

    @torch.no_grad()
    def _expected(self, x, ids):
        y = self._block()(x.float(), *ids.values())
        y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
        beside = getattr(self.model.model.layers[self.family.layer], "shared_mlp", None)
        return y if beside is None else y + beside(x.float())

    def worst_row_error(self, y):
        """Of the rows whose routing is no near-tie: those where a tiny nudge of x makes the output jump."""
        x, ids = self.inputs()
        expected = self._expected(x, ids)
        nudge = 1e-4 * torch.randn(x.shape, generator=torch.Generator().manual_seed(2))
        jump = torch.maximum(*(_row_errors(self._expected(x + step, ids), expected) for step in (nudge, -nudge)))
        near_ties = jump > 0.005
        assert near_ties.sum() <= 2, f"{near_ties.sum()} of {TOKENS} rows are near-ties"
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        return _row_errors(y.float().cpu(), expected)[~near_ties].max().item()

    def error_of(self, block):
        x, ids = self.inputs()
        device = block.experts.device
        return self.worst_row_error(block(x.to(device), **{key: value.to(device) for key, value in ids.items()}))

    def assert_load_matches(self, device, format, math, /, **options):
        block = self.load(device, **options)
        assert (block.experts.spec.format, block.experts.spec.math) == (format, math)
        assert self.error_of(block) <= ERROR_LIMITS[math]
        return block

    def assert_run_matches(self, command, device, math):
        x, ids = self.inputs()
        source, target = (new_folder() / name for name in ("x.safetensors", "y.safetensors"))
        save_file({"hidden_states": x, **ids}, source)
        options = {"--layer": self.family.layer, "--input": source, "--output": target, "--device": device}
        subprocess.run([command, "run", self.folder, *(f"{key}={value}" for key, value in options.items())], check=True)
        assert self.worst_row_error(load_file(target)["hidden_states"]) <= ERROR_LIMITS[math]


def _row_errors(y, expected):
    return (y - expected).norm(dim=-1) / expected.norm(dim=-1)


def _randomize(layer, hidden):
    """Outputs of order one from every matrix, and biases that matter."""
    for name, tensor in layer.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(tensor.shape[1]).indices)
        elif name.endswith("gate_up_proj_bias"):
            tensor.normal_(std=3.0)  # reaches gpt-oss's clamp at 7
        elif name.endswith("bias"):
            tensor.normal_(std=0.2)
        elif tensor.ndim == 2:
            tensor.normal_(std=hidden**-0.5)
        elif tensor.ndim == 3:
            tensor.normal_(std=hidden**-0.5).mul_(torch.empty(len(tensor), 1, 1).uniform_(0.6, 1.4))


def _reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


@functools.cache
def saved(name, dtype=torch.bfloat16, *, hidden=HIDDEN, width=WIDTH, hub_names=True):
    family = FAMILIES[name]
    settings = {
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_size": hidden,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_experts_per_tok": 3,
        **({} if family.model_type == "deepseek_v4" else {"intermediate_size": 32}),
        family.width_key: width,
        **family.settings,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family.model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
        _randomize(model.model.layers[family.layer], hidden)
    folder = new_folder()
    model.save_pretrained(folder, save_original_format=hub_names)
    return Checkpoint(folder, family, model.float().eval(), torch.bfloat16 if dtype == torch.float32 else dtype)


ROUTED = r"\.experts\.\d+\.\w+\.weight$"
ROUTED_AND_SHARED = r"\.(experts\.\d+|shared_experts?)\.\w+\.weight$"


def reencoded(checkpoint, encode, **config):
    """`encode(name, tensor)` gives None, or the tensors that replace this one and the values that they stand for."""
    stored, plain = {}, {}
    for name, tensor in checkpoint.tensors().items():
        in_layer = f"layers.{checkpoint.family.layer}." in name
        parts, plain[name] = (in_layer and encode(name, tensor)) or ({name: tensor}, tensor)
        stored.update(parts)
    model = _reference(write(plain, checkpoint.config()))
    return replace(checkpoint, folder=write(stored, {**checkpoint.config(), **config}), model=model)


def each_matrix(encoders):
    """For `reencoded`: weights that match a pattern go to its encoder, which names their parts by suffix."""

    def encode(name, tensor):
        for pattern, encoder in encoders.items():
            if re.search(pattern, name):
                parts, values = encoder(tensor.float())
                return {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}, values.float()
        return None

    return encode


def quantized(encoder, settings, *, ragged=True, pattern=ROUTED):
    """Qwen2-MoE, whose shared expert stays in 16 bits unless `pattern` takes it in."""
    plain = saved("qwen2") if ragged else saved("qwen2", hidden=256, width=128)
    return reencoded(plain, each_matrix({pattern: encoder}), quantization_config=settings)
