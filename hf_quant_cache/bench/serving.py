"""Continuous batching when memory is the limit: transformers' own pages beside ours, under the same scheduler."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel

from .._compat import require_continuous_batching
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..serving import init_continuous_batching

STOCK = "transformers"


class Workload(NamedTuple):
    requests: int
    prompt: int  # Tokens of each request.
    new: int
    at_once: int  # How many whole requests transformers' pages have room for. This sets the memory.


class _Run(NamedTuple):
    seconds: float
    cache_bytes: int
    route: str


def time_serving(
    model: PreTrainedModel, dtypes: Sequence[str], workload: Workload, page_size: int, rounds: int
) -> Iterator[dict[str, Any]]:
    """A row for transformers, one for each dtype in the same memory, and one that shows what the memory is worth."""
    require_continuous_batching()
    stock_blocks = workload.at_once * math.ceil((workload.prompt + workload.new) / page_size)
    memory = stock_blocks * _block_and_request_bytes(model, STOCK, workload, page_size)[0]
    contenders = {STOCK: (STOCK, stock_blocks)}
    for name in dtypes:
        block, request = _block_and_request_bytes(model, name, workload, page_size)
        contenders[name] = name, max((memory - workload.requests * request) // block, stock_blocks)
    contenders[f"{dtypes[0]}, as few tokens"] = (dtypes[0], stock_blocks)

    runs: dict[str, list[_Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        prompts = torch.randint(
            model.config.get_text_config().vocab_size, (workload.requests, workload.prompt)
        ).tolist()
        for name, (cache, blocks) in contenders.items():
            runs[name].append(_serve(_manager(model, cache, workload, page_size, blocks), prompts, workload.new))
    seconds = {name: statistics.median(run.seconds for run in each) for name, each in runs.items()}
    for name, (_, blocks) in contenders.items():
        yield workload._asdict() | {
            "cache": name,
            "cache_bytes": runs[name][0].cache_bytes,
            "tokens": blocks * page_size,
            "relative_tokens": blocks / stock_blocks,
            "tokens_per_s": workload.requests * workload.new / seconds[name],
            "relative_speed": seconds[STOCK] / seconds[name],
            "route": runs[name][0].route,
        }


def _manager(model: PreTrainedModel, cache: str, workload: Workload, page_size: int, blocks: int) -> Any:
    generation = GenerationConfig(do_sample=False, max_new_tokens=workload.new, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=page_size,
        num_blocks=blocks,
        # One prompt a step suits transformers: its SDPA route scores every query against every request's keys.
        max_batch_tokens=workload.prompt + workload.requests,
        max_requests_per_batch=workload.requests,
    )
    if cache == STOCK:
        return model.init_continuous_batching(generation, batching)
    return init_continuous_batching(model, Config.dynamic(cache), generation, batching)


def _block_and_request_bytes(model: PreTrainedModel, cache: str, workload: Workload, page_size: int) -> tuple[int, int]:
    """What one page of every layer takes, and a request's recent tokens, asked of the cache itself."""
    manager = _manager(model, cache, workload, page_size, 1)
    manager.start()
    with manager.pause():
        pages = manager.batch_processor.cache
    manager.destroy()
    block = sum(allocator.bytes_per_block for allocator in pages.cache_allocators.values())
    return block, 0 if cache == STOCK else pages.recents.slot_bytes


def _serve(manager: Any, prompts: list[list[int]], new: int) -> _Run:
    """From the first request to the last answer. Graphs are captured and kernels compiled before."""
    manager.warmup()
    manager.start()
    try:
        _answer(manager, [prompts[0][:200][::-1], prompts[0][:3]], min(new, 3))
        start = time.perf_counter()
        _answer(manager, prompts, new)
        seconds, cache = time.perf_counter() - start, manager.batch_processor.cache
        size, route = cache.num_sectors * cache.bytes_per_sector, manager.model.config._attn_implementation
        if hasattr(manager, "stats"):
            size, route = manager.stats().allocated_bytes, manager.stats().backend
        graphs = ", graphs" if manager.continuous_batching_config.cuda_graph_booleans[1] else ""
        return _Run(seconds, size, route + graphs)
    finally:
        manager.stop(hard_stop=True)
        manager.destroy()


def _answer(manager: Any, prompts: list[list[int]], new: int) -> None:
    for _ in manager.add_requests(prompts, max_new_tokens=new):
        result = manager.get_result()
        if result is None or result.error or len(result.generated_tokens) != new:
            raise ValueError(f"A request of the benchmark was not answered in full: {result and result.error}")
