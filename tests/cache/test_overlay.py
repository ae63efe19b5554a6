"""What dynamic integer formats take from a prompt: a centre, and where the padding ends."""

import gc
import weakref

import pytest
import torch
from transformers import AttentionInterface

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.evaluation.peers import PEERS

from ..families import prompts, tiny_model
from ..generation import OURS, assert_ran, cache_of, generate

pytestmark = pytest.mark.parametrize("code", ["int8", "int4"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def offset_states(tokens, width=64, offset=60.0):
    """With a large constant in a few channels, as the keys of Qwen 2 have."""
    states = torch.randn(2, 2, tokens, width)
    states[..., [3, width - 5]] += offset
    return states


def read_back(code, native, prompt, later, is_real=None, attends=True, **options):
    """The errors of the prompt's keys, and of later ones, once none of them is recent."""
    cache, states = CompressedTensorsCache(Config.dynamic(code), **options), prompt.to(native.device)
    returned = cache.update(states, states, 0)
    if attends:
        mask = is_real
        if is_real is not None:
            mask = torch.nn.functional.pad(is_real, (0, returned[0].shape[2] - is_real.shape[1]))[:, None, None]
        AttentionInterface()["sdpa"](
            None, states[:, :, :1], *returned, mask if mask is None else mask.to(native.device)
        )
    for states in (later, later[:, :, :20]):
        cache.update(states.to(native.device), states.to(native.device), 0)
    assert cache.stats().backend == native.name
    errors = cache.layers[0].keys.cpu()[:, :, :-20] - torch.cat([prompt, later], 2)
    return errors.split([prompt.shape[2], later.shape[2]], 2)


def size(errors):
    return errors.double().square().mean().sqrt()


def plain_error(code, states):
    """With only a minimum and a maximum for each token."""
    return size(PEERS[f"min-max-{code}"].round_trip(states) - states)


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 300}, {"offloading": True}], ids=str)
@pytest.mark.parametrize("width", [64, 80, 96, 33])
def test_a_constant_offset_costs_nothing(code, native, width, options):
    prompt, later = offset_states(100, width), offset_states(100, width)
    for errors in read_back(code, native, prompt, later, **options):
        assert (
            size(errors) < 1.1 * plain_error(code, offset_states(100, width, offset=0)) < plain_error(code, later) / 8
        )


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 400}], ids=str)
def test_padding_is_neither_in_the_centre_nor_among_the_exact_tokens(code, native, options):
    prompt, later = offset_states(200), offset_states(100)
    prompt[0, :, :180] = -1000.0
    is_real = torch.arange(200) >= torch.tensor([[180], [0]])
    early, late = read_back(code, native, prompt, later, is_real, **options)
    usual = plain_error(code, offset_states(100, offset=0))
    assert size(late[0]) < 1.1 * usual
    assert max(size(early[0, :, 180:184]), size(early[1, :, :4])) < usual / 10 < size(early[0, :, 184:185])


def test_without_an_attention_call_it_takes_nothing_from_the_prompt(code, native):
    early, late = read_back(code, native, offset_states(100), offset_states(100), attends=False)
    assert size(early[:, :, :4]) > 0.8 * size(late) > 2 * plain_error(code, offset_states(100, offset=0))


@pytest.mark.parametrize(
    "prompt",
    [
        lambda: torch.randn(2, 2, 1, 64) * 30,
        lambda: torch.zeros(2, 2, 50, 64),
        lambda: offset_states(50) * 1e4,
        lambda: offset_states(50) * -1e-4,
        lambda: offset_states(50).roll(7, -1),
        lambda: offset_states(50) * 1e35,
        lambda: offset_states(50) * torch.nan,
    ],
    ids=["one token", "zeros", "far larger", "far smaller", "other channels", "overflowing", "NaN"],
)
def test_no_prompt_makes_later_tokens_much_worse_than_plain_scaling(code, native, prompt):
    for later in (torch.randn(2, 2, 100, 64), offset_states(100)):
        assert size(read_back(code, native, prompt(), later)[1]) < 1.1 * plain_error(code, later)


def test_a_nan_or_nothing_but_padding_in_one_sequence_leaves_the_other_alone(code, native):
    prompt, later = offset_states(50), offset_states(50)
    is_real = torch.ones(2, 50, dtype=torch.bool)
    clean = read_back(code, native, prompt, later, is_real)
    for poison in (lambda: prompt[0, :, 7].fill_(torch.nan), lambda: is_real[0].fill_(False)):
        poison()
        early, late = read_back(code, native, prompt, later, is_real)
        assert torch.equal(early[1], clean[0][1]) and torch.equal(late[1], clean[1][1])
        assert size(late[0]) < plain_error(code, later)


def test_a_prompts_attention_that_comes_too_late_changes_nothing(code):
    cache, prompt = CompressedTensorsCache(Config.dynamic(code)), offset_states(30)
    returned = cache.update(prompt, prompt, 0)
    cache.crop(-10)
    cache.update(-prompt[:, :, :10], -prompt[:, :, :10], 0)
    before = cache.layers[0].keys
    AttentionInterface()["sdpa"](None, prompt[:, :, :1], *returned, None)
    assert torch.equal(cache.layers[0].keys, before)


def test_a_prompt_that_is_still_held_does_not_keep_its_cache_alive(code):
    cache, prompt = CompressedTensorsCache(Config.dynamic(code)), offset_states(30)
    cache.update(prompt, prompt, 0)
    layer = weakref.ref(cache.layers[0])
    del cache
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("attention", [None, "hf_quant_cache"])
def test_generate_tells_every_layer_where_the_padding_ends(code, native, attention):
    model, inputs = tiny_model("Llama", attention, native.device), prompts(batch=2, padding=5, device=native.device)
    cache = cache_of(generate(model, inputs, OURS | {"dtype": code}, steps=2))
    assert_ran(cache, native)
    for layer in cache.layers:
        assert layer.resident_store().overlay.marks[:, 0, 0].tolist() == inputs["attention_mask"].argmax(1).tolist()


def test_bits_per_value_at_4096_tokens(code):
    cache, states = CompressedTensorsCache(Config.dynamic(code)), torch.randn(1, 3, 4096, 64)
    cache.update(states, states, 0)
    assert 8 * cache.stats().used_bytes / (2 * states.numel()) <= {"int8": 8.6, "int4": 4.6}[code]
