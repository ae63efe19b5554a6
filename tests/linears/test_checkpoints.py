"""Saving FP8 linears, and running the checkpoints of others."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter
from transformers.quantizers import HfQuantizer

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import formats, load_fp8, quantize_linears
from hf_quant_cache.integration.identity import identity_of
from hf_quant_cache.linears import saving
from hf_quant_cache.linears.layers import FP8Weights
from hf_quant_cache.linears.reference import Rounding

from ..families import prompts, tiny_model
from ..generation import logit_error
from ..integration.test_compressed_tensors import checkpoint as checkpoint
from ..shared import shared_path
from .cases import FP8
from .test_experts import llama4

INPUTS = prompts(length=12)
KEEPS_EXPERTS = hasattr(HfQuantizer, "serialized_names")


def fp8_layers(model):
    return {path: module for path, module in model.named_modules() if isinstance(module, FP8Weights)}


def loaded_whole(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def forbid_widening(monkeypatch):
    from transformers.integrations import compressed_tensors, finegrained_fp8

    monkeypatch.setattr(compressed_tensors.DecompressExperts, "convert", None)
    monkeypatch.setattr(finegrained_fp8.Fp8Dequantize, "convert", None)
    monkeypatch.setattr(FP8Weights, "store", None)


@pytest.mark.parametrize(
    ("family", "stored"), [("Llama", 13), ("Mixtral", 19), ("Llama 4", 25), ("gpt-oss", 7), ("GPT-2", 0)]
)
def test_plain_transformers_loads_a_saved_model_and_we_get_it_back(tmp_path, monkeypatch, family, stored):
    model = llama4() if family == "Llama 4" else tiny_model(family, tie_word_embeddings=family == "Llama")
    expected = quantize_linears(model, ["layers.1.self_attn.o_proj"] if stored else [])(**INPUTS).logits
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    assert sum(each.dtype == FP8 for each in load_file(tmp_path / "model.safetensors").values()) == stored
    # It rounds the activations of linear layers alone.
    assert logit_error(loaded_whole(tmp_path)(**INPUTS).logits, expected) < (1e-5 if family == "Llama" else 0.15)
    is_exact = family in ("Llama", "Llama 4") or (family == "Mixtral" and KEEPS_EXPERTS)
    if is_exact:
        forbid_widening(monkeypatch)
    again = load_fp8(tmp_path)
    assert fp8_layers(again).keys() == fp8_layers(model).keys()
    assert logit_error(again(**INPUTS).logits, expected) <= (0 if is_exact else 0.1)
    assert not is_exact or identity_of(again) == identity_of(model)


def test_a_bfloat16_model_keeps_its_scales_whole_also_in_shards_and_from_mi300(tmp_path, monkeypatch):
    expected = quantize_linears(tiny_model(dtype=torch.bfloat16))
    with monkeypatch.context() as patch:
        patch.setattr(formats, "uses_fnuz", lambda device: True)
        quantize_linears(tiny_model(dtype=torch.bfloat16)).save_pretrained(tmp_path, max_shard_size="30KB")
    model = load_fp8(tmp_path)
    for path, layer in fp8_layers(expected).items():
        assert torch.equal(model.get_submodule(path).dequantized(), layer.dequantized())
        assert torch.equal(model.get_submodule(path).weight_scale, layer.weight_scale)


def test_16_bit_files_are_quantized_without_a_detour_through_float32(tmp_path, monkeypatch):
    tiny_model("Mixtral", dtype=torch.bfloat16).save_pretrained(tmp_path)
    expected = quantize_linears(loaded_whole(tmp_path, dtype=torch.float32), "o_proj")
    seen, store = set(), FP8Weights.store
    monkeypatch.setattr(FP8Weights, "store", lambda layer, weight: seen.add(weight.dtype) or store(layer, weight))
    model = load_fp8(tmp_path, ignore="o_proj", dtype=torch.float32)
    assert seen == {torch.bfloat16} and identity_of(model) == identity_of(expected)
    assert {layer.dequantized().dtype for layer in fp8_layers(model).values()} == {torch.float32}


@pytest.mark.parametrize("source", ["checkpoint", "file", "afterwards"])
def test_the_kv_scales_are_saved_beside_the_weights(checkpoint, tmp_path, source):
    config = Config.from_pretrained(checkpoint)
    if source != "checkpoint":
        tiny_model().save_pretrained(checkpoint := tmp_path / "plain")
    if source == "file":
        config.save_pretrained(checkpoint)
    model = quantize_linears(AutoModelForCausalLM.from_pretrained(checkpoint))
    if source == "afterwards":
        config.save_pretrained(tmp_path / "saved", model)
    else:
        model.save_pretrained(tmp_path / "saved")
    saved = Config.from_pretrained(tmp_path / "saved")
    assert (saved.key_scales, saved.value_scales) == (config.key_scales, config.value_scales)
    assert len(fp8_layers(quantize_linears(loaded_whole(tmp_path / "saved")))) == 14


@pytest.mark.parametrize("has_run", [False, True])
def test_llm_compressors_codes_and_scales_are_kept(has_run):
    folder = shared_path("checkpoints/w_fp8dyn_kv_fp8")
    model, plain = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for _ in range(2))
    expected = (model if has_run else plain)(**INPUTS).logits
    assert logit_error(quantize_linears(model)(**INPUTS).logits, expected) < 1e-5
    tensors, layers = load_file(folder / "model.safetensors"), fp8_layers(model)
    assert len(layers) == 14
    for path, layer in layers.items():
        assert torch.equal(layer.weight.float(), tensors[f"{path}.weight"].float()) and layer.weight.dtype == FP8
        assert torch.equal(layer.weight_scale, tensors[f"{path}.weight_scale"].float())


def write_with_blocks(folder, model, block, method):
    """Returns the model with the weights that the files stand for. Each block has a scale of its own size."""
    model.save_pretrained(folder)
    tensors, widened = load_file(folder / "model.safetensors"), {}
    for name, weight in [(name, each) for name, each in tensors.items() if "layers" in name and each.ndim == 2]:
        if name.endswith("gate.weight"):
            continue
        rows, columns = block or weight.shape
        scales = (
            weight.abs().max() / 448 * (1 + 3 * torch.rand(-(-len(weight) // rows), -(-weight.shape[1] // columns)))
        )
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(FP8)
        tensors[name + ("_scale_inv" if method == "fp8" else "_scale")] = scales if block else scales[0]
        widened[name] = tensors[name].float() * spread
    save_file(
        {name: each for name, each in (tensors | widened).items() if "_scale" not in name}, folder / "model.safetensors"
    )
    expected = AutoModelForCausalLM.from_pretrained(folder)(**INPUTS).logits
    save_file(tensors, folder / "model.safetensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "block" if block else "tensor", "block_structure": block}
    section = {"quant_method": method} | (
        {"weight_block_size": block}
        if method == "fp8"
        else {"format": "float-quantized", "quantization_status": "compressed", "ignore": ["lm_head"]}
        | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    )
    edit_config(folder, lambda config: config.update(quantization_config=section))
    return expected


@pytest.mark.parametrize(
    ("method", "block"), [("fp8", [128, 128]), ("compressed-tensors", [128, 128]), ("compressed-tensors", None)]
)
def test_scales_for_blocks_or_tensors_run_without_widening(tmp_path, monkeypatch, method, block):
    family = "Mixtral" if KEEPS_EXPERTS or method == "fp8" else "Llama"
    expected = write_with_blocks(tmp_path, tiny_model(family, intermediate_size=256), block, method)
    forbid_widening(monkeypatch)
    model = load_fp8(tmp_path)
    assert logit_error(model(**INPUTS).logits, expected) < 1e-5
    assert {layer.rounding for layer in fp8_layers(model).values()} == {Rounding.UNROUNDED}
    assert all(each.dtype == FP8 for each in model.model.layers.parameters() if each.numel() > 128)
    if block:
        with pytest.raises(ValueError, match="scales are for blocks"):
            model.save_pretrained(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("member", "value", "cause"), [("weight", -torch.nan, "weight is"), ("weight_scale", torch.inf, "scales are")]
)
def test_a_checkpoint_that_is_not_finite_is_refused(tmp_path, member, value, cause):
    model = quantize_linears(tiny_model())
    getattr(model.model.layers[1].mlp.up_proj, member)[3, 0] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"layers.1.mlp.up_proj an FP8 linear: its {cause} not finite"):
        load_fp8(tmp_path)


def test_a_checkpoint_that_lacks_a_scale_is_refused(tmp_path):
    quantize_linears(tiny_model()).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks the scales .*layers\.1\.mlp\.up_proj"):
        load_fp8(tmp_path)


def test_other_formats_are_refused():
    model = AutoModelForCausalLM.from_pretrained(shared_path("checkpoints/w4a16_kv_fp8"))
    with pytest.raises(ValueError, match="quantized already, in another format"):
        quantize_linears(model)


@pytest.mark.parametrize("path", ["self_attn.k_proj", "mlp.experts.down_proj"])
def test_a_models_identity_has_the_codes_and_the_scales(path):
    model = tiny_model("Mixtral")
    identities = [identity_of(model), identity_of(quantize_linears(model))]
    layer = model.model.layers[0].get_submodule(path)
    for tensor in (layer.weight_scale, layer.weight.view(torch.uint8)):
        tensor.view(-1)[5] //= 2
        identities.append(identity_of(model))
    assert len(set(map(str, identities))) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_of_floats_is_no_longer_mapped(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    model = load_fp8(tmp_path)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_model_that_begins_with_a_linear_layer_keeps_its_dtype(tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    model.model._modules["embed_tokens"] = model.model._modules.pop("embed_tokens")
    assert quantize_linears(model).dtype == model.model.dtype == torch.bfloat16
    model.save_pretrained(tmp_path)
    assert loaded_whole(tmp_path).dtype == torch.bfloat16 and model.half().dtype == torch.float16


def test_weights_that_loading_splits_are_saved_whole(tmp_path):
    model = tiny_model()
    names = [f"mlp.{name}_proj.weight" for name in ("gate", "up")]
    model._weight_conversions = [WeightConverter("mlp.gate_up_proj.weight", names, [Chunk(dim=0)])]
    expected = quantize_linears(model, "layers.0.mlp.up_proj")(**INPUTS).logits
    model.save_pretrained(tmp_path)
    assert torch.equal(load_fp8(tmp_path)(**INPUTS).logits, expected)


def test_a_checkpoint_that_transformers_could_not_split_is_not_written(tmp_path, monkeypatch):
    names = [f"mlp.{name}_proj.weight" for name in ("gate", "up")]
    split = WeightConverter("mlp.gate_up_proj.weight", names, [Chunk(dim=0)])
    monkeypatch.setattr(saving, "get_model_conversion_mapping", lambda model: [split])
    with pytest.raises(ValueError, match=r"could not load it, since it splits mlp\.gate_up_proj"):
        quantize_linears(tiny_model(), "mlp").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
