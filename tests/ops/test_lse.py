"""The log-sum-exp, by which the results over parts of a context merge into the whole."""

from dataclasses import replace

import pytest
import torch

from hf_quant_cache import ops

from ..conftest import Backend
from .cases import Case, assert_rows_close, exact_attention, exact_scores, has_coarse_weights
from .test_attend import attend, causal_mask, make_query
from .test_page_pool import GROUP, Batch

CASES = {
    "centres": Case("int4", padding=3),
    "balance": Case("int8", "balanced", torch.bfloat16, padding=0),
    "static": Case("int8", "asymmetric"),
    "fp8": Case("fp8"),
    "splits": Case("int3", padding=0, tokens=2100),
}


def merged(*parts):
    """As `docs/ops.md` has it."""
    outputs, lses = (torch.stack(each).cpu() for each in zip(*parts, strict=True))
    return (lses.softmax(0).nan_to_num()[..., None] * outputs).sum(0).to(outputs.dtype), lses.logsumexp(0)


def assert_lse_close(actual, scores, backend, coarse_weights=False, coarse_tolerance=4e-3):
    tolerance = coarse_tolerance if coarse_weights else {"reference": 1e-5, "cpu": 5e-4, "triton": 3e-3}[backend.name]
    torch.testing.assert_close(actual.cpu(), scores.logsumexp(-1).transpose(1, 2).float(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("steps", "softcap"), [(1, None), (3, 4.0), (20, None)])
def test_two_halves_merge_into_the_whole(backend, name, steps, softcap):
    case = replace(CASES[name], batch=1, heads=2 - (name == "splits"))
    if backend.is_interpreted:
        case = replace(case, tokens=min(case.tokens, 600))
    store, context, history = case.filled(backend, tests_writing=False)
    query, sinks, cut = make_query(case, 2, steps) / 2, 3 + torch.randn(2 * case.heads), case.tokens // 2 + 7
    own = replace(case, tokens=steps, seed=1).states() if steps > 16 else None
    if own:
        history = [torch.cat([old, new.double()], 2) for old, new in zip(history, own, strict=True)]
    columns = history[0].shape[2]
    options = {"softcap": softcap, "causal_window": 10**6, "return_lse": True, "splits": name == "splits"}
    early = attend(backend, store, context._replace(columns=cut), query, own=own, sinks=sinks, **options)
    late = attend(backend, store, context._replace(origin=cut, columns=columns - cut), query, own=own, **options)

    output, lse = merged(early, late)
    whole = {"mask": causal_mask(steps, columns, 10**6), "softcap": softcap, "sinks": sinks}
    scores, is_coarse = exact_scores(query, history[0], **whole), has_coarse_weights(store, context)
    assert_rows_close(output, exact_attention(query, *history, **whole), backend, is_coarse)
    assert_lse_close(lse, scores, backend, is_coarse)
    assert_lse_close(late[1], scores[..., cut:-1], backend, is_coarse)


@pytest.mark.parametrize("sinks", [None, torch.tensor([-200.0, 0.0, 300.0])])
def test_a_row_that_sees_nothing_has_only_its_sink(backend, sinks):
    case = Case(tokens=40, heads=1, padding=0)
    store, context, (keys, _) = case.filled(backend, tests_writing=False)
    query, mask = make_query(case), torch.tensor([False, True]).view(2, 1, 1, 1).expand(2, 1, 1, 40)
    output, lse = attend(backend, store, context, query, mask=mask, sinks=sinks, return_lse=True)
    assert lse[0].isneginf().all() == (sinks is None)
    assert_lse_close(lse, exact_scores(query, keys, mask, sinks=sinks), backend)
    assert torch.equal(output, attend(backend, store, context, query, mask=mask, sinks=sinks))


def test_a_pool_merges_a_shared_prefix_with_the_rest(backend):
    batch = Batch(backend, [50, 20], scales="static")
    query, table, lengths = batch.query.to(backend.device), batch.table, batch.lengths
    qk_scale = 2 * torch.tensor(batch.schemes[0].scales, device=backend.device).repeat_interleave(GROUP)
    output, lse = merged(
        batch.pool.attend(query, table[:, :2], lengths.clamp(max=32), qk_scale=qk_scale, return_lse=True),
        batch.pool.attend(query, table[:, 2:], lengths - 32, qk_scale=qk_scale, return_lse=True),
    )
    batch.query = 2 * batch.query
    assert_rows_close(output[:, None], batch.expected(), backend)
    scores = exact_scores(batch.query[:, :, None], batch.exact[0], batch.seen[:, None, None])
    assert_lse_close(lse[:, None], scores, backend)


def test_a_compiled_step_returns_it_too():
    case = Case(padding=0)
    arguments = *case.filled(Backend("cpu"))[:2], make_query(case), ops.Scoring(0.1)
    compiled = torch.compile(ops.attend, backend="aot_eager", fullgraph=True)(*arguments, return_lse=True)
    assert len(compiled) == 2 and all(map(torch.equal, compiled, ops.attend(*arguments, return_lse=True)))
