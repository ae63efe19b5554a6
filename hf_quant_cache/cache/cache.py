"""The cache that users hold."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self, overload
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, QuantizedCache
from transformers.cache_utils import LinearAttentionLayer

from ..config import CompressedTensorsQuantizedCacheConfig
from ..layer_specs import LayerSpec
from ..ops.tokens import live_slots, read_tokens
from . import cache_file
from .hybrid import HybridLayer, StatesLayer
from .indexed import IndexedLayer, indexed_layer
from .layer import QuantizedLayer
from .origin import Origin
from .step import repeat_step
from .stored_layer import is_in_graph

_TORN_BY_A_GRAPH = "A compiled step on this cache was interrupted between two layers. Call `reset()`."


@dataclass(frozen=True)
class CacheStats:
    allocated_bytes: int  # All pages, spare ones and those of forks too. Linear-attention states are not counted.
    used_bytes: int  # Codes, scales, centres and exact tokens. What several sequences share counts once.
    fused_calls: int  # Attention calls answered from the codes.
    dequantized_calls: int  # Steps, per layer, that built a float copy of the history.
    backend: str | None  # "triton", "cpu" or "reference"; joined by "+" when layers differ; None while empty.


# Models and libraries test for a `DynamicCache` to tell one cache from a pair, or from one that they may not fill.
class CompressedTensorsCache(QuantizedCache, DynamicCache):
    """A KV cache of codes of 8 bits or fewer, which attention reads directly.

    Args:
        config: the format and, if they are static, the scales.
        max_cache_len: allocate once for this many tokens, so that a step can be compiled and captured.
        fused_attention: False makes `update()` return plain dequantized tensors.
        offloading: keep each layer in host memory between its steps.
    """

    # Called when a cache is built, so that the hooks which it needs are installed no earlier.
    _on_creation: ClassVar[list[Callable[[], None]]] = []

    # A compiled graph serves many caches, and finds each by the number in its `_handle`.
    _by_handle: ClassVar[WeakValueDictionary[int, "CompressedTensorsCache"]] = WeakValueDictionary()
    _has_begun = _is_torn = False  # Whether a step has reached the layers, and whether one left them out of step.
    _is_in_step = False  # Whether a model's call is running, and being watched.
    _is_resumed_for_drafts = False  # Whether assisted decoding is about to give it tokens that it holds already.
    _is_vouched_for = False  # Whether the next step is one of `generate`'s, whose model has been checked.

    def __init__(
        self,
        config: CompressedTensorsQuantizedCacheConfig | str | dict[str, Any],
        max_cache_len: int | None = None,
        fused_attention: bool = True,
        offloading: bool = False,
    ) -> None:
        config = CompressedTensorsQuantizedCacheConfig._coerce(config)
        _check_options(config, max_cache_len, fused_attention, offloading)
        Cache.__init__(self, layers=[])  # `QuantizedCache.__init__` knows only its own backends.
        self.offloading = offloading
        self._max_cache_len, self._fused_attention = max_cache_len, fused_attention
        self._is_cross_attention, self._origin = False, Origin()
        self._padding: Sequence[int] | Tensor | None = None  # Of the first step, for layers that it has yet to add.
        self._configure(config)
        self._announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"_is_in_step": False}
        self._announce()  # Unpickling skips the constructor.

    def _configure(self, config: CompressedTensorsQuantizedCacheConfig) -> None:
        self.config = config
        for spec in config.layers or ():
            self._add_layer(spec)

    def _announce(self) -> None:
        for callback in self._on_creation:
            callback()
        if self._max_cache_len is not None:
            self._by_handle[id(self)] = self
            with torch.inference_mode(False):
                self._handle = torch.tensor(id(self), device="cpu")

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx >= len(self.layers):
            self._add_layers_up_to(layer_idx)
        layer = self.layers[layer_idx]
        if not torch.compiler.is_compiling() and isinstance(layer, QuantizedLayer):
            self._check_whole()
            if (states := repeat_step(layer, key_states, value_states)) is not None:
                return states
            if key_states.ndim == 4:
                self._reserve(layer, key_states.shape[2])
        return layer.update(key_states, value_states, *args, **kwargs)

    def fork(self) -> Self:
        """A cache that shares this one's history and goes on by itself. With `max_cache_len` it has its own copy."""
        self._check_whole()
        self._check_counters()
        forks = {id(layer): layer.fork() for layer in self._quantized_layers()}
        return copy.deepcopy(self, forks | {id(self.config): self.config})

    def stats(self) -> CacheStats:
        """Memory, and which route attention took. Raises if a compiled step ran past `max_cache_len`."""
        layers = self._quantized_layers()
        sizes = [layer.bytes_allocated_and_used() for layer in layers]
        calls = [layer.ledger.calls() for layer in layers]
        return CacheStats(
            allocated_bytes=sum(allocated for allocated, _ in sizes),
            used_bytes=sum(used for _, used in sizes),
            fused_calls=sum(fused for fused, _ in calls),
            dequantized_calls=sum(dequantized for _, dequantized in calls),
            backend="+".join(sorted({layer.backend for layer in layers if layer.backend})) or None,
        )

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the cache to one safetensors file. An existing file is replaced only by a whole new one."""
        self._check_whole()
        self._check_counters()
        options = {
            "max_cache_len": self._max_cache_len,
            "fused_attention": self._fused_attention,
            "offloading": self.offloading,
        }
        cache_file.write(file, self.config, options, self.layers, self._origin.describe(self._length()))

    @classmethod
    def load(cls, file: str | os.PathLike[str], device: torch.device | str = "cpu") -> Self:
        """Read a saved cache onto `device`."""
        with cache_file.opened(file) as saved:
            cache = cls(saved.config, **saved.options)
            cache._add_layers_up_to(saved.layer_count - 1)
            saved.restore(cache.layers, torch.device(device))
            cache._origin = saved.origin(cache._batch(), cache._length(), torch.device(device))
        return cache

    @property
    def _quantized_key_cache(self) -> Sequence[Tensor]:
        return _Codes(self._quantized_layers(), side=0)

    @property
    def _quantized_value_cache(self) -> Sequence[Tensor]:
        return _Codes(self._quantized_layers(), side=1)

    @property
    def is_compileable(self) -> bool:
        # Steps only read a cross-attention layer, so it need not be of fixed size.
        return self._max_cache_len is not None and all(
            layer.is_compileable or getattr(layer, "is_cross_attention", False) for layer in self.layers
        )

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if layer_idx >= len(self.layers) and self._max_cache_len is not None:
            return self._max_cache_len, 0
        return super().get_mask_sizes(query_length, layer_idx)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return super().get_max_length(layer_idx) if self.layers else self._max_cache_len or -1

    def crop(self, tokens_to_remove: int) -> None:
        length = self._length_after_crop(int(tokens_to_remove)) if tokens_to_remove else None
        tokens = 0 if length is None else self._length() - length
        for layer in self.layers:
            if not getattr(layer, "is_cross_attention", False) or self._is_cross_attention:
                layer.crop(-tokens if isinstance(layer, StatesLayer) else int(tokens_to_remove))
        if length is not None:
            self._origin.known(length + tokens)
            self._origin.crop(length) if length else self._origin.clear()

    def reset(self) -> None:
        super().reset()
        self._is_torn, self._is_in_step, self._padding = False, False, None
        self._origin.clear()

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select_sequences(lambda rows: rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_sequences(lambda rows: rows.repeat_interleave(repeats))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx.cpu())  # One wait for the device, not one per layer.

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield getattr(layer, "keys", None), getattr(layer, "values", None), window and torch.tensor(window)

    def _first_layer(self) -> QuantizedLayer | None:
        """The one that speaks for the text's length."""
        first = None
        for layer in self.layers:
            if isinstance(layer, QuantizedLayer) and layer.is_cross_attention == self._is_cross_attention:
                if layer.sequences is not None:
                    return layer
                first = first or layer
        return first

    def _length(self) -> int:
        if (first := self._first_layer()) is not None:
            return first.length()
        return int(getattr(self.layers[0], "cumulative_length_linear", self._origin.length)) if self.layers else 0

    def _batch(self) -> int:
        if (first := self._first_layer()) is not None:
            return first.sequences.batch if first.sequences else 0
        return max((layer.states_batch for layer in self.layers if isinstance(layer, StatesLayer)), default=0)

    def _length_after_crop(self, tokens: int) -> int:
        """Raises unless every layer can follow."""
        self._check_whole()
        layers = [layer for layer in self._quantized_layers() if layer.is_cross_attention == self._is_cross_attention]
        layers = [layer for layer in layers if layer.is_initialized]
        lengths = [layer.length_after_crop(tokens) for layer in layers] or [max(self._length() - abs(tokens), 0)]
        for layer in self.layers:
            if isinstance(layer, StatesLayer):
                layer.check_crop(self._length() - lengths[0])
        if self._origin.has_recurrence and 0 < lengths[0] < self._length():
            raise ValueError("Cannot crop this cache: the model's recurrent states cannot be taken back.")
        return lengths[0]

    def _can_crop(self, tokens: int) -> bool:
        try:
            return not tokens or self._length_after_crop(-tokens) >= 0
        except ValueError:
            return False

    @contextmanager
    def _all_layers_or_none(self) -> Iterator[None]:
        """Around a model's step. If that fails between two layers, the first ones take it back."""
        self._check_whole()
        if any(layer.is_in_graph for layer in self._quantized_layers()[:1]):
            yield
            return
        self._check_counters()
        lengths, self._has_begun = {layer: layer.length() for layer in self._quantized_layers()}, False
        for layer in self._quantized_layers():
            layer.ledger.is_in_step = True
        try:
            yield
        except BaseException:
            changed = [layer for layer in self._quantized_layers() if layer.length() > lengths.get(layer, 0)]
            has_states = any(isinstance(layer, LinearAttentionLayer | IndexedLayer) for layer in self.layers)
            if lengths and not any(lengths.values()):
                self.reset()
            elif has_states or not all(layer.can_crop_to(lengths.get(layer, 0)) for layer in changed):
                self._is_torn = self._has_begun or bool(changed)
            else:
                for layer in changed:
                    layer.crop(lengths.get(layer, 0) - layer.length())
            raise
        finally:
            for layer in self._quantized_layers():
                layer.ledger.end_step()
        if not any(lengths.values()):
            self._check_named_layers()

    def _check_named_layers(self) -> None:
        """The first step shows the model's depth, which the config may not have known."""
        used = [index for index, layer in enumerate(self.layers) if getattr(layer, "is_initialized", False)]
        if used and (deepest := max(self.config._named_layers, default=0)) > used[-1]:
            self.reset()
            raise ValueError(
                f"The cache config has settings for layer {deepest}, but the model's last layer with keys is "
                f"{used[-1]}: it was made for another model."
            )

    def _counters(self) -> list[Tensor]:
        """The lengths of a fixed cache's layers, on the device."""
        held = [layer.sequences for layer in self._quantized_layers() if layer.sequences is not None]
        return [sequences.counter for sequences in held if sequences.counter is not None]

    def _check_counters(self) -> None:
        """A graph that was interrupted cannot be taken back, and tells nobody."""
        if len(counters := self._counters()) < 2:
            return
        lengths = torch.stack([counter.to(counters[0].device) for counter in counters])
        if is_in_graph(lengths.device):
            torch._assert_async((lengths == lengths[0]).all(), _TORN_BY_A_GRAPH)
        elif self._first_layer().sequences.has_run_in_graph and len(set(lengths.tolist())) > 1:  # type: ignore[union-attr]
            raise ValueError(_TORN_BY_A_GRAPH)

    def _check_whole(self) -> None:
        if self._is_torn:
            raise ValueError(
                "A step on this cache was interrupted between two layers, and cannot be taken back: the model keeps "
                "linear-attention states or an index, or the step was longer than its sliding window. Call `reset()`."
            )

    def _announce_step(self, tokens: int, find_padding: Callable[[int], Sequence[int] | None]) -> None:
        """A model's layers are about to run. Given the length after the step, `find_padding` says where it ends."""
        layers = (layer for layer in self.layers if isinstance(layer, QuantizedLayer) and not layer.is_cross_attention)
        first = next(layers, None)
        if first is not None and first.is_in_graph:
            return
        if self.config._has_exact_tokens and (first is None or first.lacks_real_tokens()):
            self._padding = find_padding((0 if first is None else first.length()) + tokens)
            if self._padding is not None and first is not None:
                for layer in (first, *layers):
                    layer.skip_padding(self._padding)
        if first is not None:
            first.check_room(first.host_length + tokens)
            self._reserve(first, tokens)
        self._has_begun = True

    def _skip_padding_in_graph(self, firsts: Tensor) -> None:
        self._padding = None if self.layers else firsts
        for layer in self._quantized_layers():
            if not layer.is_cross_attention:
                layer.skip_padding(firsts)

    def _reserve(self, first: QuantizedLayer, tokens: int) -> None:
        """Take a step's pages for all layers before any has changed, so that a lack of memory changes none."""
        if first.needs_pages(tokens):
            for layer in self._quantized_layers():
                if layer.host_length == first.host_length and not layer.is_cross_attention:
                    layer.reserve(tokens)

    def _select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        batch = self._batch()
        for layer in sorted(self.layers, key=lambda layer: not isinstance(layer, QuantizedLayer)):  # Those check.
            if isinstance(layer, QuantizedLayer | StatesLayer):
                layer.select_sequences(choose)
        if batch:
            self._origin.select(choose, batch)

    def _quantized_layers(self) -> list[QuantizedLayer]:
        return [layer for layer in self.layers if isinstance(layer, QuantizedLayer)]

    def _add_layers_up_to(self, layer_idx: int) -> None:
        if self.config.layers is not None and layer_idx >= len(self.layers):
            raise ValueError(
                f"The cache config describes {len(self.layers)} layers, but the model uses layer {layer_idx}: "
                "it was made for another model."
            )
        while len(self.layers) <= layer_idx:
            self._add_layer(LayerSpec())

    def _add_layer(self, spec: LayerSpec) -> None:
        if not spec.has_attention:
            stock = spec.stock_layer_class()
            self.layers.append((StatesLayer if stock is LinearAttentionLayer else stock)(number_of_states=spec.states))
            return
        schemes = partial(self.config._schemes, len(self.layers))
        max_cache_len = None if spec.is_cross_attention else self._max_cache_len
        arguments = schemes, spec.window, max_cache_len, self._fused_attention, self.offloading
        layer: QuantizedLayer
        if spec.is_hybrid:
            layer = HybridLayer(*arguments, number_of_states=spec.states)
        elif spec.is_indexed:
            layer = indexed_layer(arguments, is_fixed=max_cache_len is not None)
        else:
            layer = QuantizedLayer(*arguments)
        if self._padding is not None:
            layer.skip_padding(self._padding)
        layer.ledger.is_in_step = self._is_in_step
        layer.is_cross_attention = self._is_cross_attention or spec.is_cross_attention
        self.layers.append(layer)


