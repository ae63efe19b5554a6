"""Histories of different lengths as one batch that is padded on the left. Each row must be what it is alone."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hf_quant_cache import ops
from hf_quant_cache.ops.tokens import live_slots, read_tokens

from ..conftest import Backend
from .cases import Case, assert_rows_close, exact_attention, examples_for
from .test_attend import attend, causal_mask, make_query
from .test_transfer import memory_of

cases = st.builds(
    Case,
    code=st.sampled_from(["int8", "int4", "fp8"]),
    scales=st.sampled_from(["dynamic", "dynamic", "static"]),
    heads=st.just(1),
    tokens=st.sampled_from([90, 150]),
    key_width=st.just(32),
    value_width=st.just(32),
    window=st.sampled_from([None, 40]),
    page_tokens=st.sampled_from([64, 16, 256]),
    seed=st.integers(0, 1000),
    padding=st.sampled_from([0, 3]),
)
# How many of the tokens each sequence has: none, only some of the last step's, and so on up to all.
HELD = st.lists(st.sampled_from([67, 2, 23, 64, 0, 1, 85, -(2**30), 150]), min_size=2, max_size=2)


def shifted(backend, case, held):
    """An empty store and its context. The states are NaN where a sequence has no slot."""
    states, shifts = case.states(), (case.tokens - torch.tensor(held)).clamp(min=0).int()
    store, context, _ = case.empty(backend, states)
    is_held = (torch.arange(case.tokens) >= shifts[:, None])[:, None, :, None]
    states = [side.where(is_held, torch.nan).to(backend.device) for side in states]
    return store, context._replace(shifts=shifts.to(backend.device)), states


def alone(context, row, length):
    """One sequence's context, with no shift."""
    exact = context.exact and context.exact._replace(marks=context.exact.marks[row, None])
    return ops.Context(context.block_table[row, None], length, context.window, 0, length, exact)


def test_a_row_has_the_codes_and_reads_of_its_sequence_alone(backend):
    @settings(max_examples=examples_for(backend) // 3)
    @given(cases, HELD, st.sampled_from([1, 5, 30]), st.booleans())
    def run(case, held, steps, is_on_device):
        (store, context, states), (apart, apart_context, _) = (shifted(backend, case, held) for _ in range(2))
        shifts = context.shifts.tolist()
        for start, stop in ((0, case.tokens - steps), (case.tokens - steps, case.tokens)):
            context = context._replace(length=torch.tensor(stop, device=backend.device) if is_on_device else stop)
            ops.write(store, context, *(side[:, :, start:stop] for side in states))
            for row, shift in enumerate(shifts):
                own = (side[row, None, :, max(start, shift) : stop] for side in states)
                ops.write(apart, alone(apart_context, row, max(stop - shift, 0)), *own)
        assert all(map(torch.equal, memory_of(store, context), memory_of(apart, apart_context)))

        slots, read = live_slots(store, context), ops.read(store, context)
        for row, shift in enumerate(shifts):
            count = min(max(case.tokens - shift, 0), context.columns)
            its, gap = alone(apart_context, row, max(case.tokens - shift, 0)), context.columns - count
            its = its._replace(origin=its.length - count, columns=count)
            assert slots.live[row].tolist() == [False] * gap + [True] * count
            for side, ours, expected in zip(store.layout.sides, read, ops.read(apart, its), strict=True):
                assert torch.equal(ours[row, :, gap:], expected[0]) and not ours[row, :, :gap].any()
                codes, expected = (
                    read_tokens(store, side, slots)[0],
                    read_tokens(apart, side, live_slots(apart, its))[0],
                )
                assert torch.equal(codes[row, :, gap:].float(), expected[0].float())

    run()


@pytest.mark.parametrize(("kind", "steps"), [("new", 1), ("new", 5), ("own", 30), ("stored", 3)])
def test_attention_counts_in_common_positions(backend, kind, steps):
    @settings(max_examples=1 if backend.name == "triton" else 15)
    @example(Case("int4", heads=1, tokens=90, key_width=32, value_width=32, padding=0), [67, 2], 25, True)
    @example(Case("fp8", heads=1, tokens=90, key_width=32, value_width=32, window=40), [23, 0], 0, False)
    @given(cases, HELD, st.sampled_from([0, 25, 10**6]), st.booleans())
    def run(case, held, causal_window, has_mask):
        store, context, states = shifted(backend, case, held)
        before, query = case.tokens - steps * (kind != "stored"), make_query(case, 2, steps)
        ops.write(store, context._replace(length=before), *(side[:, :, :before] for side in states))
        last = tuple(side[:, :, before:] for side in states)
        if kind == "own":
            context = context._replace(length=before)
        mask = torch.rand(case.batch, 1, steps, context.columns) < 0.7 if has_mask else None
        given = {} if kind == "stored" else {kind: last}
        output = attend(backend, store, context, query, mask=mask, causal_window=causal_window, **given)

        history = [side.cpu().double() for side in ops.read(store, context)]
        for side, tokens in zip(history, given.get("own", ()), strict=False):
            side[:, :, -steps:] = tokens.nan_to_num()
        seen = (torch.arange(context.origin, case.tokens) >= context.shifts.cpu()[:, None])[:, None, None]
        if causal_window:
            seen = seen & causal_mask(steps, context.columns, causal_window)
        assert_rows_close(output, exact_attention(query, *history, seen & mask if has_mask else seen), backend)
        if kind == "new":
            apart, apart_context, _ = shifted(backend, case, held)
            ops.write(apart, apart_context._replace(length=before), *(side[:, :, :before] for side in states))
            ops.write(apart, apart_context, *last)
            assert all(map(torch.equal, memory_of(store, context), memory_of(apart, apart_context)))

    run()


def test_a_compiled_step_takes_the_shifts():
    def step(store, context, states, query):
        output = ops.attend(store, context, query, ops.Scoring(0.1), new=states)
        return output, *ops.read(store, context)

    case = Case(tokens=16, padding=0)
    query = make_query(replace(case, seed=1))
    eager, compiled = (
        run(*shifted(Backend("cpu"), case, [16, 7]), query)
        for run in (step, torch.compile(step, backend="aot_eager", fullgraph=True))
    )
    assert all(map(torch.equal, eager, compiled)) and not compiled[1][1, :, :9].any()


@pytest.mark.parametrize("shifts", [torch.zeros(2), torch.zeros(3).int(), torch.zeros(4).int()[::2]])
def test_bad_shifts_are_refused(shifts):
    store, context, _ = Case().filled(Backend("cpu"))
    with pytest.raises(ValueError, match="shifts must be contiguous int32"):
        ops.read(store, context._replace(shifts=shifts))
