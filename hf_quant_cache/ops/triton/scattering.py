"""Quantize the tokens of a ragged batch into the slots that they name, keys and values in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..store import NO_SPAN, Store, with_contiguous_rows
from .addressing import TILE
from .launch import Call, Device, describe, launch_options, layout_of
from .transfer import store_tokens

_STRIDES = [f"{side}_{axis}_stride" for side in ("key", "value") for axis in ("token", "head")]


@triton.jit(do_not_specialize=["pages", "page_tiles", "slots", "tokens", "keys", "values", *_STRIDES])
def scatter_kernel(
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    pages: tl.tensor,
    page_tiles: tl.tensor,
    slots: tl.tensor,  # int64 [tokens]
    tokens: tl.tensor,
    keys: tl.tensor,  # [tokens, heads, key width]
    key_token_stride: tl.int64,
    key_head_stride: tl.int64,
    values: tl.tensor,
    value_token_stride: tl.int64,
    value_head_stride: tl.int64,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = L.keys
    VALUES: tl.constexpr = L.values
    token, head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    is_new = (slot >= 0) & (slot // TILE < pages.to(tl.int64) * page_tiles)
    tile = tl.where(is_new, slot // TILE, 0).to(tl.int32)  # 64-bit division is slow.
    tiles = (tile // page_tiles).to(tl.int64) * (L.heads * page_tiles) + tile % page_tiles
    for side in tl.static_range(2):
        if tl.program_id(2) == side:
            store_tokens(
                value_codes if side else key_codes,
                value_scales if side else key_scales,
                (values if side else keys)
                + token.to(tl.int64) * (value_token_stride if side else key_token_stride)
                + head.to(tl.int64) * (value_head_stride if side else key_head_stride),
                None,
                (head.to(tl.int64) * page_tiles, tiles, slot & (TILE - 1), head),
                is_new,
                VALUES if side else KEYS,
            )


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    scatter_call(describe(store.device), store, slots, keys, values).run(store.device)


def scatter_call(device: Device, store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> Call:
    layout, tokens = layout_of(store, NO_SPAN, device), len(slots)
    keys, values = with_contiguous_rows(keys), with_contiguous_rows(values)
    block = 4 if tokens <= 128 else 16  # A decode step waits for one program, a prefill for all of them.
    planes = store.tensors()[:4]
    place = (*planes, store.pages, store.page_tokens // TILE.value, with_contiguous_rows(slots), tokens)
    return Call(
        scatter_kernel,
        (-(-tokens // block), layout.heads, 2),
        (*place, keys, *keys.stride()[:2], values, *values.stride()[:2], layout, block),
        launch_options(8 if block * layout.keys.span > 4096 else 4, fuses_multiply_add=False),
        ("scatter", layout, block, store.keys.scales.dtype, store.values.scales.dtype, store.dtype),
    )
