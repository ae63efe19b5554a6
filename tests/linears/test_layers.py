import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from hf_quant_cache import formats, quantize_linears
from hf_quant_cache.linears import product

from ..families import make_attention_matter, prompts, tiny_model
from ..generation import assert_ran, cache_of, error_against_uncached, generate, logit_error
from ..integration.test_compressed_tensors import checkpoint as checkpoint
from .cases import assert_right


def fp8_names(model):
    return [name for name, weight in model.named_parameters() if weight.dtype == torch.float8_e4m3fn]


def uneven_layer_and_input(inputs=64, outputs=48, dtype=torch.float32):
    """Channels and tokens of very different sizes, which one scale in all cannot serve."""
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    layer.weight *= torch.logspace(-5, 1, outputs)[:, None]
    layer.bias.mul_(1e-9)
    return nn.Sequential(layer).to(dtype), (torch.randn(2, 5, inputs) * torch.logspace(-2, 2, 5)[:, None]).to(dtype)


@pytest.mark.parametrize("dtype", formats.MODEL_DTYPES)
@pytest.mark.parametrize("shape", [(64, 48), (50, 7)], ids=["aligned", "odd"])
def test_a_layer_multiplies_rounded_tokens_by_rounded_channels(native, dtype, shape, monkeypatch):
    model, tokens = uneven_layer_and_input(*shape, dtype)
    model[0].bias.normal_()
    weight, tokens = model[0].weight.float(), tokens.to(native.device)
    layer, kernels, calls = quantize_linears(model.to(native.device))[0], product.kernels_for(tokens.device), []
    error = layer.weight.cpu().float() * layer.weight_scale.cpu() - weight
    assert (error.abs() <= weight.abs() / 16 + layer.weight_scale.cpu() / 1024).all()
    monkeypatch.setattr(kernels, "multiply", lambda *given, run=kernels.multiply: calls.append(None) or run(*given))
    output = model(tokens)
    has_fp8_cores = native.device == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    assert kernels.__name__.endswith(native.name) and bool(calls) == (shape[1] == 7 or not has_fp8_cores)
    assert_right(output, tokens, layer.weight, layer.weight_scale, layer.bias, 0, 0.01 if has_fp8_cores else 1e-6)
    assert model(tokens[:0]).shape == (0, 5, shape[1])
    with pytest.raises(ValueError, match=f"of width {shape[0]} got"):
        model(tokens[..., 1:])


def test_ptpc_keeps_small_channels_that_one_scale_loses():
    def worst_channel(scaling):
        model, tokens = uneven_layer_and_input()
        expected = model(tokens)
        error = quantize_linears(model, scaling=scaling)(tokens) - expected
        return (error.norm(dim=(0, 1)) / expected.norm(dim=(0, 1))).max()

    assert worst_channel("ptpc") < 0.2 < 0.5 < worst_channel("tensor")


def test_zeros_stay_zeros_and_a_nan_stays_in_its_token():
    model, tokens = uneven_layer_and_input()
    model[0].bias = None
    model[0].weight[3] = tokens[0, 0] = 0
    tokens[1, 2, 0] = torch.nan
    output = quantize_linears(model)(tokens)
    assert not output[0, 0].any() and not output[0, :, 3].any()
    assert output.isnan().any(-1).nonzero().tolist() == [[1, 2]]


def test_mi300_gets_fnuz_weights_with_the_same_values(monkeypatch):
    model, tokens = uneven_layer_and_input()
    expected = quantize_linears(copy.deepcopy(model))(tokens)
    monkeypatch.setattr(formats, "uses_fnuz", lambda device: True)
    assert torch.equal(quantize_linears(model)(tokens), expected)
    assert model[0].weight.dtype == torch.float8_e4m3fnuz


