"""Measures what a prompt store saves and costs.

python scripts/reuse.py miss | lookup | memory | kl --text wikitext-2-test.txt
"""

import argparse
import itertools
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig

from hf_quant_cache import CompressedTensorsCache, PromptStore
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.bench.measuring import interleaved

MODEL, HISTORY, ANSWER = "HuggingFaceTB/SmolLM2-135M-Instruct", 4000, 64


def ask(asked: Any, ids: Tensor, store: PromptStore | None, tokens: int = 1, dtype: str = "int8") -> Any:
    limits = {"max_new_tokens": tokens, "min_new_tokens": tokens, "return_dict_in_generate": store is not None}
    return asked.generate(ids, attention_mask=torch.ones_like(ids), cache_config=dtype, prompt_store=store, **limits)


def random_ids(count: int, vocabulary: int = 10_000) -> Tensor:
    return torch.randint(100, vocabulary, (1, count))


def miss() -> None:
    for length, rounds in ((HISTORY, 5), (500, 15)):
        store = PromptStore()
        runs = {
            str(each): lambda each=each, length=length: ask(model, random_ids(length), each, 16)
            for each in (store, None)
        }
        ask(model, random_ids(100), store)  # The first call reads every weight.
        with_store, without = interleaved(runs, rounds, model.device).values()
        print(f"A miss of {length:,} tokens / no store: {with_store.median / without.median:.3f}")


def lookup() -> None:
    """The store's own part of a hit. All entries part at one page, which is its hardest case."""
    sizes = {"vocab_size": 1000, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    tiny = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    system, runs = random_ids(128, 1000), {}
    for count in (10_000, 100):
        store, texts = PromptStore(), [torch.cat([system, random_ids(80, 1000)], 1) for _ in range(count)]
        for text in texts:
            ask(tiny, text, store)
        with patch.object(store, "_fetch", wraps=store._fetch) as fetch:
            for text in texts[:: count // 100]:
                ask(tiny, text, store)
        calls = itertools.cycle(fetch.call_args_list)
        runs[str(count)] = lambda calls=calls, store=store: store._fetch(*next(calls).args)
    many, few = interleaved(runs, 500, tiny.device).values()
    print(f"A lookup among 10,000 entries / among 100: {many.median / few.median:.2f} ({many.median:.2f} ms)")


def memory() -> None:
    store, system, sizes = PromptStore(), random_ids(HISTORY), []
    for _ in range(20):
        ask(model, torch.cat([system, random_ids(24)], 1), store, 16)
        sizes.append(store.stats().memory_bytes)
    print(f"20 chats on one system prompt / one: {sizes[-1] / sizes[0]:.2f}")


def kl() -> None:
    """Of the text that follows a prompt, which parts from a stored one or repeats it."""
    ids = AutoTokenizer.from_pretrained(MODEL)(arguments.text.read_text()[:100_000], return_tensors="pt").input_ids

    def predictions(cache: Any, text: Tensor) -> Tensor:
        steps = [model(part, **{CACHE_ARGUMENT: cache}).logits for part in text.split(4, 1)]
        return torch.cat(steps, 1).log_softmax(-1)

    totals = {(dtype, new): torch.zeros(2) for dtype in ("int8", "int4", "int3") for new in (0, 30)}
    for window in ids.split(1000 + ANSWER, 1)[:8]:
        prompt, answer = window[:, :1000], window[:, 1000:]
        model(prompt, logits_to_keep=1, **{CACHE_ARGUMENT: (plain := DynamicCache())})
        exact = predictions(plain, answer)
        for dtype, new in totals:
            store, stepped = PromptStore(), CompressedTensorsCache(dtype)
            ask(model, torch.cat([prompt[:, : 1000 - new], random_ids(50)], 1), store, dtype=dtype)
            reused = getattr(ask(model, prompt, store, dtype=dtype), CACHE_ARGUMENT)
            for part in prompt.tensor_split([store.stats().reused_tokens], 1):
                model(part, logits_to_keep=1, **{CACHE_ARGUMENT: stepped})
            errors = [(exact.exp() * (exact - predictions(cache, answer))).sum() for cache in (reused, stepped)]
            totals[dtype, new] += torch.stack(errors)
    for (dtype, new), (with_reuse, in_steps) in totals.items():
        print(f"{dtype}, {new} new tokens: KL with reuse / in the same steps: {with_reuse / in_steps:.2f}")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (miss, lookup, memory, kl)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_args()
    if arguments.measure == "kl" and arguments.text is None:
        parser.error("kl needs --text")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        measures[arguments.measure]()
