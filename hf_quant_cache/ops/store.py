"""The memory layout that all backends share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import formats
from ..formats import E4M3, E4M3_FNUZ, CodeType, Scheme

TILE = 16  # Tokens per tile; widths are padded to it too, so that every row is whole 16-byte vectors.
CAPACITY_STEP = 128  # A ring's size is a multiple of this, so that no kernel block straddles its seam.
MAX_WIDTH = 512
MAX_ATTENTION_WIDTH = 256
TICKETS = 2048
POSITION_LIMIT = 2**30  # Triton counts positions in int32.
FIRST_TOKENS, RECENT_TOKENS = 4, 20  # Kept exact. More would pass 0.6 bits per value at 4,096 tokens.
CENTRE_ROW = FIRST_TOKENS + RECENT_TOKENS


class Plane(NamedTuple):
    """The keys, or the values, of one layer.

    A key tile is `[TILE, padded_width]` and a value tile is `[padded_width, TILE]`: in both of attention's
    products, the axis that is summed over is contiguous. A byte of int4 codes holds an even channel in its low bits
    and the next channel in its high ones.
    """

    codes: Tensor  # uint8 [pages, heads, tiles, TILE * row_bytes]
    # Static: float32 [heads, 2], each head's scale and zero point.
    # Dynamic: int32 [pages, heads, tiles, TILE], as `pack_token_scales` makes them.
    scales: Tensor
    code_type: CodeType
    width: int
    rotation: int  # See `formats.rotate`.

    @property
    def is_dynamic(self) -> bool:
        return self.scales.dtype == torch.int32

    @property
    def padded_width(self) -> int:
        return padded_width(self.code_type, self.width)

    @property
    def row_bytes(self) -> int:
        return self.code_type.bytes_for(self.padded_width)

    def map_pages(self, function: Callable[[Tensor], Tensor]) -> "Plane":
        scales = function(self.scales) if self.is_dynamic else self.scales
        return Plane(function(self.codes), scales, self.code_type, self.width, self.rotation)


class Overlay(NamedTuple):
    """What each sequence of dynamic integer codes keeps beside them: its centre, and the tokens that matter most.

    An exact token is its codes before they were rounded, so it shares their scale. It has rounded codes too, which
    take over when it leaves the overlay.
    """

    # float16 [pages, heads, CENTRE_ROW + 1, padded key width + padded value width], always finite. Position `p` has
    # row `p - first` as one of the first tokens, and row `FIRST_TOKENS + p % RECENT_TOKENS` as a recent one.
    rows: Tensor
    # int32 [pages, heads, 2]: `first`, the position after the padding, and the position from which all are recent.
    marks: Tensor


class Store(NamedTuple):
    """One layer's codes. Slots that hold no token may hold any bytes."""

    keys: Plane
    values: Plane
    dtype: torch.dtype  # Of the states that go in and come out.
    tickets: Tensor  # int32, zero between calls: Triton's blocks count themselves here to find the last one.
    backend: str
    overlay: Overlay | None = None  # Never with a block table, whose pages may be shared.

    @property
    def pages(self) -> int:
        return self.keys.codes.shape[0]

    @property
    def heads(self) -> int:
        return self.keys.codes.shape[1]

    @property
    def page_tokens(self) -> int:
        return self.keys.codes.shape[2] * TILE

    @property
    def device(self) -> torch.device:
        return self.keys.codes.device

    def tensors(self) -> list[Tensor]:
        planes = [self.keys.codes, self.keys.scales, self.values.codes, self.values.scales]
        return [*planes, self.tickets, *(self.overlay or ())]

    def paged_tensors(self) -> list[Tensor]:
        """The tensors that are `[pages, heads, tiles, ...]`."""
        return [tensor for tensor in self.tensors()[:4] if tensor.ndim == 4]

    def map_pages(self, function: Callable[[Tensor], Tensor]) -> "Store":
        return self._replace(keys=self.keys.map_pages(function), values=self.values.map_pages(function))

    def select_pages(self, pages: Tensor) -> "Store":
        overlay = self.overlay and Overlay(*(tensor.index_select(0, pages) for tensor in self.overlay))
        return self.map_pages(lambda tensor: tensor.index_select(0, pages))._replace(overlay=overlay)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Store":
        keys, values = (
            plane._replace(codes=function(plane.codes), scales=function(plane.scales))
            for plane in (self.keys, self.values)
        )
        overlay = self.overlay and Overlay(*map(function, self.overlay))
        return self._replace(keys=keys, values=values, tickets=function(self.tickets), overlay=overlay)


