"""Forks of one cache decode together."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache._compat import CACHE_ARGUMENT

from ..families import prompts, tiny_model
from ..generation import TOLERANCE, assert_ran, generate, logit_error, step_logits
from .test_sharing import bytes_alive

TEXTS = prompts(batch=3, length=400)["input_ids"]
TEXTS[:, :200] = TEXTS[0, :200]
LENGTHS = (330, 205, 257)


def fed(model, cache, ids):
    model(ids.to(model.device), **{CACHE_ARGUMENT: cache})
    return cache


def forks_of(model, config="int8", max_cache_len=None):
    document = fed(model, CompressedTensorsCache(config, max_cache_len), TEXTS[:1, :200])
    return [fed(model, document.fork(), text[None, 200:length]) for text, length in zip(TEXTS, LENGTHS, strict=True)]


def padded(more):
    """The texts with so many more tokens each, padded on the left."""
    rows = [text[: length + more] for text, length in zip(TEXTS, LENGTHS, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@torch.no_grad()
@pytest.mark.parametrize("max_cache_len", [None, 400])
@pytest.mark.parametrize("family", ["Llama", "Gemma 3", "Qwen 3.5"])
def test_each_row_goes_on_as_its_fork_does(native, family, max_cache_len, tmp_path):
    model = tiny_model(family, device=native.device)
    forks = forks_of(model, "int4", max_cache_len)
    CompressedTensorsCache.stack(forks).save(tmp_path / "stack")
    stacks = CompressedTensorsCache.stack(forks), CompressedTensorsCache.load(tmp_path / "stack", native.device)
    for count, done in ((1, 1), (1, 2), (5, 7), (30, 37), (1, 38)):
        ids, mask = (each.to(native.device) for each in padded(done).values())
        positions = (mask.cumsum(1) - 1)[:, -count:]
        alone = [
            model(row[None, -count:], **{CACHE_ARGUMENT: fork}).logits for row, fork in zip(ids, forks, strict=True)
        ]
        for stack in stacks:
            logits = model(ids[:, -count:], mask, positions, **{CACHE_ARGUMENT: stack}).logits
            assert logit_error(logits, torch.cat(alone)) < 0.01  # int4 itself costs 0.2.
    for stack in stacks:
        assert_ran(stack, native)
        assert stack.stats().fused_calls == 5 * len(stack._quantized_layers())


def test_it_copies_no_page_and_gives_its_own_back():
    forks = forks_of(model := tiny_model())
    pool, before = forks[0].layers[0].sequences.pool, bytes_alive(*forks)
    used, stack = (pool.references > 0).sum(), CompressedTensorsCache.stack(forks)
    assert (pool.references > 0).sum() == used and stack.layers[0].sequences.pool is pool
    generate(model, padded(3), cache=stack, steps=70)
    del stack
    assert (pool.references > 0).sum() == used and bytes_alive(*forks) == before


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"fused_attention": False}], ids=str)
def test_generate_reads_only_the_new_tokens(options):
    model, counts = tiny_model(), []
    stack = CompressedTensorsCache.stack(forks_of(model))
    for layer in stack.layers:
        layer.fused = options.get("fused_attention", True)
    options = {"steps": 3, "num_beams": options.get("num_beams", 1), "prefix_allowed_tokens_fn": lambda *_: [7, 8]}
    expected = generate(model, padded(3), None, **options)
    model.model.register_forward_hook(lambda _, __, output: counts.append(output[0].shape[1]))
    assert (
        logit_error(step_logits(generate(model, padded(3), cache=stack, **options)), step_logits(expected)) < TOLERANCE
    )
    assert counts == [3, 1, 1]


@torch.no_grad()
def test_a_compiled_step_takes_it():
    model, (ids, mask) = tiny_model(), padded(2).values()
    stack, positions = (
        CompressedTensorsCache.stack(forks_of(model, max_cache_len=400)),
        (mask.cumsum(1) - 1).clamp(min=0),
    )
    step = torch.compile(model, backend="eager", fullgraph=True)
    logits = step(ids[:, -2:], mask, positions[:, -2:], **{CACHE_ARGUMENT: stack}).logits
    assert logit_error(logits, model(ids, mask, positions).logits[:, -2:]) < TOLERANCE


def test_what_does_not_fit_together_is_refused():
    model, ids = tiny_model(), TEXTS[:1, :100]
    first = fed(model, CompressedTensorsCache("int8"), ids)
    others = {
        "different formats": fed(model, CompressedTensorsCache("int4"), ids),
        "other weights": fed(tiny_model(seed=1), CompressedTensorsCache("int8"), ids),
        "other layers": fed(tiny_model("Gemma 3"), CompressedTensorsCache("int8"), ids),
        "max_cache_len": fed(model, CompressedTensorsCache("int8", 200), ids),
        "it is empty": CompressedTensorsCache("int8"),
        "takes a list": "int8",
    }
    for cause, other in others.items():
        with pytest.raises(ValueError, match=cause):
            CompressedTensorsCache.stack([first, other])
    stack = CompressedTensorsCache.stack([first, fed(model, CompressedTensorsCache("int8"), ids[:, :50])])
    with pytest.raises(ValueError, match="needs an attention mask"):
        fed(model, stack, TEXTS[:2, :1])
