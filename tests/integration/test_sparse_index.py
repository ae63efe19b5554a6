"""Models whose attention sees only the tokens that an index picks. Qwen 4 pools tokens in it; DeepSeek does not."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache, calibrate
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import HAS_INDEXED_LAYERS
from hf_quant_cache.cache.history import History

from ..calibration.subjects import some_texts, tiny_tokenizer
from ..families import PROMPT, prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, error_against_uncached, generate, logit_error, route_of

pytestmark = pytest.mark.skipif(not HAS_INDEXED_LAYERS, reason="this transformers keeps the index in other classes")

PADDED = {"batch": 2, "padding": 30}
MODES = {
    "greedy": (PADDED, {}),
    "beams": (PADDED, {"num_beams": 3, "num_return_sequences": 2}),
    "prompt lookup": ({}, {"prompt_lookup_num_tokens": 4}),
    "chunked prefill": (PADDED, {"prefill_chunk_size": 14}),
}
sizes = pytest.mark.parametrize("size", [None, 128])
families = pytest.mark.parametrize("family", ["Qwen 4", "DeepSeek V3.2"])


def sparse_model(family, device="cpu"):
    """Only the last layer attends. An index after rounded attention could tip a close call to another token."""
    return tiny_model(family, device=device, **({} if family == "Qwen 4" else {"num_hidden_layers": 1}))


def started(family, size, batch=1):
    model, ids = sparse_model(family), prompts(batch=batch, length=PROMPT + 9)["input_ids"]
    cache = CompressedTensorsCache(Config.dynamic(model_config=model.config), size)
    model(ids[:, :PROMPT], cache=cache)
    return model, cache, ids


def error_of_the_rest(model, cache, ids):
    start = int(cache.get_seq_length())
    logits = torch.cat([model(token, cache=cache).logits for token in ids[:, start:].split(1, 1)], 1)
    return logit_error(logits, model(ids, use_cache=False).logits[:, start:])


@sizes
@families
@pytest.mark.parametrize("mode", MODES)
def test_generation(native, family, mode, size):
    prompt_options, options = MODES[mode]
    model, inputs = sparse_model(family, native.device), prompts(**prompt_options, device=native.device)
    output = generate(model, inputs, OURS | {"max_cache_len": size}, steps=10, disable_compile=True, **options)
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output) < TOLERANCE


@families
@pytest.mark.parametrize(("step", "attention"), [(1, None), (3, "eager"), (40, None)])
def test_only_the_chosen_tokens_are_read(family, step, attention, monkeypatch):
    model, ids = sparse_model(family), prompts(length=400 + step)["input_ids"]
    model.set_attn_implementation(attention or "sdpa")
    cache, attend, counts = CompressedTensorsCache("int8"), History.attend, []

    def attend_without_the_mask(history, query, scoring):
        counts.append(scoring.chosen.shape[3])
        return attend(history, query, scoring._replace(mask=None))

    model(ids[:, :400], cache=cache)
    monkeypatch.setattr(History, "attend", attend_without_the_mask)
    assert logit_error(model(ids[:, 400:], cache=cache).logits, model(ids).logits[:, 400:]) < TOLERANCE
    assert counts and max(counts) < 64 and route_of(cache) == "fused"


@sizes
@families
def test_sequences_are_selected_forked_and_saved_with_their_index(family, size, tmp_path):
    model, cache, ids = started(family, size, batch=2)
    model(ids[:, PROMPT : PROMPT + 2], cache=cache)  # Half a group.
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    cache.save(tmp_path / "cache")
    for each in (cache.fork(), cache, CompressedTensorsCache.load(tmp_path / "cache")):
        assert error_of_the_rest(model, each, ids.flip(0)) < TOLERANCE


@sizes
@families
def test_crop_and_reset(family, size):
    model, cache, ids = started(family, size)
    cache.activate_past_recording(recurrent_states_to_keep=7)
    model(torch.cat([ids[:, PROMPT : PROMPT + 2], ids[:, :5]], 1), cache=cache)
    cache.crop(-5)
    assert error_of_the_rest(model, cache, ids) < TOLERANCE
    cache.reset()
    model(ids.flip(1)[:, :PROMPT], cache=cache)
    assert error_of_the_rest(model, cache, ids.flip(1)) < TOLERANCE


def test_ties_in_a_pooled_index_are_broken_alike_at_any_capacity():
    model, ids = sparse_model("Qwen 4"), prompts(length=PROMPT + 9)["input_ids"]
    model.model.layers[1].self_attn.indexer.q_layernorm.register_forward_hook(lambda _, __, query: 0 * query)
    logits = []
    for size in (None, 128, 4096):
        cache = CompressedTensorsCache(Config.dynamic(model_config=model.config), size)
        logits += [torch.cat([model(step, cache=cache).logits for step in ids.split([PROMPT, *[1] * 9], 1)], 1)]
    assert max(logit_error(fixed, logits[0]) for fixed in logits[1:]) < 1e-4


def test_pooled_tokens_that_were_not_recorded_cannot_be_cropped():
    model, cache, ids = started("Qwen 4", None)
    with pytest.raises(ValueError, match=r"pooled.*activate_past_recording"):
        cache.crop(-1)
    assert error_of_the_rest(model, cache, ids) < TOLERANCE


@families
def test_static_scales(family):
    model, inputs = sparse_model(family), prompts()
    config = calibrate(model, tiny_tokenizer(), some_texts(200, 200), dtype="int8", progress=False)
    output = generate(model, inputs, config, steps=4)
    assert (bool(config.key_scales[-1]), cache_of(output).config.key_scales) == (True, config.key_scales)
    assert error_against_uncached(model, inputs, output) < 2 * TOLERANCE


def test_a_step_compiles_as_one_graph():
    model, cache, ids = started("DeepSeek V3.2", 128)
    torch._dynamo.reset()
    step = torch.compile(model, fullgraph=True, backend="eager")
    logits = torch.cat([step(token.clone(), cache=cache).logits for token in ids[:, PROMPT:].split(1, 1)], 1)
    assert logit_error(logits, model(ids, use_cache=False).logits[:, PROMPT:]) < TOLERANCE
