import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..calibration.subjects import tiny_model
from ..shared import shared_path
from .builders import KEY_SCALES, LLAMA, VALUE_SCALES, checkpoint, head_scales, per_layer, scheme, write_json

KEYS, VALUES = ((0.5,), (0.25,)), ((2.0,), (4.0,))
AUTOFP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}}
MODELOPT = {"quantization_config": {"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}}
LEGACY = {"compression_config": scheme(strategy="tensor")["quantization_config"]}


def quark(dtype="fp8_e4m3", **extra):
    output = {"output_tensors": {"dtype": dtype, "qscheme": "per_tensor", "is_dynamic": False, "symmetric": None}}
    layers = {"*k_proj": output, "*v_proj": output, "*q_proj": {"output_tensors": None}}
    section = {"quant_method": "quark", "export": {"kv_cache_group": ["*k_proj", "*v_proj"]}}
    return {"quantization_config": section | {"layer_quant_config": layers} | extra}


def load(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return Config.from_pretrained(folder), [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("config", "member", "before_rope"),
    [
        (scheme(strategy="tensor"), "{0}_scale", False),
        (scheme(strategy="tensor"), "qkv_proj.{0}_scale", False),
        (scheme(strategy="tensor"), "{0}_proj.output_scale", True),
        (LEGACY, "{0}_proj.output_scale", True),
        (LEGACY, "{0}_scale", True),
        (MODELOPT, "{0}_proj.{0}_scale", False),
        (AUTOFP8, "{0}_scale", True),
        (AUTOFP8, "{0}_proj.output_scale", True),
        (quark(), "{0}_proj.output_scale", True),
        (quark(), "{0}_scale", True),
        (quark(kv_cache_post_rope=True), "{0}_scale", False),
    ],
)
def test_each_layout(tmp_path, config, member, before_rope):
    tensors = per_layer(member.format("k"), KEYS) | per_layer(member.format("v"), VALUES)
    loaded, warned = load(checkpoint(tmp_path, config, tensors))
    assert (loaded.dtype, loaded.key_scales, loaded.value_scales, loaded.key_zero_points) == ("fp8", KEYS, VALUES, None)
    assert ["before RoPE" in message for message in warned] == [True] * before_rope


def test_one_scale_for_keys_and_values(tmp_path):
    loaded, warned = load(checkpoint(tmp_path, AUTOFP8, per_layer("kv_scale", [0.5, 0.25])))
    assert loaded.key_scales == loaded.value_scales == KEYS
    assert len(warned) == 1


def test_legacy_zero_points_are_zero_where_left_out(tmp_path):
    config = {"compression_config": scheme(strategy="tensor", type="int", symmetric=False)["quantization_config"]}
    tensors = per_layer("k_scale", KEYS) | per_layer("v_scale", VALUES)
    loaded, _ = load(
        checkpoint(tmp_path, config, tensors | per_layer("k_proj.output_zero_point", [[-3]], dtype=torch.int8))
    )
    assert (loaded.key_zero_points, loaded.value_zero_points) == (((-3,), (0,)), ((0,), (0,)))


def test_an_attention_group_stands_for_the_cache_scheme(tmp_path):
    group = {
        "targets": ["LlamaAttention"],
        "input_activations": scheme(type="int")["quantization_config"]["kv_cache_scheme"],
    }
    config = {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}}
    loaded, _ = load(checkpoint(tmp_path, config, head_scales() | per_layer("q_scale", [[1.0] * 4] * 2)))
    assert (loaded.dtype, loaded.key_scales) == ("int8", KEY_SCALES)


@pytest.mark.parametrize("stack", ["language_model.model.layers", "model.language_model.layers"])
def test_a_vision_tower_is_not_mistaken_for_the_language_model(tmp_path, stack):
    tower = "vision_tower.vision_model.encoder.layers.{}.self_attn"
    tensors = head_scales(stack + ".{}.self_attn") | {name: torch.zeros(7) for name in head_scales(tower)}
    loaded, _ = load(checkpoint(tmp_path, tensors=tensors, model={"model_type": "llava", "text_config": LLAMA}))
    assert (loaded.key_scales, loaded.value_scales) == (KEY_SCALES, VALUE_SCALES)


def test_layers_are_ordered_by_number(tmp_path):
    rows = tuple((1.0 + layer, 0.5) for layer in range(12))
    tensors = per_layer("k_scale", rows) | per_layer("v_scale", rows)
    assert load(checkpoint(tmp_path, tensors=tensors, model=LLAMA | {"num_hidden_layers": 12}))[0].key_scales == rows


@pytest.mark.parametrize(("family", "stores"), [("lfm2", [False, True]), ("gemma3n_text", [True, True, False])])
def test_a_layer_with_no_keys_of_its_own_needs_no_scales(tmp_path, family, stores):
    tensors = {name: scale for name, scale in head_scales().items() if stores[int(name.split(".")[2])]}
    loaded, _ = load(checkpoint(tmp_path, tensors=tensors, model=tiny_model(family).config.to_dict()))
    assert [bool(row) for row in loaded.key_scales] == stores
    assert loaded.layers[0].kind != "full_attention"


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = LLAMA | {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Homemade"}}
    folder, marker = checkpoint(tmp_path / "model", model=model), tmp_path / "ran"
    (folder / "homemade.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(marker)!r}, 'w').close()\n"
        "class Homemade(LlamaConfig):\n    model_type = 'homemade'\n"
    )
    loaded = Config.from_pretrained(folder)
    assert (loaded.key_scales, loaded.layers, marker.exists()) == (KEY_SCALES, None, False)
    assert len(Config.from_pretrained(folder, trust_remote_code=True).layers) == 2
    assert marker.exists()


@pytest.mark.parametrize(
    ("by_rank", "expected"), [([0.5], (0.5,)), ([0.5, 2.0], (0.5, 2.0)), ([0.5, 1.0, 4.0, 2.0], (1.0, 4.0))]
)
def test_vllm_ranks_become_heads(tmp_path, by_rank, expected):
    factors = {str(rank): {"1": 8 * scale, "0": scale} for rank, scale in enumerate(by_rank)}
    content = {"model_type": "llama", "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": factors}}
    write_json(checkpoint(tmp_path, {}, {}) / "kv_cache_scales.json", content)
    loaded = Config.from_pretrained(tmp_path)
    assert loaded.key_scales == loaded.value_scales == (expected, tuple(8 * scale for scale in expected))


def test_a_file_of_scales_that_is_named_outranks_the_checkpoints_scheme(tmp_path):
    content = {"kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.5, "1": 0.25}}}}
    write_json(checkpoint(tmp_path) / "kv_cache_scales.json", content)
    assert Config.from_pretrained(tmp_path).key_scales == KEY_SCALES
    assert Config.from_pretrained(tmp_path / "kv_cache_scales.json").key_scales == KEYS


def test_a_vllm_file_with_a_layer_missing_is_refused(tmp_path):
    content = {"kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.5}}}}
    write_json(checkpoint(tmp_path, {}, {}) / "kv_cache_scales.json", content)
    with pytest.raises(ValueError, match=r"scaling_factor\[0\]\[1\].*missing"):
        Config.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "dtype", "differs"),
    [
        ({"strategy": "token"}, "fp8", False),
        ({"strategy": "token", "type": "int", "symmetric": False}, "int8", False),
        ({"strategy": "group", "group_size": 16}, "fp8", False),
        ({"strategy": "group", "group_size": 8}, "fp8", True),
        ({"strategy": "token", "type": "int"}, "int8", True),
        ({"strategy": "tensor"}, "fp8", True),
    ],
)
def test_dynamic_schemes(tmp_path, changes, dtype, differs):
    loaded, warned = load(checkpoint(tmp_path, scheme(dynamic=True, **changes), {}))
    assert loaded == Config.dynamic(dtype, AutoConfig.for_model(**LLAMA))
    assert len(warned) == differs


def rotated(location):
    transform = {"config_groups": {"R3": {"type": "hadamard", "apply": [{"location": location}]}}}
    return {"quantization_config": scheme()["quantization_config"] | {"transform_config": transform}}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (scheme(num_bits=4, strategy="tensor_group", dynamic="local"), "NVFP4"),
        (scheme(num_bits=2, type="int"), "int2"),
        (scheme(strategy="channel"), "channel"),
        (rotated("k_cache"), "rotated keys.*R3"),
        (quark("fp6_e2m3"), "fp6_e2m3"),
        ({}, "no KV cache scheme"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "no KV cache scheme"),
    ],
)
def test_a_scheme_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, name):
    with pytest.raises(ValueError, match=rf"{name}.*calibrate.*dynamic\(\)"):
        Config.from_pretrained(checkpoint(tmp_path, config))


