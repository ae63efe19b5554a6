"""A model's call changes all layers or none."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..storage import Owners

# What transformers' layers keep beside keys and values. Kernels change the first ones in place.
_CHANGED_IN_PLACE = ("conv_states", "recurrent_states", "cumulative_length_linear", "compression_tails")
_REPLACED = (
    *("has_previous_state", "is_conv_states_initialized", "is_recurrent_states_initialized", "compressed_states"),
    *("_recorded_tokens", "_recorded_states"),
)
_APPENDED_TO = ("recurrent_states_history", "compression_history")


class Transaction:
    def __init__(self, owners: Owners, layers_with_states: Sequence[Any]) -> None:
        self._owners = owners
        self._lengths = {
            layer: each.length if not each.waiting else each.length_of(layer) for layer, each in owners.of.items()
        }
        self._fields = [(layer, _fields_of(layer)) for layer in layers_with_states]
        changed = [[fields.get(name) for name in _CHANGED_IN_PLACE] for _, fields in self._fields]
        self._tensors = [leaf for leaf in tree_leaves(changed) if isinstance(leaf, Tensor)]
        self._copies = [tensor.detach().clone() for tensor in self._tensors]
        owners.can_undo = True

    def commit(self) -> None:
        self._owners.can_undo = False
        for sequences in self._owners.all():
            sequences.undo = None

    def take_back(self) -> bool:
        """Whether every layer is as it was. That fails only if the call changed layers in other ways too."""
        owners = self._owners
        for sequences in owners.all():
            sequences.take_back()
        self.commit()
        for layer in owners.of.keys() - self._lengths.keys():
            owners.leave(layer)
        with torch.inference_mode():  # They may have been made there.
            for tensor, earlier in zip(self._tensors, self._copies, strict=True):
                tensor.copy_(earlier)
        for holder, fields in self._fields:
            vars(holder).update(fields)
        # An empty layer may have left its sequences for others, of another batch size.
        return all(
            owners.of[layer].length_of(layer) == length if layer in owners.of else not length
            for layer, length in self._lengths.items()
        )


def _fields_of(layer: Any) -> dict[str, Any]:
    fields = {
        name: getattr(layer, name) for name in (*_CHANGED_IN_PLACE, *_REPLACED, *_APPENDED_TO) if hasattr(layer, name)
    }
    fields = {name: copy.copy(value) if isinstance(value, dict) else value for name, value in fields.items()}
    for name in fields.keys() & _APPENDED_TO:
        fields[name].update({key: list(steps) for key, steps in fields[name].items()})
    return fields
