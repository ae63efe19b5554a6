"""Compares a backend's FP8 product with the reference."""

from types import ModuleType

import torch
from torch import Tensor

from ..formats import E4M3, E4M3_FNUZ, uses_fnuz
from ..ops.first_use import error_of, in_one_line
from . import reference
from .reference import Rounding

_TOLERANCE = 2**-7  # Of the largest output. bfloat16 results may round the other way.


def assert_close(output: Tensor, expected: Tensor) -> None:
    error = (output.float() - expected.to(output.device)).abs().max() / expected.abs().max().clamp(min=1e-4).item()
    if not error <= _TOLERANCE:
        raise AssertionError(f"the product of {len(output)} rows differs from the reference by {error:.2g}")


def find_fault(kernels: ModuleType, device: torch.device) -> str | None:
    def check() -> None:
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(80, 400, generator=generator)
        codes, scales = reference.quantize_rows(weight, E4M3_FNUZ if uses_fnuz(device) else E4M3)
        for count in (1, 70):
            rows = torch.randn(count, 400, generator=generator).bfloat16()
            output = kernels.multiply(rows.to(device), codes.to(device), scales.to(device), None, Rounding.PER_TOKEN)
            assert_close(output, reference.multiply(rows, codes, scales, None, Rounding.PER_TOKEN))

    return None if (error := error_of(check)) is None else in_one_line(error)
