"""One plan serves a step's layers, however they differ, and a repeated call only swaps addresses."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from hf_quant_cache import ops

from ..conftest import Backend
from .cases import Case, assert_rows_close, calls_of, exact_attention, offset
from .test_attend import make_query

CASE = Case(tokens=70, heads=1, key_width=32, value_width=32, padding=0)


def layers(backend):
    """Pairs of layers with one block table. The two of a pair differ only in contents, and pairs in one thing more."""
    forms = [
        ({}, {}),
        ({"code": "fp8", "scales": "static"}, {}),
        ({"dtype": torch.bfloat16}, {}),
        ({"value_width": 48}, {}),
        ({}, {"store": lambda store: store._replace(pages=store.pages.contiguous())}),
        ({}, {"exact": lambda exact: exact._replace(firsts=exact.firsts.contiguous())}),
        ({}, {"query": lambda query: query[:, :2].contiguous()}),
        ({}, {"query": lambda query: query.repeat(1, 1, 1, 2)[..., :32]}),
        ({}, {"query": lambda query: query.repeat_interleave(2, 3)[..., ::2]}),
        ({}, {"query": offset}),
        ({}, {"new": lambda new: (new[0].contiguous(), new[1])}),
        ({}, {"new": lambda new: (new[0], new[1].contiguous())}),
        ({}, {"scale": lambda _: 0.3}),
        ({}, {"softcap": lambda _: 2.0}),
        ({}, {"sinks": lambda _: torch.nn.Parameter(torch.randn(3).bfloat16())}),
        ({}, {"mask": lambda _: torch.rand(2, 1, 1, 70) < 0.5}),
        ({}, {"mask": lambda _: torch.rand(1, 1, 1, 70) < 0.5}),
        ({}, {"mask": lambda _: (torch.rand(2, 1, 1, 80) < 0.5)[..., :70]}),
        ({}, {"mask": lambda _: torch.randn(2, 1, 1, 70)}),
    ]
    for index, (fields, changes) in enumerate(forms[::6] if backend.is_interpreted else forms):
        for factor in (1, -2):
            case = replace(CASE, **fields)
            states = [side * factor for side in replace(case, seed=index).states()]
            store, context, _ = case.empty(backend, states)
            states = [side.to(backend.device) for side in states]
            ops.write(store._replace(backend="reference"), context._replace(length=69), *(x[:, :, :69] for x in states))
            layer = {"store": store, "exact": context.exact, "new": tuple(side[:, :, 69:] for side in states)}
            layer |= {"query": make_query(case).to(backend.device) / factor, "scale": 0.2}
            yield context, layer | {name: change(layer.get(name)) for name, change in changes.items()}


@torch.no_grad()
def test_each_layer_gets_its_own_answer(backend):
    plan = None
    for context, layer in list(layers(backend)):
        store, exact, query, new = (layer.pop(name) for name in ("store", "exact", "query", "new"))
        plan = plan or ops.Plan(context._replace(exact=None))
        scoring = ops.Scoring(**{name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in layer.items()})
        output = plan.attend(store, exact, query, scoring, new)
        history = [side.cpu().double() for side in ops.read(store, context._replace(exact=exact))]
        assert (history[1][:, :, -1:] - new[1].cpu()).norm() < 0.2 * new[1].norm()
        assert_rows_close(output, exact_attention(query, *history, **layer), backend)


def test_the_contexts_tensors_may_change_in_place(backend):
    store, context, history = replace(CASE, padding=None).filled(backend)
    length, shifts = torch.tensor(70, device=backend.device), context.block_table.new_zeros(2)
    plan, query = ops.Plan(context._replace(length=length, shifts=shifts)), make_query(CASE).to(backend.device)
    assert_rows_close(
        plan.attend(store, None, query, ops.Scoring(0.2)), exact_attention(query, *history, scale=0.2), backend
    )
    length -= 10
    shifts += 20
    context.block_table.copy_(context.block_table.flip(0))
    expected = exact_attention(query, *(side[:, :, :40].flip(0) for side in history), scale=0.2)
    assert_rows_close(plan.attend(store, None, query, ops.Scoring(0.2)), expected, backend)
    copy, _ = deepcopy(plan), length.zero_()
    assert_rows_close(copy.attend(store, None, query, ops.Scoring(0.2)), expected, backend)


@pytest.mark.parametrize(("steps", "kind"), [(1, "new"), (4, "new"), (20, "own")])
def test_a_repeated_call_is_a_few_python_calls(steps, kind):
    store, context, _ = CASE.filled(Backend("cpu"))
    plan, scoring = ops.Plan(context), ops.Scoring(0.2, 5.0, torch.ones(3), torch.ones(2, 1, steps, 70), 30)
    query, tokens = make_query(CASE, steps=steps), {kind: replace(CASE, tokens=steps).states()}
    first, again = (calls_of(lambda: plan.attend(store, context.exact, query, scoring, **tokens)) for _ in range(2))
    assert len(again) <= 3 < len(first) and len(set(again)) == 2


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"query": torch.ones(2, 3, 1, 32).double()}, "must be a 4-D float32"),
        ({"query": torch.ones(1, 3, 1, 32)}, "does not fit"),
        ({"query": torch.ones(2, 3, 1, 32, device="meta")}, "on the store's device"),
        ({"scoring": ops.Scoring(1.0, mask=torch.ones(2, 1, 1, 69))}, r"broadcast to \(2, 3, 1, 70\)"),
        ({"scoring": ops.Scoring(1.0, sinks=torch.ones(2))}, "one float sink"),
        ({"own": (torch.ones(2, 1, 2, 32),) * 2}, "more or fewer queries"),
    ],
)
def test_a_problem_is_told_every_time_even_after_a_good_call(changes, problem):
    store, context, _ = CASE.filled(Backend("cpu"))
    plan, good = (
        ops.Plan(context),
        {"query": torch.ones(2, 3, 1, 32), "scoring": ops.Scoring(1.0, mask=torch.ones(2, 1, 1, 70))},
    )
    assert torch.is_tensor(plan.attend(store, context.exact, **good))
    told = {plan.attend(store, context.exact, **good | changes) for _ in range(2)}
    with pytest.raises(ValueError, match=problem) as raised:
        ops.attend(store, context, **good | changes)
    assert told == {str(raised.value)}


def test_states_of_another_form_are_refused_after_a_good_call():
    store, context, _ = CASE.filled(Backend("cpu"))
    plan, states = ops.Plan(context), torch.ones(2, 1, 1, 32)
    given = store, context.exact, make_query(CASE), ops.Scoring(1.0)
    plan.attend(*given, (states, states))
    for bad in (states[:1], states.half(), states.to("meta")):
        for name, new in (("keys", (bad, states)), ("values", (states, bad))):
            with pytest.raises(ValueError, match=f"holds {name}"):
                plan.attend(*given, new)
