"""One attention layer as the tensors of a saved cache, in the layout that `docs/internals/files.md` lists.

Every claim of a description is checked against the tensors, which bound what is allocated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import formats
from ..formats import MODEL_DTYPES, CodeType
from ..ops.allocation import empty_pages
from ..ops.arguments import NO_WINDOW
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS, Layout, Side, layout_of, round_up
from ..ops.tokens import Tokens
from ..storage import CROP_ROOM, PAGE_TOKENS, Sequences
from ..storage.budget import RUNGS
from ..storage.lowering import empty_lowered
from ..storage.records import Record, Scaled, exact_slots, page_counts, read_record, with_room, write_record
from .layer import QuantizedLayer

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in MODEL_DTYPES}
_SIDES = ("keys", "values")
_EXACT_ROWS = FIRST_TOKENS + RECENT_TOKENS

Reader = Callable[[str], Tensor]


def describe(layer: QuantizedLayer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Plain data about a filled layer, and its tensors."""
    sequences = layer.owners.of[layer.index]
    layout, origin = sequences.pool.stores[layer.index].layout, max(layer.first_held() - CROP_ROOM, sequences.oldest)
    records = [read_record(sequences, layer.index, side, origin) for side in (0, 1)]
    tensors = {}
    for name, side, (tokens, centres, exact) in zip(_SIDES, layout.sides, records, strict=True):
        (codes, words), code_type = tokens.portable(), side.code_type
        if code_type.bits < 8:
            codes = torch.cat(formats.pack_codes(pad(codes, (0, -side.width % 8)), code_type), -1)
        tensors[f"{name}.codes"] = codes
        if words is not None:
            tensors[f"{name}.scales"], zero_points = formats.unpack_token_scales(words, code_type)
            tensors[f"{name}.zero_points"] = zero_points.to(_zero_point_dtype(code_type))
        if words is not None and centres is not None and exact is not None:
            tensors[f"{name}.is_centred"] = words < 0
            tensors[f"{name}.centres"], tensors[f"{name}.centre_scales"] = centres
            tensors[f"{name}.exact"], tensors[f"{name}.exact_scales"] = exact
    description = {
        "length": sequences.length,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "widths": [side.width for side in layout.sides],
        "rotations": [side.rotation for side in layout.sides],
        "shifts": sequences.shifts,
        "evicted": sequences.evicted,
        "stepped_down_to": layer.owners.budget
        and layer.owners.budget.bits.get((layer.index, layer.policy.is_cross_attention)),
        "first": sequences.exact.firsts,
        "recent_from": sequences.exact.oldest_recent(sequences.slots(sequences.length)),
    }
    return description, tensors


