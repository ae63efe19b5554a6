"""Latent attention caches one head, which may be wider than the kernels take, or empty. It is stored as several."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.layout import MAX_WIDTH

MAX_LATENT_WIDTH = 8 * MAX_WIDTH

Widths = tuple[int, int]  # Of the keys and the values, as the model has them.


def widths_to_fold(keys: Tensor, values: Tensor) -> Widths | None:
    """None for states that are stored as they are, or refused."""
    if keys.ndim != 4 or values.ndim != 4 or keys.shape[1] != 1:
        return None
    widths = keys.shape[3], values.shape[3]
    return widths if needs_folding(widths) else None


def needs_folding(widths: Widths) -> bool:
    latent, rotary = widths
    return 0 <= rotary < latent <= MAX_LATENT_WIDTH and (latent > MAX_WIDTH or rotary == 0)


def stored_shape(heads: int, key_width: int, value_width: int) -> tuple[int, int, int]:
    """The heads and widths in which such states are stored."""
    if heads != 1 or not needs_folding((key_width, value_width)):
        return heads, key_width, value_width
    parts = math.ceil(key_width / MAX_WIDTH)
    return parts, math.ceil(key_width / parts), math.ceil(value_width / parts) or 1


def fold(states: Tensor, widths: Widths) -> Tensor:
    """`[batch, 1, tokens, width]` as `[batch, parts, tokens, width / parts]`, filled up with zeros."""
    parts = math.ceil(widths[0] / MAX_WIDTH)
    part_width = math.ceil(states.shape[3] / parts) or 1
    return (
        pad(states[:, 0], (0, parts * part_width - states.shape[3])).unflatten(2, (parts, part_width)).transpose(1, 2)
    )


def unfold(states: Tensor, width: int) -> Tensor:
    return states.transpose(1, 2).flatten(2)[:, None, :, :width]


def unfold_pair(latent: Tensor, rotary: Tensor, widths: Widths) -> tuple[Tensor, Tensor]:
    """One head is left as it is, so that attention can still read it as codes. Its rotary part is empty."""
    if latent.shape[1] > 1:
        return unfold(latent, widths[0]), unfold(rotary, widths[1])
    empty: Any = torch.empty(*rotary.shape[:3], 0, dtype=rotary.dtype, device=rotary.device)
    empty.quantized_source = getattr(rotary, "quantized_source", None)
    return latent, empty
