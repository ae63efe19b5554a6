"""Memory pressure: sharing, eviction, cancellation and requests that cannot fit."""

import copy
import random
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_quant_cache.ops.backends import kernels

from ..families import tiny_model
from .serve import (
    DYNAMIC,
    STATIC,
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

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}


@pytest.mark.parametrize("config", [DYNAMIC, STATIC], ids=["dynamic", "static"])
def test_a_shared_prefix_is_stored_once(native, config, monkeypatch):
    model, (prefix, *tails) = tiny_model(device=native.device), random_prompts(48, 3, 9, 20)
    with manager_for(model, config) as manager:
        matches = count_calls(monkeypatch, manager.batch_processor.cache, "search_prefix_match")
        manager.add_request(prefix + tails[0])
        results = results_of(manager, 1)
        results |= results_of(manager, len(manager.add_requests([prefix + tail for tail in tails[1:]])))
    assert matches == [0, 48, 48]
    assert_right(model, config, results)


@pytest.mark.parametrize("family", ["Llama", "Gemma 3"])
@pytest.mark.parametrize("swap_gib", [0.0, 0.001], ids=["recomputed", "swapped"])
def test_evicted_requests_go_on_where_they_stopped(native, family, swap_gib, monkeypatch):
    if not torch.cuda.is_available():  # Only an accelerator's build of torch can pin memory.
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    model, inputs = tiny_model(family, device=native.device), random_prompts(14, 15, 13, 12)
    with manager_for(model, generation=greedy(50), num_blocks=6, cpu_offload_space=swap_gib) as manager:
        offloading = manager.batch_processor.offloading_manager
        evictions, swaps = (
            count_calls(monkeypatch, offloading, name) for name in ("offload_requests", "_offload_to_cpu")
        )
        results = results_of(manager, len(manager.add_requests(inputs)))
    assert any(evictions)
    assert any(swaps) == bool(swap_gib)
    assert [len(result.generated_tokens) for result in results.values()] == [50] * 4
    assert_right(model, DYNAMIC, results)


def test_requests_that_outnumber_the_slots_for_recent_tokens_are_still_right():
    model = tiny_model()
    with manager_for(model, generation=greedy(30), max_requests_per_batch=2, scheduler_type="prefill_first") as manager:
        results = results_of(manager, len(manager.add_requests(random_prompts(70, 30, 90, 45, 60))))
    assert_right(model, DYNAMIC, results)


def test_a_step_may_end_after_its_request_was_cancelled():
    """Asynchronous batching books a step only after it has scheduled the next."""
    from transformers.generation.continuous_batching.requests import RequestState

    manager = manager_for(tiny_model())
    manager.warmup()
    cache, state = manager.batch_processor.cache, RequestState("gone", list(range(16)))
    assert cache.can_store_request_tokens(state, 16)
    cache.free_blocks("gone")
    cache.mark_complete_blocks(state, {"full_attention": 1})
    assert cache.search_prefix_match("next", list(range(20))) == 0


def test_a_request_that_can_never_fit_fails_alone(native):
    model = tiny_model(device=native.device)
    with manager_for(model, num_blocks=4) as manager:
        for name, prompt in zip(("before", "huge", "endless", "after"), random_prompts(9, 200, 5, 30), strict=True):
            manager.add_request(prompt, name, max_new_tokens=500 if name == "endless" else 8)
        results = results_of(manager, 4)
    assert "needs 201 tokens" in results["huge"].error
    assert all("holds at most 64 tokens" in results.pop(name).error for name in ("huge", "endless"))
    assert_right(model, DYNAMIC, results)


