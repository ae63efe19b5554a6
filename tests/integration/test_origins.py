"""A history goes on only with the model that wrote it."""

import pytest
import torch
from safetensors.torch import load_file

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.cache.origin import Origin
from hf_quant_cache.integration import weights
from hf_quant_cache.integration.fingerprint import fingerprint

from ..families import PROMPT, prompts, tiny_model
from ..generation import OURS, cache_of, generate
from .test_identity import with_adapters

IDS = prompts()["input_ids"]


def empty():
    return CompressedTensorsCache(Config.dynamic())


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
        cache = call(tiny_model(), empty(), filled_by)
    cache = reloaded(cache, tmp_path)
    with pytest.raises(ValueError, match="other weights than this LlamaForCausalLM"):
        call(tiny_model(seed=1), cache, resumed_by)
    assert call(tiny_model(), cache, resumed_by).get_seq_length() == 20


@pytest.mark.parametrize("how", ["forward", "base model"])
def test_a_live_cache_refuses_other_weights_until_it_is_emptied(how):
    model = tiny_model()
    cache = call(model, call(tiny_model(), empty(), how), how)  # An equal model will do.
    model.model.layers[0].input_layernorm.weight[0] += 1
    with pytest.raises(ValueError, match="filled by a model with other weights"):
        call(model, cache, how)
    assert cache.get_seq_length() == 20
    cache.reset()
    assert call(model, cache, how).get_seq_length() == 10


def test_a_live_cache_may_change_adapters_and_then_belongs_to_neither(tmp_path):
    model = with_adapters(tiny_model(), "one", "two")
    cache = call(model, empty(), "forward")
    model.set_adapter("two")
    assert call(model, cache, "forward").get_seq_length() == 20
    for name in ("one", "two"):
        model.set_adapter(name)
        with pytest.raises(ValueError, match="other adapters"):
            call(model, reloaded(cache, tmp_path), "forward")


def test_a_file_is_checked_against_every_byte(tmp_path):
    model = tiny_model()
    cache = reloaded(call(model, empty(), "forward"), tmp_path)
    model.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1
    with pytest.raises(ValueError, match="other weights"):
        call(model, cache, "forward")


@pytest.mark.slow
@pytest.mark.parametrize("max_cache_len", [None, 100])
@pytest.mark.parametrize("whole", [True, False], ids=["model", "forward"])
def test_compiled_models_record_and_check_too(max_cache_len, whole, tmp_path):
    torch._dynamo.reset()
    models = [tiny_model(seed=seed, num_hidden_layers=1) for seed in (0, 1)]
    options = {"backend": "eager", "fullgraph": max_cache_len is not None}
    first, other = (torch.compile(model if whole else model.forward, **options) for model in models)
    cache = call(first, call(first, CompressedTensorsCache("int8", max_cache_len), "forward"), "forward")
    assert reloaded(cache, tmp_path)._origin.tokens[0, :, 0].tolist() == IDS[0, :10].tolist() * 2
    for _ in range(2):  # The second time, there is a graph already.
        loaded = reloaded(cache, tmp_path)
        with pytest.raises(ValueError, match="other weights"):
            call(other, loaded, "forward")
    assert call(first, loaded, "forward").get_seq_length() == 30


def test_a_cache_that_nobody_will_see_reads_no_weights(monkeypatch):
    monkeypatch.delattr(weights, "digest")
    assert tiny_model().generate(**prompts(), max_new_tokens=2, cache_config=OURS).shape[1] == PROMPT + 2


def test_a_file_of_version_3_is_checked_by_its_fingerprint():
    cache = call(tiny_model(), empty(), "forward")
    cache._origin = Origin(fingerprint=fingerprint(tiny_model()), is_from_file=True)
    with pytest.raises(ValueError, match="other weights"):
        call(tiny_model(seed=1), cache, "forward")
    assert call(tiny_model(), cache, "generate").get_seq_length() == 20


def test_a_file_holds_only_the_tokens_that_are_left(tmp_path):
    model, ids = tiny_model(), prompts(batch=2)["input_ids"]
    cache = CompressedTensorsCache("int8", 200)
    model(ids, **{CACHE_ARGUMENT: cache})
    cache.crop(-40)
    cache.batch_select_indices([1])
    reloaded(cache, tmp_path)
    assert load_file(tmp_path / "cache")["token_ids"].tolist() == ids[1:, :-40].tolist()
    for layer in cache.layers:  # As eviction does.
        layer.keys, layer.values = layer.keys[:, :, 5:], layer.values[:, :, 5:]
    reloaded(cache, tmp_path)
    assert (load_file(tmp_path / "cache")["token_ids"] == -1).all()
    cache.reset()
    reloaded(cache, tmp_path)
    assert not load_file(tmp_path / "cache")
