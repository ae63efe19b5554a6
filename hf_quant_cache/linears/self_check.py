"""Compares a backend's FP8 product with the reference."""

from types import ModuleType

import torch

from ..formats import E4M3, E4M3_FNUZ, uses_fnuz
from . import reference
from .reference import Rounding

_TOLERANCE = 2**-7  # Of the largest output. bfloat16 results may round the other way.


def find_fault(kernels: ModuleType, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(80, 400, generator=generator, device="cpu")
    codes, scales = reference.quantize_rows(weight, E4M3_FNUZ if uses_fnuz(device) else E4M3)
    for count in (1, 70):
        rows = torch.randn(count, 400, generator=generator, device="cpu").bfloat16()
        expected = reference.multiply(rows, codes, scales, None, Rounding.PER_TOKEN).float()
        output = kernels.multiply(rows.to(device), codes.to(device), scales.to(device), None, Rounding.PER_TOKEN)
        if not (output.cpu() - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return f"the product of {count} rows differs from the reference"
    return None
