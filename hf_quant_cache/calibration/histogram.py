"""A summary of each head's values whose size does not depend on how many it has seen."""

import torch
from torch import Tensor

# A bin is a float32's sign, exponent and top 7 mantissa bits, so bins are equally fine at every magnitude.
_DROPPED_BITS = 16
_BINS_PER_OCTAVE = 128
_LOWEST_OCTAVE, _OCTAVES = -20, 36
_FIRST_BIN = (127 + _LOWEST_OCTAVE) * _BINS_PER_OCTAVE
_BINS_PER_SIGN = _OCTAVES * _BINS_PER_OCTAVE


class Histogram:
    def __init__(self, heads: int, device: torch.device) -> None:
        self.low = torch.zeros(heads, device=device)  # The exact extremes, widened to take in zero.
        self.high = torch.zeros(heads, device=device)
        self.counts = torch.zeros(heads, 2 * _BINS_PER_SIGN, dtype=torch.int64, device=device)

    def add(self, rows: Tensor) -> None:
        """Count float32 `rows` `[heads, values]`."""
        self.low, self.high = torch.minimum(self.low, rows.amin(1)), torch.maximum(self.high, rows.amax(1))
        magnitude = (rows.abs().view(torch.int32) >> _DROPPED_BITS) - _FIRST_BIN
        bins = magnitude.clamp(0, _BINS_PER_SIGN - 1).long() + _BINS_PER_SIGN * (rows < 0)
        self.counts.scatter_add_(1, bins, bins.new_ones(()).expand_as(bins))

    def occupied_bins(self, head: int) -> tuple[Tensor, Tensor]:
        """The centre and the count of each bin that is not empty, on the CPU."""
        counts = self.counts[head].cpu()
        bins = counts.nonzero()[:, 0]
        bits = ((bins % _BINS_PER_SIGN + _FIRST_BIN) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
        magnitudes = bits.int().view(torch.float32)
        centres = magnitudes.where(bins < _BINS_PER_SIGN, -magnitudes)
        return centres.clamp(float(self.low[head]), float(self.high[head])), counts[bins]
