"""The tokens that sequences keep in 16 bits beside their pages. Unlike pages, these are never shared."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ..ops import Exact
from ..ops.allocation import empty_exact
from ..ops.layout import RECENT_TOKENS, Layout


class ExactTokens:
    """All layers keep the same slots exact, so they share their `marks`. See `ops.Exact`."""

    _by_row: dict[int, dict[int, Tensor]] | None = None  # Views of the recent rows, by row and layer.

    def __init__(self, firsts: Sequence[int], recent_from: Sequence[int], device: torch.device) -> None:
        self.firsts, self.recent_from = list(firsts), list(recent_from)
        self.layers: dict[int, Exact | None] = {}  # None for a format that has no exact tokens.
        with torch.inference_mode(False):  # The cache may be used outside of it later.
            self.marks = self._marks_on_the_host().to(device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_row": None}

    def add_layer(self, layer: int, layout: Layout) -> None:
        with torch.inference_mode(False):
            self.put(layer, empty_exact(layout, self.marks))

    def put(self, layer: int, exact: Exact | None) -> None:
        self.layers[layer], self._by_row = exact, None

    def remove(self, layer: int) -> None:
        del self.layers[layer]
        self._by_row = None

    def backup(self, slot: int | None) -> Callable[[], None]:
        """A way to bring back every layer's recent token in the row of this slot, or with None in all rows."""
        if slot is None or self._by_row is None:  # Views pay only if these tensors stay, which those of beams do not.
            held = {layer: exact.recents for layer, exact in self.layers.items() if exact is not None}
            copies = dict(zip(held, torch._foreach_add(list(held.values()), 0) if held else (), strict=True))
            self._by_row = self._by_row or {}
            return partial(self._restore, copies, slice(None))
        if (row := slot % RECENT_TOKENS) not in self._by_row:
            self._by_row[row] = {layer: exact.recents.select(2, row) for layer, exact in self.layers.items() if exact}
        try:  # One launch for all layers.
            rows = list(self._by_row[row].values())
            return partial(self._restore_stacked, list(self._by_row[row]), torch.stack(rows) if rows else (), row)
        except RuntimeError:  # They differ in heads or width.
            return self.backup(None)

    def _restore_stacked(self, layers: list[int], copies: Any, row: int) -> None:
        self._restore(dict(zip(layers, copies, strict=True)), row)

    def _restore(self, copies: dict[int, Tensor], rows: int | slice) -> None:
        for layer, copy in copies.items():
            # A layer that has stepped down amid the step may have rows of another width.
            if (exact := self.layers.get(layer)) is not None and exact.recents.shape[3] == copy.shape[-1]:
                exact.recents[:, :, rows] = copy

    def mark(self, firsts: list[int], recent_from: list[int]) -> None:
        if (firsts, recent_from) != (self.firsts, self.recent_from):
            self.firsts, self.recent_from = firsts, recent_from
            self.marks.copy_(self._marks_on_the_host(), non_blocking=True)

    def oldest_recent(self, slots: Sequence[int]) -> list[int]:
        """For sequences that have filled so many slots."""
        return [max(start, end - RECENT_TOKENS) for start, end in zip(self.recent_from, slots, strict=True)]

    def crop(self, before: Sequence[int], after: Sequence[int]) -> None:
        """The rows of the tokens that go have replaced older ones, which are then read from their codes."""
        self.mark(list(map(min, self.firsts, after)), list(map(min, self.oldest_recent(before), after)))

    @torch.inference_mode(False)
    def select(self, rows: Sequence[int], in_place: bool = False) -> None:
        index = torch.tensor(rows, dtype=torch.int64, device="cpu").to(self.marks.device, non_blocking=True)
        self.firsts, self.recent_from = ([marks[row] for row in rows] for marks in (self.firsts, self.recent_from))
        marks = self._marks_on_the_host()
        self.marks = self.marks.copy_(marks) if in_place else marks.to(index.device, non_blocking=True)
        for layer, exact in self.layers.items():
            if exact is not None:
                chosen = [part.index_select(0, index.to(part.device)) for part in exact[:2]]
                if in_place:
                    torch._foreach_copy_(exact[:2], chosen)
                else:
                    self.put(layer, Exact(chosen[0], chosen[1], self.marks))

    @classmethod
    @torch.inference_mode(False)
    def joined(cls, parts: Sequence[Self], layers: Iterable[int], device: torch.device, home: torch.device) -> Self:
        """A copy of all their sequences, for `device`. The rows wait at `home`."""
        firsts = [first for part in parts for first in part.firsts]
        result = cls(firsts, [start for part in parts for start in part.recent_from], device)
        for layer in layers:
            held = [exact for part in parts if (exact := part.layers[layer]) is not None]
            rows = [torch.cat([exact[side].to(home) for exact in held]) for side in (0, 1) if held]
            result.layers[layer] = Exact(rows[0], rows[1], result.marks) if held else None
        return result

    def _marks_on_the_host(self) -> Tensor:
        marks = [[first, self.recent_from[row], row, row] for row, first in enumerate(self.firsts)]
        return torch.tensor(marks, dtype=torch.int32, device="cpu").view(-1, 4)