def test_soak_answers_every_request_that_was_not_cancelled_and_leaks_no_page(native):
    model, chance = tiny_model(device=native.device), random.Random(0)
    prefixes = random_prompts(0, 16, 35, seed=1)
    inputs = [chance.choice(prefixes) + tail for tail in random_prompts(*(chance.randint(1, 30) for _ in range(240)))]
    wanted = {f"r{index}": chance.randint(1, 24) for index in range(len(inputs))}
    cancelled, results = set(), {}
    with manager_for(model, num_blocks=14, max_batch_tokens=48, safety_margin=0.0) as manager:
        processor = manager.batch_processor
        with manager.pause():  # Whatever a request leaves behind, or never wrote, now reads as NaN.
            processor.cache.cache_tensor.fill_(0xFF)
        for index, (name, tokens) in enumerate(wanted.items()):
            manager.add_request(inputs[index], name, 200 if index % 12 == 0 else tokens, streaming=index % 12 == 0)
            if index % 12 == 6:  # Most likely while it waits.
                cancelled.add(name)
                manager.cancel_request(name)
        while wanted.keys() - results.keys() - cancelled:
            result = manager.get_result(timeout=120)
            if result.is_finished():
                results[result.request_id] = result
            else:  # In the middle of decoding.
                cancelled.add(result.request_id)
                manager.cancel_request(result.request_id)
        manager.stop(keep_for_next_session=True)
        assert not any(allocator.block_table for allocator in processor.cache.cache_allocators.values())
        processor.cache.evict_cached_blocks()
        assert manager.stats().used_bytes == 0
    answered = {name: result for name, result in results.items() if name not in cancelled and int(name[1:]) % 12}
    assert len(answered) == 200
    assert all(len(result.generated_tokens) == wanted[name] for name, result in answered.items())
    assert_right(model, DYNAMIC, dict(list(answered.items())[::4]))


@pytest.mark.parametrize(("config", "least"), [(DYNAMIC, 1.73), (STATIC, 2.0)], ids=["dynamic", "static"])
def test_pages_take_about_half_the_memory_of_16_bit_ones(config, least):
    model = tiny_model(dtype=torch.bfloat16, head_dim=64)
    with model.continuous_batching_context_manager(
        greedy(), continuous_batching_config=batching(page_size=256)
    ) as stock:
        stock_bytes = stock.batch_processor.cache.cache_tensor.nbytes
    with manager_for(model, config, page_size=256) as manager:
        assert stock_bytes / manager.batch_processor.cache.cache_tensor.nbytes >= least
        pages, recents = 64 * manager.batch_processor.cache.bytes_per_sector, 8 * 2 * 2 * 20 * 272 * config.is_dynamic
        assert manager.stats().allocated_bytes == pages + recents


@pytest.mark.parametrize("family", ["Llama", "Gemma 3"])
def test_the_padding_of_graphs_and_compiled_steps_is_neither_stored_nor_seen(family):
    model = tiny_model(family)
    manager = manager_for(model, max_batch_tokens=100)
    manager.warmup()
    manager.batch_processor.model_runner.pad_inputs = True
    with manager:
        results = results_of(manager, len(manager.add_requests(random_prompts(5, 20, 33, 1, 90))))
    assert_right(model, DYNAMIC, results)


def test_a_manager_runs_again_after_it_stopped():
    model = tiny_model()
    manager = manager_for(model)
    for prompt in random_prompts(5, 20):
        assert model.config._attn_implementation == "sdpa"
        manager.start()
        manager.add_request(prompt)
        results = results_of(manager, 1)
        manager.stop()
        assert_right(model, DYNAMIC, results)
    assert (manager.stats().fused_calls, manager.stats().dequantized_calls) == (2 * (2 * 7 + 1), 0)


def test_a_cancelled_request_lets_in_those_that_it_had_evicted():
    model = tiny_model()
    with manager_for(model, generation=greedy(60), num_blocks=6, safety_margin=0.0) as manager:
        scheduler = manager.batch_processor.scheduler

        def cancel_the_survivor(*_):
            if scheduler.block_new_requests and len(scheduler.active_requests) == 1 and not cancelled:
                cancelled.extend(scheduler.active_requests)
                manager.cancel_request(cancelled[0])

        cancelled, hook = [], model.register_forward_hook(cancel_the_survivor)
        with manager.pause():
            manager.add_requests(random_prompts(30, 31))
        result = manager.get_result(timeout=20)
        hook.remove()
        assert cancelled and result.request_id not in cancelled
    assert_right(model, DYNAMIC, {"evicted": result})


