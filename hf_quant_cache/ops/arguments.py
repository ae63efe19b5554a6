"""What the operations take: a layer's pages, the sequences in them, and how attention scores their tokens."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .huge_pages import with_huge_pages
from .layout import FIRST_TOKENS, RECENT_TOKENS, Layout, Side

POSITION_LIMIT = 2**30  # Triton counts positions in int32.
NO_WINDOW = POSITION_LIMIT // 2

Pair = tuple[Tensor, Tensor]  # Keys and values, each [batch, heads, tokens, width].


class Store(NamedTuple):
    """One layer's pages. Slots that hold no token may hold any bytes.

    Its tensors, like those of `Exact`, start at a multiple of 16 bytes.
    """

    layout: Layout
    # uint8 [pages, heads, page_bytes]. The first axis may have any stride that is a multiple of `ALIGNMENT`.
    pages: Tensor
    constants: Tensor | None  # Contiguous float32 [heads, count]; see `Side.constants_at`.
    backend: str


class Exact(NamedTuple):
    """The tokens that matter most, kept in 16 bits beside their codes. Centred layouts have them, and no others.

    A row holds a balanced and rotated token from `formats.quantize_symmetric`, without a centre. Slot `s` is exact, in
    row `s - first` of its firsts, if it is one of the `FIRST_TOKENS` from `first`. It is exact in row
    `s % RECENT_TOKENS` of its recents if it is one of the last `RECENT_TOKENS` and `s >= recent_from`. Other rows hold
    any bytes.
    """

    # int16 [any, heads, FIRST_TOKENS, exact_width]. The first axis may have any stride that is a multiple of 8.
    firsts: Tensor
    recents: Tensor  # Contiguous int16 [any, heads, RECENT_TOKENS, exact_width]
    # Contiguous int32 [batch, 4], which no kernel changes: `first` (where the padding ends), `recent_from`, and the
    # sequence's index in `firsts` and in `recents`. An index out of range is clamped.
    marks: Tensor


class Context(NamedTuple):
    """Which tokens of which sequences an operation sees.

    Sequence `b` keeps position `p` in slot `s = p - shifts[b]`, which is token `s % page_tokens` of page
    `block_table[b, s // page_tokens % entries]`: the table is a ring, which only a sliding layer wraps. The live
    positions are `[length - window, length)`, cut to `[origin, origin + columns)`, whose slot and page exist. Nothing
    else is read.
    """

    block_table: Tensor  # Contiguous int32 [batch, entries]. An entry outside the store, such as -1, has no page.
    length: int | Tensor  # One past the newest stored token. As a tensor: int64 on the device, `[]` or `[batch]`.
    window: int
    origin: int  # The position of column 0 of a mask, and of what `read` returns.
    columns: int
    exact: Exact | None = None
    # Contiguous int32 [batch], not negative: histories of different lengths as one batch, padded on the left.
    shifts: Tensor | None = None


class Scoring(NamedTuple):
    """How a query weighs the live tokens. The last of its rows is at the position of the newest token."""

    scale: float  # Multiplies the scores.
    softcap: float = 0.0  # If not 0, the scores become `softcap * tanh(scores / softcap)` before the mask.
    sinks: Tensor | None = None  # [query heads], one more logit in each softmax, which has no value.
    # [batch | 1, query heads | 1, query length | 1, columns], bool (True attends) or added to the scores.
    mask: Tensor | None = None
    causal_window: int = 0  # If not 0, the row at position `p` sees only `(p - causal_window, p]`.
    # The keys are a latent, which is also the value, and the values are its rotary part. A query has the widths of
    # both, and the output has the latent's.
    is_latent: bool = False
    # Contiguous int32 [batch, 1 | stored heads, query length, count]: the only columns that a row may see, distinct and
    # in any order. No others are read. An entry that is no column, such as -1, is skipped.
    chosen: Tensor | None = None
    # Contiguous float32 [query heads], in place of the static scales of the keys and of the values.
    qk_scale: Tensor | None = None
    v_scale: Tensor | None = None


def output_width(layout: Layout, is_latent: bool) -> int:
    return layout.keys.width if is_latent else layout.values.width


class Memo:
    """What a backend has worked out for calls of `attend` that differ only in their tensors' addresses."""

    __slots__ = ("kernels", "of_signature", "of_step")

    def __init__(self, kernels: ModuleType, of_signature: dict[Any, Any]) -> None:
        self.kernels = kernels
        self.of_signature = of_signature  # Later steps find it too, so it holds no tensors.
        self.of_step: Any = None


def empty_pages(layout: Layout, count: int, device: torch.device) -> Tensor:
    return with_huge_pages(torch.empty((count, layout.heads, layout.page_bytes), dtype=torch.uint8, device=device))


def empty_exact(layout: Layout, marks: Tensor) -> Exact | None:
    """Rows for as many sequences as have `marks`, if the layout has exact tokens."""
    if layout.centre_dtype is None:
        return None
    firsts, recents = (
        marks.new_zeros((marks.shape[0], layout.heads, rows, layout.exact_width), dtype=torch.int16)
        for rows in (FIRST_TOKENS, RECENT_TOKENS)
    )
    return Exact(firsts, recents, marks)


def empty_states(store: Store, context: Context, side: Side) -> Tensor:
    shape = (context.block_table.shape[0], store.layout.heads, context.columns, side.width)
    return torch.empty(shape, dtype=store.layout.dtype, device=store.pages.device)


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    """A plain tensor whose last axis has stride 1. Kernels take any strides on the others."""
    if type(tensor) not in (Tensor, Parameter):  # A wrapper, such as lazy keys, has no memory of its own.
        tensor = tensor.clone()
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
