"""Reading a mask, whose rows may start at any byte.

The compiler fetches only whole words ahead, and lays out a whole softmax to suit any other load. So entries are cut
from the aligned words that hold them. That reads up to three bytes beside a row, which never lie in unmapped memory.
"""

import triton
import triton.language as tl


@triton.jit
def _words_at(pointers: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """The words that hold these entries, and how many entries come before them there."""
    skew = (pointers.to(tl.int64) & 3).to(tl.int32) // BYTES
    return (pointers - skew).to(tl.pointer_type(tl.int32)), skew


@triton.jit
def _run(
    starts: tl.tensor, column: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """COUNT entries from each of `starts` `[rows, 1]`. Word by word, a thread needs the addresses of fewer rows."""
    PER_WORD: tl.constexpr = 4 // BYTES
    words, skew = _words_at(starts, BYTES)
    index = tl.arange(0, COUNT // PER_WORD)[None, :]
    last, limit = column + index * PER_WORD + (PER_WORD - 1) - skew, (columns + (PER_WORD - 1)).to(tl.uint32)
    low = tl.load(words + index, last.to(tl.uint32) < limit, 0).to(tl.uint32)
    high = tl.load(words + index + 1, (last + PER_WORD).to(tl.uint32) < limit, 0).to(tl.uint32)
    shift = (skew * (8 * BYTES)).to(tl.uint32)
    joined = (low >> shift) | (high << (31 - shift) << 1)
    entries = joined[:, :, None] >> (tl.arange(0, PER_WORD) * (8 * BYTES)).to(tl.uint32)[None, None, :]
    return tl.reshape(entries, (starts.shape[0], COUNT))


@triton.jit
def mask_entries(
    mask: tl.tensor, positions: tl.tensor, first: tl.tensor, origin: tl.tensor, columns: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """`[rows | 1, tokens]`, and anything outside the mask's columns. See `Rows` and `restrict`."""
    starts = mask[:, None] if T.mask_has_rows else mask
    is_column = (positions - origin).to(tl.uint32) < columns.to(tl.uint32)
    DTYPE: tl.constexpr = tl.int8 if starts.dtype.element_ty == tl.int1 else starts.dtype.element_ty
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    if BYTES >= 4:
        entries = tl.load(starts + positions, is_column)
    else:
        if T.mask_has_rows and first is not None:
            entries = _run(starts + first, first - origin, columns, positions.shape[1], BYTES)
        else:
            words, skew = _words_at(starts, BYTES)
            offsets = (positions + skew) * BYTES
            entries = tl.load(words + (offsets >> 2), is_column) >> (offsets & 3) * 8
        entries = entries.to(tl.int8 if BYTES == 1 else tl.int16).to(DTYPE, bitcast=True)
    return entries
