"""transformers' paged cache with quantized pages, and the attention function that reads them."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    ContinuousBatchingConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.generation.continuous_batching.cache import PagedAttentionCache, group_layers_by_attn_type
from transformers.generation.continuous_batching.cache_allocators import FULL_ATTENTION, SLIDING_ATTENTION

from .. import ops
from ..cache import CompressedTensorsCache
from ..cache.sharding import for_own_heads
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration import attention, bypass
from ..ops.arguments import NO_WINDOW
from ..storage import PAGE_TOKENS
from .allocator import QuantizedAllocator, pad_to_a_small_sector
from .memory import SectorPool
from .recents import Recents
from .steps import (
    EXTRA_COLUMNS,
    Batch,
    Layer,
    Requests,
    Tally,
    Update,
    attend,
    decode_step,
    mixed_batch,
    table_and_marks,
    write_long_chunks,
)

ATTENTION_NAME = "hf_quant_cache_pages"
KEPT_PREFIX_BYTES = 2**30

# For each layer: the shape, dtype and device of its keys, then of its values.
StateShapes = dict[int, list[tuple[torch.Size, torch.dtype, torch.device]]]


@dataclass  # A compiler would look inside a tuple, and recompile for each new plan.
class _PendingUpdate:
    """What `update` leaves for attention, which alone knows when the new states may be written."""

    update: Update
    keys: Tensor  # As the model has them.
    values: Tensor
    is_lent: bool  # Whether later layers attend to these states too.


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
        _check_states(model, shapes)
        self._cache_config = cache_config
        self._steps: dict[str, Batch] = {}
        # The latest batch without a block table: each request's past and new tokens, and its row for each allocator.
        self._scheduled: list[tuple[tuple[int, int], list[list[int]]]] = []
        self._batch_token: object = None
        self._lent: list[_PendingUpdate] = []  # Of the running step.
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
        positions, cause = _positions_of(text_config)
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
        self.backend = "+".join(sorted({store.backend for store in stores.values()}))
        for install_hook in CompressedTensorsCache._on_creation:
            install_hook()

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
            row[: len(entries) - EXTRA_COLUMNS], row[-EXTRA_COLUMNS:] = (
                entries[:-EXTRA_COLUMNS],
                entries[-EXTRA_COLUMNS:],
            )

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
        for kind, each in self.cache_allocators.items():
            window, is_reference = each.sliding_window or NO_WINDOW, "reference" in self.backend
            if batch["block_table"] is not None:
                lengths = batch["cu_seq_lens_k"][kind].diff().long()
                table, marks = table_and_marks(batch["block_table"][each.index], each.parts, each.ring_blocks)
                self._steps[kind] = Batch(
                    window, Requests(None, marks, decode_step(table, lengths, window, is_reference))
                )
                continue
            rows = [request[each.index] for _, request in self._scheduled]
            width = max(map(len, rows))
            rows = [row[:-EXTRA_COLUMNS] + [-1] * (width - len(row)) + row[-EXTRA_COLUMNS:] for row in rows]
            table = torch.tensor(rows, dtype=torch.int32).to(self.device, non_blocking=True)
            spans = [span for span, _ in self._scheduled]
            self._steps[kind] = mixed_batch(
                *table_and_marks(table, each.parts, each.ring_blocks), spans, window, is_reference
            )

    def end_step(self) -> int:
        """Stores what later layers have borrowed, and returns the calls of the fused kernel."""
        if self._tally.attended_updates != self._tally.updates:  # Such a layer saw its new tokens alone.
            raise ValueError("A layer of this model attends without its attention function, so it cannot be paged.")
        while self._lent:
            pending = self._lent.pop()
            del pending.keys.lent_update  # type: ignore[attr-defined]
            write_long_chunks(pending.update)
        return self._tally.fused_calls

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any], round_trip: bool = False
    ) -> tuple[Tensor, Tensor]:
        layer, step = self._layers[layer_idx], self._steps[self.layer_to_allocator[layer_idx].layer_type]
        states = key_states.to(layer.store.layout.dtype), value_states.to(layer.store.layout.dtype)
        update = Update(layer, step, states, round_trip, self._tally)
        self._tally.updates += 1
        pending = _PendingUpdate(update, key_states, value_states, layer_idx in self._lenders)
        kwargs["quantized_update"] = pending
        if pending.is_lent:  # Those layers get the two tensors, and nothing else of this call.
            key_states.lent_update = pending  # type: ignore[attr-defined]
            self._lent.append(pending)
        return key_states, value_states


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


@torch.compiler.disable
def _paged_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """States are `[1, heads, tokens, dim]`, with the tokens of all requests in a row."""
    if "write_index" not in kwargs:  # The model is being used for something else, as during a pause.
        return attention.attention_with_softcap_and_sinks(module, query, key, value, attention_mask, **kwargs)
    is_own = "quantized_update" in kwargs
    pending = kwargs["quantized_update"] if is_own else getattr(key, "lent_update", None)
    if pending is None or key is not pending.keys or value is not pending.values:
        raise ValueError(
            f"{type(module).__name__} changes its keys or values after caching them, so it cannot be paged."
        )
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise ValueError(f"{type(module).__name__} adds a bias to its scores, which paged attention does not take.")
    scale = query.shape[3] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    scoring = ops.Scoring(float(scale), float(kwargs.get("softcap") or 0), kwargs.get("s_aux"))
    output = attend(pending.update, query.to(pending.update.layer.store.layout.dtype), scoring, writes=is_own)
    if not pending.is_lent:
        write_long_chunks(pending.update)
    return output, None


def check_architecture(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        _refuse(model, "it is not decoder-only")
    if getattr(config, "kv_lora_rank", None) is not None:
        _refuse(model, "it caches latents rather than keys and values")
    if others := set(getattr(config, "layer_types", None) or ()) - {FULL_ATTENTION, SLIDING_ATTENTION}:
        _refuse(model, f"it has layers of type {', '.join(sorted(others))}")
    if not model._can_set_attn_implementation():
        _refuse(model, "its attention cannot be replaced")


def _positions_of(config: PreTrainedConfig) -> tuple[float, str]:
    """The length past which one request would spoil the others of its batch, and why."""
    rope, context = getattr(config, "rope_parameters", None), getattr(config, "max_position_embeddings", math.inf)
    if not rope:
        return context, "The model has no more positions."
    for each in (rope, *rope.values()):  # They may be given by kind of layer.
        if isinstance(each, dict) and (kind := each.get("rope_type")) in ("longrope", "dynamic"):
            limit = each["original_max_position_embeddings"] if kind == "longrope" else context
            return limit, f"Past that, {kind} RoPE would change for the whole batch. Do without continuous batching."
    return math.inf, ""


def _check_states(model: PreTrainedModel, shapes: StateShapes) -> None:
    config = model.config.get_text_config()
    if len(shapes) + (getattr(config, "num_kv_shared_layers", None) or 0) != config.num_hidden_layers:
        _refuse(model, "some of its layers neither keep keys and values nor borrow them")
    if any(device != model.device for sides in shapes.values() for _, _, device in sides):
        _refuse(model, "its layers are on several devices, and the pages on one (tensor parallelism does work)")


def _refuse(model: PreTrainedModel, cause: str) -> NoReturn:
    raise ValueError(f"{type(model).__name__} cannot run on quantized pages: {cause}. Use `generate` for it.")


AttentionInterface.register(ATTENTION_NAME, _paged_attention)
AttentionMaskInterface.register(ATTENTION_NAME, attention.explicit_mask)
bypass.QUANTIZING_CACHES.append(QuantizedPagedCache)
