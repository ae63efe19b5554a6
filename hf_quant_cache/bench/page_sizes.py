"""What a block table costs: one layer's decode attention over shuffled pages, beside contiguous storage."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..formats import INT8, Scheme
from ..ops.store import round_up
from .kernel_alone import MAX_LAYERS, Shape
from .measuring import graphed, interleaved

PAGE_SIZES = (16, 32, 256)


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
    _, batch, _, tokens, _ = states.shape
    capacity = round_up(tokens, max(PAGE_SIZES))
    pages = batch * capacity // (page_tokens or capacity)
    table = torch.randperm(pages, dtype=torch.int32, device=states.device).view(batch, -1) if page_tokens else None
    store = ops.allocate((Scheme(INT8), Scheme(INT8)), states[0], states[1], pages, page_tokens or capacity)
    span = ops.Span(tokens, tokens, 0, tokens, table)
    ops.append(store, span, states[0], states[1])
    stores = [store.map_tensors(torch.clone) for _ in range(layers)] * repeats
    return lambda: [ops.attend(each, span, query) for each in stores]
