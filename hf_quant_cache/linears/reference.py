"""What an FP8 product is, in plain torch. Every kernel is tested against this.

A weight is e4m3 codes `[channels, width]`, none of them NaN, and float32 scales `[channels, groups]`. A channel has one
scale, or one for each `GROUP_WIDTH` codes.
"""

from collections.abc import Callable
from enum import IntEnum
from itertools import pairwise

import torch
from torch import Tensor

from ..formats import E4M3, E4M3_FNUZ, GROUP_WIDTH, SMALLEST_DYNAMIC_SCALE, CodeType
from ..ops.first_use import is_capturing

BLOCK = 1 << 20  # Weights that are held as floats at once.


class Rounding(IntEnum):
    """What shares a scale when the activations are rounded to e4m3."""

    PER_TOKEN = 0
    PER_TENSOR = 1
    UNROUNDED = 2


def code_type_of(codes: Tensor) -> CodeType:
    return E4M3_FNUZ if codes.dtype == E4M3_FNUZ.dtype else E4M3


def quantize_rows(rows: Tensor, code_type: CodeType, per_tensor: bool = False) -> tuple[Tensor, Tensor]:
    """Activations as float8 codes `[rows, width]`, and float32 scales `[rows, 1]`."""
    largest = rows.abs().amax(1, keepdim=True).float()
    if per_tensor and len(rows):
        largest = largest.amax().expand_as(largest)
    # A GPU divides by a plain number through its reciprocal, which would move the ties.
    scale = (largest / torch.full_like(largest, code_type.highest)).clamp(min=SMALLEST_DYNAMIC_SCALE)
    # No clamp: a quotient is at most a rounding error above the highest code, to which it then rounds.
    return (rows / scale).to(code_type.dtype, memory_format=torch.contiguous_format), scale.contiguous()


def encode(weight: Tensor, scales: Tensor) -> Tensor:
    """`E4M3` codes. A block at a time, since the quotients are float32."""
    codes = torch.empty(weight.shape, dtype=E4M3.dtype, device=weight.device)
    step = max(BLOCK // weight[0].numel(), 1)
    for target, block, scale in zip(codes.split(step), weight.split(step), scales.split(step), strict=True):
        target.copy_((block / for_each_code(scale, block.shape[-1])).nan_to_num_().clamp_(E4M3.lowest, E4M3.highest))
    return codes


def widen(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    # An e4m3 code is the top of a float16, `unit` times too small. On a CPU, torch's own cast takes far longer.
    halves = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(-0x4080).view(torch.float16)
    return (halves * for_each_code(scales * unit_of(codes), codes.shape[-1])).to(dtype)


def for_each_code(scales: Tensor, width: int) -> Tensor:
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(GROUP_WIDTH, -1)[..., :width]


def unit_of(codes: Tensor) -> float:
    return 128.0 if codes.dtype == E4M3_FNUZ.dtype else 256.0


def multiply(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int) -> Tensor:
    """`input` is `[..., width]`, and the result `[..., channels]` in its dtype."""
    rows = input.reshape(-1, input.shape[-1])
    if rounding != Rounding.UNROUNDED:
        row_codes, row_scales = quantize_rows(rows, E4M3, rounding == Rounding.PER_TENSOR)
        rows = row_codes.float() * row_scales
    step = max((BLOCK if input.is_cpu else 16 * BLOCK) // codes.shape[1], 1)
    rows, blocks = rows.float(), zip(codes.split(step), scales.split(step), strict=True)
    output = torch.cat([rows @ widen(*block).T for block in blocks], 1)
    return (output if bias is None else output + bias).to(input.dtype).view(*input.shape[:-1], len(codes))


def multiply_experts(
    rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, rounding: int, multiply: Callable[..., Tensor] = multiply
) -> Tensor:
    """`codes` and `scales` have a first axis of experts, by which `rows` are sorted. `ends` is where each expert's rows
    end. Those after the last end give zeros."""
    output = rows.new_zeros(len(rows), codes.shape[1])
    if is_capturing(rows.device):  # The host cannot read `ends`, so every expert takes every row.
        owners = torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)[:, None]
        for expert, weight in enumerate(zip(codes, scales, strict=True)):
            output = multiply(rows, *weight, None, rounding).where(owners == expert, output)
        return output
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            output[start:end] = multiply(rows[start:end], codes[expert], scales[expert], None, rounding)
    return output
