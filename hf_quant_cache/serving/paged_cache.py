"""transformers' paged cache with quantized pages."""

import math
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, PreTrainedModel
from transformers.generation.continuous_batching.cache import PagedAttentionCache, group_layers_by_attn_type
from transformers.generation.continuous_batching.cache_allocators import SLIDING_ATTENTION

from .. import ops
from ..cache import CompressedTensorsCache
from ..cache.sharding import for_own_heads
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration import bypass
from ..ops.arguments import NO_WINDOW
from ..ops.backends import backend_in_use
from ..storage import PAGE_TOKENS
from .allocator import QuantizedAllocator, pad_to_a_small_sector
from .architectures import check_cached_layers, needs_float_history, position_limit
from .attention import BATCH_KEYWORDS, Layer, Tally, Update
from .memory import SectorPool
from .recents import Recents
from .steps import EXTRA_COLUMNS, Batch, Requests, decode_step, mask_of, mixed_batch, table_and_marks

KEPT_PREFIX_BYTES = 2**30

# For each layer: the shape, dtype and device of its keys, then of its values.
StateShapes = dict[int, list[tuple[torch.Size, torch.dtype, torch.device]]]


class QuantizedPagedCache(PagedAttentionCache):
    max_block_table_length: int
    max_single_request_tokens: float

    def __init__(
        self,
        model: PreTrainedModel,
        cache_config: Config,
        batching: ContinuousBatchingConfig,
        shapes: StateShapes,
        is_elastic: bool,
    ) -> None:
        """If `is_elastic`, it holds only the memory that requests and a few kept prefixes need."""
        text_config = model.config.get_text_config()
        check_cached_layers(model, shapes)
        self._cache_config, self.dequantizes = cache_config, needs_float_history(text_config)
        self._steps: dict[str, Batch] = {}
        # The latest batch without a block table: each request's past and new tokens, and its row for each allocator.
        self._scheduled: list[tuple[tuple[int, int], list[list[int]]]] = []
        self._batch_token: object = None
        self._lent: list[Update] = []  # Of the running step.
        self._tally = Tally()
        self._allocators = allocators = _allocators_for(model, cache_config, batching, shapes)
        # The parent would write zeros over all the memory, and so take it.
        super().__init__(text_config, batching, torch.device("meta"), shapes, model.dtype)
        self.pool = SectorPool(self.num_sectors, self.bytes_per_sector, len(allocators), model.device, is_elastic)
        self.device, self.cache_tensor = model.device, self.pool.memory
        for each in allocators:
            each.register_cache_tensor(self.bytes_per_sector, len(self.cache_tensor), self.cache_tensor, self.pool)
        self.max_block_table_length = max(self.max_block_table_length - EXTRA_COLUMNS * batching.page_size, 0)
        # If all layers slide, a request that has room for its ring can go on for ever.
        is_ring = all(each.ring_blocks and each.ring_blocks <= each.num_blocks for each in allocators)
        room = math.inf if is_ring else self.max_single_request_tokens
        positions, cause = position_limit(model)
        self.longest_request, self.position_limit = min(room, positions), cause if positions <= room else ""
        self.max_single_request_tokens = min(self.max_single_request_tokens, positions)
        # transformers keeps an index for each token that a step may gather, and our kernels gather none.
        self.read_cache_limit, self.max_tokens_read = 0, 1
        stores = {layer: store for each in allocators for layer, store in each.stores.items()}
        self.recents = Recents(stores, min(batching.max_requests_per_batch, *(each.num_blocks for each in allocators)))
        self._layers = {
            layer: Layer(store, self.layer_to_allocator[layer].firsts.get(layer), self.recents.rows.get(layer))
            for layer, store in stores.items()
        }
        # A layer without keys of its own borrows those of the last layer of its kind that has some.
        self._lenders = {max(each.stores) for layer, each in self.layer_to_allocator.items() if layer not in stores}
        for install_hook in CompressedTensorsCache._on_creation:
            install_hook()

    @property
    def backend(self) -> str:
        return "+".join(sorted({backend_in_use(layer.store) for layer in self._layers.values()}))

    def _create_allocator(self, batching: object, kind: str, index: int, *layers: object) -> QuantizedAllocator:
        return self._allocators[index]

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.longest_request

    def bytes_allocated_and_used(self) -> tuple[int, int]:
        recents = self.recents
        slots = recents.touched_slots if self.pool.is_elastic else recents.slots
        pages = len(self.cache_tensor) - int(self.compute_free_capacity(relative=False))
        return self.pool.allocated_bytes + slots * recents.slot_bytes, pages + recents.used_slots * recents.slot_bytes

    def trim(self) -> None:
        """transformers keeps the prefixes of finished requests until the pool is full. The oldest go first."""
        for each in self._allocators if self.pool.is_elastic else ():
            ledger = each.ledger
            spare = len(ledger.cached_blocks) - KEPT_PREFIX_BYTES // each.bytes_per_block
            for block in list(islice(ledger.cached_blocks, max(spare, 0))):
                ledger.acquire(block)
                ledger.release(block, no_cache=True)
                self.pool.free_blocks(each.index, [block])
        self.pool.try_to_free_sectors()

    def release_memory(self) -> int:
        """It moves the pages to the host, where a CPU's are already."""
        return 0 if self.device.type == "cpu" else super().release_memory()

    # The scheduler describes a batch through one of these two.

    def fill_block_table(self, request_id: str, past_length: int, query_length: int, block_table: np.ndarray) -> None:
        for row, entries in zip(block_table, self._rows(request_id, past_length, query_length), strict=True):
            row[: len(entries) - EXTRA_COLUMNS] = entries[:-EXTRA_COLUMNS]
            row[-EXTRA_COLUMNS:] = entries[-EXTRA_COLUMNS:]

    def extend_read_and_write_indices(
        self, request_id: str, past_length: int, query_length: int, read_index: object, write_index: object
    ) -> None:
        """Note the request's blocks, where the parent would list the place of every token in its context."""
        if write_index is not self._batch_token:  # Each batch brings a new list.
            self._batch_token, self._scheduled = write_index, []
        if query_length:
            self._scheduled.append(((past_length, query_length), self._rows(request_id, past_length, query_length)))

    def _rows(self, request_id: str, past: int, new: int) -> list[list[int]]:
        extras = self.recents.claim(request_id, past, new)
        return [[*each.block_table[request_id], *extras] for each in self.cache_allocators.values()]

    # A request's recent tokens follow its blocks.

    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        self.recents.release(request_id)
        super().free_blocks(request_id, no_cache)

    def free_all_requests(self, clear_ledgers: bool = False) -> None:
        self.recents.release_all()
        super().free_all_requests(clear_ledgers)

    def prepare_fork_request(self, src_state: Any, *args: Any, **kwargs: Any) -> list[str]:
        children = super().prepare_fork_request(src_state, *args, **kwargs)
        for child in children:
            self.recents.fork(src_state.request_id, child, src_state.current_len())
        return children

    def perform_cache_copy(self, copy_src_and_dst: dict[str, tuple[list[int], list[int]]]) -> None:
        super().perform_cache_copy(copy_src_and_dst)
        self.recents.copy_forks()

    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        """With asynchronous batching, a request may have been cancelled while its step ran."""
        if state.request_id in self.layer_to_allocator[0].block_table:
            super().mark_complete_blocks(state, complete_blocks)

    @torch.compiler.disable
    def begin_step(self, batch: dict[str, Any]) -> None:
        """Work out once what every layer of this forward pass needs."""
        self._lent, self._tally = [], Tally()
        self._steps = {kind: self._plan(batch, each) for kind, each in self.cache_allocators.items()}
        if self.dequantizes:  # Such models have one kind of layer.
            [step], spans = self._steps.values(), [span for span, _ in self._scheduled]
            batch["attention_mask"] = mask_of(spans, step.window, batch["input_ids"])

    def _plan(self, batch: dict[str, Any], kind: QuantizedAllocator) -> Batch:
        window, is_reference = kind.sliding_window or NO_WINDOW, "reference" in self.backend
        if batch["block_table"] is not None:
            lengths = batch["cu_seq_lens_k"][kind.layer_type].diff().long()
            table, marks = table_and_marks(batch["block_table"][kind.index], kind.parts, kind.ring_blocks)
            return Batch(window, Requests(None, marks, decode_step(table, lengths, window, is_reference)))
        spans, rows = [span for span, _ in self._scheduled], [each[kind.index] for _, each in self._scheduled]
        width = max(map(len, rows))
        rows = [row[:-EXTRA_COLUMNS] + [-1] * (width - len(row)) + row[-EXTRA_COLUMNS:] for row in rows]
        on_device = torch.tensor(rows, dtype=torch.int32).to(self.device, non_blocking=True)
        table, marks = table_and_marks(on_device, kind.parts, kind.ring_blocks)
        return mixed_batch(table, marks, spans, window, is_reference, only_chunks=self.dequantizes)

    def end_step(self) -> int:
        """Stores what later layers have borrowed, and returns the calls that read codes."""
        if self._tally.unread_updates:  # Such a layer saw its new tokens alone.
            raise ValueError("A layer of this model attends without its attention function, so it cannot be paged.")
        while self._lent:
            update = self._lent.pop()
            del update.given[0].lent_update  # type: ignore[attr-defined]
            update.write_long_chunks()
        return self._tally.calls

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any], round_trip: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`kwargs` are those that the layer is about to hand to its attention function."""
        layer, step = self._layers[layer_idx], self._steps[self.layer_to_allocator[layer_idx].layer_type]
        update = Update(layer, step, (key_states, value_states), round_trip, layer_idx in self._lenders, self._tally)
        self._tally.unread_updates += 1
        if self.dequantizes:
            for name in BATCH_KEYWORDS:
                kwargs.pop(name, None)
            return update.dequantized()
        kwargs["quantized_update"] = update
        key_states.expansions = []  # type: ignore[attr-defined]  # If it is a latent, `expand_kv` notes its results.
        if update.is_lent:  # Those layers get the two tensors, and nothing else of this call.
            key_states.lent_update = update  # type: ignore[attr-defined]
            self._lent.append(update)
        return update.given


def _allocators_for(
    model: PreTrainedModel, cache_config: Config, batching: ContinuousBatchingConfig, shapes: StateShapes
) -> list[QuantizedAllocator]:
    text_config, page_size, allocators = model.config.get_text_config(), batching.page_size, []
    page_tokens = math.gcd(page_size, PAGE_TOKENS) if cache_config._has_exact_tokens else page_size
    for index, (kind, layers) in enumerate(group_layers_by_attn_type(text_config).items()):
        stores = {}
        for layer in filter(shapes.__contains__, layers):
            # Keys and values may differ in dtype where a rotary embedding runs in float32; attention evens that out.
            keys, values = (torch.empty(shape, dtype=model.dtype, device=model.device) for shape, _, _ in shapes[layer])
            key_scheme, value_scheme = (for_own_heads(side, keys.shape[1]) for side in cache_config._schemes(layer))
            stores[layer] = ops.allocate((key_scheme, value_scheme), keys, values, 0, page_tokens, centred=True)
        window = text_config.sliding_window if kind == SLIDING_ATTENTION else None
        allocators.append(QuantizedAllocator(index, kind, stores, page_size, window, batching.allow_block_sharing))
    pad_to_a_small_sector(allocators)
    return allocators


bypass.QUANTIZING_CACHES.append(QuantizedPagedCache)