def test_a_request_whose_blocks_lie_scattered_still_gets_the_whole_pool(ahead, monkeypatch):
    """Three requests fill each sector of sliding blocks together, and then one goes on alone."""
    from hf_quant_cache.serving import processor

    kinds = ["sliding_attention"] + ["full_attention"] * 3
    model = tiny_model("Gemma 3", num_hidden_layers=4, layer_types=kinds, sliding_window=16)
    restarts = count_calls(monkeypatch, processor, "_start_over")
    with manager_for(model, num_blocks=9, safety_margin=0.0, use_async_batching=ahead) as manager:
        wanted = {"long": manager.batch_processor.cache.longest_request - 15, "short": 20, "as short": 20}
        with manager.pause():
            for (name, tokens), prompt in zip(wanted.items(), random_prompts(15, 15, 15), strict=True):
                manager.add_request(prompt, name, tokens)
        results = results_of(manager, 3)
    assert restarts
    assert {name: len(result.generated_tokens) for name, result in results.items()} == wanted
    assert_right(model, DYNAMIC, results)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("GPT-2", {"n_positions": 64}, "no more positions"),
        (
            "Llama",
            {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
            "dynamic",
        ),
        ("Phi-3", {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}, "longrope"),
        ("Llama", {"sliding_window": 64}, "masks ignore"),
    ],
)
def test_a_request_whose_positions_would_spoil_the_others_fails_alone(family, changes, cause):
    model = tiny_model(family, **changes)
    with manager_for(model) as manager:
        with manager.pause():
            for name, prompt in zip(("short", "long", "growing"), random_prompts(50, 90, 60), strict=True):
                manager.add_request(prompt, name)
        results = results_of(manager, 3)
    assert all(cause in results.pop(name).error for name in ("long", "growing"))
    assert_right(model, DYNAMIC, results)


@pytest.mark.parametrize("family", ["Llama", "Gemma 2", "Gemma 4"])
def test_the_counters_are_the_calls_that_the_kernel_got(family, monkeypatch):
    lengths, attend, read = [], kernels("cpu").attend, count_calls(monkeypatch, kernels("cpu"), "read")
    monkeypatch.setattr(kernels("cpu"), "attend", lambda *given: lengths.append(given[1].length) or attend(*given))
    with manager_for(tiny_model(family), max_batch_tokens=70) as manager:
        results_of(manager, len(manager.add_requests(random_prompts(1, 9, 66, 150))))
    over_codes = sum(torch.as_tensor(length).any().item() for length in lengths)
    assert (manager.stats().fused_calls, manager.stats().dequantized_calls) == (over_codes, len(read))
    assert over_codes > 2 * 7


def test_a_replay_of_a_steps_operations_counts_its_calls_again():
    """A CUDA graph runs no Python."""
    from hf_quant_cache.serving.attention import paged_attention_on

    recorded = []

    class Capture(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            recorded.append(partial(operation, *args, **kwargs or {}))
            return recorded[-1]()

    manager = manager_for(tiny_model())
    manager.warmup()
    with Capture(), paged_attention_on(manager.model):
        manager.batch_processor.model_runner.run_one_warmup(manager.model, num_q_tokens=3, max_kv_read=None)
    assert manager.stats().fused_calls == 2
    for operation in recorded:
        operation()
    assert manager.stats().fused_calls == 4


def test_a_layer_that_attends_by_itself_is_refused():
    model = tiny_model()
    own = model.model.layers[1].self_attn
    own.config = copy.deepcopy(own.config)  # So it stays with SDPA.
    with manager_for(model) as manager:
        manager.add_request([5, 6])
        assert "without its attention function" in manager.get_result(timeout=20).error


@pytest.mark.gpu
def test_decode_steps_replay_as_cuda_graphs_and_survive_a_release_of_memory():
    model = tiny_model(device="cuda")
    with manager_for(model, generation=greedy(40)) as manager:
        assert manager.continuous_batching_config.cuda_graph_booleans == (False, True)
        forward_passes = []
        hook = model.register_forward_hook(lambda *_: forward_passes.append(None))
        with manager.pause():
            names = manager.add_requests(random_prompts(5, 20, 33))
        results = results_of(manager, len(names))
        assert (len(forward_passes), manager.stats().fused_calls >= 2 * 39) == (1, True)
        with manager.pause(release_memory=True) as released:
            assert released > 0
        manager.add_request(random_prompts(5, 20, 33)[2])  # Its prefix is in the pages that came back.
        results |= results_of(manager, 1)
    hook.remove()
    assert_right(model, DYNAMIC, results)
