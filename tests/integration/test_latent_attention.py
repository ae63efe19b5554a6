"""Models that cache one latent for each token attend to it without expanding it."""

import sys
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.deepseek_v3 import modeling_deepseek_v3

from hf_quant_cache import CompressedTensorsCache, integration, quantize_linears
from hf_quant_cache._compat import CACHE_ARGUMENT

from ..families import prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, error_against_uncached, generate, logit_error, route_of
from .test_architectures import MODES

LONG = 200  # Eight times the exact tokens, and more than MiniCPM3's latent has channels here.
IDS = prompts(batch=2, length=LONG + 6)["input_ids"]


def expanded_lengths(model, monkeypatch):
    """Of each `expand_kv` that really runs from now on. A hook would change the route."""
    lengths, linear = [], torch.nn.functional.linear
    weights = [module.weight for name, module in model.named_modules() if name.endswith("kv_b_proj")]

    def watched(states, weight, bias=None):
        lengths.extend(states.shape[2] for each in weights if each is weight)
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    return lengths


@pytest.mark.parametrize(
    ("family", "code", "limit"),
    [
        *(
            (family, code, limit)
            for family in ("DeepSeek V3", "MiniCPM3", "GLM 4 MoE Lite")
            for code, limit in (("int8", 0.01), ("int4", 0.16))
        ),
        ("DeepSeek V3", "fp8", 0.05),
        ("DeepSeek V3", "int2", 0.6),
    ],
)
def test_decoding_is_fused_and_as_accurate_as_expanding(native, family, code, limit, monkeypatch):
    model, inputs = (
        tiny_model(family, device=native.device),
        prompts(batch=2, length=LONG, padding=30, device=native.device),
    )
    expanding = generate(model, inputs, OURS | {"dtype": code, "fused_attention": False}, steps=6)
    lengths = expanded_lengths(model, monkeypatch)
    output = generate(model, inputs, OURS | {"dtype": code}, steps=6)
    assert [length for length in lengths if length > 2] == [LONG, LONG]
    assert_ran(cache_of(output), native)
    assert torch.equal(output.logits[0], generate(model, inputs, None, steps=1).logits[0])
    error = error_against_uncached(model, inputs, output)
    assert error < min(limit, 1.1 * error_against_uncached(model, inputs, expanding))


@pytest.mark.parametrize("mode", ["beams", "prompt lookup", "fixed size", "chunked prefill"])
def test_decoding_modes(native, mode):
    prompt_options, settings, options = MODES[mode]
    model, inputs = tiny_model("DeepSeek V3", device=native.device), prompts(**prompt_options, device=native.device)
    output = generate(model, inputs, OURS | settings, steps=8, **options)
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output) < TOLERANCE


def steps_and_error(model, sizes=(LONG, 1, 5), ids=IDS, between=lambda: None, **options):
    """The route of the steps after the first, and their error against the same steps on the default cache."""
    caches, logits = [CompressedTensorsCache("int8"), None], [[], []]
    with torch.no_grad():
        for tokens in ids.split(sizes, 1):
            for index, cache in enumerate(caches):
                output = model(tokens, use_cache=True, **{CACHE_ARGUMENT: cache}, **options)
                caches[index] = cache_of(output)
                logits[index].append(output.logits)
            between()
    return route_of(caches[0]), logit_error(*(torch.cat(each[1:], 1) for each in logits))


