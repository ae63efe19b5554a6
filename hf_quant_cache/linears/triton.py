"""The FP8 product on a GPU's float16 arithmetic: for GPUs that have none for FP8, and for what that does not take.

Every e4m3 value is a float16, so the products are the same. Weights become float16 in registers, never in memory.
"""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import E4M3, GROUP_WIDTH
from ..ops.first_use import Variant, guarded
from ..ops.triton.device import Device, describe
from ..ops.triton.launch import Facts, Launcher, kernel, specialisation
from ..ops.triton.rounding import SMALLEST_SCALE, round_to
from ..ops.triton.unpacking import fp8_as_half
from . import reference
from .reference import Rounding, unit_of
from .self_check import assert_close

FEW_ROWS = 16
_MOST_PROGRAMS = 65535  # Along a grid's second axis.


@kernel
def round_kernel(tensors: tl.tuple, F: tl.constexpr) -> None:
    """One row becomes float16 values and a scale."""
    rows, largest_of_all, halves, scales = tensors
    start, columns = tl.program_id(0).to(tl.int64) * F.width, tl.arange(0, F.block)
    sizes = tl.zeros((F.block,), tl.float32)
    for at in range(0, F.width, F.block):
        size = tl.abs(tl.load(rows + start + at + columns, at + columns < F.width, 0.0).to(tl.float32))
        sizes = tl.maximum(sizes, tl.where(size < float("inf"), size, float("inf") if F.is_rounded else 0.0))
    largest = tl.max(sizes, 0) if largest_of_all is None else tl.load(largest_of_all).to(tl.float32)
    scale = tl.div_rn(largest, F.highest)
    scale = tl.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)
    if not F.is_rounded:  # A power of two only moves the row into the range of float16.
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(scales + tl.program_id(0), scale)
    for at in range(0, F.width, F.block):
        x = tl.div_rn(tl.load(rows + start + at + columns, at + columns < F.width, 0.0).to(tl.float32), scale)
        if F.is_rounded:  # The sum has no bits below the third after `x`'s first, or below 2^-9.
            power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            rounder = tl.maximum(power, 0.015625) * 1572864.0
            x = (x + rounder) - rounder
        tl.store(halves + start + at + columns, x.to(tl.float16), at + columns < F.width)


