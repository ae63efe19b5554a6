"""Stored tokens in their logical shape, to and from pages, in plain torch. Nothing here rounds or waits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import formats
from .arguments import Context, Store
from .layout import TILE, Side


class Slots(NamedTuple):
    """Where some positions of each sequence are stored. All are `[batch, tokens]`."""

    page: Tensor
    slot: Tensor
    live: Tensor


class Tokens(NamedTuple):
    codes: Tensor  # int8 or float8 [batch, heads, tokens, width]
    words: Tensor | None  # int32 [batch, heads, tokens]; None with static scales

    def portable(self) -> "Tokens":
        """As a file holds them: never in `E4M3_FNUZ`."""
        return self.as_e4m3(formats.E4M3) if self.codes.dtype == formats.E4M3_FNUZ.dtype else self

    def as_e4m3(self, code_type: formats.CodeType) -> "Tokens":
        """The same values, from one kind of e4m3 in the other."""
        factor = code_type.highest / (formats.E4M3_FNUZ if code_type == formats.E4M3 else formats.E4M3).highest
        codes = (self.codes.float() * factor).to(code_type.dtype)
        if self.words is None:
            return Tokens(codes, None)
        scale, zero = formats.unpack_token_scales(self.words, code_type)
        return Tokens(codes, formats.pack_token_scales(scale / factor, zero, code_type))


def lengths_of(context: Context) -> Tensor:
    """int64 `[batch, 1]`."""
    table, length = context.block_table, context.length
    if isinstance(length, Tensor):
        return length.view(-1, 1).expand(len(table), 1)
    return torch.full((len(table), 1), length, dtype=torch.int64, device=table.device)


def column_positions(context: Context) -> Tensor:
    """int64 `[batch, columns]`."""
    table = context.block_table
    return (context.origin + torch.arange(context.columns, device=table.device)).expand(len(table), -1)


def shifts_of(context: Context) -> Tensor | int:
    """A position less this is its slot. As a tensor it is `[batch, 1]`."""
    return 0 if context.shifts is None else context.shifts[:, None].clamp(min=0)


def find_slots(store: Store, context: Context, positions: Tensor, wanted: Tensor) -> Slots:
    """The `wanted` ones of `positions` `[batch, tokens]` are live if their slot and its page exist."""
    page_tokens, table, slots = store.layout.page_tokens, context.block_table, positions - shifts_of(context)
    page = table.gather(1, slots // page_tokens % table.shape[1]).long()
    live = wanted & (slots >= 0) & (page >= 0) & (page < len(store.pages))
    return Slots(page.where(live, 0), slots % page_tokens, live)


def live_slots(store: Store, context: Context) -> Slots:
    """One for each of the context's columns."""
    positions, lengths = column_positions(context), lengths_of(context)
    return find_slots(store, context, positions, (positions >= lengths - context.window) & (positions < lengths))


def read_tokens(store: Store, side: Side, slots: Slots) -> Tokens:
    index = (slots.page, slice(None), slots.slot // TILE, slots.slot % TILE)
    planes = [plane[index].transpose(1, 2).contiguous() for plane in _planes(store, side)]
    codes = formats.unpack_codes(planes, side.code_type)[..., : side.width]
    return Tokens(codes, _words(store, side)[index].transpose(1, 2).contiguous() if side.is_dynamic else None)


def write_tokens(store: Store, side: Side, slots: Slots, tokens: Tokens) -> None:
    if tokens.codes.dtype != side.code_type.dtype:
        tokens = tokens.as_e4m3(side.code_type)
    index = (slots.page, slots.slot // TILE, slots.slot % TILE)
    codes = pad(tokens.codes.view(torch.int8), (0, side.padded_width - side.width))
    for plane, packed in zip(_planes(store, side), formats.pack_codes(codes, side.code_type), strict=True):
        put(plane, index, packed, slots.live)
    if tokens.words is not None:
        put(_words(store, side), index, tokens.words, slots.live)


def put(target: Tensor, index: tuple[Tensor, ...], values: Tensor, is_wanted: Tensor) -> None:
    """Store the wanted ones `[batch, tokens]` of `values` `[batch, heads, tokens, ...]`. Every index must exist.

    `index` is for the axes of `target` around its second, the heads. Picking by a mask would wait for the device, which
    a CUDA graph forbids. So the unwanted entries repeat a wanted one, or if there is none, what is stored already.
    """
    if not (values.numel() and target.numel()):
        return
    target, wanted = target.movedim(1, len(index)), is_wanted.flatten()
    stand_in = wanted.int().argmax(0, keepdim=True)
    order = torch.arange(len(wanted), device=wanted.device).where(wanted, stand_in)
    index = tuple(part.expand_as(is_wanted).flatten()[order] for part in index)
    picked = values[order // is_wanted.shape[1], :, order % is_wanted.shape[1]]
    target[index] = picked.where(wanted.any(), target[tuple(part[:1] for part in index)])


def centres_of(store: Store, side: Side) -> tuple[Tensor, Tensor]:
    """Views of every page's centre `[pages, heads, padded_width]`, and of its scale `[pages, heads, 1]`."""
    assert store.layout.centre_dtype is not None
    centres = _field(store, side.centre_at, side.padded_width, store.layout.centre_dtype)
    return centres, _field(store, side.centre_scale_at, 1, torch.float32)


def exact_of(rows: Tensor, side: Side) -> tuple[Tensor, Tensor]:
    """Views of one side's codes `[..., padded_width]` in rows of exact tokens, and of their scales `[..., 1]`."""
    scales = rows[..., side.exact_scale_at : side.exact_scale_at + 2].view(torch.float32)
    return rows[..., side.exact_at : side.exact_at + side.padded_width], scales


def _field(store: Store, start: int, count: int, dtype: torch.dtype) -> Tensor:
    return store.pages[:, :, start : start + count * dtype.itemsize].view(dtype)


def _words(store: Store, side: Side) -> Tensor:
    """A view `[pages, heads, tiles, TILE]`."""
    return _field(store, side.words_at, store.layout.page_tokens, torch.int32).unflatten(2, (-1, TILE))


def _planes(store: Store, side: Side) -> list[Tensor]:
    """Views `[pages, heads, tiles, TILE, plane bytes]`."""
    codes = _field(store, side.codes_at, store.layout.page_tokens * side.row_bytes, torch.uint8)
    tiles = codes.unflatten(2, (-1, TILE * side.row_bytes))
    planes = tiles.split([TILE * side.padded_width * bits // 8 for bits in side.code_type.planes], 3)
    return [plane.unflatten(3, (-1, TILE)).mT if side.is_value else plane.unflatten(3, (TILE, -1)) for plane in planes]
