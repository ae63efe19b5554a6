"""The cache that users hold."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, QuantizedCache
from transformers.cache_utils import LinearAttentionLayer

from ..config import CompressedTensorsQuantizedCacheConfig
from ..layer_specs import LayerSpec
from ..storage import Owners, Policy, Sequences, making_room
from ..storage.budget import Demand
from . import cache_file, stacking
from .codes import Codes
from .hybrid import HybridLayer, StatesLayer
from .indexed import IndexedLayer, indexed_layer
from .layer import Choice, QuantizedLayer, chosen_rows
from .options import budget_for, check_options
from .origin import Origin
from .stats import CacheStats, stats_of
from .transaction import Transaction


# Models and libraries test for a `DynamicCache` to tell one cache from a pair, or from one that they may not fill.
class CompressedTensorsCache(QuantizedCache, DynamicCache):
    """A KV cache of codes of 8 bits or fewer, which attention reads directly.

    It is for inference: a backward pass through its history raises. `crop`, `reorder_cache` and the batch methods
    quantize no token twice. If a step fails inside a compiled graph and cannot be taken back, the cache raises until
    it is `reset()`. `_quantized_key_cache[i]` and `_quantized_value_cache[i]` are copies of a layer's codes,
    `[batch, heads, tokens, dim]`, with one int8 for each code of fewer bits.

    Args:
        config: the format and, if they are static, the scales. Or a format's name, such as "int4".
        max_cache_len: allocate once for this many tokens, so that a step can be compiled and captured.
        fused_attention: False makes `update()` return plain dequantized tensors.
        offloading: keep each layer in host memory between its steps.
        max_cache_memory: the most that this cache and its forks may take together, as bytes or as "2GiB". Layers step
            down to fewer bits to stay within it.
        min_dtype: how far they may step down.
        evict: past that, drop old tokens rather than raise.
    """

    # Called when a cache is built, so that the hooks which it needs are installed no earlier.
    _on_creation: ClassVar[list[Callable[[], None]]] = []
    # A compiled graph serves many caches, and finds each by the number in its `_handle`.
    _by_handle: ClassVar[WeakValueDictionary[int, "CompressedTensorsCache"]] = WeakValueDictionary()

    _is_cross_attention = False
    _has_learnt_layers = False  # From a model, and not from its config. It may learn others once it is empty.
    _is_torn = False  # Whether a step failed and could not be taken back.
    _is_watched = False  # Whether a model's call is running, and being watched from the host.
    _is_resumed_for_drafts = False  # Whether assisted decoding is about to give it tokens that it holds already.
    _is_vouched_for = False  # Whether the next step is one of `generate`'s, whose model has been checked.

    def __init__(
        self,
        config: CompressedTensorsQuantizedCacheConfig | str | Mapping[str, Any],
        max_cache_len: int | None = None,
        fused_attention: bool = True,
        offloading: bool = False,
        max_cache_memory: int | str | None = None,
        min_dtype: str = "int3",
        evict: bool = False,
    ) -> None:
        config = CompressedTensorsQuantizedCacheConfig._coerce(config)
        check_options(config, max_cache_len, fused_attention, offloading)
        Cache.__init__(self, layers=[])  # `QuantizedCache.__init__` knows only its own backends.
        self.offloading, self._max_cache_len, self._fused_attention = offloading, max_cache_len, fused_attention
        budget = budget_for(config, max_cache_memory, min_dtype, evict, max_cache_len)
        self._owners, self._origin = Owners(offloading, budget), Origin()
        self._configure(config)
        self._announce()

    def __getstate__(self) -> dict[str, Any]:
        self._apply_edits()
        return vars(self) | {"_is_watched": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._announce()  # Unpickling skips the constructor.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx >= len(self.layers) or self._is_torn:
            self._check_whole()
            self._add_layers_up_to(layer_idx)
        return self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)

    def fork(self) -> Self:
        """A cache that shares this one's history and goes on by itself. With `max_cache_len` it has its own copy.

        Nothing done to one changes the other, except that they step down together under a budget.
        """
        self._settle()
        return self._copy_with(Owners.joined([self._owners]))

    @classmethod
    def stack(cls, caches: Sequence[Self]) -> Self:
        """The sequences of all `caches` as one batch. Forks of one cache share their pages with it, and none changes.

        Shorter histories count as padded on the left, so steps need a mask and positions as for any padded batch.
        Other caches of the same model and format can be stacked too, which copies their pages.
        """
        caches = list(caches)
        if not caches or not all(isinstance(cache, CompressedTensorsCache) for cache in caches):
            raise ValueError("`stack` takes a list of at least one CompressedTensorsCache.")
        for index, cache in enumerate(caches):
            cache._settle()
            reason = stacking.why_not_stacked(caches[0], cache) if cache._length() else "it is empty"
            if reason:
                raise ValueError(f"Cache {index} cannot be stacked with the first: {reason}.")
        stack = caches[0]._copy_with(Owners.joined([cache._owners for cache in caches]), stacking.joined_origin(caches))
        for layer, *parts in zip(*(each._layers_with_states for each in (stack, *caches)), strict=True):
            stacking.join_states(layer, parts)
        return stack

    def stats(self) -> CacheStats:
        """Memory, and which route attention took."""
        self._apply_edits()
        return stats_of(self._owners, self._quantized_layers())

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the cache to one safetensors file. An existing file is replaced only by a whole new one."""
        self._settle()
        options: dict[str, Any] = {
            "max_cache_len": self._max_cache_len,
            "fused_attention": self._fused_attention,
            "offloading": self.offloading,
        }
        if (budget := self._owners.budget) is not None:
            options |= {"max_cache_memory": budget.limit, "min_dtype": f"int{budget.floor}", "evict": budget.evicts}
        cache_file.write(file, self.config, options, self.layers, self._origin.describe(self._length()))

    @classmethod
    def load(cls, file: str | os.PathLike[str], device: torch.device | str = "cpu") -> Self:
        """Read a saved cache onto `device`."""
        with cache_file.opened(file) as saved:
            cache = cls(saved.config, **saved.options)
            cache._add_layers_up_to(saved.layer_count - 1)
            saved.restore(cache.layers, torch.device(device))
            cache._origin = saved.origin(cache._batch(), cache._length(), torch.device(device))
            if cache._owners.budget is not None:
                making_room.for_demand(cache._owners.budget, Demand())
        return cache

    @property
    def _quantized_key_cache(self) -> Sequence[Tensor]:
        return Codes(self._quantized_layers(), side=0)

    @property
    def _quantized_value_cache(self) -> Sequence[Tensor]:
        return Codes(self._quantized_layers(), side=1)

    @property
    def is_compileable(self) -> bool:
        # Steps only read a cross-attention layer, so it need not be of fixed size.
        return self._max_cache_len is not None and all(
            layer.is_compileable or (isinstance(layer, QuantizedLayer) and layer.policy.is_cross_attention)
            for layer in self.layers
        )

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if layer_idx >= len(self.layers) and self._max_cache_len is not None:
            return self._max_cache_len, 0
        return super().get_mask_sizes(query_length, layer_idx)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return super().get_max_length(layer_idx) if self.layers else self._max_cache_len or -1

    def crop(self, tokens_to_remove: int) -> None:
        tokens, before = int(tokens_to_remove), self._length()
        removed = before - self._length_after_crop(tokens) if tokens else 0
        with self._changing_all() as owners:
            for layer in self._layers_with_states:
                layer.crop(-removed)
            for sequences in filter(self._is_text, owners):
                first = self.layers[sequences.layers[0]]
                if tokens:
                    sequences.crop(QuantizedLayer.length_after_crop(first, tokens))
                first.record_anew()
        if removed:
            self._origin.known(before)
            self._origin.crop(before - removed) if removed < before else self._origin.clear()

    def reset(self) -> None:
        self._owners.acts_for_all = True
        try:
            super().reset()
        finally:
            self._owners.acts_for_all = False
        self._owners.reset()
        self._origin.clear()
        self._is_torn = False

    def batch_select_indices(self, indices: Tensor) -> None:
        index = torch.as_tensor(indices).cpu()  # One wait for the device.
        self._select_sequences(lambda rows: rows[index])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_sequences(lambda rows: rows.repeat_interleave(repeats))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield getattr(layer, "keys", None), getattr(layer, "values", None), window and torch.tensor(window)

    # For the hooks around a model's call.

    @contextmanager
    def _one_call(self, padding: Sequence[int] | None = None) -> Iterator[None]:
        """If the call fails, every layer is as it was. `padding` is where each sequence's first real token is."""
        owners = self._owners
        self._check_whole()
        self._apply_edits(is_changing=True)
        transaction = Transaction(owners, self._layers_with_states)
        owners.padding, owners.defers_writes, owners.is_in_call = padding, not torch.is_grad_enabled(), True
        try:
            yield
            owners.end_call()
        except BaseException:
            self._is_torn = True  # Until proven otherwise: taking it back may be interrupted too.
            self._is_torn = not transaction.take_back()
            owners.end_call()
            raise
        transaction.commit()

    def _check_whole(self) -> None:
        if self._owners.is_in_call and not self._is_watched and self._owners.is_amid_a_graph():
            self._take_back_graph()
        if self._is_torn:
            raise ValueError(
                "A step on this cache was interrupted between two layers, and cannot be taken back: it was compiled, "
                "or changed the cache in other ways too. Call `reset()`."
            )

    @torch.compiler.disable
    def _take_back_graph(self) -> None:
        self._is_torn = not self._owners.take_back_graph() or bool(self._layers_with_states)

    def _is_text(self, sequences: Sequences) -> bool:
        return sequences.policy.is_cross_attention == self._is_cross_attention

    def _first_layer(self) -> QuantizedLayer | None:
        """The one that speaks for the text's length."""
        for index, sequences in self._owners.of.items():
            if sequences.policy.is_cross_attention == self._is_cross_attention:
                return self.layers[index]
        return None

    def _length(self) -> int:
        self._apply_edits()
        if (first := self._first_layer()) is not None:
            return first.length()
        if self._quantized_layers() or not self.layers:
            return 0
        return int(getattr(self.layers[0], "cumulative_length_linear", self._origin.length))

    def _evicted(self) -> int:
        return max((sequences.evicted for sequences in self._owners.all()), default=0)

    def _batch(self) -> int:
        if (first := self._first_layer()) is not None:
            return self._owners.of[first.index].batch
        return max((layer.states_batch for layer in self.layers if isinstance(layer, StatesLayer)), default=0)

    def _length_after_crop(self, tokens: int) -> int:
        """Raises unless every layer can follow."""
        firsts = [self.layers[sequences.layers[0]] for sequences in filter(self._is_text, self._settle())]
        indexed = [layer for layer in self._layers_with_states if isinstance(layer, IndexedLayer)]
        lengths = [layer.length_after_crop(tokens) for layer in (*firsts, *indexed)]
        length = lengths[0] if lengths else max(self._length() - abs(tokens), 0)
        for layer in self._layers_with_states:
            if isinstance(layer, StatesLayer):
                layer.check_crop(self._length() - length)
        if self._origin.has_recurrence and 0 < length < self._length():
            raise ValueError("Cannot crop this cache: the model's recurrent states cannot be taken back.")
        return length

    def _can_crop(self, tokens: int) -> bool:
        try:
            return not tokens or self._length_after_crop(-tokens) >= 0
        except ValueError:
            return False

    def _apply_edits(self, is_changing: bool = False) -> None:
        if self._owners.has_edits:
            for layer in self._quantized_layers():
                layer.apply_edits(is_changing)
            self._owners.has_edits = not is_changing

    def _settle(self) -> list[Sequences]:
        self._check_whole()
        self._apply_edits()
        return self._owners.settle()

    @contextmanager
    def _changing_all(self) -> Iterator[list[Sequences]]:
        """The cache changes each owner once, so the layers see only to their other states."""
        self._apply_edits(is_changing=True)
        owners, self._owners.acts_for_all = self._settle(), True
        try:
            yield owners
        finally:
            self._owners.acts_for_all = False

    def _select_sequences(self, choose: Choice) -> None:
        batch = self._batch()
        with self._changing_all() as owners:
            chosen = {sequences: chosen_rows(choose, sequences.batch) for sequences in owners}
            more = {each: len(rows) - each.batch for each, rows in chosen.items() if len(rows) > each.batch}
            if more and self._owners.budget is not None:
                making_room.for_rows(self._owners.budget, more)
            for sequences, rows in chosen.items():
                sequences.select(rows)
            for layer in self._layers_with_states:
                layer.select_sequences(choose)
        if batch:
            self._origin.select(choose, batch)
        if batch != self._batch():
            self._prepare_for_graphs()

    def _prepare_for_graphs(self) -> None:
        for layer in self._quantized_layers() if self._max_cache_len or self._is_cross_attention else ():
            layer.prepare_for_graphs()

    def _copy_with(self, owners: Owners, origin: Origin | None = None) -> Self:
        twin = copy.copy(self)
        twin._owners, twin._origin, twin.layers = owners, origin or self._origin.copy(), []
        has_states = {id(layer) for layer in self._layers_with_states}
        for layer in self.layers:
            replaced = {id(self._owners): owners, id(getattr(layer, "schemes", self)): getattr(layer, "schemes", self)}
            twin.layers.append(copy.deepcopy(layer, replaced) if id(layer) in has_states else copy.copy(layer))
            if isinstance(layer, QuantizedLayer):
                twin.layers[-1].owners, twin.layers[-1].routes = (
                    owners,
                    type(layer.routes)(),
                )  # It counts its own calls.
        twin._layers_with_states = [
            new for old, new in zip(self.layers, twin.layers, strict=True) if id(old) in has_states
        ]
        twin._prepare_for_graphs()
        return twin

    def _become(self, other: Self) -> None:
        """An empty cache takes over another's history."""
        for name in ("_owners", "_origin", "layers", "_layers_with_states"):
            setattr(self, name, getattr(other, name))

    def _quantized_layers(self) -> list[QuantizedLayer]:
        return [layer for layer in self.layers if isinstance(layer, QuantizedLayer)]

    def _announce(self) -> None:
        for callback in self._on_creation:
            callback()
        if self._max_cache_len is not None:
            self._by_handle[id(self)] = self
            with torch.inference_mode(False):
                self._handle = torch.tensor(id(self), device="cpu")

    def _configure(self, config: CompressedTensorsQuantizedCacheConfig) -> None:
        self.config, self.layers, self._layers_with_states = config, list[Any](), list[Any]()
        for spec in config.layers or ():
            self._add_layer(spec)

    def _add_layers_up_to(self, layer_idx: int) -> None:
        if self.config.layers is not None and layer_idx >= len(self.layers):
            raise ValueError(
                f"The cache config describes {len(self.layers)} layers, but the model uses layer {layer_idx}: "
                "it was made for another model."
            )
        while len(self.layers) <= layer_idx:
            self._add_layer(LayerSpec())

    def _add_layer(self, spec: LayerSpec) -> None:
        index, is_crossing = len(self.layers), self._is_cross_attention or spec.is_cross_attention
        policy = Policy(spec.window, None if is_crossing else self._max_cache_len, is_crossing)
        arguments = index, self._owners, policy, partial(self.config._schemes, index), self._fused_attention
        layer: Any
        if not spec.has_attention:
            stock = spec.stock_layer_class()
            layer = (StatesLayer if stock is LinearAttentionLayer else stock)(number_of_states=spec.states)
        elif spec.is_hybrid:
            layer = HybridLayer(*arguments, number_of_states=spec.states)
        elif spec.is_indexed:
            layer = indexed_layer(arguments, is_fixed=policy.limit is not None)
        else:
            layer = QuantizedLayer(*arguments)
        self.layers.append(layer)
        if isinstance(layer, StatesLayer | IndexedLayer):
            self._layers_with_states.append(layer)