@kernel
def product_kernel(tensors: tl.tuple, count: tl.int32, F: tl.constexpr) -> None:
    """The grid is blocks of channels, blocks of rows, and experts. Codes are the left operand, which may be tall."""
    halves, row_scales, codes, scales, bias, ends, output = tensors
    expert, first, end = tl.program_id(2), 0, count
    if ends is not None:
        first, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    channels, columns = tl.program_id(0) * F.block_channels + tl.arange(0, F.block_channels), tl.arange(0, F.block)
    # Channels and rows past the end repeat the last one, so that the loop's loads need no mask.
    lines = expert.to(tl.int64) * F.channels + tl.minimum(channels, F.channels - 1)
    for start in range(first + tl.program_id(1) * F.block_rows, end, tl.num_programs(1) * F.block_rows):
        rows = start + tl.arange(0, F.block_rows)
        sources = tl.minimum(rows, end - 1).to(tl.int64)
        left = codes + lines[:, None] * F.width + columns[None, :]
        right = halves + sources[None, :] * F.width + columns[:, None]
        sums = tl.zeros((F.block_channels, F.block_rows), tl.float32)
        for at in tl.range(0, F.width, F.block, num_stages=F.stages):
            if F.width % F.block:
                is_inside = at + columns < F.width
                bytes_, x = tl.load(left + at, is_inside[None, :], 0), tl.load(right + at, is_inside[:, None], 0.0)
            else:
                bytes_, x = tl.load(left + at), tl.load(right + at)
            weights = fp8_as_half(bytes_, False, F.codes)
            if F.lift != 1:
                weights *= F.lift
            if F.groups > 1:
                sums += tl.dot(weights, x) * tl.load(scales + lines * F.groups + at // F.group_width)[:, None]
            else:
                sums = tl.dot(weights, x, sums)
        if F.groups == 1:
            sums *= tl.load(scales + lines)[:, None]
        sums *= tl.load(row_scales + sources)[None, :] * (F.unit / F.lift)
        if bias is not None:
            sums += tl.load(bias + lines).to(tl.float32)[:, None]
        targets = output + sources[None, :] * F.channels + channels[:, None]
        tl.store(targets, round_to(sums, output.dtype.element_ty), (channels < F.channels)[:, None] & (rows < end))


def multiply(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    return _guarded(rows, codes, scales, bias, None, rounding).view(*input.shape[:-1], len(codes))


def multiply_experts(rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, rounding: int) -> Tensor:
    return _guarded(rows, codes, scales, None, ends, rounding)


def _guarded(rows: Tensor, codes: Tensor, scales: Tensor, bias: Any, ends: Any, rounding: int) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, codes.shape[-2])
    device, rows = describe(rows.device), rows.contiguous()
    if rows.data_ptr() % 16:  # Else it would be another variant.
        rows = rows.clone()
    experts, weight = 1 if ends is None else len(ends), (codes, scales, None if bias is None else bias.contiguous())
    is_few = len(rows) <= FEW_ROWS * experts
    launchers = _launchers(device, *codes.shape[-2:], scales.shape[-1], unit_of(codes), rounding, is_few)
    form = launchers, rounding, specialisation(device, (rows, codes.view(torch.uint8), *weight[1:], ends))

    def check() -> None:
        count = 3 if is_few else FEW_ROWS * experts + 3
        sample = torch.randn(count, rows.shape[1], generator=torch.Generator().manual_seed(0)).to(rows)
        shares = None if ends is None else (torch.arange(1, experts + 1) * count // experts).to(ends)
        assert_close(
            _launch(launchers, sample, *weight, shares, rounding), _in_torch(sample, *weight, shares, rounding)
        )

    run, fallback = partial(_launch, launchers, rows), partial(_in_torch, rows)
    variant = Variant(rows.device, "FP8 linears", "fp8 linears", form)
    return guarded(variant, check, partial(run, *weight, ends, rounding), partial(fallback, *weight, ends, rounding))


def _in_torch(rows: Tensor, codes: Tensor, scales: Tensor, bias: Any, ends: Any, rounding: int) -> Tensor:
    if ends is None:
        return reference.multiply(rows, codes, scales, bias, rounding)
    return reference.multiply_experts(rows, codes, scales, ends, rounding)


def _launch(
    launchers: tuple[Launcher, Launcher],
    rows: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Any,
    ends: Any,
    rounding: int,
) -> Tensor:
    (round_rows, product), count = launchers, len(rows)
    facts, stream, experts = product.facts[0], product.device.current_stream(), 1 if ends is None else len(ends)
    halves, row_scales = torch.empty_like(rows, dtype=torch.float16), rows.new_empty(count, dtype=torch.float32)
    largest = rows.abs().amax() if rounding == Rounding.PER_TENSOR else None
    round_rows((count, 1, 1), stream, ((rows, largest, halves, row_scales),), ())
    output = (rows.new_empty if ends is None else rows.new_zeros)(count, facts.channels)
    row_blocks = min(-(-count // (experts * facts.block_rows)), _MOST_PROGRAMS)
    tensors = halves, row_scales, codes.view(torch.uint8), scales, bias, ends, output
    product((-(-facts.channels // facts.block_channels), row_blocks, experts), stream, (tensors,), (count,))
    return output


@cache
def _launchers(
    device: Device, channels: int, width: int, groups: int, unit: float, rounding: int, is_few: bool
) -> tuple[Launcher, Launcher]:
    """With few rows memory is the limit, so there are many small programs, each with several loads under way."""
    if device.capability >= 80:
        tiles = (2, 32, FEW_ROWS, 128, 5), (8, 128, 128, 64, 3)
    elif device.capability:  # Triton does not use the tensor cores of sm_75, so a tile lies in the registers.
        tiles = (4, 32, FEW_ROWS, 32, 2), (8, 64, 32, 16, 2)
    else:
        tiles = (2, 32, FEW_ROWS, 64, 2), (4, 64, 64, 32, 2)
    warps, block_channels, block_rows, block, stages = tiles[not is_few]
    is_rounded = rounding != Rounding.UNROUNDED
    rounding_facts = Facts(
        width=width, block=min(triton.next_power_of_2(width), 2048), is_rounded=is_rounded, highest=E4M3.highest
    )
    product_facts = Facts(
        channels=channels,
        width=width,
        groups=groups,
        group_width=GROUP_WIDTH,
        block_channels=block_channels,
        block_rows=block_rows,
        block=block,
        stages=stages,
        codes=Facts(is_packed=device.capability > 0, exponent_bits=4, half_unit=unit),
        unit=unit,
        lift=1 if device.capability else 256,  # MI200's matrix cores take subnormal halves for zero.
    )
    return Launcher(round_kernel, device, 4, rounding_facts), Launcher(product_kernel, device, warps, product_facts)
