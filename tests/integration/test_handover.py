"""Models, adapters and decoding modes that would put the history somewhere other than in our cache."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.integration import second_caches

from ..families import FAMILIES, PROMPT, VOCABULARY, WINDOW, make_attention_matter, prompts, tiny_model
from ..generation import OURS, TOLERANCE, cache_of, generate, logit_error, route_of, step_logits

ASKED = {"cache_implementation": "quantized", "cache_config": OURS}
TEXT = FAMILIES["Llama"][1] | {"head_dim": 16, "eos_token_id": 2}
SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 40, "patch_size": 4}


def built(model_class, config):
    torch.manual_seed(0)
    return make_attention_matter(model_class(config))


def same_as_the_stock_cache(model, inputs, asked=ASKED, tolerance=TOLERANCE, stock_settings=None, **options):
    """The cache that the model's own `generate` returns, once its logits have been compared along the same tokens."""
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    options["prefix_allowed_tokens_fn"] = lambda _, ids: [3 + 7 * len(ids) % 90]
    ours, stock = (model.generate(**inputs, **options, **settings) for settings in (asked, stock_settings or {}))
    assert logit_error(step_logits(ours), step_logits(stock)) < tolerance
    return cache_of(ours)


@pytest.mark.parametrize("settings", [{}, {"max_cache_len": 128}])
@pytest.mark.parametrize("original_length", [PROMPT - 10, PROMPT + 2])
def test_a_model_that_drops_its_cache_starts_ours_anew(original_length, settings):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    model = tiny_model("Phi-3", rope_parameters=rope, original_max_position_embeddings=original_length)
    asked = ASKED | {"cache_config": OURS | settings}
    # Without a cache, since the stock one loses its history here in older releases.
    cache = same_as_the_stock_cache(model, prompts(), asked, 1.5 * TOLERANCE, {"use_cache": False})
    assert cache.stats().fused_calls > 0 and cache.get_seq_length() == PROMPT + 5


def with_a_prefix(family, tokens=40):
    from peft import PrefixTuningConfig, get_peft_model

    task = "SEQ_2_SEQ_LM" if family == "T5" else "CAUSAL_LM"
    return get_peft_model(tiny_model(family), PrefixTuningConfig(task_type=task, num_virtual_tokens=tokens)).eval()


@pytest.mark.parametrize(
    ("family", "tokens", "length", "is_given", "tolerance"),
    [
        ("Llama", 8, PROMPT, False, 0.008),
        ("Llama", 40, PROMPT, True, 0.014),
        ("Gemma 3", WINDOW + 36, 30, False, 0.008),  # The window holds only the end of the prefix.
        ("Gemma 3n", 40, PROMPT, False, 0.005),  # Its last layers borrow their keys.
        ("T5", 40, PROMPT, False, 0.002),
    ],
)
def test_prefix_tuning(family, tokens, length, is_given, tolerance):
    asked = {CACHE_ARGUMENT: CompressedTensorsCache(Config.dynamic())} if is_given else ASKED
    inputs = prompts(batch=2, length=length, padding=5)
    cache = same_as_the_stock_cache(with_a_prefix(family, tokens), inputs, asked, tolerance)
    assert getattr(cache, "self_attention_cache", cache).stats().fused_calls >= 5 * 2
    assert cache.get_seq_length() == tokens + (1 if family == "T5" else length) + 5


def test_virtual_tokens_are_refused_with_a_fixed_size():
    fixed = ASKED | {"cache_config": OURS | {"max_cache_len": 200}}
    with pytest.raises(ValueError, match=r"PEFT.*fixed size"):
        with_a_prefix("Llama").generate(**prompts(), max_new_tokens=2, **fixed)


def test_blip_gets_a_pair_of_caches():
    text = TEXT | {"sep_token_id": 2, "encoder_hidden_size": 16}
    config = transformers.BlipConfig(text_config=text, vision_config=SIGHT | {"num_attention_heads": 2})
    model = built(transformers.BlipForConditionalGeneration, config)
    assert route_of(same_as_the_stock_cache(model, {"pixel_values": torch.randn(1, 3, 40, 40)})) == "fused"


@pytest.mark.parametrize("is_given", [False, True])
def test_a_decoder_with_encoder_states_gets_a_pair_of_caches(is_given):
    model = built(transformers.WhisperForCausalLM, tiny_model("Whisper").config)
    inputs = {"input_ids": prompts()["input_ids"], "encoder_outputs": (torch.randn(1, PROMPT, 64),)}
    asked = {CACHE_ARGUMENT: CompressedTensorsCache(Config.dynamic())} if is_given else ASKED
    assert route_of(same_as_the_stock_cache(model, inputs, asked)) == "fused"


def test_whisper_returns_the_caches_that_it_filled():
    assert route_of(same_as_the_stock_cache(tiny_model("Whisper"), prompts("Whisper", batch=2))) == "fused"


