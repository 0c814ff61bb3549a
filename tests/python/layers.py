"""Small random layers, and plain PyTorch to hold them against."""

import torch
from torch.nn import functional

import moesaic

EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 256, 128, 2
FORMATS = ["bf16", "fp16", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4"]
INPUT_FORMATS = ["fp8_tensor", "fp8_token", "fp8_block", "mxfp8", "nvfp4"]
ERROR_LIMITS = {"bf16": 0.01, "fp16": 0.01, "fp8": 0.08}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def normal(*shape, seed, device="cpu", dtype=torch.bfloat16, gain=1.0):
    return (torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * gain).to(device, dtype)


def random_weights(device, format="bf16", seed=0, experts=EXPERTS, width=WIDTH, biases=False, **options):
    weights = {}
    for offset, (name, outputs, inputs) in enumerate(
        [("gate", width, HIDDEN), ("up", width, HIDDEN), ("down", HIDDEN, width)]
    ):
        dense = normal(experts, outputs, inputs, seed=10 * seed + offset, device=device, gain=inputs**-0.5)
        fields = vars(moesaic.quantize(dense, format, **options))
        bias = normal(experts, outputs, seed=10 * seed + offset + 3, device=device, dtype=torch.float32, gain=0.3)
        weights[name] = moesaic.Weights(**fields | {"bias": bias if biases else None})
    return weights


def random_inputs(device, tokens=5, seed=0, dtype=torch.bfloat16):
    logits, ids = normal(tokens, EXPERTS, seed=1000 + seed, dtype=torch.float32).topk(TOP_K)
    x = normal(tokens, HIDDEN, seed=2000 + seed, device=device, dtype=dtype)
    return x, ids.to(device, torch.int32), logits.softmax(-1).to(device)


def random_block(device, seed=0, format="bf16"):
    """Has every optional part but a hash table."""
    bias = normal(EXPERTS, seed=seed + 1, device=device, dtype=torch.float32, gain=0.1)
    return moesaic.Block(
        moesaic.Router(TOP_K, "sigmoid", renormalize=True, bias=bias, groups=moesaic.Groups(3, 2), scale=2.5),
        moesaic.Experts(**random_weights(device, format, seed)),
        router_weight=normal(EXPERTS, HIDDEN, seed=seed + 2, device=device, gain=HIDDEN**-0.5),
        router_bias=normal(EXPERTS, seed=seed + 3, device=device, gain=0.1),
        shared=moesaic.Experts(**random_weights(device, seed=seed + 100, experts=1, width=64)),
        shared_gate=normal(1, HIDDEN, seed=seed + 4, device=device, gain=HIDDEN**-0.5),
    )


def _spread(scale, shape):
    """One scale for each element of `shape`."""
    values = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    values = values.reshape(*values.shape, *[1] * (len(shape) - values.dim()))
    for dim, size in enumerate(shape):
        values = values.repeat_interleave(size // values.shape[dim], dim)
    return values


def dense(quantized):
    """The values that Weights or Quantized stand for, in float32 on the CPU."""
    data = quantized.data.cpu()
    if data.dtype == torch.uint8:
        codes = torch.stack([data & 15, data >> 4], -1).flatten(-2).long()
        values = codes.float() if quantized.format == "int4" else E2M1[codes]
    else:
        values = data.float()
    if quantized.format == "int4":
        zero = quantized.zero_point
        values -= 8 if zero is None else _spread(zero.cpu().float(), values.shape)
    for scale in (quantized.scale, quantized.global_scale):
        if scale is not None:
            values = values * _spread(scale.cpu(), values.shape)
    return values


def reference(weights, x, ids, gates, activation=lambda gate, up: functional.silu(gate) * up):
    x, ids, gates = x.cpu().float(), ids.cpu().long(), gates.cpu().float()

    def project(name, rows):
        out = torch.einsum("eoi,eti->eto", dense(weights[name]), rows)
        return out if weights[name].bias is None else out + weights[name].bias.cpu().float()[:, None]

    count = len(weights["up"].data)
    rows = x.expand(count, *x.shape)
    outputs = project("down", activation(weights["gate"] and project("gate", rows), project("up", rows)))
    shares = torch.stack([(gates * (ids == expert)).sum(1) for expert in range(count)])
    return (outputs * shares[..., None]).sum(0)


def worst_row_error(found, expected):
    found, expected = found.cpu().float().flatten(0, -2), expected.cpu().float().flatten(0, -2)
    return ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max().item()


def same_bits(first, second):
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(t.detach().cpu().contiguous().view(torch.uint8) for t in (first, second)))
