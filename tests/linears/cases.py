"""Products for the kernels, and their answers in float64 from torch's own float8 casts."""

from dataclasses import dataclass

import torch

from hf_quant_cache.linears.reference import Rounding

FP8 = torch.float8_e4m3fn


def rounded(rows, rounding=Rounding.PER_TOKEN):
    if rounding == Rounding.UNROUNDED:
        return rows.double()
    largest = rows.float().abs().amax(-1, keepdim=True)
    scale = ((largest.max() if rounding == Rounding.PER_TENSOR else largest) / 448).clamp(min=2**-80)
    return (rows.float() / scale).to(FP8).double() * scale


@dataclass
class Case:
    rows: int
    width: int
    channels: int
    dtype: torch.dtype = torch.float32
    rounding: Rounding = Rounding.PER_TOKEN
    is_grouped: bool = False
    has_bias: bool = False

    def __str__(self):
        return f"{self.rows}x{self.width}x{self.channels}"

    def arguments(self, device="cpu"):
        """The codes are all but NaN, and the tokens and channels of very different sizes."""
        torch.manual_seed(0)
        bits = torch.randint(127, (self.channels, self.width)) + 128 * torch.randint(2, (self.channels, self.width))
        scales = 2 ** (torch.rand(self.channels, -(-self.width // 128) if self.is_grouped else 1) * 6 - 16)
        rows = torch.randn(self.rows, self.width) ** 3 * torch.logspace(-1, 1, self.rows)[:, None]
        bias = torch.randn(self.channels).to(device, self.dtype) if self.has_bias else None
        return rows.to(device, self.dtype), bits.byte().view(FP8).to(device), scales.to(device), bias, self.rounding


def assert_right(output, rows, codes, scales, bias, rounding, precision=1e-6):
    """`precision` is a share of the sum of the products' magnitudes."""
    spread = scales.cpu().repeat_interleave(128, 1)[:, : codes.shape[1]] if scales.shape[1] > 1 else scales.cpu()
    weight, values = codes.cpu().double() * spread, rounded(rows.cpu(), rounding)
    expected = values @ weight.T + (0 if bias is None else bias.cpu())
    allowed = precision * (values.abs() @ weight.abs().T) + torch.finfo(rows.dtype).eps * (expected.abs() / 2 + 1e-4)
    assert (output.dtype, output.shape) == (rows.dtype, expected.shape)
    assert ((output.cpu() - expected).abs() <= allowed).all()


CASES = [
    Case(1, 256, 48, torch.bfloat16),
    Case(1, 1, 1),
    Case(2, 1100, 801, has_bias=True),
    Case(3, 63, 7, torch.float16, Rounding.PER_TENSOR, has_bias=True),
    Case(4, 300, 33, torch.bfloat16, Rounding.UNROUNDED, is_grouped=True),
    Case(11, 129, 20, rounding=Rounding.UNROUNDED),
    Case(70, 272, 150, is_grouped=True, has_bias=True),
    Case(45, 100, 70, torch.float16, Rounding.PER_TENSOR),
]
