"""Every family against transformers' own block, on checkpoints that transformers saved."""

import copy
import functools
import re
from dataclasses import replace

import pytest
import torch
from checkpoints import FAMILIES, ROUTED_AND_SHARED, each_matrix, new_folder, reencoded, saved
from encoders import FP8_BLOCK, fp8_block

# FP8 blocks of the transposed layouts exist in no published form.
WITH_FP8 = sorted(set(FAMILIES) - {"gpt-oss", "llama4"})


def fused_fp8_block(weight):
    """Gate and up quantised apart, then joined, as transformers joins the tensors of a split checkpoint."""
    (gate, gate_values), (up, up_values) = map(fp8_block, weight.chunk(2, dim=-2))
    return {key: torch.cat([gate[key], up[key]], dim=-2) for key in gate}, torch.cat([gate_values, up_values], dim=-2)


@functools.cache
def in_fp8(name):
    encoders = {ROUTED_AND_SHARED: fp8_block, r"input_linear": fused_fp8_block, r"output_linear": fp8_block}
    return reencoded(saved(name), each_matrix(encoders), quantization_config=FP8_BLOCK)


@pytest.mark.parametrize("name", FAMILIES)
def test_load_matches_in_bf16(name, device):
    saved(name).assert_load_matches(device, "bf16", "bf16")


@pytest.mark.parametrize("name", ["mixtral", "deepseek-v3", "gpt-oss"])
def test_load_matches_in_fp16(name, device):
    saved(name, torch.float16).assert_load_matches(device, "fp16", "fp16")


@pytest.mark.parametrize("name", WITH_FP8)
def test_load_matches_in_fp8_block(name, device):
    in_fp8(name).assert_load_matches(device, "fp8_block", "fp8")


@pytest.mark.parametrize("name", FAMILIES)
def test_run_matches_in_bf16(name, device, command):
    saved(name).assert_run_matches(command, device, "bf16")


@pytest.mark.parametrize("name", ["mixtral", "granite", "qwen3", "deepseek-v3"])
def test_run_matches_in_fp8_block(name, device, command):
    in_fp8(name).assert_run_matches(command, device, "fp8")


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5", "deepseek-v4", "granite", "minimax-m2", "nemotron-h"])
def test_stacked_tensors_under_the_names_that_transformers_has_in_memory(name, device):
    checkpoint = saved(name, hub_names=False)
    assert any(key.endswith("experts.down_proj") for key in checkpoint.tensors())
    checkpoint.assert_load_matches(device, "bf16", "bf16")


def test_stacked_fp8_blocks(device):
    def encode(name, tensor):
        if re.search(r"experts\.(gate_up|down)_proj$", name):
            parts, values = fp8_block(tensor.float())
            return {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}, values
        return None

    checkpoint = reencoded(saved("qwen3.5", width=128, hub_names=False), encode, quantization_config=FP8_BLOCK)
    block = checkpoint.assert_load_matches(device, "fp8_block", "fp8")
    assert block.shared.spec.format == "bf16"


@pytest.mark.parametrize("name", ["gpt-oss", "llama4"])
def test_square_matrices_keep_the_orientation_of_their_family(name, device):
    saved(name, hidden=96, width=96).assert_load_matches(device, "bf16", "bf16")


def test_shards_that_transformers_cut(device):
    checkpoint = replace(saved("deepseek-v3"), folder=new_folder())
    copy.deepcopy(checkpoint.model).bfloat16().save_pretrained(checkpoint.folder, max_shard_size="1MB")
    assert len(list(checkpoint.folder.glob("*.safetensors"))) > 1
    checkpoint.assert_load_matches(device, "bf16", "bf16")


def test_kimi_k2_within_a_multimodal_config(device):
    checkpoint = saved("deepseek-v3")
    tensors = {f"language_model.{name}": tensor for name, tensor in checkpoint.tensors().items()}
    tensors["vision_tower.encoder.layers.1.mlp.gate.weight"] = torch.zeros(3, 3)
    config = {"model_type": "kimi_k25", "text_config": {**checkpoint.config(), "model_type": "kimi_k2"}}
    checkpoint.rewritten(tensors, config).assert_load_matches(device, "bf16", "bf16")


def test_the_draft_block_after_the_last_layer(device):
    checkpoint = saved("deepseek-v3")
    shorter = checkpoint.rewritten(config={**checkpoint.config(), "num_hidden_layers": 1})
    shorter.assert_load_matches(device, "bf16", "bf16")
    shorter.assert_load_matches(device, "bf16", "bf16", draft=True)


@pytest.mark.parametrize(("name", "prefix"), [("qwen3-next", "mtp.layers.0."), ("deepseek-v4", "mtp.0.")])
def test_mtp_blocks_are_kept_apart(name, prefix, device):
    checkpoint = saved(name)
    tensors = {re.sub(r"^.*layers\.1\.", prefix, key): tensor for key, tensor in checkpoint.tensors().items()}
    checkpoint.rewritten(tensors).assert_load_matches(device, "bf16", "bf16", layer=0, draft=True)


def test_the_older_spelling_of_layer_kinds(device):
    for name, new, old in [
        ("nemotron-h", "layers_block_type", {"hybrid_override_pattern": "-E"}),
        ("deepseek-v4-hash", "mlp_layer_types", {"num_hash_layers": 1}),
    ]:
        config = saved(name).config()
        del config[new]
        saved(name).rewritten(config=config | old).assert_load_matches(device, "bf16", "bf16")


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "deepseek-v3", "glm-4.5", "llama4", "nemotron-h"])
def test_a_dense_layer_is_named_as_such(name):
    with pytest.raises(ValueError, match="layer 0 is dense; the MoE layers are 1"):
        saved(name).load("cpu", layer=0)


def test_float32_weights_are_rounded_only_on_request(device):
    checkpoint = saved("mixtral", torch.float32)
    with pytest.raises(ValueError, match=r"experts\.0\.w1\.weight.*would round"):
        checkpoint.load(device)
    checkpoint.assert_load_matches(device, "bf16", "bf16", math="bf16")
    checkpoint.assert_load_matches(device, "fp16", "fp16", math="fp16")
