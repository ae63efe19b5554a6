"""Where each byte of a page lies. All backends share this layout."""

from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from typing import Any, NamedTuple

import torch

from ..formats import CodeType

TILE = 16  # Tokens per tile. A page holds whole tiles.
MAX_WIDTH = 512
CENTRED_PAGE_TOKENS = (16, 32, 64)  # A page has one centre, and a mean stays near its tokens for no longer.
FIRST_TOKENS, RECENT_TOKENS = 4, 20  # Kept exact.
ALIGNMENT = 64  # Of one head's part of a page, in bytes.


class SideFormat(NamedTuple):
    """What a layer's keys, or its values, are stored as."""

    code_type: CodeType
    width: int
    rotation: int  # See `formats.rotate`.
    is_dynamic: bool
    is_balanced: bool = False


@dataclass(frozen=True)
class Side:
    """A `SideFormat`, and where its bytes start within one head's part of a page.

    The codes are whole tiles, and a tile is its planes (`formats.pack_codes`) one after another. A plane of keys is
    `[TILE, plane bytes]` and a plane of values `[plane bytes, TILE]`: in both of attention's products, the axis that
    is summed over is contiguous. Channels past `width` have the code 0.
    """

    code_type: CodeType
    width: int
    rotation: int
    is_dynamic: bool
    is_balanced: bool
    is_value: bool
    padded_width: int
    row_bytes: int  # One token's codes, over all planes.
    codes_at: int
    words_at: int  # If dynamic: int32 [page_tokens], as `pack_token_scales` makes them.
    centre_at: int  # If centred: [padded_width] of the layout's `centre_dtype`...
    centre_scale_at: int  # ...and the float32 that they are multiplied by.
    # In a row of exact tokens, counted in int16: its codes [padded_width], and their float32 scale.
    exact_at: int
    exact_scale_at: int
    constants_at: int  # In a row of `Store.constants`: a static scale and zero point, or the balance [width].


@dataclass(frozen=True, eq=False)  # There is one of each, so it hashes fast.
class Layout:
    keys: Side
    values: Side
    heads: int
    page_tokens: int
    dtype: torch.dtype  # Of the states that go in and come out.
    # None without centres and exact tokens. Else int8, or float16 for the centres of a version 2 file.
    centre_dtype: torch.dtype | None
    page_bytes: int  # Of one head.
    exact_width: int  # int16 per row of exact tokens.
    arguments: tuple[Any, ...]  # Of `layout_of`.
    index: int  # In `LAYOUTS`: a custom op takes numbers and tensors only.

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.keys, self.values

    # What one head's data take, without padding.

    @property
    def token_bytes(self) -> int:
        return sum(side.code_type.token_bytes(side.width, side.is_dynamic) for side in self.sides)

    @property
    def centre_bytes(self) -> int:
        """Of one page."""
        return sum(side.width * self.centre_dtype.itemsize + 4 for side in self.sides) if self.centre_dtype else 0

    @property
    def exact_bytes(self) -> int:
        """Of one sequence."""
        rows = FIRST_TOKENS + RECENT_TOKENS if self.centre_dtype else 0
        return rows * sum(2 * side.width + 4 for side in self.sides)

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, self.arguments


LAYOUTS: dict[int, Layout] = {}


@cache
def layout_of(
    keys: SideFormat,
    values: SideFormat,
    heads: int,
    page_tokens: int,
    dtype: torch.dtype,
    centre_dtype: torch.dtype | None,
) -> Layout:
    """One head's part of a page: the keys' codes, the values' codes, then likewise words, centres and their scales."""
    formats = keys, values
    if not all(0 < side.width <= MAX_WIDTH for side in formats):
        raise ValueError(f"Heads must be 1 to {MAX_WIDTH} wide, got {keys.width} and {values.width}.")
    if page_tokens <= 0 or page_tokens % TILE or (centre_dtype and page_tokens not in CENTRED_PAGE_TOKENS):
        raise ValueError(f"A page must hold a multiple of {TILE} tokens, got {page_tokens}.")
    widths = [round_up(side.width, 16 if side.code_type.bits == 8 else 32) for side in formats]
    rows = [side.code_type.bytes_for(width) for side, width in zip(formats, widths, strict=True)]
    sizes = [page_tokens * row for row in rows] + [page_tokens * 4 * side.is_dynamic for side in formats]
    sizes += [*(width * centre_dtype.itemsize for width in widths), 4, 4] if centre_dtype else [0] * 4
    starts = [sum(sizes[:part]) for part in range(len(sizes))]
    key_constants = keys.width if keys.is_balanced else 0 if keys.is_dynamic else 2
    key_side, value_side = (
        Side(
            *side,
            is_value=bool(index),
            padded_width=widths[index],
            row_bytes=rows[index],
            codes_at=starts[index],
            words_at=starts[2 + index],
            centre_at=starts[4 + index],
            centre_scale_at=starts[6 + index],
            exact_at=index * widths[0],
            exact_scale_at=sum(widths) + 2 * index,
            constants_at=index * key_constants,
        )
        for index, side in enumerate(formats)
    )
    arguments = (keys, values, heads, page_tokens, dtype, centre_dtype)
    page_bytes, index = (
        round_up(sum(sizes), ALIGNMENT),
        int.from_bytes(blake2b(repr(arguments).encode(), digest_size=7).digest()),
    )
    layout = Layout(key_side, value_side, *arguments[2:], page_bytes, sum(widths) + 8, arguments, index)
    return LAYOUTS.setdefault(index, layout)


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step
