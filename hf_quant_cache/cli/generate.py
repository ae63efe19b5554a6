"""Stream a model's answer on the quantized cache, then report its memory, speed and kernel."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from .._compat import cache_argument_of
from ..bench.model_steps import describe_route
from ..cache import CompressedTensorsCache
from ..integration.cache_request import resolve
from ..named_formats import cache_settings, describe_format
from .cache_arguments import add_cache_arguments
from .document_cache import check_replaceable, document_cache
from .fp8_linears import add_linear_arguments, quantize_linears_if_asked
from .models import add_model_arguments, load_model, load_tokenizer_and_context_length, positive_int
from .prompts import build_prompt, read_document


class _TimingStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # The prompt's, then each new token's.

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", help="sent as a user's message if the model has a chat template")
    add_cache_arguments(parser)
    parser.add_argument("--context-file", type=Path, metavar="FILE", help="a UTF-8 document that the prompt is about")
    parser.add_argument("--cache-file", type=Path, metavar="FILE", help="keeps the document's cache for later prompts")
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, help="default: %(default)s")
    add_linear_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("The prompt is empty.")
    if arguments.cache_file is not None:
        if arguments.context_file is None:
            raise ValueError("--cache-file keeps a document's cache. Name the document with --context-file.")
        check_replaceable(arguments.cache_file)
    document = None if arguments.context_file is None else read_document(arguments.context_file)
    settings = cache_settings(arguments.dtype, arguments.cache_config)
    tokenizer, positions = load_tokenizer_and_context_length(arguments)

    started = time.perf_counter()
    tokens, document_length = build_prompt(tokenizer, arguments.prompt, document, positions)
    loading = time.perf_counter()
    model = load_model(arguments)
    quantize_linears_if_asked(model, arguments)
    started += time.perf_counter() - loading  # The clock stands still while the model loads.

    config, _ = resolve(model, settings)
    cache = document_cache(model, config, tokens[:document_length], len(tokens), arguments.cache_file)
    streamer, ids = _TimingStreamer(tokenizer), torch.tensor([tokens], device=model.device)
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
    _print_summary(cache, [started, *streamer.times[1:]])


def _print_summary(cache: CompressedTensorsCache, times: list[float]) -> None:
    stats = cache.stats()
    plain_bytes = sum(side.nbytes for keys, values, _ in cache for side in (keys, values) if side is not None)
    name = describe_format(cache.config)
    print(
        f"\ncache:  {stats.used_bytes:,} bytes of {name} ({stats.allocated_bytes:,} allocated), "
        f"against {plain_bytes:,} unquantized"
    )
    # The first step may compile kernels, so decoding is timed from the second.
    decoding = (
        f"{(len(times) - 3) / (times[-1] - times[2]):.1f} tokens per second"
        if len(times) > 3
        else "too few tokens to time"
    )
    print(f"speed:  {decoding}, after a prefill of {times[1] - times[0]:.2f} s")
    print(f"kernel: {describe_route(cache)}")