def test_a_rotation_that_is_folded_into_the_weights_is_accepted(tmp_path):
    assert Config.from_pretrained(checkpoint(tmp_path, rotated("weight_input"))).key_scales == KEY_SCALES


def test_modelopt_nvfp4_is_told_apart_by_its_own_file(tmp_path):
    checkpoint(tmp_path, MODELOPT, per_layer("k_proj.k_scale", KEYS) | per_layer("v_proj.v_scale", VALUES))
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"kv_cache_quant_algo": "NVFP4"}})
    with pytest.raises(ValueError, match="NVFP4"):
        Config.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("declared", "members", "cause"),
    [
        (LEGACY, ["{0}_proj.output_scale"], "before RoPE"),
        (MODELOPT, ["{0}_proj.{0}_scale", "{0}_proj.{0}_bias"], "bias"),
    ],
)
def test_scales_that_would_clip_open_whole_and_are_never_used(tmp_path, declared, members, cause):
    tensors = {}
    for member in members:
        tensors |= per_layer(member.format("k"), KEYS) | per_layer(member.format("v"), VALUES)
    loaded, [warning] = load(checkpoint(tmp_path / "model", declared, tensors))
    assert (loaded.key_scales, loaded.value_scales) == (KEYS, VALUES) and cause in warning
    loaded.save_pretrained(tmp_path / "alone")
    assert load(tmp_path / "alone") == (loaded, [warning])
    for config in (loaded, loaded.to_dict()):
        assert CompressedTensorsCache(config).config == Config("fp8", layers=loaded.layers)
    with pytest.raises(ValueError, match=cause):
        loaded.save_pretrained(tmp_path / "whole", tiny_model())


