"""A request's pages as the parts that a prompt store keeps, and back. They are copied as bytes."""

import json
from collections.abc import Iterator, Sequence

import torch
from transformers import PreTrainedModel

from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.identity import identity_of
from ..reuse import Prefix, PromptStore
from ..reuse.memory import Part
from ..reuse.parts import GROWING, START, kind_of
from ..reuse.store import Found
from ..storage import Policy
from .allocator import QuantizedAllocator


class StoredPages:
    """For a model that does not change."""

    def __init__(self, model: PreTrainedModel, config: Config, allocators: Sequence[QuantizedAllocator]) -> None:
        self.allocators = {kind_of(Policy(each.sliding_window)): each for each in allocators}
        self.policies = {GROWING: Policy()} | {
            kind: Policy(each.sliding_window) for kind, each in self.allocators.items()
        }
        self.page_tokens = allocators[0].tokens_per_page // allocators[0].parts
        layouts = [[each.first_rows.shape[1:], [s.layout.index for s in each.stores.values()]] for each in allocators]
        scales = config.to_dict() | {"layer_sensitivity": None}
        self._conditions = json.dumps(["blocks", layouts, scales, identity_of(model)], sort_keys=True)

    def prefix(self, store: PromptStore, tokens: list[int]) -> Prefix:
        keys = torch.nn.functional.pad(torch.tensor(tokens, dtype=torch.int64, device="cpu")[:, None], (0, 1))
        return store._prefix(self._conditions, keys.numpy().tobytes(), self.page_tokens)

    def restore(self, request_id: str, found: Found, shared: int) -> None:
        """Into the blocks that the request has been given, past the `shared` tokens that those hold already."""
        for kind, allocator in self.allocators.items():
            if not shared:
                allocator.first_rows[allocator.block_table[request_id][0]].copy_(found.parts[START][0][1][kind])
            parts, page = found.parts[kind], (found.length - 1) // self.page_tokens
            # Each is let go at once, since the store may have evicted it.
            while parts and page >= shared // self.page_tokens:
                allocator.page_rows[_row_of(allocator, request_id, page)].copy_(parts.pop()[1]["bytes"])
                page -= 1


class Request:
    """The `Source` for a request that was given `restored` tokens by a store, and has `length` now."""

    def __init__(self, pages: StoredPages, request_id: str, restored: int, length: int) -> None:
        self._allocators, self._id, self.kinds = pages.allocators, request_id, list(pages.policies)
        self.first_page, self.page_bytes = dict.fromkeys(self.kinds, 0), dict.fromkeys(self.kinds, 0)
        for kind, each in pages.allocators.items():
            self.page_bytes[kind] = each.page_rows.shape[1]
            if each.ring_blocks:
                lapped = -(-length // pages.page_tokens) - each.ring_blocks * each.parts
                self.first_page[kind] = max(pages.policies[kind].first_seen(restored) // pages.page_tokens, lapped)

    def pages(self, kind: str, wanted: Sequence[tuple[int, int]]) -> Iterator[Part]:
        for page, _ in wanted:
            if (allocator := self._allocators.get(kind)) is None:  # All layers slide.
                yield {"bytes": torch.empty(0, dtype=torch.uint8, device="cpu")}
            else:
                yield {"bytes": allocator.page_rows[_row_of(allocator, self._id, page)].to("cpu", copy=True)}

    def start(self) -> Part:
        rows = {kind: each.first_rows[each.block_table[self._id][0]] for kind, each in self._allocators.items()}
        return {kind: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for kind, each in rows.items()}


def _row_of(allocator: QuantizedAllocator, request_id: str, page: int) -> int:
    block, part = divmod(page, allocator.parts)
    blocks = allocator.block_table[request_id]
    return blocks[block % (allocator.ring_blocks or len(blocks))] * allocator.parts + part