class Span(NamedTuple):
    """Which token positions an operation sees, and where they are stored.

    The live positions are `[end - reach, end)`, cut to `[origin, origin + columns)`. Nothing else is read or written.
    Without a table, sequence `b` keeps position `p` in slot `p % page_tokens` of page `b`: a ring, which a
    full-attention layer never wraps. With one, the page is `table[b, p // page_tokens]`, and positions whose
    entry is missing or out of range are not live.
    """

    end: int | Tensor  # One past the newest token. As a tensor: int64 on the device, `[]` or `[batch]`.
    reach: int
    origin: int  # The position of column 0 of a mask, and of the dequantized history.
    columns: int
    table: Tensor | None = None  # int32 [batch, pages_per_sequence], contiguous


NO_SPAN = Span(0, 0, 0, 0)  # For an operation that names its slots itself.


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def padded_width(code_type: CodeType, width: int) -> int:
    return round_up(width, TILE * 8 // code_type.bits)


def batch_size(store: Store, span: Span) -> int:
    return (store.keys.codes if span.table is None else span.table).shape[0]


def empty_history(store: Store, span: Span) -> tuple[Tensor, Tensor]:
    shape = (batch_size(store, span), store.heads, span.columns)
    keys, values = (plane.codes.new_empty((*shape, plane.width), dtype=store.dtype) for plane in store[:2])
    return keys, values


def empty_attention_output(store: Store, query: Tensor) -> Tensor:
    batch, heads, steps, _ = query.shape
    return query.new_empty((batch, steps, heads, store.values.width))


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    """A plain tensor whose last axis has stride 1. Kernels take any strides on the others."""
    if type(tensor) is not Tensor:  # A wrapper, such as another cache's lazy keys, has no memory of its own.
        tensor = tensor.clone()
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def allocate_plane(scheme: Scheme, like: Tensor, pages: int, page_tokens: int) -> Plane:
    """A plane for states like `like` `[batch, heads, tokens, width]`."""
    _, heads, _, width = like.shape
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(f"Heads must be 1 to {MAX_WIDTH} wide, got {width}.")
    tiles = (pages, heads, page_tokens // TILE)
    row_bytes = scheme.code_type.bytes_for(padded_width(scheme.code_type, width))
    codes = like.new_empty((*tiles, TILE * row_bytes), dtype=torch.uint8)
    becomes_fnuz = scheme.code_type == E4M3 and formats.uses_fnuz(like.device)
    code_type = E4M3_FNUZ if becomes_fnuz else scheme.code_type
    if scheme.scales is None:
        return Plane(codes, like.new_empty((*tiles, TILE), dtype=torch.int32), code_type, width, scheme.rotation(width))
    pairs = _head_scales(scheme, heads, like.dtype)
    if becomes_fnuz:
        pairs = pairs * pairs.new_tensor([2.0, 0.5])
    return Plane(codes, pairs.to(like.device), code_type, width, 1)


def _head_scales(scheme: Scheme, heads: int, dtype: torch.dtype) -> Tensor:
    """float32 `[heads, 2]`, rounded to the model's dtype as compressed-tensors holds them."""
    scales = scheme.scales or ()
    if len(scales) not in (1, heads):
        raise ValueError(
            f"The cache config has {len(scales)} scales for a layer with {heads} KV heads: "
            "it was made for another model."
        )
    limits = torch.finfo(dtype)
    if min(scales) < limits.smallest_normal * limits.eps or max(scales) > limits.max:
        raise ValueError(f"The scales {scales} do not fit {dtype}. Load the model in a dtype with a wider range.")
    # Adding -0.0 changes nothing, not even the sign of an fp8 zero.
    zeros = scheme.zero_points or (-0.0,) * len(scales)
    pairs = torch.tensor(list(zip(scales, zeros, strict=True)), dtype=torch.float32, device="cpu")
    return pairs.to(dtype).float().expand(heads, 2).contiguous()


def copy_newest(source: Store, target: Store, end: int | Tensor) -> None:
    """Copy the tiles before position `end` from one ring to another, as many as both hold."""
    source_tiles, target_tiles = source.page_tokens // TILE, target.page_tokens // TILE
    tiles = (end - 1) // TILE - torch.arange(min(source_tiles, target_tiles), device=source.device)
    for old, new in zip(source.paged_tensors(), target.paged_tensors(), strict=True):
        new.index_copy_(2, tiles % target_tiles, old.index_select(2, tiles % source_tiles))


def resized(store: Store, page_tokens: int, end: int | Tensor) -> Store:
    """A ring of another size with the same newest tokens."""
    target = store.map_pages(lambda old: old.new_empty((*old.shape[:2], page_tokens // TILE, old.shape[3])))
    copy_newest(store, target, end)
    return target
