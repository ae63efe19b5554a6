"""One attention layer of the cache, as a model's step meets it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.arguments import Pair
from ..storage import FixedSequences, window_start
from . import latents
from .assignable_layer import AssignableLayer
from .step import take_step
from .stored_layer import is_in_graph


class QuantizedLayer(AssignableLayer):
    """Every step of a layer with a `max_cache_len` sees that many columns, so masks never change shape."""

    def get_seq_length(self) -> int | Tensor:
        sequences = self.sequences
        if isinstance(sequences, FixedSequences) and (self.is_in_graph or sequences.has_run_in_graph):
            return sequences.counter.clone()
        if 0 in self._assigned and not (sequences and self._held_from(sequences)):
            return self._assigned[0].shape[2]
        return 0 if sequences is None else sequences.length

    def get_max_length(self) -> int:
        return self.max_cache_len or self.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.max_cache_len is not None:
            return self.max_cache_len, 0
        length = self.get_seq_length()
        origin = window_start(length, self.window)  # type: ignore[arg-type]
        return length + query_length - origin, origin  # type: ignore[return-value]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.adopt(self.new_sequences(key_states, value_states))
        self._take_capacity()

    def lacks_real_tokens(self) -> bool:
        """Whether a sequence may have had nothing but padding so far."""
        return self.sequences is None or max(self.sequences.firsts, default=0) >= self.sequences.length

    def skip_padding(self, firsts: Sequence[int] | Tensor) -> None:
        """Learn where each sequence's first real token is, before the step that brings it."""
        self._padding = firsts
        if self.sequences is not None and self.sequences.batch == len(firsts):
            self.sequences.skip_padding(firsts)

    def needs_pages(self, tokens: int) -> bool:
        return self.max_cache_len is None and self.sequences is not None and not self.sequences.is_ready_for(tokens)

    def reserve(self, tokens: int) -> None:
        if self.needs_pages(tokens):
            with self._changing() as sequences:
                sequences.reserve(tokens, self.keep_from)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, round_trip: bool = False, **kwargs: Any
    ) -> Pair:
        """Store `[batch, heads, tokens, dim]` states and return all that this step attends to.

        A prompt or a long step sees its own tokens as they are, or with `round_trip` quantized and dequantized.
        """
        if widths := latents.widths_to_fold(key_states, value_states):
            folded = latents.fold(key_states, widths), latents.fold(value_states, widths)
            keys, values = self.update(*folded, round_trip=round_trip)
            self.latent_widths = widths
            return latents.unfold(keys, widths[0]), latents.unfold(values, widths[1])
        if self.max_cache_len is None and torch.compiler.is_compiling():  # Its length would recompile every step.
            return _update_outside_graph(self, key_states, value_states, round_trip)
        return self._update(key_states, value_states, round_trip)

    def _update(self, keys: Tensor, values: Tensor, round_trip: bool) -> Pair:
        in_graph = self.max_cache_len is not None and is_in_graph(keys.device)
        if keys.dtype != values.dtype or (self.sequences and keys.dtype != self.sequences.store.layout.dtype):
            keys, values = self._under_autocast(keys, values)
        is_first = self.sequences is None if in_graph else self.length() == 0
        if is_first and not (isinstance(self.sequences, FixedSequences) and self.sequences.batch == keys.shape[0]):
            self.check_room(keys.shape[-2])
            self.adopt(self.new_sequences(keys, values))
        if self.max_cache_len is not None:
            self._take_capacity()
        sequences = self.sequences
        assert sequences is not None
        if not in_graph and torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
            self.gradient_source = torch.empty(0, requires_grad=True)
        if in_graph:
            return take_step(self, sequences, keys, values, is_first, round_trip, in_graph)
        with sequences.locked():
            if self._offloading or keys.device != self._device:  # A loaded cache follows its model.
                sequences.move(keys.device)
                self._device = keys.device
                self._prepare_for_graphs()
            states = take_step(self, sequences, keys, values, is_first, round_trip, in_graph)
        if self.is_cross_attention:
            self._prepare_for_graphs()
        if self._offloading:
            self.offload()
        return states

    def _under_autocast(self, keys: Tensor, values: Tensor) -> Pair:
        """There, a rotary embedding turns the keys back into float32. Elsewhere, other dtypes are a mistake."""
        if not torch.is_autocast_enabled(keys.device.type):
            return keys, values
        is_empty = self.sequences is None
        dtype = torch.promote_types(keys.dtype, values.dtype) if is_empty else self.sequences.store.layout.dtype  # type: ignore[union-attr]
        return keys.to(dtype), values.to(dtype)


_update_outside_graph = torch.compiler.disable(QuantizedLayer._update)
