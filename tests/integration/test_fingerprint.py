"""A cache from a file goes on only with the weights that filled it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.integration.fingerprint import _may_be_same, fingerprint

from ..families import prompts, tiny_model
from ..generation import cache_of, generate

IDS = prompts()["input_ids"]


def call(model, cache, how):
    if how == "generate":
        ids = IDS[:, : cache.get_seq_length() + 10]
        generate(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, cache=cache, steps=1)
    else:
        (model.model if how == "base model" else model)(IDS[:, :10], **{CACHE_ARGUMENT: cache})
    return cache


def reloaded(cache, folder):
    cache.save(folder / "cache")
    return CompressedTensorsCache.load(folder / "cache")


@pytest.mark.parametrize("resumed_by", ["generate", "forward"])
@pytest.mark.parametrize("filled_by", ["cache_implementation", "generate", "forward", "base model"])
def test_another_model_is_refused_and_the_cache_stays_whole(filled_by, resumed_by, tmp_path):
    if filled_by == "cache_implementation":
        cache = cache_of(generate(tiny_model(), prompts(length=10), steps=1))
    else:
        cache = call(tiny_model(), CompressedTensorsCache(Config.dynamic()), filled_by)
    cache = reloaded(cache, tmp_path)
    with pytest.raises(ValueError, match="other weights than this LlamaForCausalLM"):
        call(tiny_model(seed=1), cache, resumed_by)
    assert call(tiny_model(), cache, resumed_by).get_seq_length() == 20


def test_a_live_or_emptied_cache_takes_any_model(tmp_path):
    first, second = tiny_model(), tiny_model(seed=1)
    cache = call(first, CompressedTensorsCache(Config.dynamic()), "forward")
    loaded = reloaded(cache, tmp_path)
    assert call(second, cache, "forward").get_seq_length() == 20
    loaded.reset()
    assert call(second, loaded, "forward")._model_fingerprint == fingerprint(second) != fingerprint(first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_same_weights_from_another_folder_and_in_another_dtype_agree(native, dtype, tmp_path):
    model = tiny_model(num_hidden_layers=40)
    model.save_pretrained(tmp_path)
    same = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(native.device)
    assert _may_be_same(fingerprint(model), fingerprint(same))


def test_a_fine_tune_and_a_rescaled_matrix_differ():
    tuned, rescaled = tiny_model(), tiny_model()
    for weight in tuned.parameters():
        weight += 0.02 * weight.std() * torch.randn_like(weight)
    rescaled.model.layers[1].self_attn.k_proj.weight *= 1.05
    assert not any(_may_be_same(fingerprint(tiny_model()), fingerprint(other)) for other in (tuned, rescaled))


def test_offloaded_weights_have_no_fingerprint():
    model = tiny_model()
    model.model.layers[1].to("meta")
    assert fingerprint(model) is None
