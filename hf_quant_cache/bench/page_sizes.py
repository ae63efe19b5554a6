"""What a block table costs: one layer's decode attention over shuffled pages, beside pages in order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..storage import PAGE_TOKENS
from .kernel_alone import MAX_LAYERS, Shape, quantized_layers
from .measuring import graphed, interleaved

PAGE_SIZES = (16, 32, 64)  # Serving cuts larger ones into pages of 64.


@torch.no_grad()
def time_page_sizes(
    shape: Shape, dtype: torch.dtype, device: torch.device, rounds: int, cold_bytes: int
) -> Iterator[dict[str, Any]]:
    """Dynamic int8. Each run walks `cold_bytes` in separate layers, so that no processor cache holds them."""
    states = torch.randn(2, shape.batch, shape.kv_heads, shape.tokens, shape.width, dtype=dtype, device=device)
    query = torch.randn(shape.batch, shape.kv_heads * shape.group, 1, shape.width, dtype=dtype, device=device)
    layers, repeats = min(math.ceil(cold_bytes / states.numel()), MAX_LAYERS), 8 if device.type == "cuda" else 1
    runs = {
        str(size or "contiguous"): graphed(_walk(states, query, size, layers, repeats), device)
        for size in (None, *PAGE_SIZES)
    }
    timings = interleaved(runs, rounds, device)
    for name, timing in timings.items():
        yield shape._asdict() | {
            "pages": name,
            "ms": timing.per(layers * repeats)._asdict(),
            "relative_time": timing.median / timings["contiguous"].median,
        }


def _walk(states: Tensor, query: Tensor, page_tokens: int | None, layers: int, repeats: int) -> Callable[[], Any]:
    kernel = quantized_layers("int8", states, query, layers, page_tokens or PAGE_TOKENS, is_shuffled=bool(page_tokens))
    return lambda: [kernel.attend(layer) for layer in list(range(layers)) * repeats]
