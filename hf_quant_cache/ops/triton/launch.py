"""What the launchers share: facts about the device, and the arguments that describe a store and a span."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...formats import CodeType
from ..store import POSITION_LIMIT, Span, Store, padded_width
from .conversion import PACKED_BITS, PACKED_FP8, PLAIN_BITS

# Arguments on whose value or alignment no kernel may be specialised. See `Call.variant`.
PLACE_UNSPECIALIZED = [
    "end",
    "ends",
    "ends_step",
    "reach",
    "origin",
    "columns",
    "pages",
    "page_tiles",
    "table",
    "table_width",
]

_compiled: dict[Hashable, Any] = {}


class Device(NamedTuple):
    multiprocessors: int
    conversion: int  # One of the methods in `conversion`.
    warp_threads: int = 32


def conversion_for(capability: int | None) -> int:
    """For an NVIDIA compute capability such as 90, or None for any other target."""
    if capability is None or capability < 80:
        return PLAIN_BITS.value
    return PACKED_FP8.value if capability >= 89 else PACKED_BITS.value


@cache
def describe(device: torch.device) -> Device:
    if triton.knobs.runtime.interpret:
        return Device(2, conversion_for(None))
    if device.type != "cuda":
        raise ValueError(f"The Triton kernels need a GPU, or TRITON_INTERPRET=1, but the cache is on {device}.")
    properties = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else 10 * properties.major + properties.minor
    return Device(properties.multi_processor_count, conversion_for(capability), properties.warp_size)


class Call(NamedTuple):
    """A kernel launch that is ready to run, or to be compiled for another target."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    # All that the kernel is specialised on. Triton would work that out at each launch, which takes longer than a
    # short kernel runs. Tensors that are not listed as unspecialised are whole allocations, and so aligned.
    variant: Hashable

    def run(self, device: torch.device) -> None:
        if 0 in self.grid:
            return
        # Triton launches on the current device, which under `device_map` need not be the layer's.
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.run(device)
        key = (device.index, self.variant)
        if (compiled := _compiled.get(key)) is not None:
            compiled[self.grid](*self.arguments)
        else:  # The interpreter returns nothing to keep.
            _compiled[key] = self.kernel[self.grid](*self.arguments, **self.options)


def launch_options(warps: int, fuses_multiply_add: bool) -> dict[str, Any]:
    """A fused multiply-add would change a token's codes."""
    return {"num_warps": warps, "enable_fp_fusion": fuses_multiply_add}


def strides_of(name: str) -> list[str]:
    return [f"{name}_{axis}_stride" for axis in ("batch", "head", "step")]


def place_variant(store: Store, span: Span) -> tuple[Hashable, ...]:
    return store.keys.scales.dtype, store.values.scales.dtype, isinstance(span.end, Tensor), not store.overlay


def place_arguments(store: Store, span: Span) -> tuple[Any, ...]:
    keys, values = store.keys, store.values
    pages, _, page_tiles, _ = keys.codes.shape
    end = span.end
    ends = (0, end, end.ndim) if isinstance(end, Tensor) else (min(max(end, 0), POSITION_LIMIT), None, 0)
    table = (None, 0) if span.table is None else (span.table, span.table.shape[1])
    planes = (keys.codes, keys.scales, values.codes, values.scales, *(store.overlay or (None, None)))
    return (*planes, *ends, *span[1:4], pages, page_tiles, *table)


@dataclass(frozen=True)
class Side:
    """The compile-time facts of a plane."""

    code: int
    width: int
    padded_width: int
    span: int  # The width, rounded up to a power of two.
    row_bytes: int
    byte_span: int
    rotation: int
    conversion: int
    is_value: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """The compile-time facts of a store, as one argument: each costs time at every launch."""

    heads: int
    page_tiles: int  # With a block table; else 0.
    keys: Side
    values: Side


def layout_of(store: Store, span: Span, device: Device) -> Layout:
    _, heads, page_tiles, _ = store.keys.codes.shape
    return _layout(heads, 0 if span.table is None else page_tiles, store.keys[2:], store.values[2:], device)


@cache  # So that there is one of each, which hashes fast.
def _layout(heads: int, page_tiles: int, keys: tuple, values: tuple, device: Device) -> Layout:
    sides = _side(device.conversion, False, *keys), _side(device.conversion, True, *values)
    return Layout(heads, page_tiles, *sides)


def _side(conversion: int, is_value: bool, code_type: CodeType, width: int, rotation: int) -> Side:
    per_byte, span = 8 // code_type.bits, max(power_of_two(width), 32)
    padded = padded_width(code_type, width)
    sizes = width, padded, span, padded // per_byte, span // per_byte
    return Side(code_type.kernel_id, *sizes, rotation, conversion, is_value)


def power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
