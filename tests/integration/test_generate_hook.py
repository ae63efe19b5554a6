import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel, pipeline
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_quant_cache import CompressedTensorsCache, integration
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.integration import cache_request
from hf_quant_cache.integration.patches import PATCHES

from ..calibration.subjects import saved_model
from ..families import prompts, tiny_model
from ..generation import OURS, cache_of, generate, route_of


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        (OURS, torch.int8),
        (OURS | {"dtype": "fp8"}, torch.float8_e4m3fn),
        (Config.dynamic("fp8_e5m2"), torch.float8_e5m2),
        (Config.dynamic("fp8").to_dict() | {"offloading": True}, torch.float8_e4m3fn),
    ],
)
def test_forms_of_cache_config(settings, dtype):
    before = repr(settings)
    cache = cache_of(generate(tiny_model(), prompts(), settings, steps=3))
    assert (cache._quantized_key_cache[-1].dtype, route_of(cache)) == (dtype, "fused")
    assert repr(settings) == before


def test_a_saved_generation_config_keeps_the_cache(tmp_path):
    model = tiny_model()
    config = Config("int8", [[0.03], [0.04]], [[0.05, 0.06]] * 2)
    GenerationConfig(cache_implementation="quantized", cache_config=config).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["cache_config"]["dtype"] == "int8"
    model.generation_config = GenerationConfig.from_pretrained(tmp_path)
    for _ in range(2):  # The first call must not use it up.
        cache = cache_of(generate(model, prompts(), None, steps=3))
        assert (cache.config.value_scales, route_of(cache)) == (config.value_scales, "fused")


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (OURS | {"nbits": 4}, {}, r"\['nbits'\].*valid keys.*fused_attention"),
        (OURS | {"dtype": "int7"}, {}, "int8, fp8, fp8_e5m2"),
        (OURS | {"max_cache_len": 0}, {}, "positive integer"),
        (OURS | {"max_cache_len": "64"}, {}, "positive integer"),
        (OURS | {"fused_attention": "no"}, {}, "True or False"),
        (OURS | {"max_cache_len": 64, "offloading": True}, {}, "Choose one"),
        (OURS | {"max_cache_len": 24}, {}, "109 tokens, but max_cache_len is 24"),
        (OURS, {"use_cache": False}, "use_cache"),
        (OURS, {"max_cache_len": 64}, "inside `cache_config`"),
        (Config("int8", [[1.0]] * 3, [[1.0]] * 3), {}, "3 layers.*another model"),
        (Config("int8", [[1.0]], [[1.0]]), {}, "layer 1.*another model"),
        (Config("int8", [[1.0] * 3] * 2, [[1.0] * 3] * 2), {}, "3 scales.*2 KV heads.*another model"),
    ],
)
def test_bad_requests(settings, options, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model(), prompts(), settings, **options)


def test_a_cache_that_is_too_small_is_refused_before_the_first_step():
    cache = CompressedTensorsCache(Config.dynamic(), max_cache_len=24)
    with pytest.raises(ValueError, match="max_cache_len is 24"):
        generate(tiny_model(), prompts(), cache=cache)
    assert cache.get_seq_length() == 0


def test_flash_attention_is_refused_with_a_fixed_size():
    model = tiny_model()
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match="Flash attention"):
        generate(model, prompts(), OURS | {"max_cache_len": 128})


def test_layers_of_another_kind_are_refused():
    with pytest.raises(ValueError, match="'reference_sliding_attention'"):
        CompressedTensorsCache(Config("int8", layers=[["reference_sliding_attention", None, 1]]))


def cache_for(model=None, **settings):
    model = model or tiny_model()
    return cache_of(model.generate(**prompts(), max_new_tokens=2, return_dict_in_generate=True, **settings))


@pytest.mark.parametrize("implementation", [None, "quantized"])
@pytest.mark.parametrize(
    ("settings", "name"),
    [(OURS, "int8"), ("int4", "int4"), ("int8/int4", "int8/int4"), ({"dtype": "int4"}, "int4")],
)
def test_one_argument_switches_the_cache_on(implementation, settings, name):
    cache = cache_for(cache_config=settings, cache_implementation=implementation)
    assert (cache.config._format, route_of(cache)) == (name, "fused")


