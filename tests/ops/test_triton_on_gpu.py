"""What neither the interpreter nor the emulator can show: real races, streams and CUDA graphs."""

import pytest
import torch

from hf_quant_cache import ops
from hf_quant_cache.bench.host_time import LAYERS, time_host
from hf_quant_cache.formats import STORED_TYPES
from hf_quant_cache.ops import first_use, plan
from hf_quant_cache.ops.self_check import Trial, sample_layout

from ..conftest import Backend
from .cases import Case, assert_rows_close, exact_attention
from .test_attend import attend, check, make_query

pytestmark = pytest.mark.gpu
GPU = Backend("triton")


@pytest.fixture(autouse=True)
def with_no_fallback(monkeypatch):
    monkeypatch.setenv(first_use.BACKEND_VARIABLE, "triton")


@pytest.mark.parametrize("code", ["int8", "int4", "fp8", "int3", "int2"])
@pytest.mark.parametrize("operation", ["decode", "prefill", "write", "read"])
def test_each_kernel_agrees_with_the_reference_on_llamas_heads(code, operation):
    layout = sample_layout(STORED_TYPES[code], True, 8, 128)
    getattr(Trial("triton", torch.device("cuda", 0), layout), operation)()  # Raises if it does not.


@pytest.mark.parametrize("code", ["int8", "int4", "fp8"])
def test_a_layers_decode_step_is_one_launch(code):
    _, growing, fixed = time_host([code], torch.device("cuda", 0), rounds=1)
    # A whole step also copies its exact rows, if it has any, and a fixed one sets two lengths.
    assert growing["launches"] == fixed["launches"] - 2 / LAYERS == 1 + (code != "fp8") / LAYERS


def test_the_merge_of_splits_has_no_race_within_a_stream_or_between_two():
    case = Case(batch=2, heads=3, tokens=9000, padding=0)
    store, context, exact = case.filled(GPU)
    queries = [make_query(case) for _ in range(3)]  # In turns, so that a stale partial result would differ.
    expected = [check(GPU, store, context, exact, query) for query in queries]
    queries, streams, outputs = [query.cuda() for query in queries], [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for turn in range(4000):
        with torch.cuda.stream(streams[turn % 2]):
            outputs.append(attend(GPU, store, context, queries[turn % 3]))
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected[turn % 3]) for turn, output in enumerate(outputs))


@pytest.mark.filterwarnings("ignore:hf_quant_cache's kernel")
@pytest.mark.parametrize("kernels_fail", [False, True])
@pytest.mark.parametrize(("code", "scales"), [("int4", "dynamic"), ("fp8", "static")])
def test_a_graph_of_one_step_writes_and_attends_across_pages(monkeypatch, code, scales, kernels_fail):
    if kernels_fail:
        monkeypatch.delenv(first_use.BACKEND_VARIABLE)
        monkeypatch.setattr(first_use, "_verdicts", {})
        monkeypatch.setattr(first_use, "_failed", set())
        monkeypatch.setattr(first_use, "error_of", lambda check: RuntimeError("planted"))
        plan._lasting.cache_clear()
    case = Case(code, scales, tokens=1200, padding=0)
    states = [side.cuda() for side in case.states()]
    store, context, _ = case.empty(GPU, states)
    context = context._replace(length=torch.tensor(1100, device="cuda"))
    ops.write(store, context, *(side[:, :, :1100] for side in states))
    query, new = make_query(case).cuda(), [side[:, :, 1099:1100].clone() for side in states]
    attend(GPU, store, context, query, new=new)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attend(GPU, store, context, query, new=new)
    for length in range(1101, 1201):
        context.length.fill_(length)
        for target, side in zip(new, states, strict=True):
            target.copy_(side[:, :, length - 1 : length])
        graph.replay()
        history = [side[:, :, :length].cpu().double() for side in ops.read(store, context)]
        assert_rows_close(output, exact_attention(query, *history), GPU)
    for read, side in zip(ops.read(store, context), states, strict=True):
        assert ((read - side).norm(dim=-1) < 0.2 * side.norm(dim=-1)).float().mean() > 0.99
