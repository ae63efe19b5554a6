"""A cache layer of fixed size, for `torch.compile` and CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats import Scheme
from ..ops import Span, Store, overlay
from ..ops.dispatch import check_states
from ..ops.store import CAPACITY_STEP, TILE, copy_newest, resized, round_up
from .layer import GrowingLayer

_CROP_ROOM = 96  # How far a sliding layer can be rolled back at least: it cannot grow to record its past.


class FixedLayer(GrowingLayer):
    """Buffers that are allocated once, and a length that lives on the device.

    Every step sees `max_cache_len` columns, so masks never change shape. The kernels visit only the live ones.
    """

    is_compileable = True
    supports_early_init = True

    def __init__(
        self, schemes: Callable[[], tuple[Scheme, Scheme]], window: int | None, fused: bool, max_cache_len: int
    ) -> None:
        super().__init__(schemes, window, fused, offloading=False)
        self.max_cache_len = max_cache_len
        # int64 []. A step in a graph cannot raise: it writes nothing past the end and leaves this above the limit.
        self._device_length = torch.zeros((), dtype=torch.int64)
        self._ran_in_graph = False  # From then on, `_length` may lag behind the device.

    def get_seq_length(self) -> int | Tensor:
        if self._store is not None and (_in_graph(self._device) or self._ran_in_graph):
            return self._device_length.clone()
        return 0 if self._store is None else self._length

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def length(self) -> int:
        if self._ran_in_graph:
            self._length = int(self._device_length)
        if self._length > self.max_cache_len:
            raise ValueError(
                f"A compiled or captured step ran past max_cache_len={self.max_cache_len}, so its output was wrong. "
                "Call `reset()`, or use a larger cache."
            )
        return self._length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, round_trip: bool = False, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        in_graph, steps = _in_graph(key_states.device), key_states.shape[-2]
        if in_graph:
            is_first = self._store is None
        else:
            self._check_room(self.length() + steps)
            is_first = self._length == 0
        if self._store is None:
            self.lazy_initialization(key_states, value_states)
        elif not in_graph:
            self._fit_store(key_states, value_states)
        store = self._store
        assert store is not None
        check_states(store, store.pages, key_states, value_states)

        reach = self.max_cache_len if self.window is None else min(self.window - 1 + steps, self.max_cache_len)
        fits = reach <= self._usable(store.page_tokens)
        ring = store if fits else resized(store, round_up(reach + TILE, CAPACITY_STEP), self._device_length)
        self._device_length.add_(steps)
        if in_graph:
            self._ran_in_graph = True
        else:
            self._length += steps
        if not torch.compiler.is_compiling():
            self.ledger.overwrites += 1  # Earlier views read the same length tensor.
        span = Span(self._device_length, reach, 0, self.max_cache_len)
        states = self._step(ring, span, key_states, value_states, is_first, round_trip, in_graph)
        if not fits:
            copy_newest(ring, store, self._device_length)
        return states

    def held_span(self) -> Span:
        end = self.length()
        start = self._window_start(end)
        return Span(end, end - start, start, end - start)

    def reset(self) -> None:
        self._oldest = 0
        self._set_length(0)

    def _check_room(self, length: int) -> None:
        if length > self.max_cache_len:
            raise ValueError(
                f"The cache is full: {length} tokens do not fit max_cache_len={self.max_cache_len}. "
                "Raise it, or leave it out to let the cache grow."
            )

    def _fit_store(self, keys: Tensor, values: Tensor) -> None:
        """Follow the model to its device and, after a reset, to another batch size."""
        assert self._store is not None
        if self._length == 0 and keys.shape[0] != self._store.pages:
            self.lazy_initialization(keys, values)
        elif keys.device != self._device:
            self._keep(self._store_on(keys.device))

    def _keep(self, store: Store) -> None:
        self._store, self._device = store, store.device
        with torch.inference_mode(False):
            self._device_length = self._device_length.to(store.device, copy=True)
        self._prepare_for_graphs(store, self._device_length)

    def _replace_store(self, store: Store) -> None:
        assert self._store is not None
        if store.pages != self._store.pages:
            self._keep(store)
            return
        self.ledger.overwrites += 1
        for old, new in zip(self._store.tensors(), store.tensors(), strict=True):
            old.copy_(new)  # A captured graph holds these addresses.

    def _set_length(self, length: int) -> None:
        self._check_room(length)
        self._length = length
        self._device_length.fill_(length)
        if length == 0 and self._store is not None and self._store.overlay is not None:
            overlay.clear(self._store.overlay)
        self.ledger.overwrites += 1

    def length_after_crop(self, tokens: int) -> int:
        if self._store is not None:
            self._oldest = max(self._oldest, self.length() - self._usable(self._store.page_tokens))
        return super().length_after_crop(tokens)

    def _slide(self) -> None:
        """The ring has its final size from the start."""

    def _capacity_for(self, tokens: int) -> int:
        if self.window is None:
            return round_up(self.max_cache_len, CAPACITY_STEP)
        return round_up(min(self.window + _CROP_ROOM, self.max_cache_len) + TILE, CAPACITY_STEP)


def _in_graph(device: torch.device) -> bool:
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
