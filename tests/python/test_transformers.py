import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from checkpoints import FAMILIES, ROUTED, VOCABULARY, each_matrix, reencoded, saved
from encoders import fp8_block
from layers import ERROR_LIMITS, normal, random_inputs, random_weights, reference, same_bits, worst_row_error
from safetensors.torch import load_file
from torch import nn
from transformers.integrations import finegrained_fp8, mxfp4
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moesaic.transformers

DOWN = "model.layers.1.mlp.experts.down_proj"


def load(name, device, implementation="moesaic", dtype=torch.bfloat16):
    return transformers.AutoModelForCausalLM.from_pretrained(
        saved(name).folder, dtype=dtype, experts_implementation=implementation
    ).to(device)


@torch.no_grad()
def logits_of(model):
    return model(torch.arange(3, 14, device=model.device)[None]).logits


def in_float32(block):
    """The eager backend rounds every step to 16 bits, which would be most of any difference from it."""
    experts = block.experts.float()
    experts.register_forward_pre_hook(lambda _, args: tuple(a.float() if a.is_floating_point() else a for a in args))
    experts.register_forward_hook(lambda _, args, y: y.bfloat16())
    return block


def live_tensors(shape):
    gc.collect()
    plain = (nn.Parameter, torch.Tensor)
    return sum(type(found) in plain and found.shape == shape and not found.is_meta for found in gc.get_objects())


@pytest.fixture
def model(device):
    return load("qwen3", device)


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_every_familys_block_matches_the_eager_backend(name, device):
    """Both run the same router, so no near-tie can part them."""
    checkpoint, family = saved(name), FAMILIES[name]
    x, ids = checkpoint.inputs()
    blocks = [
        getattr(load(name, device, implementation).model.layers[family.layer], family.attribute)
        for implementation in ("moesaic", "eager")
    ]
    assert "packed by moesaic" in repr(blocks[0].experts.down_proj)
    in_float32(blocks[1])
    outputs = [block(x.to(device), *(value.to(device) for value in ids.values())) for block in blocks]
    ours, eager = (y[0] if isinstance(y, tuple) else y for y in outputs)
    assert worst_row_error(ours, eager) < ERROR_LIMITS["bf16"]


def test_convert_equals_loading(model, device):
    converted = moesaic.transformers.convert(load("qwen3", device, "eager"))
    assert converted.config._experts_implementation == "moesaic"
    assert same_bits(logits_of(converted), logits_of(model))


def test_generate_follows_the_models_own_logits(model, device):
    tokens = model.generate(torch.tensor([[5, 9, 11]], device=device), max_new_tokens=4, min_new_tokens=4)
    logits = model(tokens).logits[0, 2:-1].float()
    logits[:, model.config.eos_token_id] = -torch.inf
    assert tokens.shape == (1, 7)
    assert (logits.gather(1, tokens[0, 3:, None])[:, 0] > logits.max(1).values - 0.02).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "llama4"])
def test_compiles_whole_before_any_eager_call(name, device):
    model = load(name, device)
    torch.compiler.reset()
    compiled = logits_of(torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert worst_row_error(compiled, logits_of(model)) < ERROR_LIMITS["bf16"]


@pytest.mark.slow
def test_compiled_generate(model, device):
    torch.compiler.reset()
    prompt, options = torch.tensor([[5, 9, 11]], device=device), {"cache_implementation": "static", "max_new_tokens": 4}
    expected = model.generate(prompt, **options, disable_compile=True)
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    assert torch.equal(model.generate(prompt, **options, compile_config=config), expected)
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("name", ["qwen3", "llama4"])
def test_no_second_copy_stays(name, device):
    model = load(name, device, "eager")
    shape = getattr(model.model.layers[1], FAMILIES[name].attribute).experts.gate_up_proj.shape
    before, count = live_tensors(shape), model.num_parameters()
    moesaic.transformers.convert(model)
    assert live_tensors(shape) == before - 1
    assert model.num_parameters() == count


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "llama4", "nemotron-h"])
def test_save_pretrained_writes_the_original_values(name, device, tmp_path):
    load(name, device).save_pretrained(tmp_path / "ours")
    load(name, device, "eager").save_pretrained(tmp_path / "eager")
    written, original = (load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "eager"))
    assert written.keys() == original.keys()
    assert all(same_bits(written[key], original[key]) for key in original)


