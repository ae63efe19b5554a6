import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..generation import assert_ran, cache_of, generate, step_logits, uncached_logits

pytestmark = pytest.mark.hub

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The house is small, and the garden behind it is green. Marta planted three pear trees there in the spring, and "
    "her brother built a shed beside the well. In June a storm broke the oldest tree and took the roof off the shed. "
    "They mended the roof in a week, but the tree had to be cut down, and its wood kept them warm until February. "
)
TEXTS = [f"Translate to German: {STORY}{STORY}", f"{STORY}Of the three pear trees that Marta had"]


@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2", "google/flan-t5-small"])
def test_every_step_is_close_to_the_unquantized_model(native, name):
    auto_class = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    model = auto_class.from_pretrained(name, dtype=torch.float32).to(native.device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(native.device))
    output = generate(model, inputs, steps=16)
    assert_ran(cache_of(output), native)
    ours = step_logits(output).log_softmax(-1)
    exact = uncached_logits(model, inputs, output.sequences, 16).log_softmax(-1)
    assert (exact.exp() * (exact - ours)).sum(-1).max() < 1e-4  # KL divergence, which is up to 4.4e-5.


@pytest.mark.slow
def test_int8_recalls_every_planted_fact_that_the_unquantized_model_does():
    recall = runpy.run_path(Path(__file__).parents[2] / "scripts/recall.py")
    found = recall["found_facts"](1200, 1, ["unquantized", "int8"])
    assert len(found["unquantized"]) >= 4
    assert found["int8"] >= found["unquantized"]


def test_pipeline(monkeypatch):
    from hf_quant_cache.ops import cpu

    calls, attend = [], cpu.attend
    monkeypatch.setattr(cpu, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    chat = pipeline("text-generation", SMOLLM2, dtype=torch.float32, device="cpu")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"max_new_tokens": 8, "do_sample": False}
    (answer,) = chat(question, cache_implementation="quantized", cache_config=Config.dynamic(), **options)
    assert "Paris" in answer["generated_text"][-1]["content"]
    assert len(calls) == 7 * 30
