"""Several steps equal one pass, or they are not taken."""

import os
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import cache_argument_of
from hf_quant_cache.integration import cutting
from hf_quant_cache.texts import Feed

from ..families import FAMILIES, make_attention_matter, prompts, tiny_model
from ..generation import TOLERANCE, cache_of, generate, logit_error, step_logits
from .test_handover import with_a_prefix

IDS = prompts(batch=2, length=140)["input_ids"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 4.0}
LONG_ROPE |= {"original_max_position_embeddings": 110}
KINDS = {
    "LongRoPE": ("llama", {"rope_parameters": LONG_ROPE}),
    "dynamic NTK": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 9.0}, "max_position_embeddings": 110},
    ),
    "Bamba": ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16}),
    "Jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}),
    "RecurrentGemma": ("recurrent_gemma", {"block_types": ["recurrent", "attention"], "lru_width": 64}),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


def built(kind):
    if kind in FAMILIES:
        return tiny_model(kind)
    if kind == "prefix tuning":
        return with_a_prefix("Llama")
    if kind == "prompt tuning":
        from peft import PromptTuningConfig, get_peft_model

        return get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=30)).eval()
    torch.manual_seed(0)
    model_type, settings = KINDS[kind]
    config = AutoConfig.for_model(model_type, **FAMILIES["Llama"][1] | settings)
    return make_attention_matter(AutoModelForCausalLM.from_config(config))


def empty(model):
    return CompressedTensorsCache(Config.dynamic(model_config=model.config))


def step(model, cache, start, stop, ids=IDS):
    return model(ids[:, start:stop], **{cache_argument_of(model): cache}).logits


@torch.no_grad()
@pytest.mark.parametrize("kind", [*list(KINDS)[:5], "prefix tuning", "prompt tuning"])
def test_a_text_that_is_fed_in_steps(kind):
    model = built(kind)
    feed, cache = Feed(model, IDS), empty(model)
    logits = torch.cat([feed.logits(cache, slice(*span)) for span in ((0, 90), (90, 91), (91, 95), (95, 140))], 1)
    assert logit_error(logits, model(IDS).logits[:, -140:]) < 1.5 * TOLERANCE
    assert cache.stats().fused_calls and not cache.stats().dequantized_calls


@pytest.mark.parametrize("kind", list(KINDS)[:5])
def test_a_prompt_that_generate_cuts(kind):
    model = built(kind)
    output = generate(model, {"input_ids": IDS}, steps=1, prefill_chunk_size=50)
    assert logit_error(step_logits(output), model(IDS).logits[:, -1:]) < TOLERANCE


@pytest.mark.parametrize("kind", ["Bamba", "Jamba", "RecurrentGemma"])
def test_a_callers_own_steps_on_forks_that_take_turns(kind, tmp_path):
    model = built(kind)
    expected, cache = model(IDS).logits, empty(model)
    step(model, cache, 0, 100)
    cache.save(tmp_path / "cache")
    for each in (cache.fork(), CompressedTensorsCache.load(tmp_path / "cache"), cache):
        each.reorder_cache(torch.tensor([1, 0]))
        assert logit_error(step(model, each, 100, 110, IDS.flip(0)), expected.flip(0)[:, 100:110]) < TOLERANCE


@pytest.mark.parametrize("kind", ["LongRoPE", "dynamic NTK"])
def test_a_step_with_other_frequencies_is_refused_and_generate_reads_all_again(kind):
    model = built(kind)
    cache = empty(model)
    step(model, cache, 0, 100)
    with pytest.raises(ValueError, match="rotary frequencies"):
        step(model, cache, 100, 140)
    output = generate(model, {"input_ids": IDS}, cache=cache, steps=1)
    assert logit_error(step_logits(output), model(IDS).logits[:, -1:]) < 1e-5


@pytest.mark.parametrize("name", ["input_ids", "inputs_embeds"])
def test_an_answer_that_outgrows_longropes_short_frequencies(name):
    model, prompt = built("LongRoPE"), IDS[:, :108]
    given = prompt if name == "input_ids" else model.get_input_embeddings()(prompt)
    output = generate(model, {name: given}, steps=6)
    whole = torch.cat([prompt, output.sequences[:, -6:-1]], 1)
    assert logit_error(step_logits(output)[:, 3:], model(whole).logits[:, -3:]) < 1.5 * TOLERANCE
    assert cache_of(output).get_seq_length() == 113


