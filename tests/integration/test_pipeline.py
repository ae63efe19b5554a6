"""transformers' `pipeline`, which hands `generate` keywords of its own."""

import pytest
from transformers import pipeline

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.ops.backends import kernels

from ..calibration.subjects import some_texts, tiny_model, tiny_tokenizer
from ..serving.serve import count_calls

TEXTS = some_texts(100, 90)


@pytest.mark.parametrize("place", ["built with", "called with"])
@pytest.mark.parametrize(
    ("inputs", "options"),
    [(TEXTS[0], {}), ([{"role": "user", "content": TEXTS[0]}], {}), (TEXTS, {"batch_size": 2})],
    ids=["text", "chat", "padded batch"],
)
def test_text_generation_runs_on_the_fused_kernel(place, inputs, options, monkeypatch):
    attended, read = (count_calls(monkeypatch, kernels("cpu"), name) for name in ("attend", "read"))
    tokenizer, cache = tiny_tokenizer(), {"cache_config": Config.dynamic("int4")}
    tokenizer.pad_token, tokenizer.padding_side = "</s>", "left"
    first, second = (cache, {}) if place == "built with" else ({}, cache)
    generator = pipeline("text-generation", tiny_model(), tokenizer=tokenizer, device="cpu", **first)
    generator(inputs, min_new_tokens=5, max_new_tokens=5, tokenizer=tokenizer, **options, **second)
    assert (len(attended), len(read)) == (2 * 4, 0)
