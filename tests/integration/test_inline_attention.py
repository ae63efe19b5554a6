"""Models that multiply their keys and values themselves."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.integration import steps

from ..families import FAMILIES, make_attention_matter, prompts, tiny_model
from ..generation import OURS, assert_ran, cache_of, error_against_uncached, generate, logit_error, route_of

MODELS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 50},
    "mpt": {},
    "xglm": {"ffn_dim": 64},
}
PADDED = prompts(batch=2, padding=30)


@pytest.mark.parametrize(
    ("kind", "dtype", "mode", "limit"),
    [
        ("gpt_neo", torch.float32, torch.no_grad, 0.02),
        ("gpt_neo", torch.bfloat16, torch.inference_mode, 0.06),  # It casts its keys.
        ("mpt", torch.float32, torch.inference_mode, 0.006),
        ("xglm", torch.float32, torch.no_grad, 0.002),
    ],
)
def test_models_are_fused(native, kind, dtype, mode, limit):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **FAMILIES["BLOOM"][1] | MODELS[kind])
    model = make_attention_matter(AutoModelForCausalLM.from_config(config)).to(native.device, dtype)
    inputs = {name: tensor.to(native.device) for name, tensor in PADDED.items()}
    with mode():
        output = generate(model, inputs, steps=6, use_cache=True, prefill_chunk_size=48)
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output) < limit


def test_weights_that_are_asked_for_are_plain_tensors():
    output = generate(tiny_model("BLOOM"), PADDED, OURS, steps=3, output_attentions=True)
    assert (route_of(cache_of(output)), type(output.attentions[-1][0])) == ("dequantized", torch.Tensor)


@torch.no_grad()
def test_a_compiled_model_is_right():
    torch._dynamo.reset()
    model, cache, ids = tiny_model("BLOOM", num_hidden_layers=1), CompressedTensorsCache("int8"), prompts()["input_ids"]
    model(ids[:, :-1], **{CACHE_ARGUMENT: cache})
    logits = torch.compile(model, backend="eager")(ids[:, -1:], **{CACHE_ARGUMENT: cache}).logits
    assert logit_error(logits, model(ids).logits[:, -1:]) < 0.002
    assert route_of(cache) == "dequantized"


def in_place(scores):
    view = scores.view(-1, 3, 100)
    view *= 0.5
    view += BIAS[0, 0]
    return scores.masked_fill_(BIAS > 1, -torch.inf)


def assigned(scores):
    view = scores.view(-1, 100)
    view[:, :50] = 3.0
    return scores


def keys_changed_in_place(query, keys, values):
    keys = keys.half()
    transposed = keys.mT
    keys *= 2
    return (query.half() @ transposed).float().softmax(3) @ values


def with_scores(change):
    return lambda query, keys, values: change(query @ keys.mT).softmax(-1) @ values


BIAS = torch.randn(2, 1, 3, 100, generator=torch.Generator().manual_seed(0))
FUSED = {
    "scaled after a bias": with_scores(lambda scores: (BIAS + scores) / 4),
    "in place, through a view": with_scores(in_place),
    "einsum": lambda q, k, v: torch.einsum("bhst,bhtd->bhsd", torch.einsum("bhsd,bhtd->bhst", q, k).softmax(3), v),
}
DEQUANTIZED = {
    "capped": with_scores(torch.tanh),
    "negated": with_scores(lambda scores: scores * -1),
    "filled with a small number": with_scores(lambda scores: scores.masked_fill(BIAS > 0, 0.0)),
    "assigned": with_scores(assigned),
    "softmax over the queries": lambda q, k, v: (q @ k.mT).softmax(2) @ v,
    "no softmax": lambda q, k, v: q @ k.mT @ v / 100,
    "scaled weights": lambda q, k, v: ((q @ k.mT).softmax(3) * 2) @ v,
    "keys as values": lambda q, k, v: (q @ k.mT).softmax(3) @ k,
    "heads for sequences": lambda q, k, v: (q @ k.transpose(0, 1).mT).softmax(3) @ v,
    "keys changed in place": keys_changed_in_place,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FUSED | DEQUANTIZED)
def test_only_the_formula_is_fused_and_all_is_right(name, mode):
    torch.manual_seed(0)
    cache, query, states = CompressedTensorsCache("int8"), torch.randn(2, 2, 3, 32) / 4, torch.randn(2, 2, 2, 100, 32)
    formula, call = (FUSED | DEQUANTIZED)[name], steps.running.set(steps.Call(cache, wants_weights=False))
    try:
        with mode():
            cache.update(*states[..., :97, :], 0)
            output = formula(query, *cache.update(*states[..., 97:, :], 0))
    finally:
        steps.running.reset(call)
    assert route_of(cache) == ("fused" if name in FUSED else "dequantized")
    torch.testing.assert_close(output, formula(query, cache.layers[0].keys, cache.layers[0].values), rtol=0, atol=2e-3)
