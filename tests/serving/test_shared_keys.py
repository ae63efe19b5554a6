"""Models whose last layers borrow the keys and values of earlier ones."""

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import generate_batch

from ..families import WINDOW, tiny_model
from .serve import DYNAMIC, assert_right, batching, greedy, manager_for, needs_batching, random_prompts, results_of

pytestmark = needs_batching

KINDS = ["sliding_attention", "full_attention"]


@pytest.mark.parametrize("chunk", [13, 30, 150])  # Short, long, and longer than a sliding layer's ring.
@pytest.mark.parametrize("family", ["Gemma 3n", "Gemma 4"])
def test_borrowing_layers_see_the_history_that_their_lender_saw(native, family, chunk):
    model, inputs = tiny_model(family, device=native.device), random_prompts(7, 5 * WINDOW)
    assert_right(
        model, DYNAMIC, generate_batch(model, inputs, DYNAMIC, greedy(), batching(max_batch_tokens=chunk)), 0.02
    )


def test_borrowing_layers_are_fused_and_take_neither_pages_nor_scales():
    config, stats = Config("int8", [[0.04]] * 2, [[0.04]] * 2), []
    for model in (
        tiny_model("Gemma 4"),
        tiny_model("Gemma 4", num_kv_shared_layers=0, num_hidden_layers=2, layer_types=KINDS),
    ):
        with manager_for(model, config, greedy(4)) as manager:
            results = results_of(manager, len(manager.add_requests(random_prompts(2 * WINDOW))))
            stats.append(manager.stats())
        assert_right(model, config, results, 2e-3)
    assert stats[0].allocated_bytes == stats[1].allocated_bytes > 0
    assert [each.fused_calls for each in stats] == [4 * 3, 2 * 3]
