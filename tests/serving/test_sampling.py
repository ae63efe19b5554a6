"""Each request of a batch is sampled by its own settings."""

from collections import Counter

import pytest
import torch

from hf_quant_cache import generate_batch

from ..families import tiny_model
from .serve import DYNAMIC, batching, greedy, manager_for, needs_batching, random_prompts, results_of

pytestmark = needs_batching

[PROMPT] = random_prompts(70)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def answers(manager, *settings):
    """In one batch."""
    with manager.pause():
        names = [manager.add_request(PROMPT, **each) for each in settings]
    results = results_of(manager, len(names))
    assert not any(result.error for result in results.values())
    return [results[name].generated_tokens for name in names]


def generated(model, **settings):
    ids, settings = torch.tensor([PROMPT]), {"max_new_tokens": 16} | settings
    return model.generate(ids, cache_config=DYNAMIC, **settings)[0, len(PROMPT) :].tolist()


def test_settings_that_read_the_tokens_give_what_generate_gives(model, ahead):
    plain = generated(model)
    settings = [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"sequence_bias": {(plain[0], plain[1]): -9.0}},
        {"bad_words_ids": [[plain[2]]]},
        {"begin_suppress_tokens": [plain[0]]},
        {"forced_eos_token_id": 2},
        {"eos_token_id": plain[1]},
        {"eos_token_id": plain[1], "min_new_tokens": 5},
        {"max_new_tokens": 3},
    ]
    expected = [generated(model, **each) for each in settings]
    assert plain not in expected
    options = {"max_requests_per_batch": 16, "allow_block_sharing": False, "max_batch_tokens": 1024, "page_size": 64}
    with manager_for(model, generation=greedy(16), use_async_batching=ahead, **options) as manager:
        assert answers(manager, {}, *settings) == [plain, *expected]


def test_tokens_are_drawn_at_each_requests_temperature_and_cutoffs(model):
    logits = model(torch.tensor([PROMPT])).logits[0, -1]
    likeliest, mass = logits.argsort(descending=True).tolist(), logits.softmax(0).sort(descending=True).values.cumsum(0)
    settings = [
        {"temperature": 0.3},
        {"temperature": 3},
        {"top_k": 2},
        {"top_p": mass[2].item() - 1e-2},
        {"temperature": 0},
    ]
    with manager_for(model, generation=greedy(1), max_requests_per_batch=256, num_blocks=256) as manager:
        tokens = [answer[0] for answer in answers(manager, *settings * 100)]
    cold, hot, top_k, top_p, zero = (Counter(tokens[start :: len(settings)]) for start in range(len(settings)))
    assert cold[likeliest[0]] / 100 == pytest.approx((logits / 0.3).softmax(0).max().item(), abs=0.15)
    assert len(hot) > 50 > 25 > len(cold)
    assert (set(top_k), set(top_p), set(zero)) == (set(likeliest[:2]), set(likeliest[:3]), {likeliest[0]})


def test_a_seed_gives_one_answer_whatever_else_runs(model, ahead):
    one, other, free = ({"temperature": 1.5, "seed": seed} for seed in (7, 7 + 2**32, None))
    with manager_for(model, generation=greedy(12), use_async_batching=ahead) as manager:
        [alone] = answers(manager, one)
        together = answers(manager, free, one, other, {}, free, one)
    assert together[1] == together[5] == alone
    assert len(set(map(tuple, together))) == 5


def test_the_forks_of_a_seeded_request_differ_and_repeat(model):
    with manager_for(model, generation=greedy(do_sample=True, num_return_sequences=3)) as manager:
        runs = []
        for _ in range(2):
            manager.add_request(PROMPT, seed=1)
            runs.append({tuple(result.generated_tokens) for result in results_of(manager, 3).values()})
    assert runs[0] == runs[1] and len(runs[0]) == 3


def test_openais_penalties_count_the_answer_alone():
    from hf_quant_cache.serving.sampling import penalties_of

    penalties = penalties_of({"presence_penalty": 0.5, "frequency_penalty": 2}, prompt_length=2)
    assert penalties(torch.tensor([[0, 1, 1, 2, 2]]), torch.zeros(1, 4)).tolist() == [[0, -2.5, -4.5, 0]]


def test_the_generation_config_and_keywords_count_in_generate_batch(model):
    expected = generated(model, repetition_penalty=1.8)
    for results in (
        generate_batch(model, [PROMPT], DYNAMIC, greedy(None, max_length=86, repetition_penalty=1.8), batching()),
        model.generate_batch([PROMPT], greedy(16), batching(), cache_config=DYNAMIC, repetition_penalty=1.8),
    ):
        assert [result.generated_tokens for result in results.values()] == [expected]
    with pytest.raises(ValueError, match="num_beams"):
        generate_batch(model, [PROMPT], DYNAMIC, greedy(num_beams=2), batching())
    with pytest.raises(ValueError, match="temprature"):
        model.generate_batch([PROMPT], greedy(), batching(), cache_config=DYNAMIC, temprature=2.0)


def test_a_setting_that_cannot_be_honoured_is_named_and_the_manager_goes_on(model):
    with manager_for(model) as manager:
        for settings, cause in [
            ({"stop_strings": ["a"]}, "stop_strings"),
            ({"guidance_scale": 2.0}, "guidance_scale"),
            ({"num_return_sequences": 2}, "num_return_sequences"),
            ({"temperature": -1}, "temperature"),
            ({"top_p": -0.5}, "top_p"),
            ({"seed": "a"}, "seed"),
            ({"max_new_tokens": 0}, "max_new_tokens"),
            ({"sequence_bias": {(96,): 1.0}}, "vocabulary"),
            ({"colour": 1}, "colour"),
        ]:
            with pytest.raises(ValueError, match=cause):
                manager.add_request(PROMPT, **settings)
        assert answers(manager, {}) == [generated(model)[:8]]
