"""Layers with linear-attention or Mamba states. transformers keeps those states; they are never quantized."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .layer import QuantizedLayer


class StatesLayer(LinearAttentionLayer):
    """transformers' layer takes any crop, even past what it recorded, and keeps its batch size for ever."""

    _step_tokens = 0
    _recorded_tokens = 0  # How far the convolution's inputs go back.
    _recorded_states = 0  # For how many of the newest tokens it has the recurrent state that came before.

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, *args: Any, **kwargs: Any) -> Tensor:
        held = self.conv_states[state_idx]
        was_reset = held is not None and not self.has_previous_state[state_idx]
        if was_reset and held.shape != (*conv_states.shape[:-1], self.conv_kernel_size[state_idx]):
            self._forget_shapes()
        if self.record_past and state_idx == 0:
            self._step_tokens = conv_states.shape[-1]
            self._recorded_tokens += self._step_tokens
        return super().update_conv_state(conv_states, state_idx, *args, **kwargs)

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, *args: Any, **kwargs: Any) -> Tensor:
        states = [recurrent_states] if isinstance(recurrent_states, Tensor) else recurrent_states
        if (held := self.recurrent_states[state_idx]) is not None and held.shape != states[-1].shape:
            self.is_recurrent_states_initialized[state_idx] = False
        if self.record_past and state_idx == 0:
            has_each = len(states) == self._step_tokens
            self._recorded_states = self._recorded_states + len(states) if has_each else len(states) - 1
        return super().update_recurrent_state(recurrent_states, state_idx, *args, **kwargs)

    def activate_past_recording(self, **kwargs: Any) -> None:
        self._recorded_states, self._recorded_tokens = 0, self._recorded_tokens * self.record_past
        super().activate_past_recording(**kwargs)

    def check_crop(self, tokens: int) -> None:
        is_recurrent = any(self.is_recurrent_states_initialized.values())
        if not is_recurrent and not any(self.is_conv_states_initialized.values()):
            return
        recorded = self._recorded_states * self.is_croppable if is_recurrent else self._recorded_tokens
        if tokens > (recorded := recorded * self.record_past):
            raise ValueError(
                f"Cannot crop {tokens} tokens: the model's linear-attention states go back only {recorded}. "
                "Call `activate_past_recording()` before the steps that you may take back."
            )

    def crop(self, tokens_to_remove: int) -> None:
        self.check_crop(-tokens_to_remove)
        if self.record_past and any(self.is_conv_states_initialized.values()):
            super().crop(tokens_to_remove)
        self._recorded_states = self._recorded_tokens = 0

    def reset(self) -> None:
        with torch.inference_mode():  # It may have been filled there.
            super().reset()
        self.forget_recording()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select_sequences(lambda rows: rows[beam_idx.cpu()])

    def select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        """Select or repeat sequences, which transformers' layer can do only as a reordering."""
        if batch := self.states_batch:
            rows = choose(torch.arange(batch, device="cpu")).reshape(-1)
            LinearAttentionLayer.reorder_cache(self, rows)
            for history in getattr(self, "recurrent_states_history", {}).values():
                history[:] = [states[rows.to(states.device)] for states in history]

    @property
    def states_batch(self) -> int:
        held = (*self.conv_states.values(), *self.recurrent_states.values())
        return next((len(states) for states in held if states is not None), 0)

    def _forget_shapes(self) -> None:
        for index in range(self.number_of_states):
            if not self.has_previous_state[index]:
                self.conv_states[index] = self.recurrent_states[index] = None
                self.is_conv_states_initialized[index] = self.is_recurrent_states_initialized[index] = False

    def forget_recording(self) -> None:
        self._recorded_states = self._recorded_tokens = 0
        for history in getattr(self, "recurrent_states_history", {}).values():
            history.clear()


class HybridLayer(QuantizedLayer, StatesLayer):
    """Quantized keys and values beside linear-attention states."""

    def __init__(self, *args: Any, number_of_states: int) -> None:
        super().__init__(*args)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        # transformers passes linear states by keyword, and keys and values by position.
        if kwargs:
            StatesLayer.lazy_initialization(self, **kwargs)
        else:
            super().lazy_initialization(*args)

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        own = inspect.getattr_static(LinearAttentionLayer, "is_croppable")
        return own.__get__(self) if isinstance(own, property) else own

    def activate_past_recording(self, **kwargs: Any) -> None:
        StatesLayer.activate_past_recording(self, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        tokens = self.length() - self.length_after_crop(int(tokens_to_remove)) if tokens_to_remove else 0
        StatesLayer.crop(self, -tokens)
        super().crop(-tokens)

    def reset(self) -> None:
        StatesLayer.reset(self)
        super().reset()

    def select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        super().select_sequences(choose)
        StatesLayer.select_sequences(self, choose)
