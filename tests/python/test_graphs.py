"""Streams and CUDA graphs, for calls that bring no workspace."""

import pytest
import torch
from layers import EXPERTS, random_inputs, random_weights, same_bits
from torch.profiler import ProfilerActivity, profile

import moesaic

pytestmark = pytest.mark.gpu


@pytest.fixture
def experts():
    return moesaic.Experts(**random_weights("cuda"), total_experts=EXPERTS)


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def test_W1_a_default_call_launches_nothing_but_our_kernels(experts):
    x, ids, gates = random_inputs("cuda")
    ids, gates = ids.long(), gates.bfloat16()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        experts(x, ids, gates)
        torch.cuda.synchronize()
    kernels = [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert kernels
    assert all("moesaic" in name for name in kernels), kernels


def test_W3_a_graph_survives_larger_calls_and_an_emptied_cache(experts):
    inputs = random_inputs("cuda")
    graph, y = capture(lambda: experts(*inputs))
    experts(*random_inputs("cuda", 3000))
    torch.cuda.empty_cache()
    for old, new in zip(inputs, random_inputs("cuda", seed=1), strict=True):
        old.copy_(new)
    graph.replay()
    assert same_bits(y, experts(*inputs))


def test_C3_reload_and_status_work_under_a_graph(experts):
    inputs = random_inputs("cuda")
    graph, y = capture(lambda: experts(*inputs))
    for seed in (1, 0):
        weights = random_weights("cuda", seed=seed)
        experts.reload(**weights)
        graph.replay()
        assert same_bits(y, moesaic.Experts(**weights)(*inputs))
    assert not experts.status()
    inputs[1][0, 0] = 99
    graph.replay()
    torch.cuda.synchronize()
    assert experts.status().bad_ids


def test_W4_graphs_from_one_stream_and_eager_calls_may_overlap(experts):
    batches = [random_inputs("cuda", tokens, seed=tokens) for tokens in (3, 40, 300, 17)]
    expected = [experts(*batch) for batch in batches]
    graphs = [capture(lambda batch=batch: [experts(*batch) for _ in range(8)]) for batch in batches[:2]]
    streams, eager = [torch.cuda.Stream() for _ in batches], [[], []]
    torch.cuda.synchronize()
    for _ in range(20):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if index < 2:
                    graphs[index][0].replay()
                else:
                    eager[index - 2].append(experts(*batches[index]))
    torch.cuda.synchronize()
    for outputs, wanted in zip([outputs for _, outputs in graphs] + eager, expected, strict=True):
        assert all(same_bits(y, wanted) for y in outputs)


def test_counters_grow_inside_a_capture_and_are_sound_after_their_graphs_are_gone(experts):
    inputs = random_inputs("cuda")
    expected = experts(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            pool = torch.cuda.graph_pool_handle()
            graphs = [torch.cuda.CUDAGraph() for _ in range(300)]  # more than the first allocation serves
            for graph in graphs:
                graph.capture_begin(pool)
                y = experts(*inputs)
                graph.capture_end()
            graphs[-1].replay()
            assert same_bits(y, expected)
            graphs.clear()
