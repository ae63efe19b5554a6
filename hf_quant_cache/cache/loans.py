"""`layer.keys` is a float copy, yet callers edit it in place as they do a `DynamicCache`'s. This notices that."""

import weakref

import torch
from torch import Tensor

from ..sums import row_sums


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
