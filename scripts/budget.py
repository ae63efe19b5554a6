"""Measures what cutting a prompt and keeping to a budget cost: in memory, time, KL and recall.

python scripts/budget.py peak | decode | recall
python scripts/budget.py cut | lower | evict --text wikitext-2-test.txt
"""

import argparse
import copy
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from recall import MODEL, planted
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, DynamicCache

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.bench.measuring import allocations

PROMPT, ANSWER, WINDOWS = 5120, 256, 3


def read(cache: Cache, ids: Tensor, step: int | None = None) -> Cache:
    for part in ids.split(step or ids.shape[1], 1):
        model(part, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
    return cache


def size_of(dtype: str, tokens: int) -> int:
    cache, states = CompressedTensorsCache(dtype), torch.zeros(1, model.config.num_key_value_heads, tokens, 64)
    for layer in range(model.config.num_hidden_layers):
        cache.update(states, states, layer)
    return cache.stats().used_bytes + 2**19  # With about a page to spare.


def print_divergences(caches: dict[str, tuple[partial[Cache], int | None]]) -> None:
    """Of the answer after each cache has read a prompt, in steps of the size that is given with it."""
    ids, totals = (
        tokenizer(arguments.text.read_text()[:200_000], return_tensors="pt").input_ids,
        dict.fromkeys(caches, 0.0),
    )
    for window in ids.split(PROMPT + ANSWER, 1)[:WINDOWS]:

        def answer(cache: Cache, window: Tensor = window) -> Tensor:
            steps = (model(part, **{CACHE_ARGUMENT: cache}).logits for part in window[:, PROMPT:].split(16, 1))
            return torch.cat(list(steps), 1).log_softmax(-1)

        exact = answer(read(DynamicCache(), window[:, :PROMPT]))
        for name, (new, step) in caches.items():
            ours = answer(cache := read(new(), window[:, :PROMPT], step))
            totals[name] += float((exact.exp() * (exact - ours)).sum(-1).mean()) / WINDOWS
            assert isinstance(cache, CompressedTensorsCache) and not cache.stats().dequantized_calls
    for name, total in totals.items():
        print(f"{name}: KL {total:.2e}")


def cut() -> None:
    formats = ("int8", "int8/int4", "int4", "int3", "int2", "fp8")
    ways = {"at once": None, "cut": 1024}
    print_divergences(
        {f"{each}, {way}": (partial(CompressedTensorsCache, each), ways[way]) for each in formats for way in ways}
    )


def lower() -> None:
    caches = {}
    for dtype in ("int4", "int3"):
        budget = {"max_cache_memory": size_of(dtype, PROMPT + ANSWER), "min_dtype": dtype}
        caches[f"{dtype} from the start"] = partial(CompressedTensorsCache, dtype), 512
        caches[f"int8 down to {dtype}"] = partial(CompressedTensorsCache, "int8", **budget), 512
    print_divergences(caches)


def evicting(tokens: int) -> Iterator[tuple[str, partial[Cache]]]:
    for share in (1, 0.75, 0.5):
        limit = size_of("int3", int(tokens * share))
        yield f"int3, {share:.0%} kept", partial(CompressedTensorsCache, "int3", max_cache_memory=limit, evict=True)


def evict() -> None:
    print_divergences({name: (new, 512) for name, new in evicting(PROMPT + ANSWER)})


def recall() -> None:
    for name, new in evicting(4400):
        found = 0
        for seed in range(6):
            text, codes = planted(4000, seed)
            cache = read(new(), tokenizer(text, return_tensors="pt").input_ids, 512)
            for fact, code in codes.items():
                question = tokenizer(f" {fact} {code}", return_tensors="pt").input_ids
                guesses = model(question[:, :-1], **{CACHE_ARGUMENT: copy.deepcopy(cache)}).logits.argmax(-1)
                found += torch.equal(guesses[:, -len(code) :], question[:, -len(code) :])
        print(f"{name}: found {found} of 48")


def decode() -> None:
    """The cache without a budget has from the start the formats in which the other one ends."""
    ids, limit, rounds = torch.randint(100, 10_000, (1, 4096)), size_of("int8", 3400), 384
    limited = read(CompressedTensorsCache("int8", max_cache_memory=limit), ids)
    formats = read(copy.deepcopy(limited), ids[:, :rounds]).stats().layer_dtypes
    caches = limited, read(CompressedTensorsCache(Config.dynamic("int8", layer_dtypes=formats)), ids)
    seconds = [0.0, 0.0]
    for turn in range(2 * rounds):
        start = time.perf_counter()
        read(caches[turn % 2], ids[:, :1])
        seconds[turn % 2] += time.perf_counter() - start
    print(f"All steps under a budget / without one: {seconds[0] / seconds[1]:.3f}")


def peak() -> None:
    ids, figures = torch.randint(100, 10_000, (1, 17_000)), []
    for options in ({}, {"cache_config": "int8"}):
        run = partial(model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **options)
        start = time.perf_counter()
        figures.append((allocations(run, model.device)[1] / 2**20, time.perf_counter() - start))
        print(f"{options or 'DynamicCache'}: {figures[-1][0]:,.0f} MiB, {figures[-1][1]:.0f} s")
    print(
        "Ours / DynamicCache: {:.2f} of the memory, {:.2f} of the time".format(
            *(b / a for a, b in zip(*figures, strict=True))
        )
    )


if __name__ == "__main__":
    measures = {each.__name__: each for each in (peak, decode, cut, lower, evict, recall)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--text", type=Path)
    arguments, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        measures[arguments.measure]()