@pytest.mark.parametrize(
    ("tokens", "as_on_a_gpu", "route"), [(400, False, "fused"), (17, True, "fused"), (400, True, "dequantized")]
)
def test_a_long_step_takes_the_faster_form(tokens, as_on_a_gpu, route, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(integration.latent_attention, "_ALWAYS_FOLDING", set())
    ids = prompts(length=LONG + tokens)["input_ids"]
    taken, error = steps_and_error(tiny_model("DeepSeek V3"), (LONG, tokens), ids)
    assert (taken, error < TOLERANCE) == (route, True)


def projections(model):
    return [layer.self_attn.kv_b_proj for layer in model.model.layers]


def hooked(change, model):
    for linear in projections(model):
        linear.register_forward_hook(lambda _, __, output: change(output))
    return model


def with_lora(model, names=("default",)):
    config = LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_alpha=32)
    model = get_peft_model(model, config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    return model.eval()


def with_a_bias(model):
    for linear in projections(model):
        linear.bias = torch.nn.Parameter(torch.randn(linear.out_features), requires_grad=False)
    return model


def offloaded(model):
    return pytest.importorskip("accelerate").cpu_offload(model, "cpu")


def with_swapped_halves(model):
    class Swapped(type(model.model.layers[0].self_attn)):
        def expand_kv(self, latent, rotary):
            keys, values = super().expand_kv(latent, rotary)
            return keys, values.flip(3)

    for layer in model.model.layers:
        layer.self_attn.__class__ = Swapped
    return model


CHANGES = {
    "LoRA": (with_lora, "fused"),
    "offloaded": (offloaded, "fused"),
    "a linear hook": (partial(hooked, lambda output: 2 * output), "fused"),
    "a curved hook": (partial(hooked, lambda output: 8 * (output / 8).tanh()), "dequantized"),
    "a bias": (with_a_bias, "dequantized"),
    "a subclass that does more": (with_swapped_halves, "dequantized"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_projection_is_what_the_module_really_computes(change):
    make, expected = CHANGES[change]
    route, error = steps_and_error(make(tiny_model("MiniCPM3")))
    assert (route, error < TOLERANCE) == (expected, True)


def test_each_row_has_its_own_adapter():
    route, error = steps_and_error(with_lora(tiny_model("MiniCPM3"), ("a", "b")), adapter_names=["a", "b"])
    assert (route, error < TOLERANCE) == ("fused", True)


def test_fp8_weights_are_folded_too(monkeypatch):
    monkeypatch.setattr(integration.projection, "from_unit_vectors", None)  # It would cost a product of 64 rows.
    model = tiny_model("MiniCPM3")
    quantize_linears(model, [name for name, _ in model.named_modules() if name.endswith("proj") and "kv_b" not in name])
    route, error = steps_and_error(model)
    assert (route, error < 0.05) == ("fused", True)  # Folding skips the layer's rounding of its input.


@pytest.mark.parametrize("make", [lambda model: model, partial(hooked, torch.neg)], ids=["plain", "hooked"])
def test_weights_are_never_stale(make):
    model = make(tiny_model("MiniCPM3", num_hidden_layers=1))  # So the change leaves the stored latents right.
    route, error = steps_and_error(model, between=projections(model)[0].weight.data.neg_)
    assert (route, error < TOLERANCE) == ("fused", True)


def test_a_latent_without_a_rotary_part_is_fused_and_a_wider_one_is_expanded(monkeypatch):
    monkeypatch.setattr(modeling_deepseek_v3, "apply_rotary_pos_emb_interleave", lambda query, key, *_: (query, key))
    for changes, expected in (({"qk_rope_head_dim": 0}, "fused"), ({"kv_lora_rank": 640}, "dequantized")):
        route, error = steps_and_error(tiny_model("DeepSeek V3", **changes))
        assert (route, error < TOLERANCE) == (expected, True)


@pytest.mark.parametrize("options", [{}, {"output_attentions": True}])
def test_autocast(options):
    with torch.autocast("cpu", torch.bfloat16):
        route, error = steps_and_error(tiny_model("MiniCPM3", "eager"), **options)
    assert (route, error < 0.03) == ("dequantized" if options else "fused", True)


def test_a_gradient_of_the_projection_is_refused_and_not_lost():
    model, cache = tiny_model("MiniCPM3", "eager"), CompressedTensorsCache("int8")
    model(IDS[:, :LONG], **{CACHE_ARGUMENT: cache})
    projections(model)[-1].requires_grad_(True)
    for options in ({}, {"output_attentions": True}):
        with pytest.raises(ValueError, match="no gradient"):
            model(IDS[:, -1:], **{CACHE_ARGUMENT: cache}, **options).logits.sum().backward()


def test_a_lone_layer_is_fused_until_the_hooks_are_removed():
    model, cache, states = tiny_model("DeepSeek V3").model, CompressedTensorsCache("int8"), torch.randn(1, LONG + 2, 64)
    attention, angles = model.layers[0].self_attn, model.rotary_emb(states, torch.arange(LONG + 2)[None])

    def step(tokens):
        return attention(states[:, tokens], [each[:, tokens] for each in angles], None, **{CACHE_ARGUMENT: cache})[0]

    step(slice(LONG)), step(slice(LONG, -1))
    assert route_of(cache) == "fused"
    integration.uninstall()
    try:
        assert type(attention).expand_kv.__code__.co_filename == sys.modules[type(attention).__module__].__file__
        step(slice(-1, None))
    finally:
        integration.install()
    assert route_of(cache) == "mixed"
