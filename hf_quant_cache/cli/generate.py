"""Stream a model's answer on the quantized cache, then report its memory, speed and kernel."""

import argparse
import time
from typing import Any

from torch import Tensor
from transformers import TextStreamer

from .._compat import cache_argument_of
from ..bench.model_steps import describe_route
from ..cache import CompressedTensorsCache
from ..config import BACKEND, DYNAMIC_FORMATS
from .fp8_linears import add_linear_arguments, quantize_linears_if_asked
from .models import add_model_arguments, load_model_and_tokenizer, positive_int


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
    parser.add_argument(
        "--dtype", choices=DYNAMIC_FORMATS, help="of the cache (default: the checkpoint's scheme, else dynamic int8)"
    )
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, help="default: %(default)s")
    add_linear_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("The prompt is empty.")
    model, tokenizer = load_model_and_tokenizer(arguments)
    quantize_linears_if_asked(model, arguments)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    prompt_tokens = inputs["input_ids"].shape[1]
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions is not None and prompt_tokens >= positions:
        raise ValueError(f"The prompt has {prompt_tokens} tokens, and the model takes {positions}.")
    streamer, dtypes = _TimingStreamer(tokenizer), arguments.dtype.split("/") if arguments.dtype else []
    output = model.generate(
        **inputs.to(model.device),
        cache_implementation="quantized",
        cache_config={"backend": BACKEND} | dict(zip(("dtype", "value_dtype"), dtypes, strict=False)),
        max_new_tokens=min(
            arguments.max_new_tokens, positions - prompt_tokens if positions else arguments.max_new_tokens
        ),
        streamer=streamer,
        return_dict_in_generate=True,
    )
    _print_summary(getattr(output, cache_argument_of(model)), streamer.times)


def _print_summary(cache: CompressedTensorsCache, times: list[float]) -> None:
    stats = cache.stats()
    plain_bytes = sum(side.nbytes for keys, values, _ in cache for side in (keys, values) if side is not None)
    name = f"{'dynamic' if cache.config.is_dynamic else 'static'} {cache.config._format}"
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
