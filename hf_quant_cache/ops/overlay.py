"""Making a store's overlay, and fitting it to a prompt."""

import torch
from torch import Tensor

from ..formats import CodeType, rotate
from .store import CENTRE_ROW, FIRST_TOKENS, Overlay, Store, padded_width

_LARGEST_HALF = torch.finfo(torch.float16).max


def with_overlay(store: Store) -> Store:
    """The store with an empty overlay, if its format has one."""
    planes = store.keys, store.values
    if not all(plane.is_dynamic and plane.code_type.is_integer for plane in planes):
        return store
    like, width = store.keys.codes, sum(plane.padded_width for plane in planes)
    overlay = Overlay(
        like.new_empty((store.pages, store.heads, CENTRE_ROW + 1, width), dtype=torch.float16),
        like.new_empty((store.pages, store.heads, 2), dtype=torch.int32),
    )
    clear(overlay)
    return store._replace(overlay=overlay)


def bytes_per_head(code_type: CodeType, width: int) -> int:
    """One side's share, for one sequence."""
    return 2 * (CENTRE_ROW + 1) * padded_width(code_type, width) + 4


def clear(overlay: Overlay) -> None:
    overlay.rows.zero_()
    overlay.marks.zero_()
    overlay.marks[..., 0] = -FIRST_TOKENS  # No position is among the first.


def sides(store: Store) -> tuple[Tensor, Tensor]:
    """Views of the keys' and the values' rows, `[pages, heads, CENTRE_ROW + 1, width]`."""
    assert store.overlay is not None
    rows, middle = store.overlay.rows, store.keys.padded_width
    return rows[..., : store.keys.width], rows[..., middle : middle + store.values.width]


@torch.no_grad()
def fit_to_prompt(store: Store, keys: Tensor, values: Tensor, is_real: Tensor | None) -> None:
    """Set each sequence's centre and first token. The prompt, `[batch, heads, tokens, width]`, must be appended anew.

    `is_real` `[batch, tokens]` is False for padding. A sequence of padding alone gets neither.
    """
    assert store.overlay is not None
    count: Tensor | int = keys.shape[2]
    first: Tensor | int = 0
    if is_real is not None:
        count = is_real.sum(1).view(-1, 1, 1)
        first = is_real.int().argmax(1, keepdim=True).where(count[:, 0] > 0, -FIRST_TOKENS)
    store.overlay.marks[..., 0] = first
    for plane, rows, states in zip(store[:2], sides(store), (keys, values), strict=True):
        real = states if is_real is None else states.where(is_real[:, None, :, None], 0.0)
        centre = rotate(real.sum(2, dtype=torch.float32) / count, plane.rotation)
        rows[:, :, CENTRE_ROW] = centre.nan_to_num(0.0).clamp(-_LARGEST_HALF, _LARGEST_HALF)
