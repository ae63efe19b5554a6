import json
import subprocess
import sys

import pytest
import torch
from transformers import AttentionInterface, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_quant_cache import CompressedTensorsCache, integration
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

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


def test_a_config_alone_switches_the_cache_on():
    output = tiny_model().generate(**prompts(), cache_config=OURS, max_new_tokens=2, return_dict_in_generate=True)
    assert route_of(cache_of(output)) == "fused"


def test_other_backends_are_left_to_transformers():
    with pytest.raises(ValueError, match="Unknown quantization backend"):
        generate(tiny_model(), prompts(), {"backend": "other"})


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
        assert PreTrainedModel.__call__ is torch.nn.Module.__call__
        for kind, output in zip((None, "static"), hooked, strict=True):
            plain = generate(model, inputs, None, cache_implementation=kind)
            assert torch.equal(torch.stack(plain.logits), torch.stack(output.logits))
        assert route_of(cache_of(generate(model, inputs, cache=cache))) == "dequantized"
    finally:
        integration.install()


def test_importing_leaves_attention_and_compressed_tensors_alone():
    program = (
        "import sys, hf_quant_cache, transformers\n"
        "assert not hasattr(transformers.AttentionInterface()['sdpa'], '__wrapped__')\n"
        "assert 'compressed_tensors.modeling.kvcache' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
