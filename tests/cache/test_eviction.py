"""`evict=True`: past the floor, a sequence keeps its first page and its newest ones, at their true positions."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache._compat import CACHE_ARGUMENT, HAS_INDEXED_LAYERS

from ..families import prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, generate, logit_error, step_logits
from .test_budget import IDS, fed, history, peaks, size_of  # noqa: F401
from .test_sharing import bytes_alive

# In int8, so that one wrong token shows.
EVICTING = {"min_dtype": "int8", "evict": True}


def evicting_cache(model, tokens=400, batch=1):
    return CompressedTensorsCache("int8", max_cache_memory=size_of(model, "int8", tokens, batch), **EVICTING)


@torch.no_grad()
@pytest.mark.parametrize(("padding", "step"), [(0, 1), (0, 50), (7, 9), (64, 33), (200, 100)])
def test_each_step_sees_the_first_real_page_and_the_newest_tokens(native, padding, step, peaks):  # noqa: F811
    model, length = tiny_model(device=native.device), 560 if step == 1 else 1100
    ids, mask = prompts(batch=2, length=length, padding=padding, device=native.device).values()
    cache, positions, logits = evicting_cache(model, batch=2), (mask.cumsum(1) - 1).clamp(min=0), []
    columns = torch.arange(length, device=native.device)
    is_seen = (columns <= columns[:, None]) & mask.bool()[:, None]
    for start in (0, *range(300, length, step)):
        new = slice(start, start + step if start else 300)
        logits.append(model(ids[:, new], mask[:, : new.stop], positions[:, new], **{CACHE_ARGUMENT: cache}).logits)
        is_gone = (positions >= 64) & (columns < cache.stats().evicted_tokens + 64)
        is_seen[:, new] &= ~is_gone[:, None]
    expected = model(ids, (is_seen | (columns == columns[:, None]))[:, None], positions).logits
    assert logit_error(torch.cat(logits, 1)[:, 300:], expected[:, 300:]) < 1.2 * TOLERANCE
    assert cache.get_seq_length() == length and length - 400 - 64 <= cache.stats().evicted_tokens <= length - 300
    assert bytes_alive(cache) <= cache._owners.budget.limit
    assert_ran(cache, native)


@pytest.mark.parametrize("family", ["Llama", "Gemma 3", "Qwen 3.5", "DeepSeek V3"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_generate_reads_a_prompt_that_is_far_too_long_and_goes_on(family, options, peaks):  # noqa: F811
    model = tiny_model(family)
    settings = OURS | {"max_cache_memory": size_of(model, "int4", 700), "evict": True}
    output = generate(model, prompts(length=1800), settings, steps=70, **options)
    stats = cache_of(output).stats()
    assert stats.evicted_tokens > 500 and "int3" in stats.layer_dtypes.values()
    assert cache_of(output).get_seq_length() == 1869 and step_logits(output).isfinite().all()


def test_it_saves_forks_crops_and_resumes_like_any_other(tmp_path):
    model = tiny_model()
    cache = fed(model, evicting_cache(model, 700), IDS[:1, :1500], 100)
    cache.save(tmp_path / "cache")
    loaded = CompressedTensorsCache.load(tmp_path / "cache")
    assert loaded.stats().evicted_tokens == cache.stats().evicted_tokens > 0
    cache.crop(-200), loaded.crop(-200)
    fork, before, logits = cache.fork(), history(cache), []
    for twin in (fork, loaded):
        assert all(map(torch.equal, history(twin), before))
        logits.append(step_logits(generate(model, {"input_ids": IDS[:1, :1310]}, cache=twin, steps=3)))
    assert torch.equal(*logits) and all(map(torch.equal, history(cache), before))
    with pytest.raises(ValueError, match="evicted"):
        cache.crop(-1000)
    del fork
    # A prompt that departs from the history before the tokens that are left is read anew.
    edited = {"input_ids": torch.cat([IDS[:1, :100], IDS[1:, :200]], 1)}
    assert torch.equal(step_logits(generate(model, edited, cache=cache)), step_logits(generate(model, edited)))


def test_a_fork_of_a_full_cache_goes_on_and_both_keep_their_newest_tokens(peaks):  # noqa: F811
    model = tiny_model()
    cache = fed(model, evicting_cache(model, 900), IDS[:1, :1500], 100)
    before, fork = history(cache), fed(model, cache.fork(), IDS[1:], 50)
    held = [each.get_seq_length() - each.stats().evicted_tokens for each in (cache, fork)]
    assert min(held) > 300 and fork.get_seq_length() == 3500
    for now, earlier in zip(history(cache), before, strict=True):
        assert torch.equal(now, torch.cat([earlier[:, :, :64], earlier[:, :, 64 - held[0] :]], 2))


@pytest.mark.parametrize("family", ["BLOOM", "T5", *["DeepSeek V3.2"] * HAS_INDEXED_LAYERS])
def test_models_that_count_columns_are_refused(family):
    with pytest.raises(ValueError, match="none can be evicted"):
        generate(tiny_model(family), prompts(), OURS | {"max_cache_memory": "1GiB", "evict": True})
