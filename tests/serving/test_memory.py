"""The pages take memory as requests need it, and less than transformers' own."""

import mmap
import sys

import numpy as np
import pytest
import torch

import hf_quant_cache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..families import tiny_model
from .serve import (
    DYNAMIC,
    assert_right,
    batching,
    count_calls,
    greedy,
    manager_for,
    needs_batching,
    random_prompts,
    results_of,
)

pytestmark = needs_batching
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_bytes(tensor):
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        pages.seek(tensor.data_ptr() // mmap.PAGESIZE * 8)
        entries = np.frombuffer(pages.read(tensor.nbytes // mmap.PAGESIZE * 8), dtype=np.uint64)
    return int((entries >> np.uint64(63)).sum()) * mmap.PAGESIZE


@on_linux
def test_default_settings_take_little_memory_at_the_start():
    psutil = pytest.importorskip("psutil")
    model, process = tiny_model(), psutil.Process()
    before = process.memory_info().rss
    with hf_quant_cache.init_continuous_batching(model) as manager:
        assert manager.stats().allocated_bytes == 0
        manager.add_request(random_prompts(300)[0], max_new_tokens=2)
        assert not manager.get_result(timeout=120).error
        assert process.memory_info().rss - before < 100 * 2**20
        assert manager.batch_processor.cache.longest_request > 100_000


@on_linux
def test_memory_follows_the_requests_and_only_the_newest_prefixes_stay(monkeypatch):
    model, inputs = tiny_model(head_dim=256), random_prompts(*[200] * 8)
    with manager_for(model, page_size=64, num_blocks=None, max_memory_percent=0.01) as manager:
        cache, peaks = manager.batch_processor.cache, []
        block, matches = cache.bytes_per_sector, count_calls(monkeypatch, cache, "search_prefix_match")
        monkeypatch.setattr("hf_quant_cache.serving.paged_cache.KEPT_PREFIX_BYTES", 3 * block)
        hook = model.register_forward_hook(lambda *_: peaks.append(manager.stats().allocated_bytes))
        with manager.pause():
            manager.add_requests(inputs[:-1])
        results = results_of(manager, 7)
        for _ in range(2):
            manager.add_request(inputs[-1])
            results |= results_of(manager, 1)
        hook.remove()
        with manager.pause():
            cache.trim()
        recents = cache.recents.touched_slots * cache.recents.slot_bytes
        assert (max(peaks) > 20 * block, manager.stats().allocated_bytes) == (True, 3 * block + recents)
        assert 2 * block < resident_bytes(cache.cache_tensor) < 5 * block
        assert matches[-2:] == [0, 192]
    assert_right(model, DYNAMIC, results)


@pytest.mark.parametrize("config", [DYNAMIC, Config.dynamic("fp8"), Config.dynamic("int3")], ids=lambda c: c._format)
@pytest.mark.parametrize(("sliding", "full"), [(22, 4), (5, 1), (2, 7), (3, 3)])
def test_two_kinds_of_layer_hold_as_much_as_transformers_pages_in_less_memory(sliding, full, config):
    kinds = ["sliding_attention"] * sliding + ["full_attention"] * full
    sizes = {"num_hidden_layers": len(kinds), "layer_types": kinds, "num_key_value_heads": 1, "head_dim": 128}
    model, settings = tiny_model("Gemma 3", dtype=torch.bfloat16, **sizes), {"page_size": 256, "num_blocks": 8}
    stock, ours = model.init_continuous_batching(greedy(), batching(**settings)), manager_for(model, config, **settings)
    for manager in (stock, ours):
        manager.warmup()
    assert ours.stats().allocated_bytes < 0.65 * stock.batch_processor.cache.cache_tensor.nbytes
    assert ours.batch_processor.cache.longest_request >= 8 * 256
