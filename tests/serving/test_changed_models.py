"""A manager never answers from keys and values that the model, as it is now, would not have written."""

from contextlib import nullcontext

import pytest
import torch

from ..families import tiny_model
from .serve import (
    DYNAMIC,
    assert_right,
    batching,
    count_calls,
    greedy,
    logprob_error,
    manager_for,
    needs_batching,
    random_prompts,
    results_of,
)

pytestmark = [needs_batching, pytest.mark.filterwarnings("ignore:Already found a `peft_config`")]

[PROMPT] = random_prompts(100)


def load_other_weights(model):
    model.load_state_dict(tiny_model(seed=1).state_dict())


def scale_through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(-2)


def edit_one_weight_through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data[0, 1] = 30


def change_rope(model):
    model.config.rope_parameters["rope_theta"] = 50.0
    model.model.rotary_emb.__init__(model.config)


def switch_adapter(model):
    model.set_adapter("second")


def with_adapters():
    peft, model = pytest.importorskip("peft"), tiny_model()
    for name in ("second", "first"):
        model.add_adapter(peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False), name)
    return model


def model_for(change):
    return with_adapters() if change is switch_adapter else tiny_model()


CHANGES = [load_other_weights, scale_through_data, change_rope, switch_adapter]


@pytest.mark.parametrize(
    ("change", "way"),
    [(change, way) for change in CHANGES for way in ("idle", "paused", "kept")]
    + [(edit_one_weight_through_data, way) for way in ("paused", "kept")],
)
def test_prefixes_are_reused_until_the_model_changes(change, way, monkeypatch):
    model = model_for(change)
    with manager_for(model) as manager:
        matches = count_calls(monkeypatch, manager.batch_processor.cache, "search_prefix_match")
        for action in (id, id, change, id):
            if way == "kept":
                manager.stop(keep_for_next_session=True)
            with manager.pause() if way == "paused" else nullcontext():
                action(model)
            if way == "kept":
                manager.start()
            manager.add_request(PROMPT)
            results = results_of(manager, 1)
    assert matches == [0, 96, 0, 96]
    assert_right(model, DYNAMIC, results)


@pytest.mark.parametrize("swap_gib", [0.0, 0.001], ids=["recomputed", "swapped"])
def test_requests_under_way_read_their_tokens_again(ahead, swap_gib, monkeypatch):
    if not torch.cuda.is_available():  # Only an accelerator's build of torch can pin memory.
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    model, settings = tiny_model(), {"num_blocks": 10, "cpu_offload_space": swap_gib, "use_async_batching": ahead}
    with manager_for(model, generation=greedy(50), safety_margin=0.0, **settings) as manager:
        processor, before = manager.batch_processor, {}
        scheduler, update = processor.scheduler, processor.update_batch

        def change_the_model_after_an_eviction():
            update()
            if scheduler.block_new_requests and not before:
                states = scheduler.active_requests | scheduler.waiting_requests
                assert any(state.is_cpu_offloaded for state in states.values()) == bool(swap_gib)
                before.update({name: len(state.logprobs) for name, state in states.items()})
                load_other_weights(model)

        processor.update_batch = change_the_model_after_an_eviction
        with manager.pause():
            manager.add_requests(random_prompts(40, 41, 42))
        results = results_of(manager, 3)
    assert [len(result.generated_tokens) for result in results.values()] == [50] * len(before)
    for name, result in results.items():
        result.prompt_ids = result.prompt_ids + result.generated_tokens[: before[name]]
        result.generated_tokens, result.logprobs = (
            result.generated_tokens[before[name] :],
            result.logprobs[before[name] :],
        )
        assert logprob_error(model, DYNAMIC, result) < 0.035


def test_another_window_is_refused_by_a_running_manager():
    model = tiny_model("Mistral")
    with manager_for(model) as manager:
        with manager.pause():
            model.config.sliding_window = 200
            manager.add_request(PROMPT)
        assert "Use a new manager" in manager.get_result(timeout=20).error


def test_a_kept_manager_follows_each_calls_settings_and_gives_way_to_a_larger_call():
    model, kept = tiny_model(), []

    def answer(prompt=PROMPT, page_size=16, **settings):
        config, pages = greedy(cache_config=DYNAMIC, **settings), batching(page_size=page_size, num_blocks=None)
        [result] = model.generate_batch([prompt], config, pages, persistent_manager=True).values()
        kept.append(model._cached_continuous_batching_manager)
        return result.generated_tokens

    first = answer()
    assert first[0] not in answer(suppress_tokens=first[:1]) and answer() == first
    assert len(answer(PROMPT * 2)) == len(answer(PROMPT * 10)) == len(answer(page_size=32)) == 8
    assert kept[0] is kept[1] is kept[2] is kept[3] is not kept[4] is not kept[5]
