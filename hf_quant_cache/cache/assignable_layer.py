"""A layer's `keys` and `values`, which are copies. Assigning or editing them replaces the history."""

import torch
from torch import Tensor

from .. import ops
from ..storage.records import replaced
from . import latents
from .history import History, Ledger
from .loans import Loan
from .stored_layer import StoredLayer


class AssignableLayer(StoredLayer):
    """One side that is assigned waits for the other, since their lengths may change, or for the layer's next use."""

    @property
    def keys(self) -> Tensor | None:
        return self._lent(0)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._assign(0, states)

    @property
    def values(self) -> Tensor | None:
        return self._lent(1)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._assign(1, states)

    def _lent(self, side: int) -> Tensor | None:
        is_only_attended_to = self.is_cross_attention and self.fused
        if is_only_attended_to or torch.compiler.is_compiling():
            return self._unfolded(side)
        if side in self._loans and (lent := self._loans[side].tensor()) is not None:
            return lent
        if (states := self._unfolded(side)) is None:
            return None
        self._loans[side], self.ledger.repeatable = Loan(states), None
        return self._loans[side].tensor()

    def _unfolded(self, side: int) -> Tensor | None:
        states = self._states(side)
        if states is None or self.latent_widths is None:
            return states
        return latents.unfold(states, self.latent_widths[side])

    def _states(self, side: int) -> Tensor | None:
        if side in self._assigned:
            return self._assigned[side].clone()
        if self.sequences is None:
            return None
        # The other side may be assigned from this one next.
        waiting, loans, self._assigned, self._loans = self._assigned, self._loans, {}, {}
        try:
            with self.held() as (sequences, origin):
                store, context = sequences.store, sequences.context_from(origin)
                if not (self.is_cross_attention and self.fused):
                    return ops.read(store, context, (side == 0, side == 1))[side]
                # Read at every step, and only by attention. One step reads both sides, and counts once.
                ledger, in_graph = Ledger() if side else self.ledger, torch.compiler.is_compiling()
                history = History(store, context, ledger, sequences.table, None, in_graph)
                history.gradient_source = self.gradient_source
                return history.views()[side]
        finally:
            self._assigned, self._loans = waiting, loans

    def _assign(self, side: int, states: Tensor | None) -> None:
        if states is None:
            self.reset()
            return
        if not isinstance(states, Tensor) or states.ndim != 4:
            raise ValueError("A layer's keys and values must be tensors of shape [batch, heads, tokens, dim].")
        self._loans.pop(side, None)
        self._assigned[side] = self._folded(states).clone()
        self.ledger.repeatable = None
        if len(self._assigned) == 2:
            self._settle()

    def _folded(self, states: Tensor) -> Tensor:
        return latents.fold(states, self.latent_widths) if self.latent_widths else states

    def _settle(self) -> None:
        super()._settle()
        for side, loan in self._loans.items():
            if (edited := loan.edits()) is not None:
                self._assigned[side] = self._folded(edited)
        if not self._assigned:
            return
        # If they do not fit, the history stays as it was.
        assigned, loans, self._assigned, self._loans = self._assigned, self._loans, {}, {}
        keys, values = (assigned[side] if side in assigned else self._states(side) for side in (0, 1))
        if keys is None or values is None:
            raise ValueError("An empty layer needs both its `keys` and its `values` assigned.")
        new = self.new_sequences(keys, values)
        if self.sequences is None:
            self.adopt(replaced(new, 0, new, (keys, values), ()))
        else:
            with self.held() as (old, origin):
                new = replaced(old, origin, new, (keys, values), {0, 1} - assigned.keys())
            self.adopt(new)
        self._loans = loans
        needs_gradient = keys.requires_grad or values.requires_grad
        self.gradient_source = torch.empty(0, requires_grad=True) if needs_gradient else None
