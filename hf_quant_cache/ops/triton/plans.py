"""Tile sizes, and the facts that a kernel is compiled for. Nothing here depends on a length."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from ...formats import E4M3, E4M3_FNUZ
from ..layout import TILE, Layout, Side
from .attention import attention_kernel
from .device import Device
from .launch import Facts, Launcher
from .reading import read_kernel
from .writing import scatter_kernel, write_kernel

DECODE_ROWS = 16  # Up to this many query rows for each KV head are a short step.
_FAN_IN = 8  # How many splits one program merges, at each of two levels.
_REGISTERS = 1 << 16  # Of a multiprocessor on NVIDIA.


class Tiling(NamedTuple):
    """Of attention."""

    rows: int  # Query rows per program.
    block: int  # Tokens per iteration.
    warps: int
    stages: int  # Blocks that are on their way from memory at once, plus one.
    min_blocks: int = 2  # Per split: a shorter one costs more to merge than it saves.
    waves: int = 1  # How many times the programs fill the device.


# Measured best tilings, by NVIDIA's capability, the keys' format, span and whether the step is long. Paste entries from
# `scripts/gpu_suite.py` here. Everything else is chosen from its compiled code, in `_untuned`.
TUNED: dict[tuple[int, str, int, bool], Tiling] = {}


class Step(NamedTuple):
    """What an attention kernel is compiled for, beside its layout."""

    rows: int  # Query rows per KV head, as a power of two from the least to the most that a program takes.
    is_long: bool  # Whether each block is dequantized once for all the rows.
    writes: bool
    has_own: bool
    is_causal: bool
    is_history_causal: bool  # Whether rows differ in which of the stored tokens they see.
    has_mask: bool
    mask_has_rows: bool
    has_softcap: bool
    is_latent: bool
    has_chosen: bool


class AttentionPlan(NamedTuple):
    launch: Launcher
    tiling: Facts
    programs: int  # How many the device should get in all.


def power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def span_of(side: Side) -> int:
    return max(power_of_two(side.width), 32)


@cache
def layout_facts(layout: Layout, device: Device) -> Facts:
    is_centred = layout.centre_dtype is not None
    values = layout.values
    return Facts(
        keys=_side_facts(layout.keys, device),
        values=_side_facts(values, device),
        heads=layout.heads,
        page_tokens=layout.page_tokens,
        page_bytes=layout.page_bytes,
        part_tokens=layout.page_tokens if is_centred else gcd(layout.page_tokens, 64),
        is_centred=is_centred,
        has_half_centres=layout.centre_dtype == torch.float16,
        exact_width=layout.exact_width,
        constants_width=values.constants_at + (values.width if values.is_balanced else 0 if values.is_dynamic else 2),
    )


def _side_facts(side: Side, device: Device) -> Facts:
    code = side.code_type
    places = {name: value for name, value in asdict(side).items() if name != "code_type"}
    # Shifted into a float16, which has one more exponent bit, an e4m3 code is too small. sm_89 converts it itself.
    is_converted = code.exponent_bits != 4 or (code == E4M3 and device.capability >= 89)
    return Facts(
        **places,
        **{name: getattr(code, name) for name in ("bits", "lowest", "highest", "exponent_bits", "exponent_bias")},
        span=span_of(side),
        share=code.span,
        is_integer=code.is_integer,
        zero_steps=code.zero_steps,
        high_bits=code.planes[0],
        low_bits=code.bits - code.planes[0],
        # A product needs 16 channels.
        strands=8 // code.bits if code.bits in (2, 4) and span_of(side) * code.bits >= 128 else 1,
        has_negative_zero=code != E4M3_FNUZ,
        half_unit=1.0 if is_converted else 2.0 ** (15 - code.exponent_bias),
        is_packed=device.capability >= 80,
    )


def _widest(layout: Layout) -> int:
    return max(map(span_of, layout.sides))


def _chunk(layout: Layout, device: Device, warps: int, per_thread: int) -> int:
    """How many tokens to quantize at a time. The interpreter's time goes by operations, whatever their size."""
    return 64 if device.is_interpreted else min(max(warps * device.warp_threads * per_thread // _widest(layout), 1), 32)


@cache
def write_launcher(layout: Layout, device: Device) -> Launcher:
    return Launcher(write_kernel, device, 4, layout_facts(layout, device), Facts(chunk=_chunk(layout, device, 4, 16)))


@cache
def scatter_launcher(layout: Layout, device: Device) -> Launcher:
    return Launcher(scatter_kernel, device, 4, layout_facts(layout, device), Facts(chunk=_chunk(layout, device, 4, 8)))


@cache
def read_launcher(layout: Layout, device: Device) -> Launcher:
    facts = layout_facts(layout, device)
    warps = (256 if _widest(layout) > 256 else 128) // device.warp_threads
    return Launcher(
        read_kernel, device, warps, facts, Facts(block=facts.part_tokens if device.is_interpreted else TILE)
    )


def tuning_key(layout: Layout, device: Device, is_long: bool) -> tuple[int, str, int, bool]:
    return device.capability, layout.keys.code_type.name, _widest(layout), is_long


def _untuned(layout: Layout, device: Device, step: Step) -> Tiling:
    """Chosen by the compiled code: large tiles that spill few registers or none."""
    widest, is_nvidia = _widest(layout), device.capability > 0
    if 0 < device.capability < 80:  # Without tensor cores, a thread holds whole lines of both operands.
        rows = 8 if widest > 256 else 16 if step.is_long else min(step.rows, DECODE_ROWS)
        return Tiling(rows, 16, 8 if rows * widest > 1024 else 4, 1, min_blocks=8)
    if not (is_nvidia or device.is_interpreted) and device.warp_threads == 32:  # RDNA holds each operand twice.
        return Tiling(16, 16, 8, 1, min_blocks=8)
    if step.is_long and not (is_nvidia or device.is_interpreted):
        return Tiling(min(max(step.rows, 16), max(8192 // widest, 16)), 32, 4, 2, min_blocks=8)
    if step.is_latent and widest > 128:  # The warps share out the tokens and then the channels, never the rows.
        return Tiling(16, 32, 8, 3, min_blocks=4)
    if step.is_long:
        rows = min(max(step.rows, 16), max(16384 // widest, 32))
        is_plain = widest <= 128 and not (step.mask_has_rows or step.has_softcap)
        return Tiling(rows, 64 if is_plain else 32, 8 if rows * widest > 8192 else 4, 3, min_blocks=4)
    # A matrix instruction has 8 rows on NVIDIA, and 16 on AMD.
    rows = min(max(step.rows, 8 if is_nvidia else 16), DECODE_ROWS)
    planes = max(len(side.code_type.planes) for side in layout.sides)
    if is_nvidia and rows * widest <= 2048 and planes * widest <= 128 * (2 if planes == 1 else 1):
        return Tiling(rows, 64 if rows * widest <= 1024 else 32, 2, 3)
    return Tiling(rows, 64 if widest <= 128 else 32, 4, 3)


def _tilings(layout: Layout, device: Device, step: Step) -> Iterator[Tiling]:
    """The best first, then ones that need less and less shared memory."""
    tiling = _untuned(layout, device, step)
    if tuned := TUNED.get(tuning_key(layout, device, step.is_long)):
        tiling = tuned._replace(rows=min(tuned.rows, tiling.rows) if step.is_long else tiling.rows)
    if layout.centre_dtype is not None:  # A block has one centre.
        tiling = tiling._replace(block=min(tiling.block, layout.page_tokens))
    while True:
        yield tiling
        if tiling.stages > 2:
            tiling = tiling._replace(stages=2)
        elif tiling.block > TILE:
            tiling = tiling._replace(block=tiling.block // 2)
        elif tiling.rows > 16:
            tiling = tiling._replace(rows=tiling.rows // 2)
        elif tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        else:
            return


def plan_attention(
    layout: Layout, device: Device, step: Step, tuples: tuple[Any, ...], numbers: tuple[Any, ...]
) -> AttentionPlan:
    """The first tiling whose compiled kernel fits the device, for arguments like these."""
    facts = layout_facts(layout, device)
    output = facts.keys if step.is_latent else facts.values
    for tiling in _tilings(layout, device, step):
        tiling_facts = Facts(
            **(step._asdict() | tiling._replace(waves=1)._asdict()),  # Waves only size the grid.
            output=output,
            writers=2 * (step.writes and facts.is_centred),
            chunk=_chunk(layout, device, tiling.warps, 8),
            float_block=32 if step.is_long and tiling.block > 32 else 16,  # Of exact tokens, and of the step's own.
            last_split_blocks=tiling.min_blocks * facts.is_centred,  # What the exact tokens cost.
            fan_in=_FAN_IN,
            most_splits=_FAN_IN**2,
            tickets=_FAN_IN + 1,
            state_floats=tiling.rows * (output.span + 2),
            merge_unroll=1 if step.is_long else 4,
        )
        launcher = Launcher(attention_kernel, device, tiling.warps, facts, tiling_facts)
        try:
            compiled = None if device.is_interpreted else launcher.compiled_for(tuples, numbers)
            resident = 4 if compiled is None else _resident_programs(compiled, device)
            return AttentionPlan(launcher, tiling_facts, tiling.waves * resident * device.multiprocessors)
        except OutOfResources as error:
            refusal = error
    raise refusal


def _resident_programs(compiled: Any, device: Device) -> int:
    """How many fit a multiprocessor at once. Each takes 1 KiB of shared memory more than it asks for."""
    threads = compiled.metadata.num_warps * device.warp_threads
    registers = _REGISTERS * device.warp_threads // 32 // (threads * max(-(-compiled.n_regs // 8) * 8, 64))
    return max(min(registers, (device.shared_bytes + 1024) // (compiled.metadata.shared + 1024), 8), 1)
