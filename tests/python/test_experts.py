import gc
import weakref
from dataclasses import replace

import pytest
import torch
from layers import (
    ERROR_LIMITS,
    EXPERTS,
    FORMATS,
    HIDDEN,
    INPUT_FORMATS,
    TOP_K,
    dense,
    normal,
    random_inputs,
    random_weights,
    reference,
    same_bits,
    worst_row_error,
)

import moesaic


@pytest.fixture
def weights(device):
    return random_weights(device)


@pytest.fixture
def experts(weights):
    return moesaic.Experts(**weights)


@pytest.fixture
def inputs(device):
    return random_inputs(device)


@pytest.mark.parametrize("format", FORMATS)
def test_matches_plain_pytorch(device, format):
    weights = random_weights(device, format, biases=True)
    experts = moesaic.Experts(**weights)
    inputs = random_inputs(device, 19, dtype=torch.float16 if format == "fp16" else torch.bfloat16)
    y = experts(*inputs)
    assert (y.dtype, y.device) == (inputs[0].dtype, inputs[0].device)
    assert worst_row_error(y, reference(weights, *inputs)) < ERROR_LIMITS[experts.spec.math]


@pytest.mark.parametrize(
    ("format", "options"),
    [(format, {}) for format in FORMATS]
    + [("int4", {"group": 32, "zero_points": True}), ("fp8_block", {"power_of_two_scales": True})],
)
def test_unpack_returns_what_was_packed(device, format, options):
    weights = random_weights(device, format, biases=True, **options)
    for name, unpacked in moesaic.Experts(**weights).unpack().items():
        given = weights[name].tensors()
        assert given.keys() == unpacked.tensors().keys()
        assert all(same_bits(tensor, given[field]) for field, tensor in unpacked.tensors().items())


def test_takes_interleaved_and_transposed_views(weights, experts, inputs):
    stacked = torch.stack([weights["gate"].data, weights["up"].data], 2).flatten(1, 2).mT.contiguous().mT
    views = moesaic.Experts(moesaic.Weights(stacked[:, 0::2]), moesaic.Weights(stacked[:, 1::2]), weights["down"])
    assert same_bits(views(*inputs), experts(*inputs))


def test_does_not_retain_its_sources(device):
    weights = random_weights(device)
    source = weakref.ref(weights["up"].data)
    experts = moesaic.Experts(**weights)
    del weights
    gc.collect()
    assert source() is None
    assert experts.storage.shape[0] == EXPERTS


def test_activation_parameters_for_each_expert(weights, inputs):
    limits = torch.tensor([0.25, 0.5, 1, 2, 0.75, float("inf")])
    experts = moesaic.Experts(**weights, activation=moesaic.Activation("silu", alpha=1.702, beta=1, limit=limits))

    def clamped(gate, up):
        limit = limits[:, None, None]
        gate = gate.minimum(limit)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)

    assert worst_row_error(experts(*inputs), reference(weights, *inputs, clamped)) < ERROR_LIMITS["bf16"]


def test_not_gated(weights, inputs):
    weights["gate"] = None
    expected = reference(weights, *inputs, lambda _, up: up.relu() ** 2)
    experts = moesaic.Experts(**weights, activation=moesaic.Activation("relu2"))
    assert worst_row_error(experts(*inputs), expected) < ERROR_LIMITS["bf16"]


def test_every_form_of_routing_gives_the_same_bits(experts, inputs):
    x, ids, gates = inputs
    gates = gates.bfloat16()
    expected = experts(x, ids, gates.float())
    packed = ids << 16 | gates.view(torch.int16).int() & 0xFFFF
    assert same_bits(experts(x, ids.long(), gates), expected)
    assert same_bits(experts(x, moesaic.PackedIds(packed)), expected)
    assert same_bits(experts(x, ids.repeat(1, 2)[:, :TOP_K], gates.T.contiguous().T), expected)
    assert same_bits(experts(x, ids), experts(x, ids, torch.ones_like(gates)))


def test_out_may_be_x(experts, inputs):
    x, ids, gates = inputs
    expected = experts(x, ids, gates)
    assert experts(x, ids, gates, out=x) is x
    assert same_bits(x, expected)