class _Codes(Sequence[Tensor]):
    """A copy of each filled layer's codes `[batch, heads, tokens, dim]`, made only for the layers asked for."""

    def __init__(self, layers: list[QuantizedLayer], side: int) -> None:
        self._layers, self._side = [layer for layer in layers if layer.is_initialized], side

    def __len__(self) -> int:
        return len(self._layers)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | Sequence[Tensor]:
        if isinstance(index, slice):
            return _Codes(self._layers[index], self._side)
        with self._layers[index].held() as (sequences, origin):
            store = sequences.store
            return read_tokens(
                store, store.layout.sides[self._side], live_slots(store, sequences.context_from(origin))
            ).codes


def _check_options(config: object, max_cache_len: object, fused_attention: object, offloading: object) -> None:
    if not isinstance(config, CompressedTensorsQuantizedCacheConfig):
        raise ValueError(
            f"`config` must be a CompressedTensorsQuantizedCacheConfig, got {type(config).__name__}. "
            "Build one with its `dynamic()` or `from_pretrained()`."
        )
    if min(config._named_layers, default=0) < 0:
        raise ValueError(
            "A negative index in `layer_dtypes` needs the model's depth. Build the config with `model_config`, or "
            "pass it to `generate` as `cache_config`."
        )
    if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
        raise ValueError(f"`max_cache_len` must be a positive integer or None, got {max_cache_len!r}.")
    for name, flag in (("fused_attention", fused_attention), ("offloading", offloading)):
        if not isinstance(flag, bool):
            raise ValueError(f"`{name}` must be True or False, got {flag!r}.")
    if offloading and max_cache_len is not None:
        raise ValueError("`offloading` moves the buffers that `max_cache_len` keeps in place. Choose one of them.")
