"""Lays quantized pages out in the memory that transformers' paged cache hands to its allocators.

transformers gives a request blocks, each for `page_size` tokens of all layers of a kind, and copies, swaps and shares
them as plain bytes. A centre serves at most 64 tokens, so a block is cut into equal parts, each with one of our pages
for every layer. The parts end in room for the exact first tokens, which a request keeps in its first block.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator

from ..ops import Store
from ..ops.layout import FIRST_TOKENS, round_up
from ..storage import SHORT_STEP

_SECTOR_ALIGNMENT = 128  # transformers' own.
_TOLERATED_PADDING = 1 + 1 / 32


class QuantizedAllocator(FullAttentionCacheAllocator):
    """The pages of all full-attention layers, or of all sliding ones. The parent keeps the books."""

    rows_per_token = 1
    # What a request's tokens are hashed as, by its id. Blocks are shared between requests whose hashes agree.
    disguise: Callable[[str, list[int]], list[int]] | None = None

    def __init__(
        self, index: int, kind: str, stores: Mapping[int, Store], page_size: int, window: int | None, may_share: bool
    ) -> None:
        """`stores` holds an empty one for each layer."""
        self.layer_type, self.sliding_window, self.stores = kind, window, dict(stores)
        self.firsts: dict[int, Tensor] = {}  # By layer, for `Exact`.
        self.supports_block_sharing = window is None  # A ring is overwritten as its request goes on.
        page_tokens = next(iter(stores.values())).layout.page_tokens
        self.parts = page_size // page_tokens
        # A short step is stored before it is read, and a page is reused whole.
        self.ring_blocks = window and -(-(window + SHORT_STEP + page_tokens) // page_size)
        self._page_starts, self._first_starts, end = {}, {}, 0
        for layer, store in stores.items():
            self._page_starts[layer], end = end, end + store.layout.heads * store.layout.page_bytes
        self._pages_end, ends = end, [end] * self.parts
        for layer, store in stores.items():
            if store.layout.centre_dtype is not None:
                part = ends.index(min(ends))
                self._first_starts[layer] = part, ends[part]
                ends[part] += store.layout.heads * FIRST_TOKENS * store.layout.exact_width * 2
        # The parent wants as many bytes for each layer, so it is told of one.
        self._before_cache_tensor_init(index, [min(stores)], page_size, max(ends) * self.parts, may_share)

    def register_cache_tensor(self, bytes_per_sector: int, non_trash_bytes: int, memory: Tensor, pool: Any) -> None:
        self._after_cache_tensor_init(non_trash_bytes, bytes_per_sector, memory, pool)
        self._copy_view = memory.view(-1, self.bytes_per_block)
        parts = memory.view(len(self._copy_view), self.parts, -1)
        # All layers' bytes of each page, and of each block's first tokens.
        self.page_rows, self.first_rows = parts.flatten(0, 1)[:, : self._pages_end], parts[:, :, self._pages_end :]
        for layer, store in self.stores.items():
            layout, start = store.layout, self._page_starts[layer]
            pages = parts.flatten(0, 1)[:, start : start + layout.heads * layout.page_bytes]
            self.stores[layer] = store._replace(pages=pages.unflatten(1, (layout.heads, -1)))
        for layer, (part, start) in self._first_starts.items():
            layout = self.stores[layer].layout
            rows = parts[:, part, start : start + layout.heads * FIRST_TOKENS * layout.exact_width * 2]
            self.firsts[layer] = rows.view(torch.int16).unflatten(1, (layout.heads, FIRST_TOKENS, -1))

    def mark_complete_blocks(self, request_id: str, token_ids: list[int], count: int) -> None:
        tokens = token_ids if self.disguise is None else self.disguise(request_id, token_ids)
        super().mark_complete_blocks(request_id, tokens, count)

    def _compute_blocks_needed(self, allocated_blocks: int, past_length: int, query_length: int) -> int:
        needed = super()._compute_blocks_needed(allocated_blocks, past_length, query_length)
        return min(needed, self.ring_blocks - allocated_blocks) if self.ring_blocks else needed


def pad_to_a_small_sector(allocators: Sequence[QuantizedAllocator]) -> None:
    """A sector is the least common multiple of the kinds' blocks: gigabytes, unless they are in a simple ratio."""
    sizes = [each.bytes_per_block for each in allocators]

    def padded(units_of_smallest: int) -> list[int]:
        units = [round(size * units_of_smallest / min(sizes)) for size in sizes]
        unit = max(-(-size // count) for size, count in zip(sizes, units, strict=True))
        return [count * round_up(unit, _SECTOR_ALIGNMENT * allocators[0].parts) for count in units]

    def padding(blocks: list[int]) -> float:
        return max(_TOLERATED_PADDING, *(block / size for block, size in zip(blocks, sizes, strict=True)))

    best = min(map(padded, range(1, 9)), key=padding)
    for allocator, block in zip(allocators, best, strict=True):
        allocator.bytes_per_block = allocator.bytes_per_page = block
