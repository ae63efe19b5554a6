"""Forks, beams and assignment, and the memory that a cache keeps alive."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AttentionInterface

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.ops.backends import kernels

from ..families import prompts, tiny_model
from ..generation import OURS, assert_ran, cache_of, generate, step_logits
from .test_cache import SLIDING, filled, states


def bytes_alive(*caches):
    tensors = (tensor for cache in caches for layer in cache.layers for tensor in layer.sequences.tensors())
    return sum({tensor.data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def one_history(tokens):
    cache = CompressedTensorsCache(Config.dynamic())
    cache.update(*states(tokens, batch=1), 0)
    return cache


def test_eight_forks_hold_one_history_and_give_back_their_own_pages():
    cache = one_history(8000)
    alone, before = bytes_alive(cache), cache.layers[0].keys
    forks = [cache.fork() for _ in range(8)]
    for fork in forks:
        for _ in range(40):
            fork.update(*states(1, batch=1), 0)
    assert bytes_alive(cache, *forks) < 1.2 * alone
    fork.update(*states(3000, batch=1), 0)
    del forks, fork
    assert bytes_alive(cache) < 1.05 * alone
    assert torch.equal(cache.layers[0].keys, before)


def test_eight_beams_of_a_repeated_prompt_hold_one_history():
    cache = CompressedTensorsCache(Config.dynamic())
    cache.update(*(side.repeat(8, 1, 1, 1) for side in states(8000, batch=1)), 0)
    for _ in range(40):
        cache.update(*states(1, batch=8), 0)
        cache.reorder_cache(torch.randint(8, (8,)))
    assert cache.stats().used_bytes < bytes_alive(cache) < 1.2 * bytes_alive(one_history(8000))


def test_prompts_that_differ_in_one_number_are_not_shared():
    cache, (keys, values) = (
        CompressedTensorsCache(Config.dynamic()),
        (side.repeat(4, 1, 1, 1) for side in states(200, 1)),
    )
    values[2:, 1, 50, 0] += 9
    cache.update(keys, values, 0)
    torch.testing.assert_close(cache.layers[0].values, values, rtol=0, atol=0.08)
    assert len(cache.layers[0].sequences.pool.stores[0].pages) == 2 * 4


@pytest.mark.parametrize(("tokens", "most"), [(32, 2.0), (200, 0.87)])
def test_a_short_cache_takes_little(tokens, most):
    cache = CompressedTensorsCache(Config.dynamic())
    for count in (tokens - 10, *[1] * 10):
        cache.update(*states(count, batch=8), 0)
    assert cache.stats().allocated_bytes == bytes_alive(cache) <= most * 2 * 8 * 3 * tokens * 64 * 2


def test_a_crop_gives_memory_back():
    cache = one_history(20_000)
    before, keys = bytes_alive(cache), cache.layers[0].keys
    cache.crop(-19_000)
    assert bytes_alive(cache) < 0.06 * before
    assert torch.equal(cache.layers[0].keys, keys[:, :, :1000])


@pytest.mark.parametrize("family", ["Llama", "Gemma 3", "Qwen 3.5"])
@pytest.mark.parametrize(
    "options", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4, "prefill_chunk_size": 60}]
)
def test_generate_reads_a_repeated_prompt_once(native, family, options):
    model, inputs = (
        tiny_model(family, device=native.device),
        prompts(batch=2, length=150, padding=5, device=native.device),
    )
    batches = []
    model.model.register_forward_hook(lambda _, __, output: batches.append(len(output[0])))
    output = generate(model, inputs, steps=3, **options)
    assert batches[:-2] == [2] * len(batches[:-2]) and batches[-2:] == [8, 8]
    assert_ran(cache_of(output), native)
    every_copy = generate(model, inputs, steps=3, output_hidden_states=True, **options)
    assert batches[-3] == 8
    torch.testing.assert_close(step_logits(output), step_logits(every_copy), rtol=0, atol=0.02)


@pytest.mark.parametrize("family", ["Gemma 3", "Falcon-H1"])
@pytest.mark.parametrize("options", [{}, {"max_cache_len": 200}])
def test_a_fork_generates_as_a_copy_does_and_leaves_its_parent_alone(native, family, options):
    model, inputs = tiny_model(family, device=native.device), prompts(length=100, device=native.device)
    start = generate(model, inputs, OURS | options, steps=3, disable_compile=True)
    parent, more = cache_of(start), {"input_ids": start.sequences}
    expected = generate(model, more, cache=copy.deepcopy(parent), steps=40, disable_compile=True)
    fork = parent.fork()
    for cache in (fork, parent):
        assert torch.equal(
            step_logits(generate(model, more, cache=cache, steps=40, disable_compile=True)), step_logits(expected)
        )
    assert_ran(fork, native)
    assert fork.stats().fused_calls == 2 * 40


def test_forks_may_run_in_threads():
    def go_on(cache, seed):
        generator, outputs = torch.Generator().manual_seed(seed), []
        for count in [1, 40, 7, 90] * 6:
            new = torch.randn(2, 3, count, 64, generator=generator)
            outputs += [AttentionInterface()["sdpa"](None, new, *cache.update(new, -new, 0), None, is_causal=False)[0]]
        return torch.cat(outputs, 1)

    parent = filled(100)
    expected = [go_on(copy.deepcopy(parent), seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(go_on, [parent.fork() for _ in range(4)], range(4)), expected))


def test_forks_that_are_pickled_together_still_share():
    parent = filled(300)
    parent, fork = pickle.loads(pickle.dumps((parent, parent.fork())))
    before = parent.layers[0].keys
    fork.crop(-100)
    fork.update(*states(500), 0)
    assert fork.layers[0].sequences.pool is parent.layers[0].sequences.pool
    assert torch.equal(parent.layers[0].keys, before)


class TestAssignment:
    @pytest.mark.parametrize("options", [{}, {"max_cache_len": 300}, {"offloading": True}], ids=str)
    def test_replaces_the_history(self, options):
        cache = filled(200, **options)
        layer = cache.layers[0]
        kept = [side[:, :, ::2] for side in (layer.keys, layer.values)]
        layer.keys = layer.keys[:, :, ::2]
        assert cache.get_seq_length() == layer.keys.shape[2] == 100 or options.get("max_cache_len")
        layer.values = layer.values[:, :, ::2]
        new = states(1)
        for returned, old, added in zip(cache.update(*new, 0), kept, new, strict=True):
            torch.testing.assert_close(returned[:, :, :101] + 0, torch.cat([old, added], 2), rtol=0, atol=0.04)

    @pytest.mark.parametrize("config", [Config.dynamic("int4"), SLIDING], ids=["int4", "sliding"])
    def test_of_one_side_leaves_the_others_codes(self, config):
        cache = filled(700, config)
        layer = cache.layers[0]
        keys, values = layer.keys, layer.values
        layer.keys = -keys
        assert cache.stats().used_bytes and cache.get_seq_length() == 700 and not layer._edits.assigned
        assert torch.equal(layer.values, values)
        assert (layer.keys + keys).norm() < 0.1 * keys.norm()

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    @pytest.mark.parametrize(
        "edit",
        [
            lambda keys: keys.__setitem__((..., slice(50, 150), slice(None)), 0),
            lambda keys: keys[:, 1].transpose(0, 1).neg_(),
            lambda keys: keys.data[1, 2, 70].mul_(-1),
            lambda keys: keys.numpy().fill(1),
        ],
    )
    def test_in_place_reaches_the_history(self, edit, mode):
        with mode():
            cache = filled(200)
            expected, values = cache.layers[0].keys.clone(), cache.layers[0].values.clone()
            edit(expected)
            edit(cache.layers[0].keys)
            assert torch.equal(cache.layers[0].keys, expected)
            torch.testing.assert_close(cache.fork().layers[0].keys, expected, rtol=0, atol=0.03)
            keys, new_values = cache.update(*states(30), 0)
        torch.testing.assert_close(keys[:, :, :200] + 0, expected, rtol=0, atol=0.03)
        assert torch.equal(new_values[:, :, :180], values[:, :, :180])

    def test_in_place_counts_until_the_next_change_and_a_mere_read_keeps_nothing(self):
        cache = filled(200)
        layer, keys = cache.layers[0], cache.layers[0].keys
        layer.values.sum()
        assert layer._edits._loans[1]._states is None
        for token in (7, 9):
            keys[:, :, token] = 0
            cache.stats()
        cache.update(*states(1), 0)
        keys.zero_()
        assert (layer.keys.abs().amax((0, 1, 3)) < 0.01).nonzero().flatten().tolist() == [7, 9]

    def test_fills_an_empty_layer_and_none_empties_it(self):
        cache, (keys, values) = CompressedTensorsCache(SLIDING), states(400)
        layer = cache.layers[0]
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        assert cache.get_seq_length() == 400
        torch.testing.assert_close(layer.values, values[:, :, -299:], rtol=0, atol=0.04)
        layer.keys = layer.values = None
        assert (cache.get_seq_length(), layer.is_initialized) == (0, False)

    @pytest.mark.parametrize(
        ("config", "keys", "values", "message"),
        [
            (None, 50, 60, "differ only in dim"),
            (SLIDING, 50, 50, "cannot hold just these 50"),
            (None, 50, None, "differ"),
        ],
    )
    def test_that_does_not_fit_loses_nothing(self, config, keys, values, message):
        cache = filled(400, config)
        layer, before = cache.layers[0], cache.layers[0].keys
        with pytest.raises(ValueError, match=message):
            layer.keys = states(keys)[0]
            if values is None:
                cache.update(*states(1), 0)
            layer.values = states(values)[0]
        assert torch.equal(layer.keys, before)


def test_reading_keys_does_not_dequantize_values(monkeypatch):
    cache, wanted, read = filled(100), [], kernels("cpu").read
    monkeypatch.setattr(kernels("cpu"), "read", lambda *given: wanted.append(given[2]) or read(*given))
    assert cache.layers[0].keys.shape[2] == 100
    assert wanted == [(True, False)]
