"""A cache layer that grows with the text, or slides over it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from .. import ops
from .._compat import CROP_TAKES_ABSOLUTE_LENGTH
from ..formats import Scheme
from ..ops import Span, Store, overlay, reference
from ..ops.dispatch import moved
from ..ops.store import CAPACITY_STEP, TILE, resized, round_up
from .history import History, Ledger
from .prompts import wait_for_attention
from .sharding import for_own_heads

MAX_FUSED_STEP = 16  # Longer steps are matrix-bound: the model's own attention does them better.


class GrowingLayer(CacheLayerMixin):
    """Codes in a ring per sequence. With a `window` the ring wraps; without one it is enlarged before it would."""

    is_croppable = True
    is_compileable = False
    supports_early_init = False

    def __init__(
        self, schemes: Callable[[], tuple[Scheme, Scheme]], window: int | None, fused: bool, offloading: bool
    ) -> None:
        # The parent's constructor only assigns `keys` and `values`, which are computed here.
        self._schemes = schemes  # Asked for late: a layer that borrows another's keys has no scales.
        self._fused, self._offloading = fused, offloading
        self.is_sliding = window is not None
        if window is not None:
            self.sliding_window = window
        self.window = window
        self.record_past = False
        self.is_cross_attention = False
        self.ledger = Ledger()
        self._store: Store | None = None
        self._device = torch.device("cpu")  # Where it computes, also while offloaded.
        self._length = 0
        self._oldest = 0  # The first position that the ring still holds.
        self._kept_from = 0  # The first position that a recording layer must keep.
        self._written = 0  # The greatest length so far: slots below it were given out in views.
        self._unfitted_prompt = 0  # Its length, while the layer holds nothing else.

    # What transformers asks of a layer.

    @property
    def is_initialized(self) -> bool:
        return self._store is not None

    @property
    def keys(self) -> Tensor | None:
        return self._states(0)

    @property
    def values(self) -> Tensor | None:
        return self._states(1)

    def get_seq_length(self) -> int | Tensor:
        return self._length

    def get_max_length(self) -> int:
        return self.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        origin = self._window_start(self._length)
        return self._length + query_length - origin, origin

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        store = self._allocate(key_states, value_states, key_states.shape[-2])
        self._device = key_states.device
        self._keep(store)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, round_trip: bool = False, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Store `[batch, heads, tokens, dim]` states and return all that this step attends to.

        An empty layer returns its input, or with `round_trip` its input quantized and dequantized.
        """
        if torch.compiler.is_compiling():  # A length that lives in Python would recompile at every step.
            return _grow_outside_graph(self, key_states, value_states, round_trip)
        return self._grow(key_states, value_states, round_trip)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the newest `-tokens_to_remove` tokens, and what a sliding layer recorded."""
        if tokens_to_remove:
            self._set_length(self.length_after_crop(int(tokens_to_remove)))
        if self.window is not None:
            self._slide()

    def reset(self) -> None:
        self._store = None
        self._length = self._oldest = self._kept_from = self._written = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select_sequences(lambda rows: rows[beam_idx.cpu()])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.select_sequences(lambda rows: rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.select_sequences(lambda rows: rows.repeat_interleave(repeats))

    def offload(self) -> None:
        if self._store is not None and self._store.device.type != "cpu":
            # Only an asynchronous copy gets pinned memory; the host may read it next.
            self._store = self._store.map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True))
            torch.accelerator.synchronize(self._device)

    def prefetch(self) -> None:
        if self._store is not None:
            self._store = self.resident_store()

    # What the cache asks of a layer.

    def length(self) -> int:
        return self._length

    def held_span(self) -> Span:
        """The tokens that `DynamicCache`'s layer would hold."""
        end = self.length()
        start = max(self._kept_from, self._oldest) if self.record_past else self._window_start(end)
        return Span(end, end - start, start, end - start)

    def resident_store(self) -> Store:
        """The store, on the device that computes with it."""
        return self._store_on(self._device)

    def held_tokens(self) -> tuple[reference.Tokens, reference.Tokens]:
        store = self.resident_store()
        return reference.read_tokens(store, reference.locate(store, self.held_span()))

    def restore(
        self,
        keys: reference.Tokens,
        values: reference.Tokens,
        dtype: torch.dtype,
        length: int,
        complete: Callable[[Store], Store],
    ) -> None:
        """Fill an empty layer with tokens that end at position `length`. `complete` adds all but the tokens."""
        count = keys.codes.shape[2]
        like = [side.codes[:, :, :0].to(dtype) for side in (keys, values)]
        store = complete(self._allocate(like[0], like[1], count))
        if not 0 <= length - count <= self._window_start(length):
            raise ValueError(f"{count} tokens do not fit a layer of length {length}.")
        count = min(count, store.page_tokens)
        self._device, self._oldest, self._kept_from = store.device, length - count, length - count
        span = Span(length, count, length - keys.codes.shape[2], keys.codes.shape[2])
        reference.write_tokens(store, reference.locate(store, span), keys, values)
        self._keep(store)
        self._set_length(length)

    def bytes_allocated_and_used(self) -> tuple[int, int]:
        if self._store is None:
            return 0, 0
        store = self._store
        per_token = sum(plane.code_type.token_bytes(plane.width, plane.is_dynamic) for plane in store[:2])
        allocated = sum(tensor.untyped_storage().nbytes() for tensor in store.tensors())
        tokens, overlay_bytes = self.held_span().columns, sum(tensor.nbytes for tensor in store.overlay or ())
        return allocated, tokens and store.pages * store.heads * tokens * per_token + overlay_bytes

    @property
    def backend(self) -> str | None:
        return None if self._store is None else self._store.backend

    # The ring.

    def _grow(self, keys: Tensor, values: Tensor, round_trip: bool) -> tuple[Tensor, Tensor]:
        start = self._length
        store = self._store_on(keys.device) if start else self._allocate(keys, values, keys.shape[-2])
        end, origin = start + keys.shape[-2], self._window_start(start)
        needed = end - (self._kept_from if self.record_past else origin)
        if needed > self._usable(store.page_tokens):
            store = resized(store, self._capacity_for(needed), start)
        if start < self._written or end > store.page_tokens:
            self.ledger.overwrites += 1
        states = self._step(store, Span(end, end - origin, origin, end - origin), keys, values, start == 0, round_trip)

        self._device, self._length, self._written = keys.device, end, max(end, self._written)
        self._oldest = max(self._oldest, end - self._usable(store.page_tokens))
        self._store = store
        if self.is_cross_attention and not self._offloading:
            self._prepare_for_graphs(store)
        if self.window is not None and not self.record_past:
            self._slide()
        if self._offloading:
            self.offload()
        return states

    def _step(
        self,
        store: Store,
        span: Span,
        keys: Tensor,
        values: Tensor,
        is_first: bool,
        round_trip: bool,
        in_graph: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Append, by the route that suits this step."""
        if not in_graph:
            self._unfitted_prompt = 0
        if is_first and round_trip:
            return ops.dequantize(store, span, (keys, values))
        if is_first:
            ops.append(store, span, keys, values)
            tokens = keys.shape[2]
            spare = span.columns - tokens
            if spare > 0:
                keys, values = (torch.nn.functional.pad(states, (0, 0, 0, spare)) for states in (keys, values))
            keys, values = keys.contiguous(), values.contiguous()
            if store.overlay is not None and not in_graph:
                self._unfitted_prompt = tokens
                wait_for_attention(keys, values, self._fit_to_prompt)
            return keys, values
        history = History(store, span, self.ledger, in_graph)
        if self._fused and keys.shape[2] <= MAX_FUSED_STEP:
            ops.append(store, span, keys, values)
            return history.views()
        return history.dequantized((keys, values))

    def _fit_to_prompt(self, keys: Tensor, values: Tensor, is_real: Tensor | None) -> None:
        """Quantize the prompt's own states anew, now that its padding is known."""
        end, self._unfitted_prompt = self._unfitted_prompt, 0
        if not end or end != self._length:
            return
        store = self.resident_store()
        keys, values = keys[:, :, :end], values[:, :, :end]
        overlay.fit_to_prompt(store, keys, values, None if is_real is None else is_real[:, :end])
        held = min(end, self._usable(store.page_tokens))
        ops.append(store, Span(end, held, end - held, held), keys[:, :, -held:], values[:, :, -held:])
        if self._offloading:
            self._keep(store)

    def _slide(self) -> None:
        """Forget what left the window, and give back the room that a long step took."""
        self._kept_from = self._window_start(self._length)
        if self._store is None:
            return
        capacity = self._capacity_for(self._length - self._kept_from)
        if self._store.page_tokens > capacity + 2 * CAPACITY_STEP:
            self._keep(resized(self.resident_store(), capacity, self._length))
            self._oldest = max(self._oldest, self._length - self._usable(capacity))

    def _capacity_for(self, tokens: int) -> int:
        # Doubling would erase the saving; a sixteenth still copies each token only 16 times on average.
        spare = 0 if self.is_cross_attention else max(256, tokens // 16)
        capacity = max((tokens + spare) // CAPACITY_STEP * CAPACITY_STEP, round_up(max(tokens, 1), CAPACITY_STEP))
        if self.window is None:
            return capacity
        return min(capacity, round_up(max(tokens, self.window + 2 * MAX_FUSED_STEP) + TILE, CAPACITY_STEP))

    def _usable(self, capacity: int) -> int:
        # Rings are copied by whole tiles, so in one that wraps, old and new tokens must not share a tile.
        return capacity if self.window is None else capacity - TILE

    def _window_start(self, length: int) -> int:
        """The first position that a step after `length` tokens can see."""
        return 0 if self.window is None else max(length - self.window + 1, 0)

    def _allocate(self, keys: Tensor, values: Tensor, tokens: int) -> Store:
        key_scheme, value_scheme = (for_own_heads(scheme, keys.shape[1]) for scheme in self._schemes())
        store = ops.allocate((key_scheme, value_scheme), keys, values, keys.shape[0], self._capacity_for(tokens))
        return overlay.with_overlay(store)

    def _store_on(self, device: torch.device) -> Store:
        """An offloaded or loaded store follows its model."""
        assert self._store is not None
        return self._store if self._store.device == device else moved(self._store, device)

    def _keep(self, store: Store) -> None:
        self._store = store
        if self._offloading:
            self.offload()

    def _prepare_for_graphs(self, store: Store, *others: Tensor) -> None:
        """Give compiled steps counters on the device, and tell CUDA graphs that they need not copy their inputs."""
        calls = self.ledger.device_calls
        with torch.inference_mode(False):  # The cache may be used outside of it later.
            calls = (torch.zeros(2, dtype=torch.int64) if calls is None else calls).to(store.device)
        self.ledger.device_calls = calls
        if not torch.compiler.is_compiling():
            for tensor in (*store.tensors(), calls, *others):
                torch._dynamo.mark_static_address(tensor)

    def _set_length(self, length: int) -> None:
        self._length = length

    def length_after_crop(self, tokens: int) -> int:
        length = self.length()
        if tokens > 0 and not CROP_TAKES_ABSOLUTE_LENGTH:
            raise ValueError(f"`crop` takes the number of tokens to remove as a negative integer, got {tokens}.")
        cropped = min(tokens, length) if tokens > 0 else max(length + tokens, 0)
        if self._window_start(cropped) < self._oldest:
            raise ValueError(
                f"Cannot crop to {cropped} tokens: the tokens before them have left the sliding window. "
                "Call `activate_past_recording()` before the steps that you may take back."
            )
        return cropped

    def select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        if self._store is None:
            return
        store = self.resident_store()
        try:  # On the host: a bad index on a GPU would end the process.
            rows = choose(torch.arange(store.pages, device="cpu")).reshape(-1).to(store.device)
        except (IndexError, RuntimeError) as error:
            raise ValueError(f"Cannot select these sequences from a batch of {store.pages}: {error}") from error
        self._unfitted_prompt = 0
        self._replace_store(store.select_pages(rows))

    def _replace_store(self, store: Store) -> None:
        self._keep(store)

    def _states(self, side: int) -> Tensor | None:
        if self._store is None:
            return None
        store, span = self.resident_store(), self.held_span()
        if self.is_cross_attention and self._fused:  # Read at every step, and only by attention.
            # One step reads both sides, and counts once.
            return History(store, span, Ledger() if side else self.ledger, torch.compiler.is_compiling()).views()[side]
        return ops.dequantize(store, span)[side]


_grow_outside_graph = torch.compiler.disable(GrowingLayer._grow)
