"""Times a step on stacked forks against one on a plain batch, and a step on one of many forks against one of few."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache._compat import CACHE_ARGUMENT

MODEL, TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 41


def ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """Of their median times, taking turns."""
    seconds: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for times, run in zip(seconds, (first, second), strict=True):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return statistics.median(seconds[0]) / statistics.median(seconds[1])


@torch.no_grad()
def main() -> None:
    model, document = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), CompressedTensorsCache("int8")
    ids = torch.randint(100, 10_000, (1, TOKENS))
    model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: document})

    def step(cache: CompressedTensorsCache, tokens: int = 1, padding: Sequence[int] = (0,)) -> CompressedTensorsCache:
        mask = torch.arange(cache.get_seq_length() + tokens) >= torch.tensor(padding)[:, None]
        model(ids[:, :tokens].expand(len(padding), -1), mask, **{CACHE_ARGUMENT: cache})
        return cache

    stack = CompressedTensorsCache.stack([step(document.fork(), 8 - row) for row in range(8)])
    batch = step(document.fork(), 8)
    batch.batch_repeat_interleave(8)
    together = ratio(partial(step, stack, padding=range(8)), partial(step, batch, padding=[0] * 8))
    print(f"8 stacked forks of different lengths / a batch of 8: {together:.2f}")

    parents = {count: copy.deepcopy(document) for count in (20, 1000)}  # Each with a pool of its own.
    few, many = ([parent.fork() for _ in range(count)] for count, parent in parents.items())
    turns = cycle(many), cycle(few)
    print(f"One of 1,000 forks / one of 20: {ratio(*(lambda each=each: step(next(each)) for each in turns)):.2f}")


if __name__ == "__main__":
    main()