def doubled(model):
    return model.state_dict()[DOWN] * 2


CHANGES = {
    "in place": lambda model, weight: weight.mul_(2),
    "through data": lambda model, weight: weight.data.mul_(2),
    "new data": lambda model, weight: setattr(weight, "data", doubled(model)),
    "through views": lambda model, weight: [rows.mT[:, :].mul_(2) for rows in weight],
    "by index": lambda model, weight: weight.__setitem__(torch.arange(len(weight)), doubled(model)),
    "as out": lambda model, weight: torch.mul(weight, 2, out=weight),
    "foreach": lambda model, weight: torch._foreach_mul_([weight], 2),
    "load_state_dict": lambda model, weight: model.load_state_dict({DOWN: doubled(model)}, strict=False),
    "assign": lambda model, weight: model.load_state_dict({DOWN: doubled(model)}, strict=False, assign=True),
    "new parameter": lambda model, weight: setattr(
        model.model.layers[1].mlp.experts, "down_proj", nn.Parameter(doubled(model))
    ),
    "behind the module's back": lambda model, weight: model.model.layers[1].mlp.experts._parameters.update(
        down_proj=nn.Parameter(doubled(model))
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_takes_effect(change, device):
    model = load("qwen3", device, "eager")
    taken_before = model.get_parameter(DOWN)
    block, x = moesaic.transformers.convert(model).model.layers[1].mlp, saved("qwen3").inputs()[0].to(device)
    before = block(x)
    CHANGES[change](model, taken_before)
    assert same_bits(block(x), 2 * before)


def test_a_change_that_cannot_take_effect_raises(model):
    with pytest.raises(RuntimeError, match="cannot change its shape"):
        model.get_parameter(DOWN).data = doubled(model)[1:]


def test_changes_work_in_inference_mode(model):
    expected = doubled(model)
    with torch.inference_mode():
        model.get_parameter(DOWN)[:3].mul_(2)
        model.get_parameter(DOWN)[3:].mul_(2)
    assert same_bits(model.state_dict()[DOWN], expected)


def test_a_changed_clamp_takes_effect(device):
    ours, eager = (load("gpt-oss", device, name).model.layers[1].mlp for name in ("moesaic", "eager"))
    ours.experts.limit = eager.experts.limit = 0.5
    x = saved("gpt-oss").inputs()[0].to(device)
    assert worst_row_error(ours(x)[0], in_float32(eager)(x)[0]) < ERROR_LIMITS["bf16"]


def test_copies_and_moves(model, device):
    expected = logits_of(model)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same_bits(logits_of(clone), expected)
        clone.get_parameter(DOWN).data.zero_()
        assert not same_bits(logits_of(clone), expected)
    assert same_bits(logits_of(model.cpu().to(device)), expected)
    assert model.half().model.layers[1].mlp.experts._store.experts.spec.format == "fp16"


def test_another_backend_gets_plain_weights_back(model, device):
    model.set_experts_implementation("eager")
    assert type(model.get_parameter(DOWN)) is nn.Parameter
    assert same_bits(logits_of(model), logits_of(load("qwen3", device, "eager")))


def test_backward_is_refused_even_if_only_the_experts_would_learn(model):
    model.requires_grad_(False).get_parameter(DOWN).requires_grad_()
    loss = model(torch.randint(VOCABULARY, (1, 4), device=model.device)).logits.sum()
    with pytest.raises(RuntimeError, match="inference-only"):
        loss.backward()


def test_float32_is_refused_with_the_remedy():
    model = load("qwen3", "cpu", dtype=torch.float32)
    with pytest.raises(TypeError, match="dtype=torch.bfloat16"):
        logits_of(model)
    assert logits_of(model.bfloat16()).isfinite().all()


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="no MoE block"):
        moesaic.transformers.convert(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="mlp.experts is a ModuleList"):
        moesaic.transformers.convert(nn.ModuleDict({"mlp": nn.ModuleDict({"experts": nn.ModuleList()})}))


def config_like(weights, **settings):
    experts, width, hidden = weights["up"].data.shape[0], weights["up"].data.shape[1], weights["down"].data.shape[1]
    sizes = {"num_experts": experts, "moe_intermediate_size": width, "hidden_size": hidden}
    return transformers.Qwen3MoeConfig(**sizes, experts_implementation="moesaic", **settings)


def stack_into(module, weights, field="data", suffix=""):
    gate, up, down = (getattr(weights[name], field) for name in ("gate", "up", "down"))
    if gate.dim() == 1:
        gate, up, down = gate[:, None, None], up[:, None, None], down[:, None, None]
    both = torch.cat([gate.view(torch.uint8), up.view(torch.uint8)], 1)
    for name, tensor in ((f"gate_up_proj{suffix}", both), (f"down_proj{suffix}", down)):
        setattr(module, name, nn.Parameter(tensor.view(getattr(module, name).dtype), requires_grad=False))


def silu(v):
    return v * v.sigmoid()


GATES = {
    "clamp before silu": (lambda g, u: silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5), True),
    "clamp after silu": (lambda g, u: silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5), True),
    "gelu_tanh": (lambda g, u: nn.functional.gelu(g, approximate="tanh") * u, True),
    "clamp of the gate alone": (lambda g, u: silu(g.clamp(max=0.5)) * u, False),
    "far clamp that no attribute tells": (lambda g, u: silu(g) * u.clamp(-500, 500), False),
    "up first": (lambda g, u: silu(u) * g, False),
}


