"""One step's attention in several layers of random states, with no model: on our kernels, and on SDPA."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from ..formats import STORED_TYPES, Scheme
from ..ops.arguments import empty_exact
from ..ops.huge_pages import with_huge_pages
from ..storage import PAGE_TOKENS, SHORT_STEP

_MAX_LAYERS = 128
_SDPA_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class Shape(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    width: int
    tokens: int  # The step's own included.


class Kernel(NamedTuple):
    """Both runs make `Layers.calls` calls."""

    attend: Callable[[], None]
    step: Callable[[], None]  # Also stores the step's tokens.
    bytes_read: int  # In one call.


class Layers:
    """As many as have `cold_bytes` of 8-bit codes. A run walks them as a model does, so that no cache holds them."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, cold_bytes: int, steps: int = 1) -> None:
        batch, heads, group, width, tokens = self._shape = shape
        self._states = torch.randn(2, batch, heads, tokens, width, dtype=dtype, device=device)
        self._new, self._steps = self._states[:, :, :, -steps:].clone(), steps
        self._query = torch.randn(batch, heads * group, steps, width, dtype=dtype, device=device)
        self.count = min(math.ceil(cold_bytes / self._states.numel()), _MAX_LAYERS)
        # A graph's launch is timed too, so it should be a small part of the whole.
        self.calls = max(self.count, 32) if device.type == "cuda" and steps <= SHORT_STEP else self.count

    def walk(self, layers: Any, call: Callable[[Any], Any]) -> None:
        for index in range(self.calls):
            call(layers[index % self.count])

    def quantized(self, code: str, page_tokens: int = PAGE_TOKENS, is_shuffled: bool = False) -> Kernel:
        (batch, heads, _, width, tokens), (keys, values), query = self._shape, self._states, self._query
        scheme, pages = Scheme(STORED_TYPES[code]), batch * -(-tokens // page_tokens)
        first = ops.allocate((scheme, scheme), keys, values, pages, page_tokens, centred=True)
        table = (torch.randperm if is_shuffled else torch.arange)(pages, dtype=torch.int32, device=query.device)
        exact = empty_exact(first.layout, table.new_tensor([[0, 0, row, row] for row in range(batch)]))
        context = ops.Context(table.view(batch, -1), tokens, tokens, 0, tokens, exact)
        ops.write(first, context, keys, values)
        stores = [first._replace(pages=_copy(first.pages)) for _ in range(self.count)]
        new, scoring = (self._new[0], self._new[1]), ops.Scoring(width**-0.5, causal_window=tokens)

        def run(writes: bool) -> None:
            is_long = writes and self._steps > SHORT_STEP
            plan = ops.Plan(context._replace(length=tokens - self._steps) if is_long else context)
            given = (None, new) if is_long else (new if writes else None, None)

            def call(store: ops.Store) -> None:
                if isinstance(problem := plan.attend(store, exact, query, scoring, *given), str):
                    raise ValueError(problem)
                if is_long:
                    ops.write(store, context, *new)

            self.walk(stores, call)

        size = 2 * batch * heads * tokens * scheme.code_type.token_bytes(width, is_dynamic=True)
        return Kernel(partial(run, False), partial(run, True), size)

    def unquantized(self, *dtypes: torch.dtype) -> dict[str, Kernel]:
        """Each form of SDPA that works here. It gets no mask, and stores keys and values in one launch."""
        batch, heads, _, width, _ = self._shape

        def run(caches: list[Tensor], new: Tensor, query: Tensor, backend: SDPBackend, writes: bool) -> None:
            def call(cache: Tensor) -> None:
                if writes:
                    cache[:, :, :, -self._steps :].copy_(new)
                scaled_dot_product_attention(query, cache[0], cache[1], enable_gqa=query.shape[1] != heads)

            with sdpa_kernel(backend):
                self.walk(caches, call)

        forms, queries = {}, {"packed": self._query.view(batch, heads, -1, width), "grouped": self._query}
        for dtype in dtypes:
            caches = [_copy(self._states, dtype) for _ in range(self.count)]
            for backend, layout in product(_SDPA_BACKENDS, queries):
                form = partial(run, caches, self._new.to(dtype), queries[layout].to(dtype), backend)
                name = f"sdpa {str(dtype).removeprefix('torch.')} {backend.name.split('_')[0].lower()} {layout}"
                with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                    form(True)
                    forms[name] = Kernel(partial(form, False), partial(form, True), caches[0].nbytes)
        if not forms:
            raise ValueError("This device has no fused SDPA to compare with.")
        return forms


def _copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In the same kind of memory as a cache's pages, for all contenders alike."""
    return with_huge_pages(torch.empty_like(tensor, dtype=dtype)).copy_(tensor)
