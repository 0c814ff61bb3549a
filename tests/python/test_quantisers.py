"""Every quantiser's encoding, against transformers' block on the dequantised weights."""

import functools
import json
import re
from functools import partial

import encoders
import pytest
import torch
from checkpoints import EXPERTS, ROUTED, ROUTED_AND_SHARED, each_matrix, quantized, reencoded, saved
from encoders import FP8_BLOCK, input_scale, with_parts
from layers import ERROR_LIMITS
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def gptq(group, **settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False, "desc_act": False, **settings}


STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
NVFP4_FOR_FP8 = with_parts(partial(encoders.nvfp4, group=32, largest=448), input_scale=input_scale())

# The encoder, the quantization_config, and the format and math that must come of them.
CASES = {
    "fp8 tensor": (encoders.fp8_tensor, STATIC_FP8, "fp8_tensor", "fp8"),
    "fp8 ue8m0": (
        partial(encoders.fp8_block, scale_fmt="ue8m0"),
        FP8_BLOCK | {"scale_fmt": "ue8m0"},
        "fp8_block",
        "fp8",
    ),
    "fp8 channel": (encoders.fp8_channel, modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8_channel", "fp8"),
    "mxfp8": (encoders.mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "mxfp8", "bf16"),
    "nvfp4 w4a4": (with_parts(encoders.nvfp4, input_scale=input_scale() / 6), modelopt("NVFP4"), "nvfp4", "bf16"),
    "nvfp4 w4a16": (encoders.nvfp4, modelopt("W4A16_NVFP4"), "nvfp4", "bf16"),
    "nvfp4 w4a8": (NVFP4_FOR_FP8, modelopt("W4A8_NVFP4_FP8", group_size=32), "nvfp4", "fp8"),
    "mxfp4 w4a8": (with_parts(encoders.mxfp4, input_scale=input_scale()), modelopt("W4A8_MXFP4_FP8"), "mxfp4", "fp8"),
    "gptq": (partial(encoders.gptq, group=32), gptq(32), "int4", "bf16"),
    "gptq partial groups": (partial(encoders.gptq, group=128), gptq(128), "int4", "bf16"),
    "gptq whole rows": (partial(encoders.gptq, group=4096), gptq(-1), "int4", "bf16"),
    "gptq symmetric": (partial(encoders.gptq, group=64, symmetric=True), gptq(64, sym=True), "int4", "bf16"),
    "gptq v2": (partial(encoders.gptq, group=32, version=2), gptq(32, checkpoint_format="gptq_v2"), "int4", "bf16"),
    "awq": (partial(encoders.awq, group=32), AWQ, "int4", "bf16"),
    "w4afp8": (encoders.w4afp8, {"quant_method": "w4afp8"}, "int4", "fp8"),
}


@functools.cache
def case(name):
    return quantized(*CASES[name][:2])


@pytest.mark.parametrize("name", CASES)
def test_encoding_matches(name, device):
    block = case(name).assert_load_matches(device, *CASES[name][2:])
    assert block.shared.spec.format == "bf16"


@pytest.mark.parametrize("name", ["fp8 tensor", "nvfp4 w4a16", "awq"])
def test_a_quantised_shared_expert(name, device):
    encoder, settings, format, math = CASES[name]
    block = quantized(encoder, settings, pattern=ROUTED_AND_SHARED).assert_load_matches(device, format, math)
    assert block.shared.spec.format == format


@pytest.mark.parametrize(
    ("name", "math"), [("nvfp4 w4a8", "bf16"), ("mxfp4 w4a8", "bf16"), ("w4afp8", "bf16"), ("gptq symmetric", "fp8")]
)
def test_the_caller_may_choose_the_math(name, math, device):
    case(name).assert_load_matches(device, CASES[name][2], math, math=math)


def test_w4afp8_as_published(device):
    """config.json is still the FP8 model's, the shared expert too, and input scales go by other projection names."""
    encode = each_matrix({ROUTED: encoders.w4afp8, ROUTED_AND_SHARED: encoders.fp8_block})
    checkpoint = reencoded(saved("deepseek-v3"), encode, quantization_config=FP8_BLOCK)
    numbered = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    renamed = partial(re.sub, r"\w+_proj(?=\.input_scale)", lambda found: numbered[found[0]])
    checkpoint = checkpoint.rewritten({renamed(name): tensor for name, tensor in checkpoint.tensors().items()})
    layers = {"model.layers.1.self_attn.q_a_proj": "FP8_BLOCK_SCALES", "model.layers.1.mlp.experts": "W4A8_AWQ"}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {key: {"quant_algo": layers[key]} for key in layers}}
    (checkpoint.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    block = checkpoint.assert_load_matches(device, "int4", "fp8")
    assert block.experts.spec.static_scales
    assert block.shared.spec.format == "fp8_block"


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float32])
def test_deepseek_v4_with_fp4_experts(scale_dtype, device):
    def routed(weight):
        parts, values = encoders.mxfp4(weight)
        scale = parts["weight_scale"].view(torch.float8_e8m0fnu).to(scale_dtype)
        return {"weight": parts["weight"].view(torch.int8), "scale": scale}, values

    shared = partial(encoders.fp8_block, scale_fmt="ue8m0", suffix="scale")
    encode = each_matrix({ROUTED: routed, ROUTED_AND_SHARED: shared})
    settings = FP8_BLOCK | {"scale_fmt": "ue8m0"}
    checkpoint = reencoded(saved("deepseek-v4"), encode, quantization_config=settings, expert_dtype="fp4")
    block = checkpoint.load(device)
    assert (block.experts.spec.format, block.experts.spec.math) == ("mxfp4", "bf16")
    assert (block.shared.spec.format, block.shared.spec.math) == ("fp8_block", "fp8")
    assert checkpoint.error_of(block) <= ERROR_LIMITS["fp8"]


