"""Attention to a latent that is both key and value, and to tokens that an index has chosen."""

from dataclasses import replace

import pytest
import torch

from hf_quant_cache import ops

from .cases import Case, assert_rows_close, exact_attention, exact_scores, expected_states, has_coarse_weights
from .test_attend import attend, causal_mask, make_query
from .test_lse import assert_lse_close

LATENT = Case(heads=1, key_width=512, value_width=64, padding=3)
CASES = {
    "int8": LATENT,
    "int4, long": replace(LATENT, code="int4", batch=1, tokens=1100, dtype=torch.bfloat16),
    "int3, balanced": replace(LATENT, code="int3", value_code="int5", scales="balanced", key_width=256, value_width=32),
    "int2, window": replace(LATENT, code="int2", key_width=64, value_width=16, tokens=400, window=100),
    "fp8": replace(LATENT, code="fp8", key_width=128, dtype=torch.float16),
    "static": replace(LATENT, scales="asymmetric", key_width=80, value_width=1),
    "two heads": replace(LATENT, code="int4", scales="static", heads=2, key_width=32, value_width=8),
}


def latent_query(case, group, steps):
    parts = (replace(case, key_width=width) for width in (case.key_width, case.value_width))
    return torch.cat([make_query(part, group, steps) for part in parts], 3)


def as_keys_and_values(latent, rotary):
    return torch.cat([latent, rotary], 3), latent


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("group", "steps"), [(16, 1), (5, 3), (16, 20)])
def test_a_latent_is_both_key_and_value(backend, name, group, steps):
    case = CASES[name].lean(backend)
    store, context, history = case.filled(backend, tests_writing=False)
    query, own = latent_query(case, group, steps), replace(case, tokens=steps, seed=1).states() if steps > 16 else None
    if own:
        history = [torch.cat([old, new.double()], 2) for old, new in zip(history, own, strict=True)]
    columns = history[0].shape[2]
    options = {"softcap": 9.0, "sinks": 3 + torch.randn(query.shape[1])} if steps == 3 else {}
    mask = torch.rand(case.batch, 1, steps, columns) < 0.8 if steps > 1 else None
    context, more = context._replace(columns=columns), {"causal_window": 10**6, "return_lse": True, "splits": True}
    output, lse = attend(backend, store, context, query, own=own, mask=mask, is_latent=True, **more, **options)

    (keys, values), is_coarse = as_keys_and_values(*history), has_coarse_weights(store, context)
    seen = causal_mask(steps, columns, 10**6) & (True if mask is None else mask)
    assert_rows_close(output, exact_attention(query, keys, values, seen, **options), backend, is_coarse)
    # A few tokens take most of these softmaxes, so the errors of a query in bytes do not average out.
    assert_lse_close(lse, exact_scores(query, keys, seen, **options), backend, is_coarse, coarse_tolerance=0.025)


@pytest.mark.parametrize("chooses", [False, True])
def test_a_latent_step_writes_its_token_first(backend, chooses):
    case = replace(LATENT, key_width=128, tokens=131).lean(backend)
    states, query = case.states(), latent_query(case, 128, 1)
    store, context, schemes = case.empty(backend, states)
    ops.write(store, context._replace(length=130), *(side[:, :, :130].to(backend.device) for side in states))
    chosen = torch.arange(131, dtype=torch.int32).flip(0).repeat(case.batch, 1, 1, 1) if chooses else None
    output = attend(
        backend, store, context, query, [side[:, :, 130:] for side in states], is_latent=True, chosen=chosen
    )
    history = expected_states(store, context, states, schemes)
    assert_rows_close(output, exact_attention(query, *as_keys_and_values(*history)), backend)


CHOOSERS = {
    "latent": (replace(LATENT, tokens=300), True, 1),
    "narrow latent": (CASES["int2, window"], True, 1),
    "heads choose alike": (Case("int4", padding=0, tokens=300, value_width=32), False, 1),
    "each head chooses": (Case("fp8", "static", tokens=300), False, 2),
}


@pytest.mark.parametrize("name", CHOOSERS)
@pytest.mark.parametrize("steps", [1, 3])
def test_only_the_chosen_tokens_are_seen(backend, name, steps):
    case, is_latent, choosing_heads = CHOOSERS[name]
    store, context, history = case.filled(backend, tests_writing=False)
    query, columns = (latent_query if is_latent else make_query)(case, 4, steps), context.columns
    # Some are no columns, and some are exact tokens.
    chosen = torch.rand(case.batch, choosing_heads, steps, columns + 20).argsort()[..., :70].int() - 10
    chosen[-1, :, 0] = -1
    is_chosen = (
        (chosen[..., None] == torch.arange(columns)).any(3).repeat_interleave(query.shape[1] // choosing_heads, 1)
    )
    mask = torch.randn(case.batch, 1, steps, columns) if steps > 1 else None
    options = {"is_latent": is_latent, "chosen": chosen, "causal_window": 10**6, "splits": True}
    output = attend(backend, store, context, query, mask=mask, **options)

    seen = is_chosen & causal_mask(steps, columns, 10**6)
    expected = exact_attention(
        query,
        *(as_keys_and_values(*history) if is_latent else history),
        seen if mask is None else mask.where(seen, -torch.inf),
    )
    assert_rows_close(output, expected, backend)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"is_latent": True}, "does not fit the stored keys"),
        ({"chosen": torch.zeros(2, 1, 1, 5, dtype=torch.int64)}, "Chosen tokens must be"),
        ({"chosen": torch.zeros(2, 3, 1, 5, dtype=torch.int32)}, "Chosen tokens must be"),
    ],
)
def test_what_does_not_fit_is_refused(native, options, cause):
    store, context, _ = Case().filled(native)
    with pytest.raises(ValueError, match=cause):
        attend(native, store, context, make_query(Case()), **options)