def test_a_prompt_that_looks_ahead_is_never_cut():
    model = tiny_model("Gemma 3", use_bidirectional_attention=True)
    output = generate(model, {"input_ids": IDS}, steps=1, prefill_chunk_size=50)
    assert logit_error(step_logits(output), model(IDS).logits[:, -1:]) < 1e-5
    with pytest.raises(ValueError, match="Gemma3ForCausalLM computes something else"):
        Feed(model, IDS).logits(empty(model), slice(50, 60))


@pytest.mark.parametrize("kind", ["LFM2", "Qwen 3.5", "Falcon-H1", "RecurrentGemma"])
def test_a_crop_past_what_states_recorded_changes_nothing(kind):
    model = built(kind)
    expected, cache = model(IDS).logits, empty(model)
    step(model, cache, 0, 100)
    for stop in (100, 104):
        with pytest.raises(ValueError, match="Cannot crop"):
            cache.crop(-5)
        cache.activate_past_recording()
        assert logit_error(step(model, cache, stop, stop + 4), expected[:, stop : stop + 4]) < TOLERANCE
    if kind == "LFM2":
        cache.crop(-8)
        assert logit_error(step(model, cache, 100, 104), expected[:, 100:104]) < TOLERANCE
    else:  # Those steps left no state for each of their tokens.
        with pytest.raises(ValueError, match="Cannot crop"):
            cache.crop(-1)


@pytest.mark.parametrize("kind", ["LFM2", "Qwen 3.5", "Falcon-H1", "RecurrentGemma"])
def test_states_take_another_batch_size_after_a_reset(kind):
    model = built(kind)
    cache = empty(model)
    step(model, cache, 0, 100)
    cache.reset()
    logits = torch.cat([step(model, cache, *span, IDS[1:]) for span in ((0, 100), (100, 101))], 1)
    assert logit_error(logits, model(IDS[1:, :101]).logits) < TOLERANCE


def every_architecture():
    if "--every-case" not in sys.argv or not (folder := os.environ.get("HF_QUANT_CACHE_SHARED")):
        return []
    sys.path.append(os.path.join(folder, "sweep"))
    return __import__("tiny_models").architectures()


@torch.no_grad()
@pytest.mark.parametrize("architecture", every_architecture(), ids=lambda each: each.name)
def test_every_architecture_that_may_be_cut(architecture):
    """It takes minutes, and so runs only with `--every-case`."""
    from tiny_models import plain_tokens, tiny_model

    ids, asked = plain_tokens(1, 60), {"steps": 1, "use_cache": True, "num_beams": 1}
    try:
        model = tiny_model(architecture, None, 0)
        cache = cache_of(generate(model, {"input_ids": ids[:, :40]}, **asked))
    except Exception as error:
        pytest.skip(f"It does not generate from text on the cache: {error}")
    if model.config.is_encoder_decoder or not isinstance(cache, CompressedTensorsCache) or not cache._length():
        pytest.skip("Its prompt is not cached.")
    is_sparse = any(spec.is_indexed for spec in cache.config.layers)  # A tie among the top tokens may go either way.
    tolerance, expected = 0.3 if is_sparse else 0.06, step_logits(generate(model, {"input_ids": ids}, **asked))
    if cutting.why_not_cut(model) is None:
        spoilt, feed, fresh = cache.fork(), Feed(model, ids), empty(model)
        cut = torch.cat([feed.logits(fresh, slice(*span)) for span in ((0, 30), (30, 31), (31, 60))], 1)
        assert logit_error(cut, feed.logits(empty(model), slice(0, 60))) < 3 * tolerance
        # A lost recurrence hardly shows in a random model, but a NaN does.
        held = [each for layer in spoilt.layers for each in getattr(layer, "recurrent_states", {}).values()]
        if [states.fill_(torch.nan) for states in held if states is not None]:
            assert feed.logits(spoilt, slice(40, 44)).isnan().any()
    for options in ({"cache": cache}, {"prefill_chunk_size": 25}):
        assert logit_error(step_logits(generate(model, {"input_ids": ids}, **asked, **options)), expected) < tolerance