@pytest.mark.parametrize("hidden", [160, 288])
def test_gpt_oss_in_mxfp4(hidden, device):
    def encode(name, tensor):
        if not re.search(r"experts\.\w+_proj$", name):
            return None
        parts, _ = encoders.mxfp4(tensor.float().mT)
        blocks, scales = parts["weight"].unflatten(-1, (-1, 16)), parts["weight_scale"]
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    checkpoint = reencoded(saved("gpt-oss", hidden=hidden), encode, quantization_config={"quant_method": "mxfp4"})
    checkpoint.assert_load_matches(device, "mxfp4", "bf16")
    checkpoint.assert_load_matches(device, "mxfp4", "fp8", math="fp8")


@pytest.mark.parametrize("name", ["fp8 tensor", "nvfp4 w4a4"])
def test_llama4_stays_stacked_and_transposed_under_modelopt(name, device):
    encoder, _, format, math = CASES[name]

    def encode(key, tensor):
        if not re.search(r"experts\.\w+_proj$", key):
            return None
        parts, values = encoder(tensor.float().mT)
        stored = {f"{key}_{suffix}": part.mT if part.ndim else part for suffix, part in parts.items()}
        stored[key] = stored.pop(f"{key}_weight")
        return stored, values.mT

    settings = modelopt("FP8" if math == "fp8" else "NVFP4")
    reencoded(saved("llama4"), encode, quantization_config=settings).assert_load_matches(device, format, math)


@pytest.mark.parametrize("name", ["fp8 tensor", "nvfp4 w4a16"])
def test_c1_gate_and_up_keep_their_own_global_scales(name, device):
    encoder, settings, format, math = CASES[name]
    encode = each_matrix({r"experts\.\d+\.up_proj": lambda weight: encoder(10 * weight), ROUTED: encoder})
    checkpoint = reencoded(saved("qwen2"), encode, quantization_config=settings)
    tensors = {
        key: 10 * part if key.endswith("down_proj.input_scale") else part for key, part in checkpoint.tensors().items()
    }
    checkpoint.rewritten(tensors).assert_load_matches(device, format, math)


def test_static_scales_are_the_largest_over_all_experts(device):
    checkpoint = case("fp8 tensor")

    def with_tiny_scales(experts):
        tiny = tuple(
            f"experts.{expert}.{kind}_proj.input_scale" for expert in experts for kind in ("gate", "up", "down")
        )
        return checkpoint.rewritten(
            {key: part / 1000 if key.endswith(tiny) else part for key, part in checkpoint.tensors().items()}
        )

    with_tiny_scales(set(range(EXPERTS)) - {3}).assert_load_matches(device, "fp8_tensor", "fp8")
    assert checkpoint.error_of(with_tiny_scales(range(EXPERTS)).load(device)) > 0.5


@pytest.mark.parametrize("name", ["fp8 tensor", "mxfp4 w4a8", "nvfp4 w4a4"])
def test_c2_a_checkpoint_without_activation_scales_is_still_correct(name, device):
    tensors = {key: part for key, part in case(name).tensors().items() if not key.endswith("input_scale")}
    block = case(name).rewritten(tensors).assert_load_matches(device, *CASES[name][2:])
    assert not block.experts.spec.static_scales


def test_c2_scales_that_the_math_does_not_need_may_be_unusable(device):
    tensors = case("nvfp4 w4a8").tensors()
    tensors["model.layers.1.mlp.experts.2.up_proj.input_scale"].fill_(torch.nan)
    del tensors["model.layers.1.mlp.experts.4.down_proj.input_scale"]
    broken = case("nvfp4 w4a8").rewritten(tensors)
    broken.assert_load_matches(device, "nvfp4", "bf16", math="bf16")
    with pytest.raises(ValueError, match=r'experts\.4\.down_proj\.input_scale" \(expert 4\) is missing'):
        broken.load(device)
