"""Encodings as other projects write and read them. Each test is skipped where its package is absent."""

import functools
from functools import partial

import encoders
import pytest
import torch
from checkpoints import quantized
from encoders import input_scale, with_parts


def test_the_auto_round_package_reads_our_gptq_and_awq_tensors_as_we_wrote_them():
    first = pytest.importorskip("auto_round_extension.torch.qlinear_torch_zp")
    second = pytest.importorskip("auto_round_extension.torch.qlinear_torch")
    awq_utils = pytest.importorskip("auto_round.export.export_to_awq.utils")
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    for version, module in enumerate([first, second], start=1):
        parts, values = encoders.gptq(weight, 32, version=version)
        layer = module.QuantLinear(4, 32, 96, 64, bias=False)
        layer.load_state_dict(parts, strict=False)
        # That reader takes a stored 15 in the first version for 16. AutoGPTQ and GPTQModel wrap it to 0, as we do.
        wraps = (encoders.gptq(weight, 32, version=2)[1] >= 0).unflatten(1, (-1, 32)).all(-1).repeat_interleave(32, 1)
        compared = ~wraps if version == 1 else torch.ones_like(wraps)
        torch.testing.assert_close(layer(torch.eye(96).half()).T[compared], values.half()[compared])
    parts, values = encoders.awq(weight, 32)
    torch.testing.assert_close(awq_utils.dequantize_gemm(**parts, bits=4, group_size=32).T, values.half())


@functools.cache
def by_compressed_tensors(preset):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    format = "pack-quantized" if preset.startswith("W4") else infer_module_format(torch.nn.Linear, scheme).value
    compressor, arguments = (compressors.BaseCompressor.get_value_from_registry(format), scheme.weights)

    def encode(weight):
        rows, columns = weight.shape
        cell = {"tensor": (rows, columns), "channel": (1, columns), "block": (128, 128)}
        height, width = cell.get(arguments.strategy, (1, arguments.group_size))
        cells = weight.bfloat16().view(rows // height, height, columns // width, width)
        state = {"weight": weight.bfloat16()}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        bounds = cells.amin((1, 3)), cells.amax((1, 3))
        scale, zero = calculate_qparams(*bounds, arguments, state.get("weight_global_scale"))
        state |= {"weight_scale": scale.flatten() if arguments.strategy == "tensor" else scale}
        state |= {} if arguments.symmetric else {"weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        values = compressor.decompress(parts, scheme)["weight"]
        extra = {"FP8": {"input_scale": input_scale()[None]}, "NVFP4": {"input_global_scale": 6 / input_scale()[None]}}
        return parts | extra.get(preset, {}), values

    settings = QuantizationConfig(config_groups={"group_0": scheme}, format=format).model_dump(mode="json")
    return quantized(encode, settings, ragged=False)


@pytest.mark.parametrize(
    ("preset", "format", "math"),
    [
        ("FP8", "fp8_tensor", "fp8"),
        ("FP8_DYNAMIC", "fp8_channel", "fp8"),
        ("FP8_BLOCK", "fp8_block", "fp8"),
        ("MXFP8", "mxfp8", "bf16"),
        ("MXFP4A16", "mxfp4", "bf16"),
        ("NVFP4", "nvfp4", "bf16"),
        ("W4A16", "int4", "bf16"),
        ("W4A16_ASYM", "int4", "bf16"),
        ("W4AFP8", "int4", "fp8"),
    ],
)
def test_what_compressed_tensors_writes(preset, format, math, device):
    by_compressed_tensors(preset).assert_load_matches(device, format, math)


@functools.cache
def by_modelopt(algorithm):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8

    def through(kind, weight, group=None, **options):
        tensor, scale, *rest = kind.quantize(weight, **options)
        parts = {"weight": tensor._quantized_data, "weight_scale": scale}
        if rest:
            parts["weight_scale_2"] = rest[0]
        scales = {"scale": scale, "double_scale": parts.get("weight_scale_2")}
        values = tensor.dequantize(torch.float32, **scales, block_sizes=group and {-1: group})
        if scale.numel() > 1:
            parts["weight_scale"] = scale.reshape(len(weight), -1).squeeze(1)
        return parts, values

    def int4(weight):
        scale = weight.unflatten(1, (-1, 128)).abs().amax(-1) / 7
        spread = scale.repeat_interleave(128, 1)
        parts = {"weight": pack_int4_in_uint8(weight, scale, 128), "weight_scale": scale}
        extra = {"weight_scale_2": weight.abs().max() / 448, "pre_quant_scale": torch.ones(weight.shape[1])}
        return parts | extra, (weight / spread).round() * spread

    encoder = {
        "FP8": partial(through, qtensor.FP8QTensor),
        "FP8_PER_CHANNEL_PER_TOKEN": partial(through, qtensor.FP8QTensor, axis=0),
        "MXFP8": partial(through, qtensor.MXFP8QTensor),
        "W4A8_MXFP4_FP8": partial(through, qtensor.MXFP4QTensor, group=32, block_size=32),
        "NVFP4": partial(through, qtensor.NVFP4QTensor, group=16, block_size=16),
        "W4A8_AWQ": int4,
    }[algorithm]
    if algorithm not in ("MXFP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        encoder = with_parts(encoder, input_scale=input_scale())
    settings = convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm}})
    return quantized(encoder, settings, ragged=algorithm != "W4A8_AWQ")


@pytest.mark.parametrize(
    ("algorithm", "format", "math"),
    [
        ("FP8", "fp8_tensor", "fp8"),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel", "fp8"),
        ("MXFP8", "mxfp8", "bf16"),
        ("W4A8_MXFP4_FP8", "mxfp4", "fp8"),
        ("NVFP4", "nvfp4", "bf16"),
        ("W4A8_AWQ", "int4", "fp8"),
    ],
)
def test_what_modelopt_writes(algorithm, format, math, device):
    by_modelopt(algorithm).assert_load_matches(device, format, math)
