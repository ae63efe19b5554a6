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


class Plane(NamedTuple):
    """The keys, or the values, of one layer.

    A key tile is `[TILE, padded_width]` and a value tile is `[padded_width, TILE]`: in both of attention's
    products, the axis that is summed over is contiguous.
    """

    codes: Tensor  # uint8 [pages, heads, tiles, TILE * padded_width]
    # Static: float32 [heads, 2], each head's scale and zero point.
    # Dynamic: int32 [pages, heads, tiles, TILE], as `pack_token_scales` makes them.
    scales: Tensor
    code_type: CodeType
    width: int

    @property
    def is_dynamic(self) -> bool:
        return self.scales.dtype == torch.int32

    @property
    def padded_width(self) -> int:
        return round_up(self.width, TILE)

    def map_pages(self, function: Callable[[Tensor], Tensor]) -> "Plane":
        scales = function(self.scales) if self.is_dynamic else self.scales
        return Plane(function(self.codes), scales, self.code_type, self.width)


class Store(NamedTuple):
    """One layer's codes. Slots that hold no token may hold any bytes."""

    keys: Plane
    values: Plane
    dtype: torch.dtype  # Of the states that go in and come out.
    tickets: Tensor  # int32, zero between calls: Triton's blocks count themselves here to find the last one.
    backend: str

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
        return [self.keys.codes, self.keys.scales, self.values.codes, self.values.scales, self.tickets]

    def paged_tensors(self) -> list[Tensor]:
        """The tensors that are `[pages, heads, tiles, ...]`."""
        return [tensor for tensor in self.tensors() if tensor.ndim == 4]

    def map_pages(self, function: Callable[[Tensor], Tensor]) -> "Store":
        return self._replace(keys=self.keys.map_pages(function), values=self.values.map_pages(function))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Store":
        keys, values = (
            plane._replace(codes=function(plane.codes), scales=function(plane.scales))
            for plane in (self.keys, self.values)
        )
        return self._replace(keys=keys, values=values, tickets=function(self.tickets))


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


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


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
    codes = like.new_empty((*tiles, TILE * round_up(width, TILE)), dtype=torch.uint8)
    becomes_fnuz = scheme.code_type == E4M3 and formats.uses_fnuz(like.device)
    code_type = E4M3_FNUZ if becomes_fnuz else scheme.code_type
    if scheme.scales is None:
        return Plane(codes, like.new_empty((*tiles, TILE), dtype=torch.int32), code_type, width)
    pairs = _head_scales(scheme, heads, like.dtype)
    if becomes_fnuz:
        pairs = pairs * pairs.new_tensor([2.0, 0.5])
    return Plane(codes, pairs.to(like.device), code_type, width)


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
