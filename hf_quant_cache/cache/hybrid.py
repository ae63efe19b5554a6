"""Layers with linear-attention or Mamba states. transformers keeps those states; they are never quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .layer import QuantizedLayer


def select_linear_states(layer: LinearAttentionLayer, choose: Callable[[Tensor], Tensor]) -> None:
    """Select or repeat sequences, which transformers' layer can do only as a reordering."""
    for states in (*layer.conv_states.values(), *layer.recurrent_states.values()):
        if states is not None:
            LinearAttentionLayer.reorder_cache(layer, choose(torch.arange(len(states), device="cpu")).reshape(-1))
            return


class HybridLayer(QuantizedLayer, LinearAttentionLayer):
    """Quantized keys and values beside linear-attention states."""

    def __init__(self, *args: Any, number_of_states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        super().__init__(*args)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        # transformers passes linear states by keyword, and keys and values by position.
        if kwargs:
            LinearAttentionLayer.lazy_initialization(self, **kwargs)
        else:
            super().lazy_initialization(*args)

    def activate_past_recording(self, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        super().select_sequences(choose)
        select_linear_states(self, choose)
