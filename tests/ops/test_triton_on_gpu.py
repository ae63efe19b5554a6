"""What the interpreter cannot show: inline assembly, the launch cache, and races between programs."""

import pytest
import torch

from hf_quant_cache import ops

from ..conftest import Backend
from .cases import CODES, Case
from .test_attend import check, make_query

pytestmark = pytest.mark.gpu
GPU = Backend("triton")


@pytest.fixture(params=[None, 80, 89], ids=["any target", "sm_80", "sm_89"])
def conversion_of_another_gpu(request, monkeypatch):
    from hf_quant_cache.ops.triton import launch

    if request.param and (torch.version.hip or divmod(request.param, 10) > torch.cuda.get_device_capability()):
        pytest.skip("this GPU lacks those instructions")
    method = launch.conversion_for(request.param)
    monkeypatch.setattr(launch, "conversion_for", lambda capability: method)
    launch.describe.cache_clear()
    yield
    launch.describe.cache_clear()


@pytest.mark.parametrize("code", CODES)
def test_each_conversion_reads_every_code(conversion_of_another_gpu, code):
    case = Case(code, "static", batch=1, tokens=700)
    store, span, exact = case.filled(GPU)
    check(GPU, store, span, exact, make_query(case))
    every_byte = torch.arange(256, dtype=torch.uint8)
    finite = every_byte.where(every_byte.view(store.keys.code_type.dtype).float().isfinite(), 0)
    for plane in store[:2]:
        plane.codes.view(-1, 256).copy_(finite)
    on_cpu = store.map_tensors(torch.Tensor.cpu)._replace(backend="reference")
    for ours, expected in zip(ops.dequantize(store, span), ops.dequantize(on_cpu, span), strict=True):
        assert torch.equal(ours.cpu(), expected)


def test_a_cached_kernel_assumes_nothing_of_its_first_arguments():
    """Aligned inputs and round sizes come first; what follows must not run on code that relies on them."""

    def shifted(tensor):
        wider = torch.zeros(*tensor.shape[:-1], tensor.shape[-1] + 3, dtype=tensor.dtype, device="cuda")
        return wider[..., 1:-2].copy_(tensor)

    for tokens, move in [(256, torch.Tensor.cuda), (1, torch.Tensor.cuda), (259, shifted), (256, shifted)]:
        case = Case(dtype=torch.bfloat16, tokens=tokens)
        store, span, exact = case.filled(GPU)
        before = [tensor.clone() for tensor in store.paged_tensors()]
        ops.append(store, span, *map(move, case.states()))
        assert all(map(torch.equal, before, store.paged_tensors()))
        query, mask, sinks = make_query(case), torch.rand(2, 1, 1, tokens) < 0.8, torch.randn(6)
        expected = check(GPU, store, span, exact, query, mask, sinks=sinks)
        assert torch.equal(ops.attend(store, span, move(query), move(mask), sinks=move(sinks)), expected)


def test_the_merge_of_splits_has_no_race():
    case = Case(batch=2, heads=3, tokens=9000)
    store, span, exact = case.filled(GPU)
    queries = [make_query(case) for _ in range(2)]  # In turns, so that a stale partial result would differ.
    expected = [check(GPU, store, span, exact, query) for query in queries]
    queries = [query.cuda() for query in queries]
    outputs = [ops.attend(store, span, queries[turn % 2]) for turn in range(4000)]
    assert all(torch.equal(output, expected[turn % 2]) for turn, output in enumerate(outputs))