def test_modelopts_cast_without_scales_gets_dynamic_ones(tmp_path):
    loaded, [warning] = load(checkpoint(tmp_path, MODELOPT, {}))
    assert loaded == Config.dynamic("fp8", AutoConfig.for_model(**LLAMA)) and "without scales" in warning
    with pytest.raises(ValueError, match="v_scale` is missing"):
        Config.from_pretrained(checkpoint(tmp_path, MODELOPT, per_layer("k_proj.k_scale", KEYS)))


@pytest.mark.parametrize(
    ("name", "dtype", "scale", "zero_point", "warns"),
    [
        ("fp8_tensor", "fp8", "{0}_scale", None, False),
        ("fp8_head", "fp8", "{0}_scale", None, False),
        ("fp8_head_sharded", "fp8", "{0}_scale", None, False),
        ("int8_head", "int8", "{0}_scale", None, False),
        ("int8_head_asym", "int8", "{0}_scale", "{0}_zero_point", False),
        ("gemma3_fp8_head", "fp8", "{0}_scale", None, False),
        ("w_fp8dyn_kv_fp8", "fp8", "{0}_scale", None, False),
        ("w4a16_kv_fp8", "fp8", "{0}_scale", None, False),
        ("attn_fp8_head", "fp8", "{0}_scale", None, False),
        ("smollm2_int8_head", "int8", "{0}_scale", None, False),
        ("ct0.5.0_fp8", "fp8", "{0}_proj.output_scale", None, True),
        ("ct0.6.0_int8_asym", "int8", "{0}_scale", "{0}_proj.output_zero_point", True),
        ("modelopt_fp8", "fp8", "{0}_proj.{0}_scale", None, False),
    ],
)
def test_checkpoints_from_the_real_tools(name, dtype, scale, zero_point, warns):
    folder = shared_path("checkpoints", name)
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    loaded, warned = load(folder)

    def rows(member, side):
        names = (f"model.layers.{layer}.self_attn.{member.format(side)}" for layer in range(len(loaded.layers)))
        return tuple(tuple(tensors[name].float().flatten().tolist()) for name in names) if member else None

    assert (loaded.dtype, len(warned)) == (dtype, warns)
    assert (loaded.key_scales, loaded.value_scales) == (rows(scale, "k"), rows(scale, "v"))
    assert (loaded.key_zero_points, loaded.value_zero_points) == (rows(zero_point, "k"), rows(zero_point, "v"))


@pytest.mark.parametrize(("name", "cause"), [("r3_fp8_head", "rotated"), ("unquantized", "no KV cache scheme")])
def test_real_checkpoints_that_are_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        Config.from_pretrained(shared_path("checkpoints", name))
