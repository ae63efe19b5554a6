"""Running requests on quantized pages, and checking each answer against one pass over a contiguous cache."""

import pytest
import torch
import transformers
from transformers import GenerationConfig

import hf_quant_cache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import ops
from hf_quant_cache._compat import CACHE_ARGUMENT, HAS_CONTINUOUS_BATCHING

from ..families import VOCABULARY

needs_batching = pytest.mark.skipif(not HAS_CONTINUOUS_BATCHING, reason="needs a newer transformers")
STATIC = Config("int8", [[0.03, 0.05], [0.06, 0.04]], [[0.05, 0.03], [0.04, 0.07]])
DYNAMIC = Config.dynamic("int8")


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def batching(**settings):
    defaults = {"page_size": 16, "num_blocks": 64, "max_batch_tokens": 256, "max_requests_per_batch": 8}
    return transformers.ContinuousBatchingConfig(return_logprobs=True, seed=0, **defaults | settings)


def greedy(tokens=8, **settings):
    return GenerationConfig(**{"do_sample": False, "max_new_tokens": tokens, "eos_token_id": -1} | settings)


def manager_for(model, config=DYNAMIC, generation=None, **settings):
    return hf_quant_cache.init_continuous_batching(model, config, generation or greedy(), batching(**settings))


def results_of(manager, count):
    results = [manager.get_result(timeout=120) for _ in range(count)]
    return {result.request_id: result for result in results}


class _RoundingCache(transformers.DynamicCache):
    """Keeps floats, rounded as the reference backend rounds them. It shares no indexing with the pages."""

    def __init__(self, config):
        super().__init__()
        self.quantization = config

    def update(self, keys, values, layer, *args, **kwargs):
        tokens = keys.shape[2]
        store = ops.allocate(self.quantization._schemes(layer), keys, values, 1, 128 * -(-tokens // 128))
        rounded = ops.dequantize(
            store._replace(backend="reference"), ops.Span(tokens, tokens, 0, tokens), (keys, values)
        )
        return super().update(*rounded, layer)


def logprob_error(model, config, result):
    """How far the result's log-probabilities are from those of one pass over its tokens."""
    assert result.error is None
    assert len(result.logprobs) == len(result.generated_tokens) > 0
    ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=model.device)
    with torch.no_grad():
        logits = model(ids[:, :-1], **{CACHE_ARGUMENT: _RoundingCache(config)}).logits[0, len(result.prompt_ids) - 1 :]
    expected = logits.float().log_softmax(-1).cpu()[range(len(logits)), result.generated_tokens]
    return (torch.tensor(result.logprobs) - expected).abs().max().item()


def assert_right(model, config, results, tolerance=0.02):
    """A code that rounds the other way moves a log-probability by 0.005; a wrong token or scale, by 0.1 or more."""
    assert results
    assert max(logprob_error(model, config, result) for result in results.values()) < tolerance
