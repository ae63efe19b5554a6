"""transformers' paged cache with quantized pages, and the attention function that reads them."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, ContinuousBatchingConfig, PreTrainedModel
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.cache_allocators import FULL_ATTENTION, SLIDING_ATTENTION

from .. import ops
from ..cache import CompressedTensorsCache
from ..cache.sharding import for_own_heads
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration import attention, bypass
from ..ops.store import MAX_ATTENTION_WIDTH
from .allocator import QuantizedAllocator
from .prefill import Scoring
from .steps import Request, Step, append_and_attend, decode_step, mixed_step

ATTENTION_NAME = "hf_quant_cache_pages"

# For each layer: the shape, dtype and device of its keys, then of its values.
StateShapes = dict[int, list[tuple[torch.Size, torch.dtype, torch.device]]]


@dataclass  # A compiler would look inside a tuple, and recompile for each new plan.
class _PendingUpdate:
    """What `update` leaves for attention, which alone knows when the new states may be written."""

    store: ops.Store
    step: Step
    keys: Tensor
    values: Tensor


class QuantizedPagedCache(PagedAttentionCache):
    def __init__(
        self, model: PreTrainedModel, cache_config: Config, batching: ContinuousBatchingConfig, shapes: StateShapes
    ) -> None:
        text_config = model.config.get_text_config()
        _check_states(model, shapes)
        self._cache_config = cache_config
        self._steps: dict[str, Step] = {}
        self._scheduled: list[dict[str, Request]] = []  # The latest batch without a block table, by kind of layer.
        self._batch_token: object = None
        super().__init__(text_config, batching, model.device, shapes, model.dtype)
        for install_hook in CompressedTensorsCache._on_creation:
            install_hook()

    @property
    def backend(self) -> str:
        return self.layer_to_allocator[0].stores[0].backend

    def _create_allocator(
        self, batching: ContinuousBatchingConfig, kind: str, index: int, layers: list[int], shapes: StateShapes
    ) -> QuantizedAllocator:
        samples = {}
        for layer in layers:
            # Keys and values may differ in dtype where a rotary embedding runs in float32; attention evens that out.
            keys, values = (torch.empty(shape, dtype=self.dtype, device=self.device) for shape, _, _ in shapes[layer])
            key_scheme, value_scheme = (
                for_own_heads(side, keys.shape[1]) for side in self._cache_config._schemes(layer)
            )
            samples[layer] = ops.allocate((key_scheme, value_scheme), keys, values, 1, batching.page_size)
        window = self.config.sliding_window if kind == SLIDING_ATTENTION else None
        return QuantizedAllocator(index, kind, samples, window, batching.allow_block_sharing)

    def extend_read_and_write_indices(
        self, request_id: str, past_length: int, query_length: int, read_index: object, write_index: object
    ) -> None:
        """Note the request's pages, where the parent would list the place of every token in its context."""
        if write_index is not self._batch_token:  # Each batch brings a new list.
            self._batch_token, self._scheduled = write_index, []
        if query_length:
            allocators = self.cache_allocators.items()
            self._scheduled.append(
                {kind: Request(each.pages_of(request_id), past_length, query_length) for kind, each in allocators}
            )

    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        """With asynchronous batching, a request may have been cancelled while its step ran."""
        if state.request_id in self.layer_to_allocator[0].block_table:
            super().mark_complete_blocks(state, complete_blocks)

    def calls_of(self, batch: dict[str, Any]) -> tuple[int, int]:
        """How many fused and how many dequantizing attention calls the batch makes. A graph's replay cannot count."""
        layers = len(self.layer_to_allocator)
        if batch["block_table"] is not None:
            return layers, 0
        is_chunk = [next(iter(request.values())).new > 1 for request in self._scheduled]
        return layers * (not all(is_chunk)), layers * sum(is_chunk)

    @torch.compiler.disable
    def begin_step(self, batch: dict[str, Any]) -> None:
        """Work out once what every layer of this forward pass needs."""
        for kind, allocator in self.cache_allocators.items():
            geometry = allocator.tokens_per_page, allocator.sliding_window
            if batch["block_table"] is None:
                requests = [request[kind] for request in self._scheduled]
                self._steps[kind] = mixed_step(requests, batch["input_ids"].shape[1], *geometry, self.device)
            else:
                lengths = batch["cu_seq_lens_k"][kind].diff().long()
                self._steps[kind] = decode_step(batch["block_table"][allocator.index], lengths, *geometry)

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any], round_trip: bool = False
    ) -> tuple[Tensor, Tensor]:
        allocator = self.layer_to_allocator[layer_idx]
        store, step = allocator.stores[layer_idx], self._steps[allocator.layer_type]
        kwargs["quantized_update"] = _PendingUpdate(store, step, key_states, value_states)
        return key_states, value_states


@torch.compiler.disable
def _paged_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """States are `[1, heads, tokens, dim]`, with the tokens of all requests in a row."""
    if "write_index" not in kwargs:  # The model is being used for something else, as during a pause.
        return attention.attention_with_softcap_and_sinks(module, query, key, value, attention_mask, **kwargs)
    pending = kwargs.get("quantized_update")
    if pending is None or key is not pending.keys or value is not pending.values:
        raise ValueError(
            f"{type(module).__name__} changes its keys or values after caching them, so it cannot be paged."
        )
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise ValueError(f"{type(module).__name__} adds a bias to its scores, which paged attention does not take.")
    scale = kwargs.get("scaling")
    scoring = Scoring(query.shape[3] ** -0.5 if scale is None else scale, kwargs.get("softcap"), kwargs.get("s_aux"))
    query, key, value = (states[0].transpose(0, 1).to(pending.store.dtype) for states in (query, key, value))
    return append_and_attend(pending.store, pending.step, query, key, value, scoring)[None], None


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


def _check_states(model: PreTrainedModel, shapes: StateShapes) -> None:
    widths = {shape[3] for sides in shapes.values() for shape, _, _ in sides}
    if len(shapes) != model.config.get_text_config().num_hidden_layers:
        _refuse(model, "some of its layers keep no keys and values of their own")
    if len(widths) > 1 or max(widths) > MAX_ATTENTION_WIDTH:
        _refuse(model, f"its heads are {sorted(widths)} wide, and pages take one width up to {MAX_ATTENTION_WIDTH}")
    if any(device != model.device for sides in shapes.values() for _, _, device in sides):
        _refuse(model, "its layers are on several devices, and the pages on one (tensor parallelism does work)")


def _refuse(model: PreTrainedModel, cause: str) -> NoReturn:
    raise ValueError(f"{type(model).__name__} cannot run on quantized pages: {cause}. Use `generate` for it.")


AttentionInterface.register(ATTENTION_NAME, _paged_attention)
AttentionMaskInterface.register(ATTENTION_NAME, attention.explicit_mask)
bypass.QUANTIZING_CACHES.append(QuantizedPagedCache)
