"""The operations in plain torch: what the kernels are tested against, and the fallback where none is built."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import formats
from .overlay import sides
from .store import CENTRE_ROW, FIRST_TOKENS, RECENT_TOKENS, TILE, Plane, Span, Store, batch_size


class Slots(NamedTuple):
    """Where some positions of each sequence are stored. All are `[batch, tokens]`."""

    page: Tensor
    slot: Tensor
    live: Tensor


class Tokens(NamedTuple):
    """Stored tokens in the logical layout."""

    codes: Tensor  # int8 or float8 [batch, heads, tokens, width]
    scale_words: Tensor | None  # int32 [batch, heads, tokens]; None with static scales

    def portable(self) -> "Tokens":
        """As a file holds them: never in `E4M3_FNUZ`."""
        return self._as_e4m3(formats.E4M3) if self.codes.dtype == formats.E4M3_FNUZ.dtype else self

    def _as_e4m3(self, code_type: formats.CodeType) -> "Tokens":
        """The same values, from one kind of e4m3 in the other."""
        factor = code_type.highest / (formats.E4M3_FNUZ if code_type == formats.E4M3 else formats.E4M3).highest
        codes = (self.codes.float() * factor).to(code_type.dtype)
        if self.scale_words is None:
            return Tokens(codes, None)
        scale, zero = formats.unpack_token_scales(self.scale_words, code_type)
        return Tokens(codes, formats.pack_token_scales(scale / factor, zero, code_type))


def locate(store: Store, span: Span, positions: Tensor | None = None) -> Slots:
    """Find `positions` (`[tokens]` or `[batch, tokens]`; by default the span's columns)."""
    batch, end = batch_size(store, span), _ends(store, span)
    if positions is None:
        positions = span.origin + torch.arange(span.columns, device=store.device)
    positions = positions.expand(batch, -1)
    live = (positions >= end - span.reach) & (positions < end)
    live &= (positions >= span.origin) & (positions < span.origin + span.columns)
    if span.table is None:
        page = torch.arange(batch, device=store.device)[:, None].expand_as(positions)
    else:
        entry = positions // store.page_tokens
        page = span.table.gather(1, entry.clamp(0, span.table.shape[1] - 1)).long()
        live &= (entry < span.table.shape[1]) & (page >= 0) & (page < store.pages)
    return Slots(page.where(live, 0), positions % store.page_tokens, live)


def read_tokens(store: Store, slots: Slots) -> tuple[Tokens, Tokens]:
    def read(plane: Plane, rows: Tensor) -> Tokens:
        index = (slots.page, slice(None), slots.slot // TILE, slots.slot % TILE)
        codes = (
            _unpacked(rows[index], plane)[..., : plane.width].transpose(1, 2).contiguous().view(plane.code_type.dtype)
        )
        return Tokens(codes, plane.scales[index].transpose(1, 2).contiguous() if plane.is_dynamic else None)

    key_rows, value_rows = _token_rows(store)
    return read(store.keys, key_rows), read(store.values, value_rows)


def write_tokens(store: Store, slots: Slots, keys: Tokens, values: Tokens) -> None:
    slot = slots.slot[slots.live]
    index = (slots.page[slots.live], slice(None), slot // TILE, slot % TILE)
    for plane, rows, tokens in zip((store.keys, store.values), _token_rows(store), (keys, values), strict=True):
        if tokens.codes.dtype != plane.code_type.dtype:
            tokens = tokens._as_e4m3(plane.code_type)
        codes = tokens.codes.view(torch.uint8).transpose(1, 2)[slots.live]  # [live, heads, width]
        codes = torch.nn.functional.pad(codes, (0, plane.padded_width - plane.width))
        rows[index] = codes if plane.code_type.bits == 8 else pack_nibbles(codes)
        if tokens.scale_words is not None:
            plane.scales[index] = tokens.scale_words.transpose(1, 2)[slots.live]


def append(store: Store, span: Span, keys: Tensor, values: Tensor) -> None:
    positions = _ends(store, span) + torch.arange(-keys.shape[2], 0, device=store.device)
    slots = locate(store, span, positions)
    rows = (None, None) if store.overlay is None else sides(store)
    new = [_quantize(*side) for side in zip(store[:2], (keys, values), rows, strict=True)]
    write_tokens(store, slots, new[0][0], new[1][0])
    if store.overlay is not None and keys.shape[2]:
        _write_exact(store, positions.expand_as(slots.live), slots.live, [unrounded for _, unrounded in new])


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    slots = slots[None]
    live = (slots >= 0) & (slots < store.pages * store.page_tokens)
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    where = Slots(slots // store.page_tokens, slots % store.page_tokens, live)
    write_tokens(store, where, _quantize(store.keys, keys)[0], _quantize(store.values, values)[0])


def dequantize(store: Store, span: Span, keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor]:
    if keys is not None and values is not None:
        append(store, span, keys, values)
    return _history(store, span, store.dtype)


def attend(
    store: Store,
    span: Span,
    query: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    qk_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    slots = locate(store, span)
    keys, values = _history(store, span, torch.float32)
    live = slots.live[:, None, None, :]
    if mask is not None:
        live = live & mask if mask.dtype == torch.bool else mask.where(live, -torch.inf)
    rows = query.float() if qk_scale is None else query * _over_stored_scale(qk_scale, store.keys)[:, None]
    output = float_attention(rows, keys, values, live, scale, softcap, sinks)
    return (output if v_scale is None else output * _over_stored_scale(v_scale, store.values)).to(query.dtype)


def float_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """`ops.attend` over float `keys` and `values` `[batch, kv_heads, tokens, dim]`."""
    batch, heads, steps, _ = query.shape
    scores = query.reshape(batch, keys.shape[1], -1, query.shape[3]) @ keys.mT
    scores = scores.view(batch, heads, steps, -1).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(1, heads, 1, 1))
    # A row that sees nothing gets zeros, as from SDPA.
    weights = (scores - total.masked_fill(total == -torch.inf, 0.0)).exp().to(values.dtype)
    output = weights.view(batch, keys.shape[1], -1, keys.shape[2]) @ values
    return output.view(batch, heads, steps, -1).transpose(1, 2).contiguous()


def pack_nibbles(codes: Tensor) -> Tensor:
    """int4 codes, one to a byte, as uint8 `[..., width / 2]`."""
    codes = codes.view(torch.uint8)
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return (torch.stack([packed << 4, packed], -1).view(torch.int8) >> 4).flatten(-2)


def _unpacked(rows: Tensor, plane: Plane) -> Tensor:
    return rows if plane.code_type.bits == 8 else unpack_nibbles(rows)


def _ends(store: Store, span: Span) -> Tensor:
    return torch.as_tensor(span.end, device=store.device).view(-1, 1)


def _token_rows(store: Store) -> tuple[Tensor, Tensor]:
    """Views of both planes as `[pages, heads, tiles, TILE, row_bytes]`."""
    return store.keys.codes.unflatten(3, (TILE, -1)), store.values.codes.unflatten(3, (-1, TILE)).mT


def _head_scales(plane: Plane, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pairs = plane.scales.to(dtype)[:, :, None, None]  # [heads, 2, 1, 1]
    return pairs[:, 0], pairs[:, 1]


def _over_stored_scale(scales: Tensor, plane: Plane) -> Tensor:
    """`[query_heads, 1]`: what turns the stored scale of each query head's KV head into its own."""
    return (scales.view(len(plane.scales), -1) / plane.scales[:, :1]).view(-1, 1)


def _quantize(plane: Plane, states: Tensor, overlay_rows: Tensor | None = None) -> tuple[Tokens, Tensor]:
    """The tokens and, with dynamic scales, their codes before rounding."""
    states, is_centred = states.detach(), None
    if not plane.is_dynamic:
        return Tokens(formats.encode(states, *_head_scales(plane, states.dtype), plane.code_type), None), states
    states = formats.rotate(states.float(), plane.rotation)
    if overlay_rows is not None:
        centred = states - overlay_rows[:, :, CENTRE_ROW:]
        is_centred = formats.is_narrower(centred, states) & states.isfinite().all(-1, keepdim=True)
        states = centred.where(is_centred, states)
    codes, scale, zero = formats.quantize_tokens(states, plane.code_type)
    words = formats.pack_token_scales(scale, zero, plane.code_type, is_centred)[..., 0]
    return Tokens(codes, words), states / scale + zero


def _write_exact(store: Store, positions: Tensor, live: Tensor, unrounded: list[Tensor]) -> None:
    """`positions` and `live` are the new tokens' `[batch, tokens]`."""
    assert store.overlay is not None
    first, recent_from = store.overlay.marks[..., None].unbind(2)
    positions, live = (tensor[:, None].expand(-1, store.heads, -1) for tensor in (positions, live))
    oldest = positions[..., -1:] + 1 - RECENT_TOKENS
    recent_from.copy_(recent_from.minimum(positions[..., :1]).maximum(oldest).where(live[..., -1:], recent_from))
    for row, is_exact in _exact_rows(positions, first, oldest):
        sequence, head, token = (live & is_exact).nonzero(as_tuple=True)
        for rows, codes in zip(sides(store), unrounded, strict=True):
            rows[sequence, head, row[sequence, head, token]] = codes[sequence, head, token].nan_to_num(0.0).half()


def _exact_rows(positions: Tensor, first: Tensor, recent_from: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The overlay row of each position, and whether it has it: as one of the first tokens, then as a recent one."""
    return [
        (positions - first, (positions >= first) & (positions < first + FIRST_TOKENS)),
        (FIRST_TOKENS + positions % RECENT_TOKENS, positions >= recent_from),
    ]


def _history(store: Store, span: Span, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    slots = locate(store, span)

    def decode(side: int, tokens: Tokens) -> Tensor:
        plane = store.values if side else store.keys
        if tokens.scale_words is None:
            return formats.decode(tokens.codes, *_head_scales(plane, dtype))
        words, codes = tokens.scale_words[..., None], tokens.codes.float()
        if store.overlay is not None:
            rows = sides(store)[side]
            positions = span.origin + torch.arange(span.columns, device=store.device)
            for row, is_exact in _exact_rows(positions, *store.overlay.marks[..., None].unbind(2)):
                exact = rows.take_along_dim(row.where(is_exact, 0)[..., None], 2)
                codes = exact.where(is_exact[..., None], codes)
        states = formats.decode(codes, *formats.unpack_token_scales(words, plane.code_type))
        if store.overlay is not None:
            states = (states + rows[:, :, CENTRE_ROW:]).where(words < 0, states)
        # The code nearest to the largest float may lie just above it.
        largest = torch.finfo(dtype).max
        return formats.unrotate(states, plane.rotation).clamp(-largest, largest).to(dtype)

    keys, values = (
        decode(side, tokens).where(slots.live[:, None, :, None], 0.0)
        for side, tokens in enumerate(read_tokens(store, slots))
    )
    return keys, values
