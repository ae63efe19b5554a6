"""Running requests on quantized pages, and checking each answer against the cache that `generate` uses."""

import pytest
import torch
import transformers
from transformers import GenerationConfig

import hf_quant_cache
from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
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


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(original(*given)) or calls[-1])
    return calls


class _ServedCache(CompressedTensorsCache):
    """In serving, a short prompt reads its own tokens as decoding would."""

    def update(self, keys, *args, round_trip=False, **kwargs):
        is_rounded = keys.shape[2] <= 16 and not self.config._has_exact_tokens
        return super().update(keys, *args, round_trip=round_trip or is_rounded, **kwargs)


def logprob_error(model, config, result, split=None):
    """How far the result's log-probabilities are from those after its whole prompt, token by token."""
    assert result.error is None
    assert len(result.logprobs) == len(result.generated_tokens) > 0
    cache, prompt = _ServedCache(config), result.prompt_ids
    steps = [
        *filter(None, (prompt[: split or 0], prompt[split:])),
        *([token] for token in result.generated_tokens[:-1]),
    ]
    with torch.no_grad():
        outputs = (model(torch.tensor([ids], device=model.device), **{CACHE_ARGUMENT: cache}) for ids in steps)
        logits = torch.stack([output.logits[0, -1] for output in outputs])[-len(result.logprobs) :]
    expected = logits.float().log_softmax(-1).cpu()[range(len(logits)), result.generated_tokens]
    return (torch.tensor(result.logprobs) - expected).abs().max().item()


def assert_right(model, config, results, tolerance=0.035):
    """Other chunks or centres move a log-probability by what int8 costs; a wrong token or scale, by 0.1 or more."""
    assert results
    assert max(logprob_error(model, config, result) for result in results.values()) < tolerance
