"""Layers of sparse-attention models. transformers keeps their index, which is never quantized."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticLayer

from .._compat import DynamicCompressedLayer, StaticCompressedLayer
from .layer import QuantizedLayer

# transformers' attributes: `[batch, groups, dim]` by name, and the tokens of each group that is not yet whole.
INDEX_STATES = ("compressed_states", "compression_tails")


class IndexedLayer(QuantizedLayer):
    """Quantized keys and values beside an index. Build one with `indexed_layer`."""

    compressed_states: dict[str, Tensor]
    compression_tails: dict[str, Tensor]
    compression_history: dict[str, list[tuple[int, Tensor, Tensor]]]  # For each recorded step; counts are the second.

    def length_after_crop(self, tokens: int) -> int:
        length = super().length_after_crop(tokens)
        for name in self.compression_tails:
            if -tokens > sum(counts.shape[1] - 1 for _, counts, _ in self.compression_history.get(name, ())):
                raise ValueError(
                    f"Cannot crop to {length} tokens: the sparse-attention index has pooled the tokens around there. "
                    "Call `activate_past_recording()` before the steps that you may take back."
                )
        return length

    def select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        super().select_sequences(choose)
        for states, name, tensor in self._index_tensors():
            rows = choose(torch.arange(len(tensor), device="cpu")).reshape(-1).to(tensor.device)
            if self.policy.limit is not None and len(rows) == len(tensor):
                with torch.inference_mode():  # It may have been filled there.
                    tensor.copy_(tensor[rows])  # A captured graph holds its address.
            else:
                states[name] = tensor[rows]

    def _index_tensors(self) -> Iterator[tuple[dict[str, Tensor], str, Tensor]]:
        for kind in INDEX_STATES:
            states = getattr(self, kind)
            yield from ((states, name, tensor) for name, tensor in states.items())


# transformers' classes handle the index and leave the keys and values to `super()`. These two put ours in that place.


class _GrowingStates(IndexedLayer, DynamicLayer):
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__(*arguments)


class _FixedStates(IndexedLayer, StaticLayer):
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__(*arguments)


class _GrowingIndexedLayer(DynamicCompressedLayer, _GrowingStates):
    # Theirs would select the index a second time.
    reorder_cache = QuantizedLayer.reorder_cache
    batch_select_indices = QuantizedLayer.batch_select_indices
    batch_repeat_interleave = QuantizedLayer.batch_repeat_interleave


class _FixedIndexedLayer(StaticCompressedLayer, _FixedStates):
    is_compileable = True  # In place of their property, which cannot be assigned.
    reorder_cache = QuantizedLayer.reorder_cache

    def update_compressed_states(
        self, states: Tensor, attention_mask: Tensor, query_length: int, group_size: int = 1, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Outside a graph, a pooled index shows only its filled groups. The model then scores no empty ones, and its
        `topk`, whose ties depend on the length, picks the same tokens as with a growing cache."""
        counts = attention_mask  # Really [batch, 1 + capacity] running counts, which are negative in unused room.
        index: Tensor = super().update_compressed_states(states, counts, query_length, group_size, *args, **kwargs)
        if group_size == 1 or self.is_in_graph:
            return index
        tokens = int((counts[0] >= 0).sum()) - 1
        return index[:, : -(-tokens // group_size)]

    def reset(self) -> None:
        _FixedStates.reset(self)
        self.compression_history.clear()
        with torch.inference_mode():
            for _, _, tensor in self._index_tensors():
                tensor.zero_()


def indexed_layer(arguments: tuple[Any, ...], is_fixed: bool) -> IndexedLayer:
    """`arguments` are those of `QuantizedLayer`."""
    return (_FixedIndexedLayer if is_fixed else _GrowingIndexedLayer)(arguments=arguments)