@pytest.mark.parametrize(("family", "count"), [("Llama", 14), ("GPT-2", 8), ("T5", 28)])
def test_a_model_changes_in_place_and_generates(native, family, count):
    model, inputs = tiny_model(family, device=native.device), prompts(device=native.device)
    before = generate(model, inputs, steps=1).logits[0]
    assert quantize_linears(quantize_linears(model)) is model
    assert (len(fp8_names(model)), model.get_output_embeddings().weight.dtype) == (count, torch.float32)
    output = generate(model, inputs, steps=3)
    assert 0.005 < logit_error(output.logits[0], before) < 0.25
    assert error_against_uncached(model, inputs, output) < 0.25
    assert_ran(cache_of(output), native)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mamba", {"state_size": 8}),  # Multiplies by `dt_proj.weight`.
        (
            "rwkv",
            {"rescale_every": 1, "attention_hidden_size": 64, "intermediate_size": 64},
        ),  # Divides weights in place.
        ("bloom", {"n_head": 4, "pretraining_tp": 2, "slow_but_exact": True}),  # Slices them.
    ],
)
def test_a_model_that_reads_a_weight_without_calling_its_layer_is_still_right(model_type, settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=96, hidden_size=64, num_hidden_layers=3, **settings)
    model, ids = make_attention_matter(AutoModelForCausalLM.from_config(config)), prompts(length=12)["input_ids"]
    quantized = quantize_linears(copy.deepcopy(model))
    for _ in range(2):
        assert 0.005 < logit_error(quantized(ids).logits, model(ids).logits) < 0.25
    assert len(fp8_names(quantized)) == sum(isinstance(each, nn.Linear) for each in model.modules()) - 1


@pytest.mark.parametrize("layer", [nn.Linear(64, 48), Conv1D(48, 64)], ids=["Linear", "Conv1D"])
def test_a_running_model_reads_floats_in_its_own_dtype_also_when_compiled(layer):
    class Reader(nn.Sequential):
        def forward(self):
            return self[0].weight * 1

    expected, model = layer.weight.detach().bfloat16(), quantize_linears(Reader(layer)).bfloat16()
    for call in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(call(), expected, rtol=0.07, atol=1e-4)
        assert model[0].weight.dtype == torch.float8_e4m3fn


def test_layers_can_be_offloaded_afterwards():
    from accelerate import cpu_offload

    model, inputs = quantize_linears(tiny_model()), prompts(length=12)
    expected = model(**inputs).logits
    cpu_offload(model, execution_device="cpu")
    assert all(torch.equal(model(**inputs).logits, expected) for _ in range(2))


@pytest.mark.parametrize(
    ("ignore", "left"),
    [("down_proj", 12), (["layers.0"], 7), (["*_attn", "lm_head"], 6), (["re:.*(q|k)_proj$", "model.layers.1.mlp"], 7)],
)
def test_ignored_layers_are_left(ignore, left):
    assert len(fp8_names(quantize_linears(tiny_model(), ignore))) == left


def test_casts_copies_and_compilation_keep_the_codes_and_their_scales():
    model, tokens = uneven_layer_and_input()
    expected = quantize_linears(model)(tokens)
    cast = copy.deepcopy(model).half().to("cpu", torch.bfloat16)
    assert (cast[0].weight.dtype, cast[0].bias.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    assert torch.equal(cast[0].weight_scale, model[0].weight_scale)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(tokens), expected)


def test_layers_under_accelerates_hooks_and_a_kv_scheme(checkpoint):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, inputs = AutoModelForCausalLM.from_pretrained(checkpoint), prompts()
    add_hook_to_module(model.model.layers[0].mlp.up_proj, AlignDevicesHook("cpu"))
    before = model(**inputs).logits
    assert len(fp8_names(quantize_linears(model))) == 14
    assert logit_error(model(**inputs).logits, before) < 0.4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ignore": ["down_porj"]}, "names no linear layer"),
        ({"ignore": ["re:("]}, "no regular expression"),
        ({"ignore": [3]}, "must hold strings"),
        ({"ignore": "model"}, "no plain linear layer left"),
        ({"scaling": "block"}, "Choose one of: ptpc"),
        ({}, "layers.1.mlp.up_proj an FP8 linear: its weight is not finite"),
    ],
)
def test_a_refusal_changes_nothing(arguments, cause):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.inf
    with pytest.raises(ValueError, match=cause):
        quantize_linears(model, **arguments)
    assert not fp8_names(model)
