"""Stream a model's answer on the quantized cache, then report its memory, speed and kernel."""

import argparse
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from .._compat import cache_argument_of
from ..bench.model_steps import describe_route
from ..cache import CompressedTensorsCache
from ..integration.cache_request import resolve
from ..integration.long_prompts import showing_progress
from ..named_formats import cache_settings, describe_format
from .cache_arguments import budget_options
from .document_cache import check_replaceable, document_cache
from .models import load_model, load_tokenizer_and_context_length
from .prompts import build_prompt, read_document


class _TimingStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # The prompt's, then each new token's.

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("The prompt is empty.")
    if arguments.cache_file is not None:
        if arguments.context_file is None:
            raise ValueError("--cache-file keeps a document's cache. Name the document with --context-file.")
        check_replaceable(arguments.cache_file)
    document = None if arguments.context_file is None else read_document(arguments.context_file)
    settings, options = cache_settings(arguments.dtype, arguments.cache_config), budget_options(arguments)
    tokenizer, positions = load_tokenizer_and_context_length(arguments)

    started = time.perf_counter()
    tokens, document_length, _ = build_prompt(tokenizer, arguments.prompt, document, positions)
    loading = time.perf_counter()
    model = load_model(arguments)
    started += time.perf_counter() - loading  # The clock stands still while the model loads.

    cache = CompressedTensorsCache(resolve(model, settings)[0], **options)
    if arguments.cache_file is not None:
        cache = document_cache(model, cache, tokens[:document_length], len(tokens), arguments.cache_file)
    streamer, ids = _TimingStreamer(tokenizer), torch.tensor([tokens], device=model.device)
    with showing_progress():
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(
                arguments.max_new_tokens, positions - len(tokens) if positions else arguments.max_new_tokens
            ),
            streamer=streamer,
            use_cache=True,
            cache_implementation=None,  # A checkpoint may name one.
            **{cache_argument_of(model): cache},
        )
    _print_summary(cache, model.dtype, [started, *streamer.times[1:]])


def describe_cache(cache: CompressedTensorsCache, dtype: torch.dtype) -> str:
    stats, budget, values = cache.stats(), cache._owners.budget, 0
    for index, sequences in cache._owners.of.items():
        layout, held = (
            sequences.pool.stores[index].layout,
            sequences.length - sequences.policy.first_seen(sequences.length),
        )
        values += held * (
            sum(cache.layers[index].latent_widths or ()) or layout.heads * (layout.keys.width + layout.values.width)
        )
    name = describe_format(cache.config)
    if budget is not None and budget.bits:
        name = " and ".join(f"{name} ({count} layers)" for name, count in Counter(stats.layer_dtypes.values()).items())
    evicted = f" ({stats.evicted_tokens:,} evicted)" if stats.evicted_tokens else ""
    return (
        f"{cache._length():,} tokens{evicted} in {stats.allocated_bytes / 2**20:,.1f} MiB of {name}, "
        f"against {values * dtype.itemsize / 2**20:,.1f} MiB in {str(dtype).removeprefix('torch.')}"
    )


def _print_summary(cache: CompressedTensorsCache, dtype: torch.dtype, times: list[float]) -> None:
    print(f"\ncache:  {describe_cache(cache, dtype)}")
    # The first step may compile kernels, so decoding is timed from the second.
    decoding = (
        f"{(len(times) - 3) / (times[-1] - times[2]):.1f} tokens per second"
        if len(times) > 3
        else "too few tokens to time"
    )
    print(f"speed:  {decoding}, after a prefill of {times[1] - times[0]:.2f} s")
    print(f"kernel: {describe_route(cache)}")
