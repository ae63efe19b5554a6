"""A model's own `generate_batch` and managers, told to quantize by the generation config."""

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import generate_batch, integration
from hf_quant_cache._compat import HAS_CONTINUOUS_BATCHING

from ..families import tiny_model
from .serve import STATIC, assert_right, batching, greedy, needs_batching, random_prompts, results_of

INT4 = Config.dynamic("int4")
QUANTIZED = {"cache_implementation": "quantized", "cache_config": INT4}
PROMPTS = random_prompts(100, 90)


def logprobs(results):
    return [result.logprobs for result in results.values()]


@pytest.fixture(scope="module")
def expected():
    """Unquantized, and with int4."""
    plain = logprobs(tiny_model().generate_batch(PROMPTS, greedy(), batching()))
    int4 = logprobs(generate_batch(tiny_model(), PROMPTS, INT4, greedy(), batching()))
    assert plain != int4
    return plain, int4


@needs_batching
@pytest.mark.parametrize("place", ["the model", "the model, under another config", "the call's config", "keywords"])
def test_the_settings_count_wherever_generate_finds_them(place, expected):
    model, config, keywords = tiny_model(), greedy(), {}
    if place == "keywords":
        keywords = QUANTIZED | {"cache_config": {"backend": "compressed-tensors", "dtype": "int4"}}
    elif place == "the call's config":
        config = greedy(**QUANTIZED)
    else:
        model.generation_config = greedy()
        model.generation_config.update(**QUANTIZED)
        config = None if place == "the model" else config
    assert logprobs(model.generate_batch(PROMPTS, config, batching(), **keywords)) == expected[1]
    assert model.config._attn_implementation == "sdpa"
    assert config is None or (config.cache_config is None) == (place != "the call's config")


@needs_batching
def test_the_context_manager_runs_on_the_fused_kernel():
    model, config = tiny_model(), greedy(**QUANTIZED | {"cache_config": STATIC})
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching()) as manager:
        manager.add_requests(PROMPTS)
        results, stats = results_of(manager, 2), manager.stats()
    assert stats.backend == "cpu" and stats.fused_calls >= 2 * 7
    assert_right(model, STATIC, results)


@needs_batching
def test_a_kept_manager_serves_only_calls_for_its_own_format(expected):
    model, kept = tiny_model(), []
    for config in (greedy(), greedy(**QUANTIZED), greedy(**QUANTIZED), greedy()):
        results = model.generate_batch(PROMPTS, config, batching(allow_block_sharing=False), persistent_manager=True)
        assert logprobs(results) == expected[config.cache_config is not None]
        kept.append(model._cached_continuous_batching_manager)
    assert kept[0] is not kept[1] is kept[2] is not kept[3]


@needs_batching
def test_a_config_alone_switches_the_cache_on(expected):
    assert logprobs(tiny_model().generate_batch(PROMPTS, greedy(cache_config=INT4), batching())) == expected[1]


@needs_batching
@pytest.mark.parametrize(
    ("family", "prompts", "cause"), [("Llama", [[5], [96]], "ids from 0 to 95"), ("GPT-NeoX", [[5]], "in a way")]
)
def test_refusals_are_raised_and_not_logged(family, prompts, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_model(family).generate_batch(prompts, greedy(**QUANTIZED), batching())


@pytest.mark.skipif(HAS_CONTINUOUS_BATCHING, reason="needs an older transformers")
def test_an_older_transformers_is_refused_rather_than_left_unquantized():
    with pytest.raises(ValueError, match=r"5\.27 or newer"):
        tiny_model().generate_batch(PROMPTS, greedy(**QUANTIZED))


def test_uninstalling_gives_the_methods_back():
    hooked = type(tiny_model()).generate_batch
    integration.uninstall()
    try:
        assert type(tiny_model()).generate_batch is hooked.__wrapped__
    finally:
        integration.install()
