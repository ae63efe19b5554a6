"""Every attention setting: fused where the kernel computes the same, and the model's own function elsewhere."""

import pickle
import warnings
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.integrations import flash_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama

from hf_quant_cache import CompressedTensorsCache, integration
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.integration import eager_check, forward
from hf_quant_cache.integration.keywords import is_read_by

from ..families import PROMPT, prompts, tiny_model
from ..generation import OURS, TOLERANCE, cache_of, error_against_uncached, generate, logit_error, route_of

NAME = "hf_quant_cache"
PADDED = prompts(batch=2, padding=30)
llama_eager = modeling_llama.eager_attention_forward


@pytest.mark.parametrize("attention", ["eager", NAME])
@pytest.mark.parametrize("family", ["Llama", "Gemma 2", "gpt-oss", "T5"])
def test_attention_settings_are_fused(family, attention):
    output = generate(tiny_model(family, attention), PADDED, steps=6)
    assert route_of(cache_of(output)) == "fused"
    assert error_against_uncached(tiny_model(family, "eager"), PADDED, output) < TOLERANCE


def capped(module, query, key, value, attention_mask, **kwargs):
    return modeling_gemma2.eager_attention_forward(module, query, key, value, attention_mask, softcap=50.0, **kwargs)


def with_a_sink(module, query, key, value, attention_mask, **kwargs):
    key, value = (torch.nn.functional.pad(states, (0, 0, 0, 1)) for states in (key, value))
    return llama_eager(module, query, key, value, torch.nn.functional.pad(attention_mask, (0, 1)), **kwargs)


def nearsighted(module, query, key, value, attention_mask, **kwargs):
    is_far = torch.arange(key.shape[2]) < key.shape[2] - 100
    return llama_eager(module, query, key, value, attention_mask.masked_fill(is_far, -1e30), **kwargs)


def of_one_batch_size(module, query, key, value, attention_mask, **kwargs):
    return llama_eager(
        module, query * torch.ones(2, 1, 1, 1), key, value.view(2, *value.shape[1:]), attention_mask, **kwargs
    )