@pytest.mark.parametrize("gate", GATES)
def test_an_overridden_gate_is_computed_or_refused_by_name(gate):
    activation, known = GATES[gate]

    class OwnExperts(Qwen3MoeExperts):
        limit = 0.5

        def _apply_gate(self, gate_up):
            return activation(*gate_up.chunk(2, dim=-1))

    weights, inputs = random_weights("cpu"), random_inputs("cpu")
    module = OwnExperts(config_like(weights)).bfloat16()
    stack_into(module, weights)
    if known:
        assert worst_row_error(module(*inputs), reference(weights, *inputs, activation)) < ERROR_LIMITS["bf16"]
    else:
        with pytest.raises(ValueError, match=r"OwnExperts\._apply_gate"):
            module(*inputs)
        assert type(module.down_proj) is nn.Parameter


@pytest.mark.parametrize(("name", "value"), [("output_scale", nn.Parameter(torch.ones(6))), ("has_norm", True)])
def test_a_step_that_would_be_dropped_is_refused_by_name(name, value):
    module = Qwen3MoeExperts(config_like(random_weights("cpu"))).bfloat16()
    setattr(module, name, value)
    with pytest.raises(ValueError, match=name):
        module(*random_inputs("cpu"))


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("fp8_block", {"weight_block_size": (128, 128)}),
        ("fp8_block", {"weight_block_size": (128, 128), "scale_fmt": "ue8m0"}),
        ("fp8_tensor", {"weight_block_size": None, "activation_scheme": "static"}),
        ("mxfp4", {"weight_block_size": (128, 128), "scale_fmt": "ue8m0"}),
        ("mxfp4", {"weight_block_size": (128, 128), "scale_fmt": "ue8m0", "activation_scheme": "static"}),
    ],
)
def test_the_fp8_registry_with_an_id_that_is_not_here(device, format, settings):
    weights = random_weights(device, format, power_of_two_scales=format == "fp8_block" and "scale_fmt" in settings)
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": nn.Identity()})})
    config = config_like(weights, expert_dtype="fp4" if format == "mxfp4" else "fp8")
    model.config = config
    usual = {"dequantize": False, "activation_scheme": "dynamic", "scale_fmt": "", "expert_dtype": config.expert_dtype}
    quantization = SimpleNamespace(**usual | settings)
    module = finegrained_fp8.replace_with_fp8_linear(model, quantization_config=quantization).mlp.experts
    module.to_empty(device=device)
    stack_into(module, weights)
    stack_into(module, weights, "scale", "_scale_inv")
    for name, scale in module.named_parameters():
        if name.endswith("activation_scale"):
            scale.data.copy_(torch.linspace(0.02, 0.03, len(scale)))
    original = copy.deepcopy(module.state_dict())

    x, ids, gates = random_inputs(device)
    ids = ids.long().index_fill(1, torch.tensor([1], device=device), config.num_experts)
    assert worst_row_error(module(x, ids, gates), reference(weights, x, ids, gates)) < ERROR_LIMITS["fp8"]
    assert module._store.experts.spec.format == format
    assert all(same_bits(tensor, original[name]) for name, tensor in module.state_dict().items())


