"""The codes, under the names that transformers' quantized caches have for theirs."""

from collections.abc import Sequence
from typing import overload

from torch import Tensor

from ..storage.records import read_record
from .layer import QuantizedLayer


class Codes(Sequence[Tensor]):
    """A copy of each filled layer's codes `[batch, heads, tokens, dim]`, made only for the layers asked for."""

    def __init__(self, layers: list[QuantizedLayer], side: int) -> None:
        self._layers, self._side = [layer for layer in layers if layer.length()], side

    def __len__(self) -> int:
        return len(self._layers)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | Sequence[Tensor]:
        if isinstance(index, slice):
            return Codes(self._layers[index], self._side)
        layer = self._layers[index]
        sequences = layer.owners.of[layer.index]
        sequences.flush()
        return read_record(sequences, layer.index, self._side, layer.first_held()).tokens.codes
