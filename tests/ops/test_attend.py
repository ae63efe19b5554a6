from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_quant_cache import formats, ops

from .cases import (
    CODES,
    NARROW_CODES,
    Case,
    assert_rows_close,
    cases,
    exact_attention,
    examples_for,
    expected_states,
    has_coarse_weights,
)


def make_query(case, group=3, steps=1):
    """Scaled against the keys, so that every head's softmax is neither flat nor a single token."""
    spread = 4.0 ** torch.arange(case.heads).repeat_interleave(group).view(-1, 1, 1)
    query = torch.randn(case.batch, steps, case.heads * group, case.key_width).transpose(1, 2)
    return (1.5 * query / spread).to(case.dtype)


def attend(
    backend,
    store,
    context,
    query,
    new=None,
    own=None,
    scale=None,
    softcap=None,
    return_lse=False,
    splits=False,
    **options,
):
    """With `splits` the C kernels take two threads: with one they do not split a context."""
    options = {name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in options.items()}
    scoring = ops.Scoring(scale or query.shape[3] ** -0.5, softcap or 0.0, **options)
    new, own = (pair and tuple(side.to(backend.device) for side in pair) for pair in (new, own))
    with patch.object(torch, "get_num_threads", lambda: 2) if splits else nullcontext():
        return ops.attend(store, context, query.to(backend.device), scoring, new, own, return_lse=return_lse)


def check(backend, store, context, exact, query, mask=None, splits=False, **options):
    output = attend(backend, store, context, query, mask=mask, splits=splits, **options)
    assert output.dtype == query.dtype
    assert_rows_close(
        output, exact_attention(query, *exact, mask, **options), backend, has_coarse_weights(store, context)
    )
    return output


def causal_mask(steps, columns, window):
    ages = torch.arange(columns - steps, columns)[:, None] - torch.arange(columns)
    return ((ages >= 0) & (ages < window))[None, None]


def test_matches_float64_attention_on_odd_shapes(backend):
    @settings(max_examples=examples_for(backend))
    @given(
        cases,
        st.sampled_from([1, 2, 3, 4, 7]),
        st.sampled_from([1, 1, 2, 5, 16, 37]),
        st.sampled_from([None, "padding", "steps", "bias"]),
        st.sampled_from([None, 3.0, 50.0]),
        st.booleans(),
    )
    def run(case, group, steps, mask_kind, softcap, has_sinks):
        store, context, exact = case.filled(backend)
        heads = case.heads * group
        mask = {
            None: None,
            "padding": torch.rand(case.batch, 1, 1, context.columns) < 0.7,
            "steps": torch.rand(case.batch, 1, steps, context.columns) < 0.7,
            "bias": torch.randn(1, heads, steps, context.columns).to(case.dtype),
        }[mask_kind]
        sinks = torch.randn(heads).to(case.dtype) if has_sinks else None
        check(backend, store, context, exact, make_query(case, group, steps), mask, softcap=softcap, sinks=sinks)

    run()