def test_an_fp8_checkpoint_loads_runs_and_saves(device, monkeypatch, tmp_path):
    # Without a GPU transformers would dequantise; its own FP8 kernels are never called here.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    left_out = [".*_attn", "lm_head", "model.layers.0"]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": left_out}
    plain = saved("qwen3", hidden=256, width=128)
    checkpoint = reencoded(plain, each_matrix({ROUTED: fp8_block}), quantization_config=settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.bfloat16, experts_implementation="moesaic"
    ).to(device)
    experts, inputs = model.model.layers[1].mlp.experts, random_inputs(device)
    assert experts._store.experts.spec.format == "fp8_block"
    expected = checkpoint.model.model.layers[1].mlp.experts(
        inputs[0].cpu().float(), inputs[1].cpu().long(), inputs[2].cpu()
    )
    assert worst_row_error(experts(*inputs), expected) < ERROR_LIMITS["fp8"]

    model.save_pretrained(tmp_path)
    written = load_file(tmp_path / "model.safetensors")
    assert all(same_bits(written[key].flatten(), tensor.flatten()) for key, tensor in checkpoint.tensors().items())


def test_mxfp4_gpt_oss(device):
    """transformers keeps these weights in Triton's tensors, of which this imitates the part that it saves from."""

    def in_triton(tensor):
        layout = SimpleNamespace(unswizzle_data=lambda data: data.flip(1))
        return SimpleNamespace(storage=SimpleNamespace(layout=layout, data=tensor.mT.flip(1)))

    model = load("gpt-oss", device, "eager")
    block = model.model.layers[1].mlp
    plain, packed = block.experts, mxfp4.Mxfp4GptOssExperts(model.config).to(device)
    blocks = {}
    for name in ("gate_up_proj", "down_proj"):
        weights = moesaic.quantize(getattr(plain, name).mT, "mxfp4")
        blocks[name] = weights.data.unflatten(2, (-1, 16))
        getattr(plain, name).data.copy_(mxfp4.convert_moe_packed_tensors(blocks[name], weights.scale))
        getattr(packed, f"{name}_bias").copy_(getattr(plain, f"{name}_bias").data)
        delattr(packed, name)
        setattr(packed, name, in_triton(weights.data))
        setattr(packed, f"{name}_precision_config", SimpleNamespace(weight_scale=in_triton(weights.scale)))
    x = normal(1, 9, model.config.hidden_size, seed=0, device=device)
    expected = in_float32(block)(x)[0]
    block.experts, block.forward = packed, lambda x: pytest.fail("the forward for Triton's kernels ran")

    moesaic.transformers.convert(model)
    assert worst_row_error(block(x)[0], expected) < ERROR_LIMITS["bf16"]
    assert same_bits(model.state_dict()[f"{DOWN}_blocks"], blocks["down_proj"])
