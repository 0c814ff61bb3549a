"""Writers of quantised weights. Each takes a float32 matrix, and gives its parts by suffix and the values they hold.

Those of other projects are used where they exist: see test_checkpoint_writers.py.
"""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def dequantized_by_transformers(codes, scale):
    return Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)


def fp8_block(weight, scale_fmt="float", suffix="weight_scale_inv"):
    """transformers' quantiser and dequantiser, which take only whole blocks."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    # Without this, every block of random weights would have about the same scale.
    spread = 2 ** torch.linspace(-0.6, 0.6, padded[..., ::128, ::128].numel()).view(padded[..., ::128, ::128].shape)
    padded = padded * spread.repeat_interleave(128, -1).repeat_interleave(128, -2)
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(scale_fmt=scale_fmt))
    codes, scale = Fp8Quantize(quantizer).convert({"w.weight": padded}).values()
    values = dequantized_by_transformers(codes, scale)
    return {"weight": codes[..., :rows, :columns], suffix: scale}, values[..., :rows, :columns]


def input_scale():
    """Wide enough for every activation of these tests."""
    return torch.tensor(40 / 448)


def fp8_tensor(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(E4M3)
    values = dequantized_by_transformers(codes, scale)
    return {"weight": codes, "weight_scale": scale, "input_scale": input_scale()}, values


def fp8_channel(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(E4M3)
    return {"weight": codes, "weight_scale": scale[:, 0]}, dequantized_by_transformers(codes, scale)


def packed(nibbles, dtype, order=None):
    """Along the last dimension, the first in the lowest bits unless `order` says which goes where."""
    words = nibbles.to(torch.uint8).unflatten(-1, (-1, 2 * dtype.itemsize))
    words = (words if order is None else words[..., order]).flatten(-2)
    return (words[..., 0::2] | words[..., 1::2] << 4).contiguous().view(dtype)


def _group_maxima(weight, group):
    return torch.stack([part.abs().amax(-1) for part in weight.split(group, -1)], -1)


def _spread(by_group, group, like):
    return by_group.float().repeat_interleave(group, -1)[..., : like.shape[-1]]


def _e2m1(weight, scale):
    magnitudes = ((weight / scale).abs()[..., None] - E2M1).abs().argmin(-1)
    return packed(magnitudes + 8 * (weight < 0), torch.uint8), E2M1[magnitudes] * weight.sign() * scale


def mxfp4(weight):
    exponents = (_group_maxima(weight, 32) / 6).log2().ceil()
    codes, _ = _e2m1(weight, _spread(2**exponents, 32, weight))
    scale = (exponents + 127).to(torch.uint8)
    return {"weight": codes, "weight_scale": scale}, dequantized_by_transformers(codes.view(torch.int8), scale)


def mxfp8(weight):
    exponents = (_group_maxima(weight, 32) / 448).log2().ceil()
    codes, scale = (weight / _spread(2**exponents, 32, weight)).to(E4M3), (exponents + 127).to(torch.uint8)
    return {"weight": codes, "weight_scale_inv": scale}, dequantized_by_transformers(codes, scale)


def nvfp4(weight, group=16, largest=2688):
    global_scale = weight.abs().max() / largest
    scale = (_group_maxima(weight, group) / 6 / global_scale).to(E4M3)
    codes, values = _e2m1(weight, _spread(scale, group, weight) * global_scale)
    return {"weight": codes, "weight_scale": scale, "weight_scale_2": global_scale}, values


def _int4(weight, group, symmetric, scale_dtype):
    scale = (_group_maxima(weight, group) / 7).to(scale_dtype)
    # Zero points cover all sixteen values, so that GPTQ's wrap from 0 to 15 occurs.
    zero = torch.full(scale.shape, 8) if symmetric else (torch.arange(scale.numel()) * 7 % 16).view(scale.shape)
    scales, zeros = _spread(scale, group, weight), _spread(zero, group, weight)
    codes = ((weight / scales).round() + zeros).clamp(0, 15)
    return codes, scale, zero, (codes - zeros) * scales


def gptq(weight, group, symmetric=False, version=1):
    codes, scale, zero, values = _int4(weight, group, symmetric, torch.float16)
    return {
        "qweight": packed(codes, torch.int32).T,
        "qzeros": packed((zero.T - int(version == 1)) % 16, torch.int32),
        "scales": scale.T,
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group,
    }, values


def awq(weight, group):
    codes, scale, zero, values = _int4(weight, group, False, torch.float16)
    qweight, qzeros = (packed(part.T, torch.int32, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zero))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, values


def w4afp8(weight):
    codes, scale, _, values = _int4(weight, 128, True, torch.float32)
    return {
        "weight": packed((codes - 8) % 16, torch.int8),
        "weight_scale_inv": scale,
        "input_scale": input_scale(),
    }, values


def with_parts(encoder, **extra):
    def encode(weight):
        parts, values = encoder(weight)
        return parts | extra, values

    return encode
