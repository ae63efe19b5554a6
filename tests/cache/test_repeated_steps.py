"""A decode step that is just like the last one skips the checks. That must never show."""

import pytest
import torch
from transformers import AttentionInterface

from hf_quant_cache.cache import layer

from .test_cache import SLIDING, filled, states


def decode(cache, count, batch=2):
    steps = (states(1, batch) for _ in range(count))
    with cache._all_layers_or_none():
        return [AttentionInterface()["sdpa"](None, new[0], *cache.update(*new, 0), None)[0] for new in steps]


def assign_keys(cache):
    cache.layers[0].keys = cache.layers[0].keys * 2


def go_on_beside_a_fork(cache):
    twin = cache.fork()
    decode(cache, 2)
    decode(twin, 70)
    return twin


def start_anew(cache):
    cache.reset()
    cache.update(*states(90), 0)


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 600}, {"config": SLIDING}], ids=lambda each: str([*each]))
@pytest.mark.parametrize(
    "between",
    [
        lambda cache: cache.crop(-5),
        lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
        lambda cache: cache.update(*states(30), 0)[0].sum(),
        assign_keys,
        go_on_beside_a_fork,
        start_anew,
    ],
)
def test_the_answers_are_those_of_checked_steps(options, between):
    outputs = []
    for is_checked in (False, True):
        with torch.set_grad_enabled(is_checked):
            cache = filled(370, **options)
            before = decode(cache, 5)
            _kept_alive = between(cache)
            outputs.append(torch.cat(before + decode(cache, 20)))
    assert torch.equal(*outputs)


@torch.no_grad()
def test_only_a_new_page_is_checked(monkeypatch):
    cache, checked, take_step = filled(100), [], layer.take_step
    decode(cache, 2)
    monkeypatch.setattr(layer, "take_step", lambda *given: checked.append(given[1].length) or take_step(*given))
    decode(cache, 100)
    assert checked == [128, 192]
    assert cache.stats().fused_calls == 102


@torch.no_grad()
def test_bad_steps_are_still_refused():
    cache = filled(100, max_cache_len=105)
    decode(cache, 4)
    with pytest.raises(ValueError, match="float64"):
        cache.update(*(side.double() for side in states(1)), 0)
    decode(cache, 1)
    with pytest.raises(ValueError, match="is full"):
        decode(cache, 1)
    assert cache.get_seq_length() == 105
