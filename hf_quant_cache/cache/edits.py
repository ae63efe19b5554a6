"""`layer.keys` is a float copy, yet callers assign it, or edit it in place, as they do a `DynamicCache`'s.

If only one side changes, the other keeps its codes.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ..sums import row_sums


class Edits:
    """One layer's. Keys are side 0 and values side 1."""

    def __init__(self) -> None:
        self.assigned: dict[int, Tensor] = {}  # One side waits for the other, since their lengths may change.
        self._loans: dict[int, Loan] = {}

    def lend(self, side: int, read: Callable[[int], Tensor | None]) -> Tensor | None:
        if side in self.assigned:
            return self.assigned[side]
        if side in self._loans and (lent := self._loans[side].tensor()) is not None:
            return lent
        if (states := read(side)) is None:
            return None
        self._loans[side] = Loan(states)
        return self._loans[side].tensor()

    def assign(self, side: int, states: Tensor) -> bool:
        """Whether both sides are there now."""
        self._loans.pop(side, None)
        self.assigned[side] = states.clone()
        return len(self.assigned) == 2

    def take(self) -> dict[int, Tensor]:
        """What has changed since the last call."""
        assigned, self.assigned = self.assigned, {}
        return {side: states for side, loan in self._loans.items() if (states := loan.edits()) is not None} | assigned


class Loan:
    """It goes by the contents, since edits through `.data`, numpy or inference mode leave no other trace."""

    def __init__(self, states: Tensor) -> None:
        self._states: Tensor | None = states  # [batch, heads, tokens, dim]
        self._sums = _token_sums(states)
        self._memory: weakref.ref[torch.UntypedStorage] | None = None

    def tensor(self) -> Tensor | None:
        """None once the caller has let go of it unchanged, which frees it at once."""
        if (states := self._states) is None:
            return None
        if (memory := None if self._memory is None else self._memory()) is None:
            memory = states.untyped_storage()[:]  # The same bytes under another owner, which all views keep alive.
            self._memory = weakref.ref(memory)
            weakref.finalize(memory, _take_back, weakref.ref(self)).atexit = False
        return states.new_empty(0).set_(memory, states.storage_offset(), states.shape, states.stride())

    def edits(self) -> Tensor | None:
        """The states, if they have changed since the last call."""
        if (states := self._states) is None:
            return None
        before, self._sums = self._sums, _token_sums(states)
        if self._memory is None or self._memory() is None:
            self._states = None
        return None if torch.equal(before, self._sums) else states


def _take_back(reference: weakref.ref[Loan]) -> None:
    loan = reference()
    if loan is not None and loan._states is not None and torch.equal(loan._sums, _token_sums(loan._states)):
        loan._states = None


def _token_sums(states: Tensor) -> Tensor:
    return torch.cat([row_sums(piece) for piece in states.flatten(0, 2).split(4096)])