@pytest.mark.parametrize("function", [capped, with_a_sink, nearsighted, of_one_batch_size])
def test_an_eager_function_that_does_more_is_run(function, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    model = tiny_model("Llama", "eager")
    fused, plain = (generate(model, PADDED, OURS | {"fused_attention": flag}, steps=3) for flag in (True, False))
    assert route_of(cache_of(fused)) == "dequantized"
    torch.testing.assert_close(fused.logits, plain.logits)


def test_an_eager_function_is_checked_once_for_each_layer_and_draws_no_random_numbers(monkeypatch):
    checks, check = [], eager_check._try
    monkeypatch.setattr(eager_check, "_try", lambda *arguments: checks.append(1) or check(*arguments))
    model = tiny_model("gpt-oss")
    first, second = (generate(model, PADDED, steps=6, do_sample=True) for _ in range(2))
    assert len(checks) == 2
    assert torch.equal(first.sequences, second.sequences)


@pytest.mark.parametrize("family", ["Llama", "gpt-oss", "T5"])
def test_output_attentions_gets_its_weights(family):
    model = tiny_model(family, "eager")
    ours, stock = (generate(model, PADDED, settings, steps=2, output_attentions=True) for settings in (OURS, None))
    name = "cross_attentions" if family == "T5" else "attentions"
    assert len(ours[name][1]) == 2
    torch.testing.assert_close(ours[name][1], stock[name][1], rtol=0, atol=4e-3)


def flash_in_torch(query, key, value, padding, *, softmax_scale, sliding_window, softcap, s_aux, **others):
    """Flash attention's contract, request by request. States are `[batch, tokens, heads, dim]`."""
    output = torch.zeros_like(query)
    for row in range(len(query)):
        real = key.new_ones(key.shape[1]).bool() if padding is None else padding[row].bool()
        asking = real[-query.shape[1] :]
        keys, values = (states[row, real].repeat_interleave(2, 1).transpose(0, 1) for states in (key, value))
        steps = int(asking.sum())
        scores = query[row, asking].transpose(0, 1) @ keys.mT * softmax_scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        past = keys.shape[1] - steps
        seen = query.new_ones(steps, keys.shape[1]).tril(past).triu(past - (sliding_window or 10**6) + 1)
        sinks = (query.new_full((4,), -torch.inf) if s_aux is None else s_aux).view(4, 1, 1).expand(4, steps, 1)
        weights = torch.cat([scores + seen.log(), sinks], 2).softmax(2)[..., :-1]
        output[row, asking] = (weights @ values).transpose(0, 1)
    return output


# After the prompt come one token, a short step, and long ones, of which the second is longer than the window.
STEPS = [PROMPT, 1, 7, 17, 90, 1]
STEP_TOLERANCES = {"Llama": TOLERANCE, "Gemma 2": 0.009, "gpt-oss": 0.023}
PADDINGS = {"none": slice(0), "at the start": slice(40), "between two turns": slice(70, 90)}


def logits_in_steps(model, cache, ids, mask):
    ends = list(accumulate(STEPS))
    outputs = [
        model(ids[:, a:b], attention_mask=mask[:, :b], **{CACHE_ARGUMENT: cache}) for a, b in pairwise([0, *ends])
    ]
    return torch.cat([output.logits for output in outputs[1:]], 1)


@pytest.mark.parametrize("family", ["Llama", "Gemma 2", "gpt-oss"])
def test_steps_of_any_length_under_eager_attention_are_fused(family):
    model, (ids, mask) = tiny_model(family, "eager"), prompts(batch=2, length=sum(STEPS), padding=40).values()
    cache = CompressedTensorsCache(Config.dynamic(model_config=model.config))
    logits = logits_in_steps(model, cache, ids, mask)
    assert (cache.stats().fused_calls, cache.stats().dequantized_calls) == (2 * 5, 0)
    assert logit_error(logits, model(ids, attention_mask=mask).logits[:, PROMPT:]) < STEP_TOLERANCES[family]


@pytest.mark.parametrize(
    ("family", "knows_windows", "padding"),
    [
        *(("Gemma 2", knows, padding) for knows in (True, False) for padding in ("none", "at the start")),
        ("Gemma 2", False, "between two turns"),  # A layer that knew its window would spend some of it on padding.
        ("gpt-oss", True, "none"),
        ("gpt-oss", False, "at the start"),
    ],
)
def test_steps_of_any_length_under_flash_attention_are_fused(native, family, knows_windows, padding, monkeypatch):
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", flash_in_torch)
    model = tiny_model(family, device=native.device)
    ids, mask = prompts(batch=2, length=sum(STEPS), device=native.device).values()
    mask[0, PADDINGS[padding]] = 0
    model.config._attn_implementation_internal = "flash_attention_2"
    cache = CompressedTensorsCache(Config.dynamic(model_config=(model if knows_windows else tiny_model()).config))
    logits = logits_in_steps(model, cache, ids, mask)
    assert (cache.stats().fused_calls, cache.stats().dequantized_calls) == (2 * 5, 0)
    assert logit_error(logits, model(ids, attention_mask=mask).logits[:, PROMPT:]) < STEP_TOLERANCES[family]


def filled(steps):
    """A cache of 200 tokens, the query of its last `steps`, and what `update` returned for those."""
    torch.manual_seed(0)
    cache, (query, keys, values) = CompressedTensorsCache(Config.dynamic()), torch.randn(3, 2, 4, 200, 16)
    cache.update(keys[:, :, :-steps], values[:, :, :-steps], 0)
    return cache, query[:, :, -steps:], cache.update(keys[:, :, -steps:], values[:, :, -steps:], 0)


@pytest.mark.parametrize("steps", [1, 3, 17, 100])
def test_steps_of_any_length_under_flex_attention_are_fused(steps):
    def is_seen(row, head, step, key):
        return (key >= 70 * row) & (key <= 200 - steps + step)

    cache, query, states = filled(steps)
    mask = create_block_mask(is_seen, 2, None, steps, 200, "cpu", BLOCK_SIZE=32)
    output, _ = AttentionInterface().get_interface("flex_attention", None)(torch.nn.Module(), query, *states, mask)
    assert route_of(cache) == "fused"
    dense = is_seen(torch.arange(2).view(2, 1, 1, 1), 0, torch.arange(steps)[:, None], torch.arange(200))
    expected, _ = sdpa_attention_forward(None, query, *(side.clone() for side in states), dense)
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("steps", "options", "route"),
    [
        (1, {"position_ids": torch.zeros(1, 1), "output_attentions": False}, "fused"),
        (1, {"new_in_a_later_release": 3}, "fused"),
        (1, {"s_aux": torch.full((4,), 9.0)}, "fused"),  # SDPA has no sinks.
        (1, {"output_attentions": True}, "dequantized"),
        (1, {"dropout": 1e-9}, "dequantized"),
        (3, {"is_causal": False}, "fused"),
        (3, {"is_causal": True}, "dequantized"),
    ],
)
def test_sdpa_gets_what_the_kernel_does_not_implement(steps, options, route):
    (cache, query, states), module = filled(steps), torch.nn.Module()
    output, _ = AttentionInterface()["sdpa"](module, query, *states, None, **options)
    assert route_of(cache) == route
    expected, _ = sdpa_attention_forward(module, query, cache.layers[0].keys, cache.layers[0].values, None, **options)
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager", NAME, "flash_attention_2"])
def test_a_keyword_that_attention_ignores_keeps_the_kernel(attention, monkeypatch):
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", flash_in_torch)
    model = tiny_model("Gemma 2", attn_logit_softcapping=None)
    model.config._attn_implementation_internal = attention
    plain, with_tokenizer = (generate(model, PADDED, steps=3, **more) for more in ({}, {"tokenizer": object()}))
    assert route_of(cache_of(with_tokenizer)) == "fused"
    assert torch.equal(torch.stack(plain.logits), torch.stack(with_tokenizer.logits))


