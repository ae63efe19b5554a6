"""Three and two bits, and a format for each layer."""

import json

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.ops import PagePool

from ..families import prompts, tiny_model
from ..generation import OURS, assert_ran, cache_of, error_against_uncached, generate
from .test_centres import offset_states


@pytest.mark.parametrize(("code", "error"), [("int3", 0.19), ("int2", 0.38)])
@pytest.mark.parametrize("width", [64, 80, 96, 128, 33])
def test_narrow_codes_are_packed_keep_their_accuracy_under_an_offset_and_survive_a_file(code, error, width, tmp_path):
    torch.manual_seed(0)
    cache, states = CompressedTensorsCache(Config.dynamic(code)), offset_states(4096, width)
    cache.update(states, states, 0)
    assert (cache.layers[0].keys - states).std() < error
    cache.save(tmp_path / "cache")
    assert torch.equal(CompressedTensorsCache.load(tmp_path / "cache").layers[0].values, cache.layers[0].values)
    if width in (64, 96, 128):
        assert 8 * cache.stats().used_bytes / (2 * states.numel()) <= int(code[3]) + 0.8
        assert 8 * cache.stats().allocated_bytes / (2 * states.numel()) <= 1.1 * (int(code[3]) + 0.8)


@pytest.mark.parametrize(
    ("settings", "clean_error"),
    [
        ({"dtype": "int3"}, 0.21),
        ({"dtype": "int2", "max_cache_len": 128}, 0.32),
        ({"dtype": "int4", "value_dtype": "int2"}, 0.26),
        ({"dtype": "int2", "layer_dtypes": {"0": "fp8", -1: "int8/int4"}}, 0.041),
    ],
    ids=str,
)
def test_generate(native, settings, clean_error):
    model, inputs = tiny_model(device=native.device, head_dim=64), prompts(batch=2, padding=9, device=native.device)
    output = generate(model, inputs, OURS | settings, prefill_chunk_size=40, disable_compile=True)
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output, torch.mean) == pytest.approx(clean_error, rel=0.3)


def test_each_layer_takes_the_bytes_of_its_own_format():
    model = tiny_model(num_hidden_layers=3, head_dim=64)
    config = Config.dynamic("int3", layer_dtypes={0: "int8", -1: "fp8"})
    assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    cache = cache_of(generate(model, prompts(length=128), config, steps=1))
    assert cache.config.layer_dtypes == ((0, "int8"), (2, "fp8"))
    extras = 2 * 68 + 24 * 132  # Centres and exact tokens.
    assert cache.stats().used_bytes == 2 * 2 * (128 * (68 + 28 + 68) + 2 * extras)


@pytest.mark.parametrize(
    ("layer_dtypes", "cause"),
    [
        ({2: "int8"}, "names layer 2, but the model has 2"),
        ({-3: "int8"}, "names layer -3"),
        ({0: "int8"}, "keeps no keys"),
        ({1: "int8", -1: "int4"}, "two formats"),
        ({1: "int7"}, "Unknown cache dtype 'int7'"),
        ({1: 8}, "Unknown cache dtype 8"),
        ({1: "fp8/int4"}, "differ only as integer"),
        ({"last": "int8"}, "must map layer indices"),
        (["int8"], "must map layer indices"),
    ],
)
def test_bad_layer_dtypes(layer_dtypes, cause):
    with pytest.raises(ValueError, match=cause):
        Config.dynamic("int3", tiny_model("Qwen 3.5").config, layer_dtypes=layer_dtypes)


def test_without_the_models_depth_an_index_is_still_checked():
    with pytest.raises(ValueError, match="needs the model's depth"):
        CompressedTensorsCache(Config.dynamic(layer_dtypes={-1: "int4"}))
    cache = CompressedTensorsCache(Config.dynamic(layer_dtypes={2: "int4"}))
    with pytest.raises(ValueError, match="names layer 2, but the model has 2"):
        tiny_model()(**prompts(), **{CACHE_ARGUMENT: cache})


def test_static_scales_are_refused():
    for build in (lambda: Config("int3", [[1.0]], [[1.0]]), lambda: PagePool(1, 16, 1, 64, "int2", key_scales=1.0)):
        with pytest.raises(ValueError, match="needs dynamic scales"):
            build()
    with pytest.raises(ValueError, match="needs dynamic scales"):
        Config("int8", [[1.0]], [[1.0]], layer_dtypes={0: "int4"})
