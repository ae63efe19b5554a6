"""Lays quantized pages out in the memory that transformers' paged cache hands to its allocators.

transformers gives a request blocks: one page for each layer of a kind. Here the memory is cut into a region for each
of a store's paged tensors, and page `block * layers + layer` has its place in every region.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator

from ..ops import Store


class QuantizedAllocator(FullAttentionCacheAllocator):
    """The pages of all full-attention layers, or of all sliding ones. The parent keeps the books."""

    rows_per_token = 1  # So that a block table's entries count pages.

    def __init__(
        self, index: int, kind: str, samples: Mapping[int, Store], window: int | None, allow_block_sharing: bool
    ) -> None:
        """`samples` holds a store of one page for each layer."""
        self.layer_type, self.sliding_window, self.stores = kind, window, dict(samples)
        self.supports_block_sharing = window is None  # A ring is overwritten as its request goes on.
        sample = next(iter(samples.values()))
        page_bytes = sum(tensor.nbytes for tensor in sample.paged_tensors())
        self._before_cache_tensor_init(index, list(samples), sample.page_tokens, page_bytes, allow_block_sharing)

    def register_cache_tensor(self, bytes_per_sector: int, non_trash_bytes: int, memory: Tensor, pool: Any) -> None:
        self._after_cache_tensor_init(non_trash_bytes, bytes_per_sector, memory, pool)
        pages = len(memory) // self.bytes_per_page
        whole = [_spread_over(memory, sample, pages) for sample in self.stores.values()]
        self._copy_view = _Blocks(whole[0].paged_tensors(), self.pages_per_block)
        # Each layer's store starts a page later, so that one block table serves them all.
        for offset, (layer, store) in enumerate(zip(self.layer_indices, whole, strict=True)):
            self.stores[layer] = _from_page(store, offset)

    def pages_of(self, request_id: str) -> list[int]:
        return [block * self.pages_per_block for block in self.block_table[request_id]]

    def _compute_blocks_needed(self, allocated_blocks: int, past_length: int, query_length: int) -> int:
        length = past_length + query_length
        return super()._compute_blocks_needed(allocated_blocks, 0, min(length, self.sliding_window or length))


def _spread_over(memory: Tensor, sample: Store, pages: int) -> Store:
    regions = iter(memory.split([pages * tensor.nbytes for tensor in sample.paged_tensors()]))
    places = {id(tensor): next(regions) for tensor in sample.paged_tensors()}
    return sample.map_pages(lambda tensor: places[id(tensor)].view(tensor.dtype).view(pages, *tensor.shape[1:]))


def _from_page(store: Store, first: int) -> Store:
    return store.map_pages(lambda tensor: tensor[first:])


class _Blocks:
    """Stands for the uint8 `[blocks, bytes]` tensor through which transformers forks and offloads a request.

    A row is the block's part of every region, so scales travel with their codes.
    """

    def __init__(self, regions: Sequence[Tensor], pages_per_block: int) -> None:
        self._parts = [region.view(torch.uint8).view(len(region) // pages_per_block, -1) for region in regions]
        self.device = regions[0].device

    def index_select(self, axis: int, blocks: Tensor) -> Tensor:
        return torch.cat([part.index_select(axis, blocks) for part in self._parts], 1)

    def index_copy_(self, axis: int, blocks: Tensor, rows: Tensor) -> None:
        for part, columns in zip(self._parts, rows.split([part.shape[1] for part in self._parts], 1), strict=True):
            part.index_copy_(axis, blocks, columns)
