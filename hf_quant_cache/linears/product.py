"""The FP8 product, by the fastest route that a device has."""

import importlib
import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ..formats import E4M3, E4M3_FNUZ, MODEL_DTYPES, uses_fnuz
from ..ops.backends import choose_backend
from . import reference
from .reference import Rounding, code_type_of, quantize_rows


def multiply(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int) -> Tensor:
    """As `reference.multiply`. No gradient passes."""
    if not input.is_cpu and (dtype := _scaled_mm_dtype(input, codes, scales, rounding)):
        return _scaled_mm(input.detach(), codes, scales, bias, rounding, dtype)
    if torch.compiler.is_compiling():
        return _traced(input.detach(), codes, scales, None if bias is None else bias.detach(), rounding)
    return _run(input.detach() if input.requires_grad else input, codes, scales, bias, rounding)


def multiply_experts(rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, rounding: int) -> Tensor:
    """As `reference.multiply_experts`."""
    run = _traced_experts if torch.compiler.is_compiling() else _run_experts
    return run(rows.detach(), codes, scales, ends, rounding)


def encode(weight: Tensor, scales: Tensor) -> Tensor:
    return _converter(weight, weight.dtype).encode(weight, scales)


def widen(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return _converter(codes, dtype).widen(codes, scales, dtype)


def _converter(tensor: Tensor, dtype: torch.dtype) -> ModuleType:
    """Only on a CPU is torch slow at it."""
    if torch.compiler.is_compiling() or not tensor.is_cpu or dtype not in MODEL_DTYPES:
        return reference
    return kernels if hasattr(kernels := kernels_for(tensor.device), "widen") else reference


def kernels_for(device: torch.device) -> ModuleType:
    """A module with `multiply` and `multiply_experts`."""
    return _load(choose_backend(device))


def route_on(device: torch.device) -> str:
    """What runs an ordinary layer there: the C kernels' instruction set, "triton", "_scaled_mm" or "reference"."""
    codes = E4M3_FNUZ if uses_fnuz(device) else E4M3
    if device.type != "cpu" and _nearest_dtype(device, codes.dtype, torch.bfloat16):
        return "_scaled_mm"
    kernels = kernels_for(device)
    return kernels.instruction_set() if hasattr(kernels, "instruction_set") else kernels.__name__.rpartition(".")[2]


@cache
def _load(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}.{backend}")
    except ImportError as error:
        warnings.warn(f"FP8 linears run slowly, in plain torch: their kernels did not load ({error}).", stacklevel=2)
        return reference


def _run(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int) -> Tensor:
    return kernels_for(input.device).multiply(input, codes, scales, bias, rounding)


def _run_experts(rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, rounding: int) -> Tensor:
    return kernels_for(rows.device).multiply_experts(rows, codes, scales, ends, rounding)


_traced_experts = torch.library.custom_op("hf_quant_cache::fp8_experts", _run_experts, mutates_args=[])
_traced_experts.register_fake(lambda rows, codes, *_: rows.new_empty((rows.shape[0], codes.shape[1])))
_traced = torch.library.custom_op("hf_quant_cache::fp8_linear", _run, mutates_args=[])
_traced.register_fake(lambda input, codes, *_: input.new_empty((*input.shape[:-1], codes.shape[0])))


def _scaled_mm(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounding: int, dtype: torch.dtype
) -> Tensor:
    rows, row_scales = quantize_rows(
        input.reshape(-1, input.shape[-1]), code_type_of(codes), rounding == Rounding.PER_TENSOR
    )
    output = torch._scaled_mm(rows, codes.T, row_scales, scales.T, out_dtype=dtype)
    return (output if bias is None else output + bias).to(input.dtype).view(*input.shape[:-1], len(codes))


def _scaled_mm_dtype(input: Tensor, codes: Tensor, scales: Tensor, rounding: int) -> torch.dtype | None:
    """The output dtype in which the GPU's own FP8 arithmetic serves this product, if it does at all."""
    is_aligned = input.numel() > 0 and codes.shape[0] % 16 == 0 and codes.shape[1] % 16 == 0
    if not is_aligned or scales.shape[1] > 1 or rounding == Rounding.UNROUNDED:
        return None
    return _nearest_dtype(input.device, codes.dtype, input.dtype)


@torch.compiler.assume_constant_result
def _nearest_dtype(device: torch.device, codes: torch.dtype, wanted: torch.dtype) -> torch.dtype | None:
    return next((dtype for dtype in (wanted, torch.bfloat16) if _runs_scaled_mm(device, codes, dtype)), None)


@cache
def _runs_scaled_mm(device: torch.device, codes: torch.dtype, output: torch.dtype) -> bool:
    """By trial: it depends on the device, on torch's release and on how that was built."""
    try:
        matrix, scale = torch.zeros(16, 16, dtype=codes, device=device), torch.ones(16, 1, device=device)
        torch._scaled_mm(matrix, matrix.T, scale, scale.T, out_dtype=output)
    except (RuntimeError, ValueError, TypeError):
        return False
    return True
