"""How a layer learns its prompt's padding: `update()` never sees the mask, but the attention call after it does."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# A float mask blocks with minus infinity or its dtype's lowest number. No bias comes near either.
_BLOCKED = -1e4

# By the keys that an empty layer returned: its values, and the layer's method that waits for the padding.
_waiting = WeakTensorKeyDictionary()


def wait_for_attention(keys: Tensor, values: Tensor, fit: Callable[[Tensor, Tensor, Tensor | None], None]) -> None:
    """Have `fit(keys, values, is_real)` called if our attention gets this very pair. Keeps nothing alive."""
    _waiting[keys] = weakref.ref(values), weakref.WeakMethod(fit)


def report_attention(keys: Tensor, values: Tensor, mask: Tensor | None) -> None:
    if torch.compiler.is_compiling() or not _waiting or keys not in _waiting:
        return
    waiting_values, fit = (reference() for reference in _waiting.pop(keys))
    if waiting_values is not values or fit is None:
        return
    if mask is None:
        fit(keys, values, None)
    elif mask.ndim == 4 and mask.shape[0] in (1, len(keys)) and mask.shape[3] == keys.shape[2]:
        seen = mask[:, 0, -1].expand(len(keys), -1)  # The last query sees every token that later ones will.
        fit(keys, values, seen if seen.dtype == torch.bool else seen > _BLOCKED)