def naming(query, temperature=1, **kwargs):
    return query


def looking_up(query, **options):
    return options.get("temperature", 1), options["scaling"]


def handing_on(query, **kwargs):
    return naming(query, **kwargs)


@pytest.mark.parametrize(
    ("function", "reads_any"),
    [
        (naming, False),
        (looking_up, False),
        (handing_on, True),
        (partial(naming), True),
        (torch.no_grad()(naming), True),
    ],
)
def test_a_keyword_counts_unless_the_source_shows_that_it_is_ignored(function, reads_any):
    assert (is_read_by(function, "temperature"), is_read_by(function, "tokenizer")) == (True, reads_any)


def test_a_sink_for_each_query_is_fused():
    cache, query, states = filled(1)
    sinks = torch.randn(2, 4, 1, 1) + 5
    output, _ = AttentionInterface()[NAME](torch.nn.Module(), query, *states, None, sinks=sinks)
    assert route_of(cache) == "fused"
    weights = torch.cat([query @ cache.layers[0].keys.mT / 4, sinks], 3).softmax(3)[..., :-1]
    torch.testing.assert_close(output, (weights @ cache.layers[0].values).transpose(1, 2), rtol=0, atol=1e-3)


@pytest.mark.parametrize("settings", [None, OURS])
def test_under_our_name_an_unknown_keyword_reaches_the_models_own_function(settings, monkeypatch):
    def tempered(module, query, *arguments, temperature, **kwargs):
        return llama_eager(module, query / temperature, *arguments, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", tempered)
    models = [tiny_model("Llama", attention) for attention in (NAME, "eager")]
    for model in models:
        model.model.register_forward_pre_hook(
            lambda _, *call: (call[0], call[1] | {"temperature": 3}), with_kwargs=True
        )
    assert error_against_uncached(models[1], PADDED, generate(models[0], PADDED, settings, steps=3)) < TOLERANCE


def test_our_function_called_directly_refuses_an_unknown_tensor():
    _, query, states = filled(1)
    with pytest.raises(ValueError, match="block_indices"):
        AttentionInterface()[NAME](torch.nn.Module(), query, *states, None, block_indices=torch.zeros(1))


@pytest.mark.parametrize(
    ("kind", "attention"), [("bloom", "eager"), ("git", "eager"), ("gpt2", "sdpa"), ("llama", NAME)]
)
def test_models_that_cannot_run_under_our_name_get_their_default(kind, attention):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, num_hidden_layers=1), attn_implementation=NAME
        )
    assert model.config._attn_implementation == attention


def test_inline_attention_stays_causal_under_our_name():
    assert torch.equal(tiny_model("BLOOM", NAME)(**PADDED).logits, tiny_model("BLOOM", "eager")(**PADDED).logits)


@pytest.mark.parametrize("is_ours_inside", [True, False])
def test_another_librarys_wrapper_always_runs_and_is_named_if_it_costs_the_kernel(is_ours_inside, monkeypatch):
    cache, calls = CompressedTensorsCache(Config.dynamic()), []
    inner = ALL_ATTENTION_FUNCTIONS["sdpa"] if is_ours_inside else sdpa_attention_forward
    wrappers = {"sdpa": lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs)}
    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "_local_mapping", wrappers)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        generate(tiny_model(), PADDED, cache=cache, steps=3)
    assert (len(calls), route_of(cache)) == (6, "fused" if is_ours_inside else "dequantized")
    assert sum(__file__ in str(warning.message) for warning in caught) == (not is_ours_inside)


def test_an_unpickled_cache_installs_the_hooks():
    pickled = pickle.dumps(CompressedTensorsCache(Config.dynamic()))
    integration.uninstall()
    integration.install()  # As in a process that has only imported the package.
    assert route_of(cache_of(generate(tiny_model(), PADDED, cache=pickle.loads(pickled), steps=2))) == "fused"


@pytest.mark.parametrize(
    ("family", "settings", "options", "long_context", "reason"),
    [
        ("DiffLlama", {}, {}, PROMPT + 1, "values itself"),
        ("gpt-oss", {}, {"output_attentions": True}, PROMPT, "output_attentions"),
        ("DiffLlama", {}, {}, 2 * PROMPT, None),
        ("DiffLlama", {"fused_attention": False}, {}, PROMPT, None),
        ("Llama", {}, {"prefill_chunk_size": 32}, 32, None),
    ],
)
def test_dequantizing_a_long_context_is_mentioned_once(family, settings, options, long_context, reason, monkeypatch):
    monkeypatch.setattr(forward, "LONG_CONTEXT", long_context)
    model = tiny_model(family)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            generate(model, PADDED, OURS | settings, steps=4, **options)
    notices = [str(warning.message) for warning in caught if "dequantiz" in str(warning.message)]
    assert [reason in notice for notice in notices] == ([True] if reason else [])