def restore(layer: QuantizedLayer, description: dict[str, Any], read: Reader, version: int) -> None:
    codes = [read(f"{name}.codes") for name in _SIDES]
    if any(side.ndim != 4 for side in codes) or codes[0].shape[:3] != codes[1].shape[:3] or 0 in codes[0].shape[:2]:
        raise ValueError("a layer's codes are not 4-D tensors that differ only in width")
    batch, heads, count, _ = codes[0].shape
    length, evicted, bits = description["length"], description.get("evicted", 0), description.get("stepped_down_to")
    if type(evicted) is not int or evicted % PAGE_TOKENS or bits not in (None, *RUNGS):
        raise ValueError("a layer's evicted tokens or its format are described wrongly")
    if (
        type(length) is not int
        or not 0 <= length - count <= max(layer.policy.first_seen(length), evicted)
        or length >= NO_WINDOW
    ):
        raise ValueError(f"{count} tokens do not fit a layer of length {length!r}")
    if not count:  # Older releases saved layers that had been emptied.
        return
    if version == 1:  # It had no rotation, and its layers go on without one.
        description = description | {"widths": [side.shape[3] for side in codes], "rotations": [1, 1]}
    code_types = [scheme.code_type for scheme in layer.schemes()]
    code_types = (
        code_types if bits is None else [formats.LAYER_TYPES[f"int{min(bits, each.bits)}"] for each in code_types]
    )
    codes = [_unpacked(*side, version) for side in zip(_SIDES, codes, code_types, description["widths"], strict=True)]
    store = layer.new_store(*(side[:, :, :0].to(_DTYPES[description["dtype"]]) for side in codes))
    store = empty_lowered(store, bits)
    if bits is not None and layer.owners.budget is not None:
        layer.owners.budget.bits[layer.index, layer.policy.is_cross_attention] = bits

    sides, origin, centre_dtype = [], length - count, store.layout.centre_dtype
    for side, rotation in zip(store.layout.arguments[:2], description["rotations"], strict=True):
        if rotation not in (1, side.rotation):
            raise ValueError(f"a rotation of {rotation!r} does not fit heads of width {side.width}")
        sides.append(side._replace(rotation=int(rotation)))
    shifts = description.get("shifts", [0] * batch)
    if len(shifts) != batch or not all(type(shift) is int and 0 <= shift <= length for shift in shifts):
        raise ValueError("its sequences have no valid shifts")
    if evicted and {evicted, origin} != set(shifts):
        raise ValueError("its evicted tokens do not fit its sequences")
    firsts, recent_from = [-FIRST_TOKENS] * batch, [length] * batch  # No token is exact.
    if version >= 4 or (centre_dtype is not None and version > 1):
        firsts, recent_from = _marks(description, read, version, shifts, heads)
        if centre_dtype is not None and (version == 2 or read("keys.centres").dtype == torch.float16):
            centre_dtype = torch.float16

    layout = layout_of(sides[0], sides[1], *store.layout.arguments[2:-1], centre_dtype)
    store, owners = store._replace(layout=layout, pages=empty_pages(layout, 0, codes[0].device)), layer.owners
    # Version 2 kept no exact tokens from before its window.
    marks = firsts, [max(start, origin) for start in recent_from] if version == 2 else recent_from
    state = layer.policy, shifts, origin, length, marks
    alike = (each for each in owners.all() if version != 2 and state == _state_of(each))
    if (sequences := next(alike, None)) is None:
        sequences = with_room(layer.policy, shifts, codes[0].device, origin, length)
    sequences.add_layer(layer.index, store)
    sequences.evicted = evicted
    sequences.join(owners.budget)
    sequences.exact.mark(firsts, recent_from)
    for index, (name, side_codes) in enumerate(zip(_SIDES, codes, strict=True)):
        write_record(sequences, layer.index, index, _record(read, name, layout, side_codes, sequences, version))
    sequences.exact.mark(*marks)
    owners.of[layer.index] = sequences
    if owners.offloads:
        layer.offload()


def _state_of(sequences: Sequences) -> tuple[Any, ...]:
    marks = sequences.exact.firsts, sequences.exact.recent_from
    return sequences.policy, sequences.shifts, sequences.oldest, sequences.length, marks


def _marks(
    description: dict[str, Any], read: Reader, version: int, shifts: list[int], heads: int
) -> tuple[list[int], list[int]]:
    batch = len(shifts)
    if version == 2:  # It repeated them for every head.
        first, recent = (_tensor(read, name, (batch, heads), torch.int32) for name in ("first", "recent_from"))
        if (first != first[:, :1]).any() or (recent != recent[0, 0]).any():
            raise ValueError("its heads disagree on which tokens are exact")
        description = description | {"first": first[:, 0].tolist(), "recent_from": int(recent[0, 0])}
    firsts, recent_from = description["first"], description["recent_from"]
    recent_from = recent_from if version >= 4 else [recent_from] * batch
    are_slots = all(type(mark) is int and -FIRST_TOKENS <= mark < NO_WINDOW for mark in (*firsts, *recent_from))
    if len(firsts) != batch or len(recent_from) != batch or not are_slots:
        raise ValueError("its exact tokens have no valid positions")
    ends = [description["length"] - shift for shift in shifts]
    if any(start < max(end - RECENT_TOKENS, 0) for start, end in zip(recent_from, ends, strict=True)):
        raise ValueError(f"it claims more than {RECENT_TOKENS} recent tokens")
    return firsts, recent_from


