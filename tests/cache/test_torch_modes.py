"""Gradients, autocast and inference mode, and steps that fail halfway."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.storage import pool

from ..families import prompts, tiny_model
from ..generation import TOLERANCE, assert_ran, cache_of, generate, logit_error, step_logits


def started(family="Llama", attention=None, **options):
    """A model, its cache, 200 tokens, and a function that feeds it those up to some position."""
    model, ids = tiny_model(family, attention), prompts(batch=2, length=200)["input_ids"]
    cache = CompressedTensorsCache(Config.dynamic(model_config=model.config), **options)

    def feed(stop):
        return model(ids[:, cache._length() : stop], **{CACHE_ARGUMENT: cache}).logits

    return model, cache, ids, feed


@pytest.mark.parametrize(
    ("options", "step"), [({}, 1), ({}, 30), ({"fused_attention": False}, 4), ({"max_cache_len": 200}, 30)]
)
@pytest.mark.parametrize("family", ["Llama", "DeepSeek V3"])
@pytest.mark.parametrize("trained", ["in the step", "in the prompt"])
def test_a_backward_pass_through_the_cache_raises(family, options, step, trained):
    model, _, ids, feed = started(family, **options)
    attention = model.model.layers[-1].self_attn
    projection = getattr(attention, "v_proj", None) or attention.kv_a_proj_with_mqa
    projection.requires_grad_(trained == "in the prompt")
    feed(100)
    projection.requires_grad_(trained == "in the step")
    logits = feed(100 + step)
    assert logit_error(logits, model(ids).logits[:, 100 : 100 + step]) < TOLERANCE
    with pytest.raises(ValueError, match="no gradient"):
        logits.sum().backward()


def test_a_prompt_keeps_its_gradients():
    model, _, ids, feed = started()
    weight = model.model.layers[0].self_attn.k_proj.weight.requires_grad_()
    gradients = [torch.autograd.grad(logits.square().sum(), weight)[0] for logits in (feed(200), model(ids).logits)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", ["Llama", "GPT-2"])
def test_autocast(native, family):
    model, inputs = tiny_model(family, device=native.device), prompts(length=100, device=native.device)
    with torch.autocast(native.device, torch.bfloat16):
        ours, stock = (generate(model, inputs, *config, steps=2, suppress_tokens=range(95)) for config in ([], [None]))
    assert_ran(cache_of(ours), native)
    assert logit_error(step_logits(ours), step_logits(stock)) < 0.05


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 200}], ids=str)
@pytest.mark.parametrize("edit", ["reset", "crop", "reorder", "repeat", "fork"])
def test_a_cache_from_inference_mode_goes_on_outside_it(monkeypatch, edit, options):
    monkeypatch.setenv("HF_QUANT_CACHE_BACKEND", "reference")  # Only torch's own operations would object.
    model, cache, ids, feed = started("Gemma 3", **options)
    with torch.inference_mode():
        feed(100)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([0, 2]))
    {
        "reset": cache.reset,
        "crop": lambda: cache.crop(-7),
        "reorder": lambda: [cache.reorder_cache(torch.tensor([1, 0])) for _ in range(2)],
        "repeat": lambda: (cache.batch_repeat_interleave(3), cache.batch_select_indices([1, 5])),
        "fork": cache.fork,
    }[edit]()
    assert logit_error(feed(110)[:, -1], model(ids).logits[:, 109]) < TOLERANCE


def interrupt(*_):
    raise KeyboardInterrupt


def held_by(cache):
    layers = [vars(layer) | {"keys": getattr(layer, "keys", None)} for layer in cache.layers]
    parts = [layer.get(name) for layer in layers for name in ("keys", "conv_states", "recurrent_states")]
    return [leaf.clone() for leaf in tree_leaves(parts) if leaf is not None]


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 400}], ids=str)
@pytest.mark.parametrize(("length", "step"), [(0, 100), (100, 1), (128, 40), (100, 280)])
@pytest.mark.parametrize(
    ("family", "place"), [("Gemma 3", "model.layers.0"), ("Qwen 3.5", "model.layers.0"), ("Falcon-H1", "lm_head")]
)
@torch.no_grad()
def test_an_interrupted_step_leaves_every_layer_as_it_was(options, length, step, family, place):
    model, cache, ids, feed = started(family, **options)
    if length:
        feed(length)
    before, used = held_by(cache), cache.stats().used_bytes
    with model.get_submodule(place).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ids.repeat(1, 2)[:, :step], **{CACHE_ARGUMENT: cache})
    after = held_by(cache)
    assert (len(after), cache.stats().used_bytes) == (len(before), used) and all(map(torch.equal, before, after))
    assert logit_error(feed(150), model(ids).logits[:, length:150]) < TOLERANCE


def test_a_failed_step_that_also_evicted_is_refused_until_a_reset(tmp_path):
    def evict_and_fail(*_):
        cache.layers[0].crop(-5)
        raise KeyboardInterrupt

    model, cache, ids, feed = started()
    feed(100)
    with model.model.layers[0].register_forward_hook(evict_and_fail), pytest.raises(KeyboardInterrupt):
        feed(102)
    for use in (lambda: feed(103), cache.fork, lambda: cache.save(tmp_path / "cache")):
        with pytest.raises(ValueError, match="interrupted"):
            use()
    cache.reset()
    assert logit_error(feed(100), model(ids).logits[:, :100]) < TOLERANCE


@pytest.mark.parametrize(("family", "fails_at"), [("Llama", 0), ("Llama", 1), ("Falcon-H1", 1)])
def test_a_step_that_finds_no_memory_leaves_the_cache_as_it_was(monkeypatch, family, fails_at):
    model, cache, ids, feed = started(family)
    feed(120)
    before, calls, empty_pages = [layer.keys for layer in cache.layers], iter(range(9)), pool.empty_pages
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="KV cache's pages"):
        patch.setattr(
            pool,
            "empty_pages",
            lambda layout, count, device: empty_pages(layout, 2**45 if next(calls) == fails_at else count, device),
        )
        feed(160)
    assert all(torch.equal(layer.keys, keys) for layer, keys in zip(cache.layers, before, strict=True))
    assert logit_error(feed(160), model(ids).logits[:, 120:160]) < TOLERANCE
