"""The FP8 product on the C kernels."""

import importlib

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ...formats import E4M3
from ...ops.huge_pages import with_huge_pages
from .. import reference
from ..reference import BLOCK, Rounding

# After torch, so that both share one OpenMP runtime and its threads.
_kernels = importlib.import_module(f"{__name__}._kernels")

FEW_ROWS = 32  # With more, torch's matmul repays widening the weight for it.
MOST_PLAIN_ROWS = 4
_HAS_AMX = _kernels.has_amx()


def instruction_set() -> str:
    """The build that this processor runs: "avx512_bf16", "avx512", "avx2", "neon" or "portable"."""
    return _kernels.build_name()


def multiply(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int) -> Tensor:
    input = input.contiguous()
    output = input.new_empty((*input.shape[:-1], codes.shape[0]))
    if input.numel() > FEW_ROWS * codes.shape[1] and not _beats_torch(input, rounding):
        _multiply_widened(input, codes, scales, bias, rounding, output.view(-1, len(codes)))
        return output
    added = None if bias is None else to_dlpack(bias.contiguous())
    weight = to_dlpack(codes), to_dlpack(scales)
    _kernels.multiply(to_dlpack(input), rounding, *weight, added, to_dlpack(output), torch.get_num_threads())
    return output


def multiply_experts(rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, rounding: int) -> Tensor:
    return reference.multiply_experts(rows, codes, scales, ends, rounding, multiply)


def multiply_plain(input: Tensor, weight: Tensor) -> Tensor:
    """At most `MOST_PLAIN_ROWS` times a contiguous weight of floats."""
    output = input.new_empty((*input.shape[:-1], len(weight)))
    _kernels.multiply_plain(*map(to_dlpack, (input.contiguous(), weight, output)), torch.get_num_threads())
    return output


def encode(weight: Tensor, scales: Tensor) -> Tensor:
    codes = with_huge_pages(torch.empty(weight.shape, dtype=E4M3.dtype, device=weight.device))
    tensors = (to_dlpack(tensor.contiguous().flatten(0, -2)) for tensor in (weight, codes, scales))
    _kernels.encode(*tensors, torch.get_num_threads())
    return codes


def widen(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    output = torch.empty_like(codes, dtype=dtype)
    weight = (to_dlpack(tensor.flatten(0, -2)) for tensor in (codes, scales))
    _kernels.widen(*weight, to_dlpack(output), torch.get_num_threads())
    return output


def _beats_torch(input: Tensor, rounding: int) -> bool:
    """With any number of rows."""
    is_bfloat16 = rounding != Rounding.UNROUNDED or input.dtype == torch.bfloat16
    return is_bfloat16 and instruction_set() == "avx512_bf16" and not _HAS_AMX


@torch.no_grad()
def _multiply_widened(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int, output: Tensor
) -> None:
    dtype = torch.bfloat16 if _HAS_AMX and input.dtype == torch.bfloat16 else torch.float32
    (count, _), width, threads = output.shape, codes.shape[1], torch.get_num_threads()
    rows = input.new_empty((count, width), dtype=dtype)
    _kernels.round_rows(to_dlpack(input), rounding, to_dlpack(rows), threads)
    step = min(max(BLOCK // width, 64 * threads), len(codes))  # A narrower block would idle some threads.
    floats, products = rows.new_empty((step, width)), rows.new_empty(count * step)
    for start in range(0, len(codes), step):
        block, size = slice(start, start + step), min(step, len(codes) - start)
        _kernels.widen(to_dlpack(codes[block]), to_dlpack(scales[block]), to_dlpack(floats[:size]), threads)
        product = torch.mm(rows, floats[:size].T, out=products[: count * size].view(count, size))
        output[:, block] = product if bias is None else product.add_(bias[block])
