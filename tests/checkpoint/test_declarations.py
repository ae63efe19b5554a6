"""What a config says of a scheme and of the layers that it covers."""

import shutil

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.checkpoint import CheckpointFiles
from hf_quant_cache.checkpoint.geometry import read_geometry
from hf_quant_cache.integration.cache_request import resolve

from ..calibration.subjects import saved_model, tiny_model
from .builders import KEY_SCALES, LLAMA, checkpoint, per_layer, scheme, write_json
from .test_writing import IDS

UNKNOWN_MODEL = LLAMA | {"model_type": "with_its_own_code"}


def modelopt(algorithm):
    return "hf_quant_config.json", {"quantization": {"kv_cache_quant_algo": algorithm}}


@pytest.mark.parametrize("method", ["compressed-tensors", "fp8", "modelopt"])
def test_a_scheme_named_none_is_no_scheme(tmp_path, method):
    checkpoint(tmp_path, {"quantization_config": {"quant_method": method, "kv_cache_scheme": "None"}})
    name, content = modelopt("none")
    write_json(tmp_path / name, content)
    with pytest.raises(ValueError, match="has no KV cache scheme"):
        Config.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        modelopt("NVFP4"),
        ("kv_cache_scales.json", {"kv_cache": {"dtype": "float8_e4m3fn"}}),
        ("kv_cache_config.json", {"format_version": 99, "dtype": "fp8"}),
    ],
)
def test_another_dtype_needs_none_of_the_scales(tmp_path, name, content):
    write_json(tmp_path / name, content)
    model = AutoModelForCausalLM.from_pretrained(saved_model(tmp_path))
    config, _ = resolve(model, {"dtype": "int4"})
    assert (config.dtype, config.is_dynamic) == ("int4", True)
    for settings in [{}] if "NVFP4" in str(content) else [{}, {"dtype": "fp8"}]:
        with pytest.raises(ValueError, match="scales cannot be used"):
            resolve(model, settings)


def test_another_dtype_needs_none_of_the_files(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved_model(tmp_path / "model"))
    model.config.update(scheme())
    shutil.rmtree(tmp_path / "model")
    assert resolve(model, {"dtype": "int8"})[0] == resolve(tiny_model(), {})[0]


def test_sparse_attention_has_scales_and_the_shapes_that_it_caches(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2, "q_lora_rank": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 12, "v_head_dim": 6}
    index = {"qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "index_n_heads": 2, "index_head_dim": 8}
    config = AutoConfig.for_model("deepseek_v32", **sizes, **heads, **index)
    scales = per_layer("k_scale", [[0.5], [0.25]]) | per_layer("v_scale", [[1], [2]])
    checkpoint(tmp_path, scheme(strategy="tensor"), scales, config.to_dict())
    assert Config.from_pretrained(tmp_path).key_scales == ((0.5,), (0.25,))

    cache = DynamicCache(config=config)
    AutoModelForCausalLM.from_config(config)(IDS, **{CACHE_ARGUMENT: cache})
    cached = tuple((layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3]) for layer in cache.layers)
    assert read_geometry(CheckpointFiles(tmp_path), config.to_dict()).shapes == cached


def test_a_model_with_its_own_names_for_layers(tmp_path):
    checkpoint(tmp_path, model=UNKNOWN_MODEL | {"layer_types": ["mamba", "attention"]})
    assert Config.from_pretrained(tmp_path).key_scales == ((), KEY_SCALES[1])


@pytest.mark.parametrize(
    ("kinds", "cause"),
    [(["full_attention", "folded_attention"], "'folded_attention'"), (["conv", "conv"], "none of its layers")],
)
def test_scales_are_never_dropped_without_a_word(tmp_path, kinds, cause):
    with pytest.raises(ValueError, match=cause):
        Config.from_pretrained(checkpoint(tmp_path, model=UNKNOWN_MODEL | {"layer_types": kinds}))