def test_whisper_rows_from_several_attempts_come_back_in_one_quantized_pair(monkeypatch):
    model, verdicts = tiny_model("Whisper"), iter([False, True, False])
    monkeypatch.setattr(model, "_need_fallback", lambda *arguments: (next(verdicts), False))
    options = {"temperature": (0.0, 0.5), "min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
    cross = cache_of(model.generate(**prompts("Whisper", batch=2), **options, **ASKED)).cross_attention_cache
    expected = cache_of(generate(model, prompts("Whisper", batch=2), None, steps=1)).cross_attention_cache
    assert cross.stats().used_bytes > 0
    torch.testing.assert_close(cross.layers[1].values, expected.layers[1].values, rtol=0, atol=0.06)


def test_a_model_that_rebuilds_the_cross_attention_cache_keeps_ours():
    half = FAMILIES["Gemma 2"][1] | {"eos_token_id": 2}
    config = transformers.T5GemmaConfig(encoder=dict(half), decoder=dict(half), vocab_size=VOCABULARY)
    config._attn_implementation = "eager"  # Older releases default to SDPA, which drops the softcap.
    model = built(transformers.T5GemmaForConditionalGeneration, config)
    assert route_of(same_as_the_stock_cache(model, prompts())) == "fused"


def test_image_states_need_not_fit_a_fixed_size():
    vision = SIGHT | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    text = TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1]}
    config = transformers.MllamaConfig(vision_config=vision | {"vision_output_dim": 32}, text_config=text)
    model = built(transformers.MllamaForConditionalGeneration, config)
    model.get_decoder().layers[1].cross_attn_attn_gate.fill_(2)  # Closed, it hides the image.
    inputs = prompts() | {"pixel_values": torch.randn(1, 1, 4, 3, 40, 40), "aspect_ratio_ids": torch.tensor([[6]])}
    inputs |= {
        "aspect_ratio_mask": torch.ones(1, 1, 4).long(),
        "cross_attention_mask": torch.ones(1, PROMPT, 1, 4).long(),
    }
    cache = same_as_the_stock_cache(model, inputs, ASKED | {"cache_config": OURS | {"max_cache_len": 128}})
    assert (route_of(cache), cache.get_seq_length(1)) == ("fused", 4 * 101)


@pytest.mark.parametrize(("instead", "message"), [(DynamicCache, "a DynamicCache of its own"), (None, "did not put")])
def test_generate_raises_if_the_history_goes_elsewhere(instead, message):
    model = tiny_model()
    changes = {CACHE_ARGUMENT: instead and instead(), "use_cache": instead is not None}
    model.model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | changes), with_kwargs=True)
    with pytest.raises(ValueError, match=f"LlamaForCausalLM.*{message}"):
        generate(model, prompts())


@pytest.mark.parametrize("call", ["cache_implementation", "generate", "forward", "base model"])
@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        ("rwkv", None, "keeps a cache of its own"),
        ("minimax", None, "keeps a cache of its own"),
        ("deepseek_v4", None, "has layers of type '.*compressed"),
        ("git", 200, "cannot mask a cache of fixed size"),
    ],
)
def test_refusals_name_the_model_and_come_before_any_work(kind, size, message, call):
    with torch.device("meta"):  # Any work would fail.
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, num_hidden_layers=2))
    model = model.base_model if call == "base model" else model
    cache = None if call == "cache_implementation" else CompressedTensorsCache(Config.dynamic(), size)
    with pytest.raises(ValueError, match=f"{type(model).__name__} {message}"):
        if call in ("forward", "base model"):
            model(**prompts(), **{CACHE_ARGUMENT: cache})
        else:
            generate(model, prompts(), OURS | {"max_cache_len": size}, cache)


@pytest.mark.parametrize("family", ["Qwen 3.5", "Falcon-H1", "Gemma 3"])
def test_a_cache_learns_its_layers_from_the_first_model(family):
    model, cache = tiny_model(family), CompressedTensorsCache("int8")
    model(**prompts(), **{CACHE_ARGUMENT: cache})
    assert cache.config == Config.dynamic("int8", model.config)


def test_a_cache_of_another_kind_contradicts_our_config():
    with pytest.raises(ValueError, match="a DynamicCache was given"):
        tiny_model().generate(**prompts(), cache_config="int4", **{CACHE_ARGUMENT: DynamicCache()})


def caches_seen_by(model):
    caches = {}
    model.register_forward_hook(lambda _, __, output: caches.update({id(cache_of(output)): cache_of(output)}))
    return caches.values()


def test_guidance_has_a_second_quantized_cache():
    model, negative = tiny_model(), prompts(length=2 * PROMPT)["input_ids"]
    options = {"guidance_scale": 2.0, "negative_prompt_ids": negative, "output_scores": True, "steps": 1}
    stock, caches = generate(model, prompts(), None, **options), caches_seen_by(model)
    ours = generate(model, prompts(), OURS | {"max_cache_len": 128}, **options | {"steps": 3})
    assert [(route_of(cache), cache.get_seq_length()) for cache in caches] == [("fused", 98), ("fused", 194)]
    torch.testing.assert_close(ours.scores[0], stock.scores[0])


@pytest.mark.parametrize("is_given", [False, True])
def test_a_draft_model_gets_the_format_without_the_main_models_scales(is_given):
    config, draft = Config("fp8", [[0.02]] * 2, [[0.02]] * 2), tiny_model("Gemma 3", seed=1)
    caches = caches_seen_by(draft)
    generate(
        tiny_model(), prompts(), config, CompressedTensorsCache(config) if is_given else None, assistant_model=draft
    )
    assert [(route_of(cache), cache.config.dtype, cache.config.is_dynamic) for cache in caches] == [
        ("fused", "fp8", True)
    ]


def test_a_draft_cache_that_cannot_be_quantized_is_warned_of(monkeypatch):
    def refuse(model):
        raise ValueError("It has odd layers.")

    monkeypatch.setattr(second_caches, "check_takes_our_cache", refuse)
    with pytest.warns(UserWarning, match="draft model's cache is not quantized. It has odd layers."):
        generate(tiny_model(), prompts(), assistant_model=tiny_model(seed=1), steps=3)