def test_no_tokens(experts, device):
    inputs = random_inputs(device, tokens=0)
    assert experts(*inputs).shape == (0, HIDDEN)
    assert moesaic.finalize(*experts.unreduced(*inputs)).shape == (0, HIDDEN)


@pytest.mark.parametrize("top_k", [None, TOP_K])
def test_workspace_serves_any_smaller_call(experts, device, top_k):
    workspace = moesaic.Workspace(experts.workspace_bytes(max_tokens=70, top_k=top_k), device)
    for tokens in (70, 1, 33):
        inputs = random_inputs(device, tokens)
        expected = experts(*inputs)
        assert same_bits(experts(*inputs, workspace=workspace), expected)
        assert same_bits(moesaic.finalize(*experts.unreduced(*inputs, workspace=workspace)), expected)


def test_unreduced_rows_sum_to_the_output(experts, inputs):
    rows, gates, index = experts.unreduced(*inputs)
    expected = experts(*inputs)
    assert worst_row_error((rows[index.long()].float() * gates[..., None]).sum(1), expected) < 2**-8
    assert same_bits(moesaic.finalize(rows, gates, index, out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_quantized_input(device, inputs, format):
    weights = random_weights(device, "nvfp4" if format == "nvfp4" else "fp8_block")
    experts = moesaic.Experts(**weights)
    x, ids, gates = inputs
    quantized = moesaic.quantize_activations(x, format)
    assert worst_row_error(dense(quantized), x) < (0.15 if format == "nvfp4" else 0.04)
    y = experts(quantized, ids, gates, out_dtype=torch.bfloat16)
    assert worst_row_error(y, reference(weights, dense(quantized), ids, gates)) < ERROR_LIMITS[experts.spec.math]
    assert same_bits(experts(quantized, ids, gates, out=torch.empty_like(x)), y)


def test_scales_may_have_pytorchs_e8m0_type(device, inputs):
    weights = random_weights(device, "mxfp4")
    typed = {
        name: replace(w, data=w.data.view(torch.float4_e2m1fn_x2), scale=w.scale.view(torch.float8_e8m0fnu))
        for name, w in weights.items()
    }
    assert same_bits(moesaic.Experts(**typed)(*inputs), moesaic.Experts(**weights)(*inputs))


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4"])
def test_tensor_parallel_shards_sum_to_the_layer(device, inputs, format):
    weights = random_weights(device, format, width=384, biases=True)
    layers = [moesaic.Experts(**moesaic.shard(**weights, rank=rank, ranks=2)) for rank in range(2)]
    total = sum(layer(*inputs).float() for layer in layers)
    assert worst_row_error(total, reference(weights, *inputs)) < ERROR_LIMITS[layers[0].spec.math]


def test_first_expert_and_expert_map_agree(weights, inputs, device):
    held = {name: moesaic.Weights(w.data[2:5]) for name, w in weights.items()}
    x, ids, gates = inputs
    y = moesaic.Experts(**held, first_expert=2)(*inputs)
    expert_map = torch.tensor([-1, -1, 0, 1, 2, -1], dtype=torch.int32, device=device)
    assert same_bits(moesaic.Experts(**held)(*inputs, expert_map=expert_map), y)
    assert worst_row_error(y, reference(held, x, ids - 2, gates)) < ERROR_LIMITS["bf16"]


def test_R3_status_reports_ids_that_no_rank_holds(weights, inputs):
    experts, other = (moesaic.Experts(**weights, total_experts=EXPERTS) for _ in range(2))
    x, ids, gates = inputs
    for bad_id, reported in [(-1, False), (EXPERTS, False), (EXPERTS + 1, True), (-2, True)]:
        assert not experts(x, torch.full_like(ids, bad_id), gates).any()
        assert not other.status()
        assert experts.status() == moesaic.Status(bad_ids=reported)
        assert not experts.status()


def test_reload_replaces_chosen_slots_in_place(weights, experts, inputs, device):
    address, news = experts.storage.data_ptr(), random_weights("cpu", seed=1, experts=2)
    experts.reload(**news, slots=[4, 1])
    for name, part in weights.items():
        part.data[[4, 1]] = news[name].data.to(device)
    assert experts.storage.data_ptr() == address
    assert same_bits(experts(*inputs), moesaic.Experts(**weights)(*inputs))


def test_a_row_of_storage_is_an_expert(experts, inputs):
    x, ids, gates = inputs
    expected = experts(x, torch.zeros_like(ids), gates)
    experts.storage[3] = experts.storage[0]
    assert same_bits(experts(x, torch.full_like(ids, 3), gates), expected)


def test_dependent_launch_changes_no_bit(experts, inputs):
    expected = experts(*inputs)
    moesaic.set_dependent_launch(False)
    try:
        assert same_bits(experts(*inputs), expected)
    finally:
        moesaic.set_dependent_launch(True)


def test_a_limit_on_sms_changes_no_bit(experts, inputs):
    expected = experts(*inputs)
    with pytest.raises(ValueError, match="count is 0"):
        moesaic.set_max_sms(0)
    moesaic.set_max_sms(3)
    try:
        assert same_bits(experts(*inputs), expected)
    finally:
        moesaic.set_max_sms(None)


BAD_CALLS = {
    "x of float32": (TypeError, "x has type float32", lambda e, x, i, g: e(x.float(), i, g)),
    "x of float64": (TypeError, "x has type Double", lambda e, x, i, g: e(x.double(), i, g)),
    "x as a list": (TypeError, "x must be a tensor", lambda e, x, i, g: e([1.0], i, g)),
    "ids as a list": (TypeError, "'ids'", lambda e, x, i, g: e(x, [[0]], g)),
    "x too narrow": (ValueError, "x has shape", lambda e, x, i, g: e(x[:, :128], i, g)),
    "x of rank 3": (ValueError, "x has shape", lambda e, x, i, g: e(x[None], i, g)),
    "x transposed": (ValueError, "x has a stride", lambda e, x, i, g: e(x.T.contiguous().T, i, g)),
    "x on meta": (ValueError, "x is on meta", lambda e, x, i, g: e(x.to("meta"), i, g)),
    "ids too few": (ValueError, "ids has shape", lambda e, x, i, g: e(x, i[1:], g[1:])),
    "ids too wide": (ValueError, "34", lambda e, x, i, g: e(x, i.repeat(1, 17))),
    "out too short": (ValueError, "out has shape", lambda e, x, i, g: e(x, i, g, out=x[1:].clone())),
    "out of two types": (TypeError, "out has type", lambda e, x, i, g: e(x, i, g, out=x, out_dtype=torch.float16)),
    "raw workspace": (TypeError, "Workspace", lambda e, x, i, g: e(x, i, g, workspace=x)),
    "short workspace": (
        ValueError,
        "workspace has",
        lambda e, x, i, g: e(x, i, g, workspace=moesaic.Workspace(e.workspace_bytes(0), x.device)),
    ),
    "no out_dtype": (ValueError, "out_dtype", lambda e, x, i, g: e(moesaic.quantize_activations(x, "mxfp8"), i, g)),
    "no slots": (ValueError, "slots is empty", lambda e, x, i, g: e.reload(**e.unpack(), slots=[])),
    "tokens as a float": (TypeError, "max_tokens must be an integer", lambda e, x, i, g: e.workspace_bytes(1.5)),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_A1_bad_calls_are_refused_and_leave_the_layer_usable(experts, inputs, case):
    error, message, call = BAD_CALLS[case]
    expected = experts(*inputs)
    with pytest.raises(error, match=message):
        call(experts, *inputs)
    assert same_bits(experts(*inputs), expected)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "up must be", {"up": "weights"}),
        (TypeError, "up.data", {"up": moesaic.Weights(torch.zeros(EXPERTS, 128, HIDDEN))}),
        (ValueError, "fp6", {"up": moesaic.Weights(normal(EXPERTS, 128, HIDDEN, seed=0), "fp6")}),
        (ValueError, "down.data", {"down": moesaic.Weights(normal(EXPERTS, 128, HIDDEN, seed=0))}),
        (ValueError, "swish", {"activation": moesaic.Activation("swish")}),
        (TypeError, "activation must be", {"activation": "silu"}),
        (ValueError, "first_expert", {"first_expert": 2**40}),
        (ValueError, "fp8", {"math": "fp8"}),
    ],
)
def test_A1_bad_layers_are_refused(error, message, change):
    with pytest.raises(error, match=message):
        moesaic.Experts(**random_weights("cpu") | change)
