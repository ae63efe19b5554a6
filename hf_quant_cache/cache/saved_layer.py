"""One attention layer as the tensors of a saved cache, in the logical layout that `docs/usage.md` lists."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..formats import INT4, MODEL_DTYPES, CodeType, pack_token_scales, unpack_token_scales
from ..ops import Store, overlay
from ..ops.reference import Tokens, pack_nibbles, unpack_nibbles
from ..ops.store import CENTRE_ROW, FIRST_TOKENS, RECENT_TOKENS
from .layer import GrowingLayer

_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in MODEL_DTYPES}
_SIDES = ("keys", "values")

Reader = Callable[[str], Tensor]


def describe(layer: GrowingLayer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Plain data about a filled layer, and its tensors."""
    store, length = layer.resident_store(), layer.length()
    tensors = {} if store.overlay is None else _overlay_tensors(store, length)
    for side, plane, tokens in zip(_SIDES, store[:2], map(Tokens.portable, layer.held_tokens()), strict=True):
        is_packed = plane.code_type == INT4
        codes = pack_nibbles(torch.nn.functional.pad(tokens.codes, (0, plane.width % 2))) if is_packed else tokens.codes
        tensors[f"{side}.codes"] = codes
        if tokens.scale_words is not None:
            tensors[f"{side}.scales"], zero_points = unpack_token_scales(tokens.scale_words, plane.code_type)
            tensors[f"{side}.zero_points"] = zero_points.to(torch.float16 if is_packed else torch.int8)
            if store.overlay is not None:
                tensors[f"{side}.is_centred"] = tokens.scale_words < 0
    description = {
        "length": length,
        "dtype": _DTYPE_NAMES[store.dtype],
        "widths": [plane.width for plane in store[:2]],
        "rotations": [plane.rotation for plane in store[:2]],
    }
    return description, tensors


def restore(layer: GrowingLayer, config: Config, description: dict[str, Any], read: Reader, version: int) -> None:
    """Version 1 had no int4, rotation or overlay. Its layers go on unrotated."""
    widths, rotations = ([None] * 2, [1, 1]) if version == 1 else (description["widths"], description["rotations"])
    has_overlay = version > 1 and config._has_overlay
    keys, values = (
        _tokens(read, *side, config.is_dynamic, has_overlay)
        for side in zip(_SIDES, config._code_types, widths, strict=True)
    )
    if keys.codes.shape[:3] != values.codes.shape[:3]:
        raise ValueError("a layer's keys and values differ in shape")
    dtype, length = {name: dtype for dtype, name in _DTYPE_NAMES.items()}[description["dtype"]], description["length"]
    layer.restore(
        keys, values, dtype, int(length), partial(_complete, rotations, read if has_overlay else None, length)
    )


def _tokens(read: Reader, side: str, code_type: CodeType, width: int | None, is_dynamic: bool, flags: bool) -> Tokens:
    codes = read(f"{side}.codes")
    if codes.ndim != 4 or codes.dtype != (torch.uint8 if code_type == INT4 else code_type.dtype):
        raise ValueError(f"{side}.codes is not a 4-D {code_type.name} tensor")
    if code_type == INT4:
        codes = unpack_nibbles(codes)[..., :width]
    if not is_dynamic:
        return Tokens(codes, None)
    scales, zero_points = read(f"{side}.scales"), read(f"{side}.zero_points")
    if scales.dtype != torch.float32 or not scales.shape == zero_points.shape == codes.shape[:3]:
        raise ValueError(f"the {side} do not have one float32 scale and one zero point per token and head")
    is_centred = _shaped(read, f"{side}.is_centred", scales.shape) if flags else None
    return Tokens(codes, pack_token_scales(scales, zero_points, code_type, is_centred))


def _complete(rotations: list[int], read: Reader | None, length: int, store: Store) -> Store:
    for plane, rotation in zip(store[:2], rotations, strict=True):
        if rotation not in (1, plane.rotation):
            raise ValueError(f"a rotation of {rotation!r} does not fit heads of width {plane.width}")
    keys, values = (plane._replace(rotation=int(size)) for plane, size in zip(store[:2], rotations, strict=True))
    if store.overlay is not None and read is None:
        store.overlay.marks[..., 1] = length
    elif store.overlay is not None and read is not None:
        marks = store.overlay.marks
        marks.copy_(torch.stack([_shaped(read, name, marks.shape[:2]) for name in ("first", "recent_from")], -1))
        if (marks[..., 1] < max(length - RECENT_TOKENS, 0)).any():
            raise ValueError(f"it claims more than {RECENT_TOKENS} recent tokens")
        order, _ = _in_position_order(marks, length)
        for side, rows in zip(_SIDES, overlay.sides(store), strict=True):
            centre = _shaped(read, f"{side}.centre", rows[:, :, 0].shape)
            exact = _shaped(read, f"{side}.exact", rows[:, :, :CENTRE_ROW].shape)
            rows[:, :, CENTRE_ROW] = centre
            rows.scatter_(2, order.expand_as(exact), exact.half())
    return store._replace(keys=keys, values=values)


def _overlay_tensors(store: Store, length: int) -> dict[str, Tensor]:
    assert store.overlay is not None
    marks = store.overlay.marks
    tensors = {"first": marks[..., 0], "recent_from": marks[..., 1]}
    order, is_held = _in_position_order(marks, length)
    for side, rows in zip(_SIDES, overlay.sides(store), strict=True):
        tensors[f"{side}.centre"] = rows[:, :, CENTRE_ROW]
        tensors[f"{side}.exact"] = rows.take_along_dim(order, 2).where(is_held, 0.0)  # Cropped tokens stay behind.
    return tensors


def _in_position_order(marks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The overlay's rows `[batch, heads, rows, 1]`, the first tokens' and then the recent ones', and which are held."""
    first, recent_from = marks.long()[..., None].unbind(2)
    early = first + torch.arange(FIRST_TOKENS, device=marks.device)
    recent = recent_from + torch.arange(RECENT_TOKENS, device=marks.device)
    rows = torch.cat([early - first, FIRST_TOKENS + recent % RECENT_TOKENS], -1)
    return rows[..., None], (torch.cat([early, recent], -1) < length)[..., None]


def _shaped(read: Reader, name: str, shape: torch.Size) -> Tensor:
    tensor = read(name)
    if tensor.shape != shape or not tensor.isfinite().all():
        raise ValueError(f"{name} is not a finite tensor of shape {list(shape)}")
    return tensor
