"""Choose each head's scale and zero point from its histogram."""

import torch
from torch import Tensor

from ..formats import CodeType, decode, encode
from .histogram import Histogram

# The smallest positive float16, so that a head of zeros still has a scale in every model dtype.
_SMALLEST_SCALE = 2.0**-24
# Ranges to try, as multiples of the min-max range. Wider ones can suit fp8, whose grid is uneven.
_RANGE_FACTORS = 2 ** (torch.arange(-96, 49) / 48)


def min_max(histogram: Histogram, code_type: CodeType, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scales and zero points `[heads]` with which nothing seen is clipped."""
    return _covering(histogram.low.cpu(), histogram.high.cpu(), code_type, symmetric)


def least_error(histogram: Histogram, code_type: CodeType, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scales and zero points `[heads]` with the least squared error, from rounding and clipping together."""
    low, high = (extreme.cpu()[:, None] * _RANGE_FACTORS for extreme in (histogram.low, histogram.high))
    scales, zeros = _covering(low, high, code_type, symmetric)  # [heads, candidates]
    best = []
    for head, (scale, zero) in enumerate(zip(scales[..., None], zeros[..., None], strict=True)):
        values, counts = histogram.occupied_bins(head)
        errors = decode(encode(values, scale, zero, code_type), scale, zero) - values  # [candidates, bins]
        best.append((errors.double().square() @ counts.double()).argmin())
    chosen = torch.stack(best)[:, None]
    return scales.gather(1, chosen)[:, 0], zeros.gather(1, chosen)[:, 0]


def _covering(low: Tensor, high: Tensor, code_type: CodeType, symmetric: bool) -> tuple[Tensor, Tensor]:
    lowest, highest = code_type.lowest, code_type.highest
    zero = torch.zeros_like(low)
    if not symmetric:
        # A checkpoint stores the zero point as a code, so round it to one before fitting the scale to it.
        zero = lowest + (highest - lowest) * (-low / (high - low)).nan_to_num(0.5)
        inner = highest - 1 if code_type.is_integer else highest * 0.75  # Leaves codes on both sides of zero.
        zero = encode(zero.clamp(-inner, inner), torch.ones(()), torch.zeros(()), code_type).float() + 0.0
    scale = torch.maximum(high / (highest - zero), low / (lowest - zero)).clamp(min=_SMALLEST_SCALE)
    # Rounded up to bfloat16, so that loading a checkpoint in that dtype does not change its scales.
    return ((scale.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32), zero
