"""Each running request's exact recent tokens. They belong to no page, since pages are shared."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..ops import Store
from ..ops.layout import RECENT_TOKENS
from .memory import reserve


class _Claim(NamedTuple):
    slot: int
    recent_from: int  # See `Exact`.
    length: int


class Recents:
    """A slot for each request of a batch. Every token has codes too, so a request that loses its slot loses little."""

    def __init__(self, stores: Mapping[int, Store], slots: int) -> None:
        self.rows = {  # By layer, for `Exact`.
            layer: reserve((slots, layout.heads, RECENT_TOKENS, layout.exact_width), torch.int16, store.pages.device)[0]
            for layer, store in stores.items()
            if (layout := store.layout).centre_dtype is not None
        }
        self.slot_bytes = sum(rows[0].nbytes for rows in self.rows.values())
        self.slots, self._free = slots, list(range(slots))
        self.touched_slots = 0  # A slot that was freed is the next to be taken, so this is the most in use at once.
        self._claims: OrderedDict[str, _Claim] = OrderedDict()  # The longest idle comes first.
        self._copies: dict[int, int] = {}  # The slot that each fork starts from.

    @property
    def used_slots(self) -> int:
        return len(self._claims)

    def claim(self, request: str, past: int, new: int) -> tuple[int, int]:
        """The request's `recent_from` and slot, for a step of `new` tokens after `past`."""
        old = self._claims.pop(request, None)
        slot = old.slot if old else self._free.pop() if self._free else self._claims.popitem(last=False)[1].slot
        recent_from = old.recent_from if old and old.length == past else past
        self._claims[request] = _Claim(slot, recent_from, past + new)
        self.touched_slots = max(self.touched_slots, self.used_slots)
        return recent_from, slot

    def release(self, request: str) -> None:
        if (claim := self._claims.pop(request, None)) is not None:
            self._free.append(claim.slot)

    def release_all(self) -> None:
        for request in list(self._claims):
            self.release(request)

    def fork(self, parent: str, child: str, length: int) -> None:
        """With asynchronous batching, the parent may be a step past `length` already."""
        if (claim := self._claims.get(parent)) is not None and self._free:
            recent_from = min(max(claim.recent_from, claim.length - RECENT_TOKENS), length)
            self._claims[child] = _Claim(self._free.pop(), recent_from, length)
            self._copies[self._claims[child].slot] = claim.slot

    def copy_forks(self) -> None:
        copies, self._copies = self._copies, {}
        for rows in self.rows.values() if copies else ():
            rows[list(copies)] = rows[list(copies.values())]