def test_a_long_step_sees_the_codes_before_it_and_its_own_tokens_as_they_are(backend):
    @settings(max_examples=examples_for(backend) // 2)
    @given(
        cases,
        st.sampled_from([1, 3, 4]),
        st.sampled_from([2, 17, 70, 150]),
        st.sampled_from([0, 40, 10**6]),
        st.booleans(),
    )
    def run(case, group, steps, causal_window, has_extras):
        store, context, stored = case.filled(backend, tests_writing=False)
        context = context._replace(columns=context.columns + steps + 5)  # A fixed cache has columns to spare.
        own = replace(case, tokens=steps, seed=case.seed + 1).states()
        query, used = make_query(case, group, steps), context.columns - 5
        seen, options = causal_mask(steps, used, causal_window or 10**6), {}
        if has_extras:
            options = {"softcap": 5.0, "sinks": torch.randn(case.heads * group)}
        mask = None
        if has_extras or not causal_window:
            seen = seen & (torch.rand(case.batch, 1, steps, used) < 0.8)
            mask = torch.nn.functional.pad(seen, (0, 5), value=True)
        output = attend(backend, store, context, query, own=own, mask=mask, causal_window=causal_window, **options)
        history = (torch.cat([old, new.double()], 2) for old, new in zip(stored, own, strict=True))
        assert_rows_close(output, exact_attention(query, *history, seen, **options), backend)

    run()


@pytest.mark.parametrize(("steps", "window"), [(3, 10**6), (16, 30), (70, 50)])
def test_causal_rows_need_no_mask(backend, steps, window):
    case = Case(padding=0).lean(backend)
    store, context, exact = case.filled(backend, tests_writing=False)
    query = make_query(case, steps=steps)
    output = attend(backend, store, context, query, causal_window=window)
    assert_rows_close(output, exact_attention(query, *exact, causal_mask(steps, case.tokens, window)), backend)


@pytest.mark.parametrize(("code", "scales"), [("int4", "dynamic"), ("int8", "balanced"), ("fp8", "static")])
@pytest.mark.parametrize(("tokens", "steps"), [(1, 1), (129, 1), (148, 1), (149, 1), (135, 16), (163, 16), (701, 3)])
def test_new_tokens_are_written_first(backend, code, scales, tokens, steps):
    """At 148 the last page's centre moves once more, under a token that is just leaving the exact ones at 163."""
    case = Case(code, scales, tokens=tokens, padding=2)
    case = case if tokens in (1, 129) else case.lean(backend)
    states = case.states()
    (store, context, schemes), (apart, apart_context, _) = case.empty(backend, states), case.empty(backend, states)
    old, new = (
        [side[:, :, part].to(backend.device) for side in states] for part in (slice(-steps), slice(-steps, None))
    )
    for each, its_context in ((store, context), (apart, apart_context)):
        ops.write(each, its_context._replace(length=tokens - steps), *old)
    ops.write(apart, apart_context, *new)
    query = make_query(case, steps=steps)
    output = attend(backend, store, context, query, new=new)
    read = ops.read(store, context)
    assert_rows_close(output, exact_attention(query, *(side.cpu().double() for side in read)), backend)
    for ours, theirs, expected in zip(
        read, ops.read(apart, apart_context), expected_states(store, context, states, schemes), strict=True
    ):
        # A token that was quantized anew from its 16 bits may have tipped a code.
        for other in (theirs.cpu(), expected):
            assert ((ours.cpu() - other).norm(dim=-1) < 1e-3 * other.norm(dim=-1)).float().mean() > 0.97


@pytest.mark.parametrize("code", [*CODES, *NARROW_CODES])
@pytest.mark.parametrize("scales", ["dynamic", "static"])
def test_long_context_in_several_splits(backend, code, scales):
    if code in NARROW_CODES and scales == "static":
        pytest.skip("no such format")
    # With more tokens a GPU has more splits, and the C kernels have longer sums of rounded weights.
    is_long = backend.name == "triton" or (backend.name == "cpu" and scales == "dynamic" and "int" in code)
    tokens = 1100 if backend.is_interpreted else 20_011 if is_long else 4111
    case = Case(code, scales, padding=3, batch=1, tokens=tokens).lean(backend)
    store, context, exact = case.filled(backend, tests_writing=False)
    mask = torch.arange(case.tokens).view(1, 1, 1, -1) > case.tokens * 0.6  # Whole splits see nothing.
    for chosen in (None, mask):
        check(backend, store, context, exact, make_query(case), chosen, splits=True, scale=0.1)


@pytest.mark.parametrize("code", ["int8", "int4", *NARROW_CODES])
@pytest.mark.parametrize("width", [32, 128, 512])
@pytest.mark.parametrize("native", ["cpu", "avx2", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
def test_sums_of_the_highest_codes_do_not_overflow(native, code, width):
    """Once rotated, a token is one spike below channels at the top of its range, and a query has one sign."""
    case = Case(code, padding=0, batch=1, heads=1, tokens=1100, key_width=width, value_width=width)
    torch.manual_seed(0)
    spikes = -torch.eye(width)[torch.randint(width, (2, 1, 1, case.tokens))]
    states = tuple(formats.unrotate(spikes, min(width, 64)))
    query = formats.unrotate(torch.tensor([1.0, -1.0, 0.0]).view(1, 3, 1, 1).expand(1, 3, 1, width), min(width, 64))
    store, context, exact = case.filled(native, states)
    output = attend(native, store, context, query, scale=0.01)
    assert_rows_close(output, exact_attention(query, *exact, scale=0.01), native, has_coarse_weights(store, context))


@pytest.mark.parametrize("width", [64, 80, 96, 128, 256, 512])
def test_head_sizes(backend, width):
    case = Case(dtype=torch.bfloat16, batch=1, key_width=width, value_width=width, padding=0).lean(backend)
    check(backend, *case.filled(backend), make_query(case, group=4))


@pytest.mark.parametrize(
    ("code", "value_code"),
    [("int8", "int4"), ("int4", "int8"), ("int5", "int3"), ("int3", "int2"), ("int2", "int5"), ("int3", "int1")],
)
def test_keys_and_values_of_different_widths(backend, code, value_code):
    case = Case(code, value_code=value_code, batch=1, key_width=80, value_width=33, padding=5).lean(backend)
    check(backend, *case.filled(backend), make_query(case))


def test_a_row_that_sees_nothing_is_zero(backend):
    case = Case().lean(backend, batch=2)
    mask = torch.ones(2, 1, 1, case.tokens, dtype=torch.bool)
    mask[0] = False
    output = check(backend, *case.filled(backend, tests_writing=False), make_query(case), mask)
    assert not output[0].any()
    assert output[1].all()


def test_eager_style_mask_of_the_lowest_float(backend):
    case = Case().lean(backend, batch=2)
    mask = torch.zeros(2, 1, 1, case.tokens)
    mask[0, ..., :140] = torch.finfo(torch.float32).min
    check(backend, *case.filled(backend, tests_writing=False), make_query(case), mask)


@pytest.mark.parametrize("code", ["int8", "fp8", "int4"])
@pytest.mark.parametrize(("key_size", "value_size"), [(1e-7, 1e-6), (1e6, 1e7)])
def test_magnitudes_beyond_float16(backend, code, key_size, value_size):
    case = Case(code, padding=0).lean(backend)
    keys, values = case.states()
    check(backend, *case.filled(backend, (keys * key_size, values * value_size)), make_query(case) / key_size)


def test_a_dominant_token_of_zeros_does_not_hide_the_others(backend):
    case = Case(batch=1, heads=1)
    keys, values = case.states()
    query = make_query(case, group=1)
    keys[:, :, 3], values[:, :, 3] = query[:, :, 0] * 0.7, 0.0
    check(backend, *case.filled(backend, (keys, values)), query)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_non_finite_token_shows_in_its_own_sequence_only(backend, code, bad, side):
    case = Case(code, tokens=90, padding=0).lean(backend, batch=2)
    query = make_query(case).to(backend.device)
    clean = attend(backend, *case.filled(backend)[:2], query)
    states = case.states()
    states[side][0, :, 7, 5] = bad
    output = attend(backend, *case.filled(backend, states)[:2], query)
    assert output[0].isnan().all()
    assert torch.equal(output[1], clean[1])


def test_a_nan_query_gives_nan(backend):
    case = Case(tokens=40)
    query = make_query(case).to(backend.device)
    query[0, 1, 0, 3] = torch.nan
    output = attend(backend, *case.filled(backend, tests_writing=False)[:2], query)
    assert output.isnan().all(-1).flatten().tolist() == [False, True] + [False] * 10


@pytest.mark.parametrize("code", CODES)
def test_each_sequence_has_its_own_length_and_bad_pages_are_skipped(backend, code):
    case = Case(code, batch=3, tokens=200, page_tokens=16).lean(backend, batch=3)
    store, context, exact = case.filled(backend, tests_writing=False)
    ends = torch.tensor([17, 200, 10**12])
    context.block_table[1, 2], context.block_table[1, 5] = -1, len(store.pages)
    context = context._replace(length=ends.to(backend.device))
    seen = torch.arange(200) < ends[:, None]
    seen[1, 32:48] = seen[1, 80:96] = seen[2] = False
    query = make_query(case)
    output = attend(backend, store, context, query)
    assert_rows_close(output, exact_attention(query, *exact, seen[:, None, None]), backend)


@pytest.mark.parametrize("code", ["int8", "int4", "fp8_e5m2"])
def test_missing_pages_are_skipped_wherever_they_are_in_a_chunk(native, code):
    case = Case(code, batch=1, heads=3, tokens=900, key_width=32, value_width=32)
    store, context, exact = case.filled(native)
    missing = torch.tensor([0, 1, 4, 9, 10, 14])
    context.block_table[0, missing] = -1
    seen, query = ~torch.isin(torch.arange(case.tokens) // 64, missing), make_query(case)
    assert_rows_close(attend(native, store, context, query), exact_attention(query, *exact, seen), native)


def test_the_tolerance_catches_one_wrong_token(backend):
    case = Case(tokens=40)
    store, context, exact = case.filled(backend, tests_writing=False)
    query = make_query(case)
    output = attend(backend, store, context._replace(length=39), query)
    with pytest.raises(AssertionError):
        assert_rows_close(output, exact_attention(query, *exact), backend)
