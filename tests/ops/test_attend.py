import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_quant_cache import ops

from .cases import CODES, Case, assert_rows_close, cases, exact_attention, examples_for


def make_query(case, group=3, steps=1):
    """Scaled against the keys, so that every head's softmax is neither flat nor a single token."""
    spread = 4.0 ** torch.arange(case.heads).repeat_interleave(group).view(-1, 1, 1)
    query = torch.randn(case.batch, steps, case.heads * group, case.key_width).transpose(1, 2)
    return (1.5 * query / spread).to(case.dtype)


def check(backend, store, span, exact, query, mask=None, **options):
    to_device = {name: option.to(backend.device) for name, option in options.items() if torch.is_tensor(option)}
    device_mask = None if mask is None else mask.to(backend.device)
    output = ops.attend(store, span, query.to(backend.device), device_mask, **options | to_device)
    assert output.dtype == query.dtype
    assert_rows_close(output, exact_attention(query, *exact, mask, **options), backend)
    assert not store.tickets.any()
    return output


def test_matches_float64_attention_on_odd_shapes(backend):
    @settings(max_examples=examples_for(backend))
    @given(
        cases,
        st.sampled_from([1, 2, 3, 4, 7]),
        st.sampled_from([1, 1, 2, 5, 16]),
        st.sampled_from([None, "padding", "steps", "bias"]),
        st.sampled_from([None, 3.0, 50.0]),
        st.booleans(),
    )
    def run(case, group, steps, mask_kind, softcap, has_sinks):
        store, span, exact = case.filled(backend)
        heads = case.heads * group
        mask = {
            None: None,
            "padding": torch.rand(case.batch, 1, 1, span.columns) < 0.7,
            "steps": torch.rand(case.batch, 1, steps, span.columns) < 0.7,
            "bias": torch.randn(1, heads, steps, span.columns).to(case.dtype),
        }[mask_kind]
        sinks = torch.randn(heads).to(case.dtype) if has_sinks else None
        check(backend, store, span, exact, make_query(case, group, steps), mask, softcap=softcap, sinks=sinks)

    run()


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("scales", ["dynamic", "static"])
def test_long_context_in_several_splits(backend, code, scales):
    case = Case(code, scales, padding=3, batch=1, tokens=1100 if backend.is_interpreted else 20_011)
    store, span, exact = case.filled(backend)
    mask = torch.arange(case.tokens).view(1, 1, 1, -1) > case.tokens * 0.6  # Whole splits see nothing.
    for chosen in (None, mask):
        check(backend, store, span, exact, make_query(case), chosen, scale=0.1)


@pytest.mark.parametrize("width", [64, 80, 96, 128, 256])
def test_head_sizes(backend, width):
    case = Case(dtype=torch.bfloat16, batch=1, key_width=width, value_width=width, padding=0)
    check(backend, *case.filled(backend), make_query(case, group=4))


@pytest.mark.parametrize(("code", "value_code"), [("int8", "int4"), ("int4", "int8"), ("int4", "int4")])
def test_keys_and_values_of_different_widths(backend, code, value_code):
    case = Case(code, value_code=value_code, batch=1, key_width=80, value_width=33, padding=5)
    check(backend, *case.filled(backend), make_query(case))


def test_a_row_that_sees_nothing_is_zero(backend):
    case = Case()
    mask = torch.ones(2, 1, 1, case.tokens, dtype=torch.bool)
    mask[0] = False
    output = check(backend, *case.filled(backend), make_query(case), mask)
    assert not output[0].any()
    assert output[1].all()


def test_eager_style_mask_of_the_lowest_float(backend):
    case = Case()
    mask = torch.zeros(2, 1, 1, case.tokens)
    mask[0, ..., :140] = torch.finfo(torch.float32).min
    check(backend, *case.filled(backend), make_query(case), mask)


@pytest.mark.parametrize("code", ["int8", "fp8", "int4"])
@pytest.mark.parametrize(("key_size", "value_size"), [(1e-7, 1e-6), (1e6, 1e7)])
def test_magnitudes_beyond_float16(backend, code, key_size, value_size):
    case = Case(code, padding=0)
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
    case = Case(code, tokens=40, padding=0)
    query = make_query(case).to(backend.device)
    clean = ops.attend(*case.filled(backend)[:2], query)
    states = case.states()
    states[side][0, :, 7, 5] = bad
    output = ops.attend(*case.filled(backend, states)[:2], query)
    assert output[0].isnan().all()
    assert torch.equal(output[1], clean[1])


def test_a_nan_query_gives_nan(backend):
    case = Case(tokens=40)
    query = make_query(case).to(backend.device)
    query[0, 1, 0, 3] = torch.nan
    output = ops.attend(*case.filled(backend)[:2], query)
    assert output.isnan().all(-1).flatten().tolist() == [False, True] + [False] * 10


@pytest.mark.parametrize("code", CODES)
def test_each_sequence_has_its_own_length_and_bad_pages_are_skipped(backend, code):
    case = Case(code, batch=3, tokens=200, page_tokens=16)
    store, span, exact = case.filled(backend)
    ends = torch.tensor([17, 200, 10**12])
    span.table[1, 2], span.table[1, 5] = -1, store.pages
    span = span._replace(end=ends.to(backend.device))
    seen = torch.arange(200) < ends[:, None]
    seen[1, 32:48] = seen[1, 80:96] = seen[2] = False
    query = make_query(case)
    output = ops.attend(store, span, query.to(backend.device))
    assert_rows_close(output, exact_attention(query, *exact, seen[:, None, None]), backend)


def test_the_tolerance_catches_one_wrong_token(backend):
    case = Case(tokens=40)
    store, span, exact = case.filled(backend)
    query = make_query(case)
    output = ops.attend(store, span._replace(end=39), query.to(backend.device))
    with pytest.raises(AssertionError):
        assert_rows_close(output, exact_attention(query, *exact), backend)