def test_a_name_survives_a_saved_generation_config_and_a_pipeline(tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(CompressedTensorsCache, "_add_layer", _noting(CompressedTensorsCache._add_layer, built))
    GenerationConfig(cache_config="int3").save_pretrained(saved_model(tmp_path))
    generator = pipeline("text-generation", str(tmp_path), device="cpu")
    generator("w1 w2", max_new_tokens=2)
    generator("w1 w2", max_new_tokens=2, cache_config="int4")
    pipeline("text-generation", str(tmp_path), device="cpu", cache_config="fp8")("w1 w2", max_new_tokens=2)
    assert [(cache.config.dtype, route_of(cache)) for cache in built[::2]] == [
        (name, "fused") for name in ("int3", "int4", "fp8")
    ]


def _noting(method, instances):
    return lambda self, *arguments: instances.append(self) or method(self, *arguments)


@pytest.mark.parametrize("has_quanto", [False, True])
def test_what_is_meant_for_another_backend_is_left_to_transformers(monkeypatch, has_quanto):
    monkeypatch.setattr(cache_request, "is_optimum_quanto_available", lambda: has_quanto)
    model = tiny_model()
    for settings in ({"nbits": 4}, {"backend": "hqq", "dtype": "int4"}):
        assert not cache_request.is_ours(model, "quantized", settings)
    assert not cache_request.is_ours(model, "static", {"batch_size": 1, "max_cache_len": 8})
    assert cache_request.is_ours(model, "quantized", None) != has_quanto
    if not has_quanto:
        assert cache_for(cache_implementation="quantized").config == Config.dynamic("int8", model.config)
    with pytest.raises(ValueError, match="Unknown quantization backend"):
        generate(model, prompts(), {"backend": "other"})


@pytest.mark.parametrize("implementation", ["static", "dynamic", "offloaded"])
def test_another_implementation_contradicts_our_config(implementation):
    with pytest.raises(ValueError, match=f"'{implementation}'` contradicts"):
        cache_for(cache_config="int4", cache_implementation=implementation)


@pytest.mark.parametrize("default", ["int4", Config.dynamic("int4")])
def test_the_call_wins_over_the_models_defaults(default):
    model = tiny_model()
    model.generation_config.cache_implementation = "static"
    assert route_of(cache_for(model, cache_config="int4")) == "fused"
    vars(model.generation_config).update(cache_implementation="quantized", cache_config=default)
    assert type(cache_for(model, cache_implementation="dynamic")) is DynamicCache


def test_hooks_are_idempotent_removable_and_change_nothing_for_other_caches():
    model, inputs = tiny_model(), prompts(batch=2, padding=3)
    for _ in range(2):
        integration.install()
        cache = CompressedTensorsCache(Config.dynamic())
    assert AttentionInterface()["sdpa"].__wrapped__ is sdpa_attention_forward
    hooked = [generate(model, inputs, None, cache_implementation=kind) for kind in (None, "static")]
    integration.uninstall()
    try:
        assert AttentionInterface()["sdpa"] is sdpa_attention_forward
        assert not hasattr(GenerationMixin._prepare_cache_for_generation, "__wrapped__")
        assert not hasattr(AttentionInterface.get_interface, "__wrapped__")
        assert not hasattr(PreTrainedModel._load_pretrained_model, "__wrapped__")
        assert PreTrainedModel.__call__ is torch.nn.Module.__call__
        for kind, output in zip((None, "static"), hooked, strict=True):
            plain = generate(model, inputs, None, cache_implementation=kind)
            assert torch.equal(torch.stack(plain.logits), torch.stack(output.logits))
        assert route_of(cache_of(generate(model, inputs, cache=cache))) == "dequantized"
    finally:
        integration.install()


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_each_patched_function_takes_what_its_wrapper_relies_on(patch):
    patch.check()
    with pytest.raises(ImportError, match=f"`{patch.name}_renamed` in .* is missing"):
        replace(patch, name=f"{patch.name}_renamed").check()
    if patch.name not in ("__call__", "forward"):  # Those take anything.
        with pytest.raises(ImportError, match="no longer takes"):
            replace(patch, parameters=f"{patch.parameters} other").check()


def test_importing_leaves_attention_and_compressed_tensors_alone():
    program = (
        "import sys, hf_quant_cache, transformers\n"
        "assert not hasattr(transformers.AttentionInterface()['sdpa'], '__wrapped__')\n"
        "assert 'compressed_tensors.modeling.kvcache' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