def _zero_point_dtype(code_type: CodeType) -> torch.dtype:
    return torch.int8 if code_type.bits == 8 else torch.float16


def _unpacked(name: str, codes: Tensor, code_type: CodeType, width: int, version: int) -> Tensor:
    is_packed = code_type.bits < 8
    padded = round_up(width, 1 if not is_packed else 8 if version > 2 else 2)
    if codes.dtype != (torch.uint8 if is_packed else code_type.dtype) or codes.shape[3] != code_type.bytes_for(padded):
        raise ValueError(f"{name}.codes is not a 4-D {code_type.name} tensor for heads of width {width}")
    if not is_packed:
        return codes
    planes = (codes if version > 2 else codes ^ 0x88).split([padded * bits // 8 for bits in code_type.planes], 3)
    return formats.unpack_codes(list(planes), code_type)[..., :width]  # Version 2 had int4 in two's complement.


def _record(read: Reader, name: str, layout: Layout, codes: Tensor, sequences: Sequences, version: int) -> Record:
    side, centre_dtype = layout.sides[_SIDES.index(name)], layout.centre_dtype
    if not side.is_dynamic:
        return Record(Tokens(codes, None))
    batch, heads, count, width = codes.shape
    scales = _tensor(read, f"{name}.scales", codes.shape[:3], torch.float32)
    zero_points = _tensor(read, f"{name}.zero_points", codes.shape[:3], _zero_point_dtype(side.code_type))
    pages = max(page_counts(sequences, sequences.length - count, sequences.length))
    has_centres = centre_dtype is not None and version > 1
    is_centred = _tensor(read, f"{name}.is_centred", codes.shape[:3], torch.bool) if has_centres else None
    tokens = Tokens(codes, formats.pack_token_scales(scales, zero_points, side.code_type, is_centred))
    if centre_dtype is None:
        return Record(tokens)
    ones = scales.new_ones((batch, heads, pages))
    if version == 1:
        none = Scaled(codes.new_zeros((batch, heads, _EXACT_ROWS, width)), scales.new_ones((batch, heads, _EXACT_ROWS)))
        return Record(tokens, Scaled(codes.new_zeros((*ones.shape, width)), ones), none)
    if version == 2:
        return _from_version_2(read, name, side, tokens, sequences, ones)
    centres, exact = (
        Scaled(
            _tensor(read, f"{name}.{part}", (batch, heads, rows, width), dtype),
            _tensor(read, f"{name}.{part.removesuffix('s')}_scales", (batch, heads, rows), torch.float32),
        )
        for part, rows, dtype in (("centres", pages, centre_dtype), ("exact", _EXACT_ROWS, torch.int16))
    )
    return Record(tokens, centres, exact)


def _from_version_2(read: Reader, name: str, side: Side, tokens: Tokens, sequences: Sequences, ones: Tensor) -> Record:
    """It had one float16 centre for each sequence, and exact tokens were unrounded codes under their own scales."""
    batch, heads, count, width = tokens.codes.shape
    assert tokens.words is not None
    centre = _tensor(read, f"{name}.centre", (batch, heads, width), torch.float16)[:, :, None]
    unrounded = _tensor(read, f"{name}.exact", (batch, heads, _EXACT_ROWS, width), torch.float16)
    columns = exact_slots(sequences.exact.firsts, sequences.exact.recent_from, ones.device) - (sequences.length - count)
    words = tokens.words.take_along_dim(columns.clamp(0, count - 1)[:, None], 2)[..., None]
    states = formats.decode(unrounded, *formats.unpack_token_scales(words, side.code_type))
    exact, scales = formats.quantize_symmetric((states + centre).where(words < 0, states), torch.int16)
    return Record(tokens, Scaled(centre.expand(*ones.shape, width), ones), Scaled(exact, scales[..., 0]))


def _tensor(read: Reader, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = read(name)
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is not a {str(dtype).removeprefix('torch.')} tensor of shape {list(shape)}")
    return tensor
