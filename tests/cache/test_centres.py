"""Dynamic integer formats have centres and exact tokens, however the tokens arrive."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.evaluation.peers import PEERS

from ..families import tiny_model
from ..generation import OURS, cache_of, generate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["int8", "int4"])
def code(request):
    return request.param


def offset_states(tokens, width=64, offset=60.0):
    """With a large constant in a few channels, as the keys of Qwen 2 have."""
    states = torch.randn(2, 2, tokens, width)
    states[..., [3, width - 5]] += offset
    return states


def read_back(code, native, *steps, **options):
    """The errors of all the steps' keys, once none of them is recent."""
    cache = CompressedTensorsCache(Config.dynamic(code), **options)
    for states in (*steps, offset_states(20, steps[0].shape[3])):
        cache.update(states.to(native.device), states.to(native.device), 0)
    assert cache.stats().backend == native.name
    return cache.layers[0].keys.cpu()[:, :, :-20] - torch.cat(steps, 2)


def size(errors):
    return errors.double().square().mean().sqrt()


def plain_error(code, states):
    """With only a minimum and a maximum for each token."""
    return size(PEERS[f"min-max-{code}"].round_trip(states) - states)


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 300}, {"offloading": True}], ids=str)
@pytest.mark.parametrize(("width", "steps"), [(64, 200), (80, 1), (96, [1, 199]), (33, 7), (64, [5, 60, 1, 134])])
def test_a_constant_offset_costs_nothing(code, native, width, steps, options):
    states = offset_states(200, width)
    errors = read_back(code, native, *states.split(steps, 2), **options)
    usual = plain_error(code, offset_states(100, width, offset=0))
    assert max(map(size, errors.split(40, 2))) < 1.15 * usual < plain_error(code, states) / 8
    assert size(errors[:, :, :4]) < usual / 5


@pytest.mark.parametrize(
    "prompt",
    [
        lambda: torch.randn(2, 2, 10, 64) * 30,
        lambda: torch.zeros(2, 2, 50, 64),
        lambda: offset_states(50) * 1e4,
        lambda: offset_states(50) * -1e-4,
        lambda: offset_states(50).roll(7, -1),
        lambda: offset_states(50) * 1e35,
        lambda: offset_states(50) * torch.nan,
    ],
    ids=["short", "zeros", "far larger", "far smaller", "other channels", "overflowing", "NaN"],
)
def test_a_strange_prompt_costs_later_tokens_little_in_its_page_and_nothing_after(code, native, prompt):
    prompt, usual = prompt(), plain_error(code, offset_states(100, offset=0))
    for later in (torch.randn(2, 2, 150, 64), offset_states(150)):
        errors = read_back(code, native, prompt, later)
        assert size(errors[:, :, prompt.shape[2] : 64]) < 1.15 * plain_error(code, later)
        assert size(errors[:, :, 64:]) < 1.1 * usual


def test_a_warm_up_of_a_few_zeros_is_in_no_centre(code, native):
    errors = read_back(code, native, torch.zeros(2, 2, 12, 64), offset_states(100))
    assert not errors[:, :, :12].any()
    assert size(errors[:, :, 12:64]) < 1.1 * plain_error(code, offset_states(100, offset=0))


def test_a_nan_spoils_only_its_own_token(code, native):
    states = offset_states(150)
    clean = read_back(code, native, states)
    states[0, :, 7] = torch.nan
    errors = read_back(code, native, states)
    assert torch.equal(errors[1, :, :128], clean[1, :, :128])
    assert errors[0, :, 7].isnan().all()
    assert size(errors[0, :, 8:]) < 1.05 * size(clean[0, :, 8:])


def with_key_offsets(attention=None, device="cpu"):
    """Its keys have a bias that RoPE hardly turns, and that changes no score's rank."""
    model = tiny_model("Qwen 2", attention, device, head_dim=64)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.view(-1, 64)[:, [30, 31, 62, 63]] = 40.0
    return model


@pytest.mark.parametrize("fixed", [{}, {"max_cache_len": 200}], ids=["growing", "fixed"])
@pytest.mark.parametrize(
    ("attention", "chunk"), [("sdpa", None), ("eager", None), ("hf_quant_cache", 30), ("eager", 30)]
)
def test_generate_tells_every_layer_where_the_padding_ends(native, attention, chunk, fixed):
    model, ids = tiny_model("Gemma 3", attention, native.device), torch.randint(3, 90, (3, 150), device=native.device)
    mask = torch.arange(150, device=native.device) >= ids.new_tensor([[0], [7], [95]])
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    cache = cache_of(generate(model, inputs, OURS | fixed, steps=2, prefill_chunk_size=chunk, disable_compile=True))
    for layer in cache.layers:
        assert layer.sequences.exact.marks[:, 0].tolist() == [0, 7, 95]


def test_int4_is_as_accurate_by_every_route(native):
    ids = torch.randint(3, 90, (4, 260), device=native.device)
    exact = with_key_offsets(device=native.device)(ids).logits[:, 200:].log_softmax(-1)

    def divergence(chunks, attention="sdpa", padding=0, through_update=False):
        model = with_key_offsets(attention, native.device)
        cache, padded = CompressedTensorsCache(Config.dynamic("int4")), torch.nn.functional.pad(ids, (padding, 0))
        mask = (torch.arange(padded.shape[1], device=native.device) >= padding).expand_as(padded)
        positions, start, logits = (mask.cumsum(1) - 1).clamp(min=0), 0, []
        if through_update:
            for index, layer in enumerate(getattr(model(ids[:, :200]), CACHE_ARGUMENT).layers):
                cache.update(layer.keys, layer.values, index)
            start = 200
        for count in [*chunks, *[4] * 15]:
            step = slice(start, start := start + count)
            logits += [model(padded[:, step], mask[:, :start], positions[:, step], **{CACHE_ARGUMENT: cache}).logits]
        assert cache.stats().backend == native.name
        return (exact.exp() * (exact - torch.cat(logits[-15:], 1).log_softmax(-1))).sum(-1).mean()

    whole = divergence([200])
    routes = [divergence([200], "eager"), divergence([1, 199]), divergence([40] * 6, padding=40)]
    assert max(*routes, divergence([], through_update=True), divergence([5] * 40)) < 1.5 * whole < 0.01


def test_bits_per_value_at_4096_tokens(code):
    cache, states = CompressedTensorsCache(Config.dynamic(code)), torch.randn(1, 3, 4096, 64)
    cache.update(states, states, 0)
    assert 8 * cache.stats().used_bytes / (2 * states.numel()) == pytest.approx(int(code[3:]) + 0.73, abs=0.001)
