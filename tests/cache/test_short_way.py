"""One layer plans a decode step, and the others only run it. That must never show."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface

import hf_quant_cache
from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.storage import sequences

from ..families import prompts, tiny_model
from .test_cache import SLIDING, states


def filled(tokens, config=None, max_cache_len=None):
    torch.manual_seed(0)
    cache = CompressedTensorsCache(Config("int8", layers=config.layers * 2) if config else "int8", max_cache_len)
    for layer in range(2):
        cache.update(*states(tokens), layer)
    return cache


def decode(cache, count):
    outputs = []
    for _ in range(count):
        with cache._one_call():
            for layer in range(2):
                new = states(1)
                outputs.append(AttentionInterface()["sdpa"](None, new[0], *cache.update(*new, layer), None)[0])
    return outputs


def assign_keys(cache):
    cache.layers[1].keys = cache.layers[1].keys * 2


def go_on_beside_a_fork(cache):
    twin = cache.fork()
    decode(cache, 2)
    decode(twin, 70)
    return twin


def start_anew(cache):
    cache.reset()
    for layer in range(2):
        cache.update(*states(90), layer)


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 600}, {"config": SLIDING}], ids=lambda each: str([*each]))
@pytest.mark.parametrize(
    "between",
    [
        lambda cache: cache.crop(-5),
        lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
        lambda cache: cache.update(*states(30), 0)[0].sum(),
        lambda cache: cache.layers[1].keys.mul_(2),
        assign_keys,
        go_on_beside_a_fork,
        start_anew,
    ],
)
def test_the_answers_are_those_of_the_long_way(options, between):
    outputs = []
    for is_long_way in (False, True):
        with torch.set_grad_enabled(is_long_way):
            cache = filled(370, **options)
            before = decode(cache, 5)
            _kept_alive = between(cache)
            outputs.append(torch.cat(before + decode(cache, 20)))
    assert torch.equal(*outputs)


@torch.no_grad()
def test_bad_steps_are_still_refused():
    cache = filled(100, max_cache_len=105)
    decode(cache, 4)
    with pytest.raises(ValueError, match="float64"), cache._one_call():
        cache.update(*states(1), 0)
        cache.update(*(side.double() for side in states(1)), 1)
    decode(cache, 1)
    with pytest.raises(ValueError, match="is full"):
        decode(cache, 1)
    assert [layer.get_seq_length() for layer in cache.layers] == [105] * 2


@torch.no_grad()
@pytest.mark.parametrize(("family", "kinds"), [("Llama", 1), ("Gemma 3", 2)])
def test_layers_of_a_kind_share_one_table_and_one_plan(family, kinds, monkeypatch, tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kinds == 2 else {}
    model, cache, plans = tiny_model(family, num_hidden_layers=4, **layers), CompressedTensorsCache("int8"), []
    monkeypatch.setattr(
        sequences, "plan_step", lambda *given, plan=sequences.plan_step: plans.append(1) or plan(*given)
    )
    ids = prompts(batch=2, length=200)["input_ids"]
    model(ids, **{CACHE_ARGUMENT: cache})
    cache.save(tmp_path / "cache")
    for each in (cache, cache.fork(), CompressedTensorsCache.load(tmp_path / "cache")):
        each.crop(-8)
        each.reorder_cache(torch.tensor([1, 0]))
        model(ids[:, :1], **{CACHE_ARGUMENT: each})
        assert len({id(layer.sequences.table) for layer in each.layers}) == kinds
    assert len(plans) == 4 * kinds


def calls_in_a_step(layers, length, max_cache_len):
    model, cache = tiny_model(num_hidden_layers=layers), CompressedTensorsCache("int8", max_cache_len)
    ids, package, calls = prompts(length=length)["input_ids"], str(Path(hf_quant_cache.__file__).parent), Counter()
    for step in ids.tensor_split([length - 2, length - 1], 1):
        model(step, **{CACHE_ARGUMENT: cache})
    sys.setprofile(lambda frame, event, _: event == "call" and calls.update([frame.f_code.co_filename]))
    try:
        model(ids[:, :1], **{CACHE_ARGUMENT: cache})
    finally:
        sys.setprofile(None)
    assert cache.stats().fused_calls == 3 * layers
    return Counter({file: count for file, count in calls.items() if file.startswith(package)})


@torch.no_grad()
@pytest.mark.parametrize("max_cache_len", [None, 200])
@pytest.mark.parametrize(("length", "most_calls", "most_files"), [(100, 30, 8), (128, 45, 11)], ids=["", "new page"])
def test_a_layer_costs_few_python_calls(length, most_calls, most_files, max_cache_len):
    added = calls_in_a_step(3, length, max_cache_len) - calls_in_a_step(2, length, max_cache_len)
    assert added.total() <= most_calls and len(added) <= most_files
