"""The operators under opcheck, torch.compile and torch.export."""

import io

import pytest
import torch
from layers import HIDDEN, INPUT_FORMATS, normal, random_block, random_inputs, random_weights, same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import moesaic

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moesaic":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def quantized(x, format="fp8_block"):
    return moesaic.quantize_activations(x, format)


CALLS = {
    "router": lambda b, w, x, ids, gates: b.router(x[:, :6].float()),
    "experts": lambda b, w, x, ids, gates: b.experts(x, ids, gates),
    "packed ids": lambda b, w, x, ids, gates: b.experts(x, moesaic.PackedIds(ids << 16 | 0x3F00)),
    "out": lambda b, w, x, ids, gates: b.experts(x, ids, gates, out=torch.zeros_like(x)),
    "workspace": lambda b, w, x, ids, gates: b.experts(x, ids, gates, workspace=w),
    "unreduced": lambda b, w, x, ids, gates: moesaic.finalize(*b.experts.unreduced(x, ids, gates)),
    "unreduced workspace": lambda b, w, x, ids, gates: moesaic.finalize(
        *b.experts.unreduced(x, ids, gates, workspace=w), out=torch.zeros_like(x)
    ),
    "fp4 input": lambda b, w, x, ids, gates: b.experts(quantized(x, "nvfp4"), ids, gates, out_dtype=torch.bfloat16),
    "block": lambda b, w, x, ids, gates: b(x[None]),
    "block in place": lambda b, w, x, ids, gates: b(y := x.clone(), out=y, workspace=w),
    "block quantized": lambda b, w, x, ids, gates: b(quantized(x), unquantized=x),
}


@pytest.fixture
def block(device):
    return random_block(device)


@pytest.fixture
def workspace(block, device):
    return moesaic.Workspace(block.workspace_bytes(64) + block.experts.workspace_bytes(64), device)


def all_results(block, workspace, *inputs):
    results = [call(block, workspace, *inputs) for call in CALLS.values()]
    return [*results[0], *results[1:]]


@pytest.mark.parametrize("case", CALLS)
def test_O1_opcheck(block, workspace, device, case):
    with Recorder() as recorder:
        CALLS[case](block, workspace, *random_inputs(device))
    assert recorder.calls
    for operator, arguments in recorder.calls:
        torch.library.opcheck(operator, arguments)


def test_O1_opcheck_of_the_public_operators_with_gradients_on(block, device):
    x, ids, gates = random_inputs(device)
    arguments = (x.requires_grad_(), ids, gates, block.experts.storage, block.experts._description)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.moesaic.experts, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("tokens", [0, 1, 16384, 16385])
def test_O1_fake_shapes_at_the_edges(device, tokens):
    weights = moesaic.Weights(torch.zeros(3, 32, 32, dtype=torch.bfloat16, device=device))
    x = torch.zeros(tokens, 32, dtype=torch.bfloat16, device=device)
    experts, ids = moesaic.Experts(weights, weights, weights), x[:, :3].int()

    def results():
        parts = [vars(quantized(x, format)).values() for format in INPUT_FORMATS]
        tensors = [t for part in parts for t in part if isinstance(t, torch.Tensor)]
        tensors += [experts(x, ids), *experts.unreduced(x, ids)]
        return [(t.shape, t.stride(), t.dtype) for t in tensors]

    real = results()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert results() == real


def test_one_graph_serves_every_token_count_and_every_layer(workspace, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(all_results, fullgraph=True, dynamic=True, backend=counter)
    for seed, tokens in enumerate([5, 33, 64]):
        block, inputs = random_block(device, seed), random_inputs(device, tokens)
        pairs = zip(compiled(block, workspace, *inputs), all_results(block, workspace, *inputs), strict=True)
        assert all(same_bits(found, expected) for found, expected in pairs)
    assert counter.frame_count == 1


def test_inductor_with_reduce_overhead(block, workspace, device):
    compiled = torch.compile(all_results, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for seed in range(4):
            inputs = random_inputs(device, seed=seed)
            pairs = zip(compiled(block, workspace, *inputs), all_results(block, workspace, *inputs), strict=True)
            assert all(same_bits(found, expected) for found, expected in pairs)
            block.experts.reload(**random_weights(device, seed=seed + 1))
    assert not counters["inductor"]["cudagraph_skips"] or device == "cpu"


def test_a_compiled_gradient_is_refused_only_when_it_is_asked_for(block, device):
    x = normal(4, HIDDEN, seed=1, device=device).requires_grad_()
    y = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    assert same_bits(y, block(x))
    with pytest.raises(RuntimeError, match="inference-only"):
        y.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(block, device, strict):
    example = normal(4, HIDDEN, seed=1, device=device)
    program = torch.export.export(block, (example,), dynamic_shapes=[{0: torch.export.Dim("tokens")}], strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), normal(21, HIDDEN, seed=2, device=device)
    assert same_bits(loaded(x), block(x))
    with pytest.raises(RuntimeError, match="inference-only"):
        loaded(x.requires_grad_()).sum().backward()


def test_storage_from_another_build_is_refused(block, device):
    spec = block.experts._description.replace(moesaic.__version__, "0.0.1")
    with pytest.raises((ValueError, RuntimeError), match=r"packed by moesaic 0\.0\.1"):
        torch.ops.moesaic.experts(*random_inputs(device), block.experts.storage, spec)
