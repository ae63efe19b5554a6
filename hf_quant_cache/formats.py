"""Code types and the rounding rule that every backend reproduces bit for bit.

One formula covers all formats: `x = (code - zero) * scale`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MODEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Keeps `1 / scale` far inside float32's range, also for a token of zeros.
SMALLEST_DYNAMIC_SCALE = 2.0**-80


@dataclass(frozen=True)
class CodeType:
    """What one stored byte means."""

    name: str
    kernel_id: int  # How the C and Triton kernels name it.
    dtype: torch.dtype
    lowest: float
    highest: float


INT8 = CodeType("int8", 0, torch.int8, -128.0, 127.0)
E4M3 = CodeType("fp8", 1, torch.float8_e4m3fn, -448.0, 448.0)
E5M2 = CodeType("fp8_e5m2", 2, torch.float8_e5m2, -57344.0, 57344.0)
CODE_TYPES = {code_type.name: code_type for code_type in (INT8, E4M3, E5M2)}
# What MI300 stores for E4M3. The same bits mean half as much, so its scales are doubled; it has no -0. Nobody asks
# for it by name, and it never reaches a file. It could count to 240, but stops where E4M3 does.
E4M3_FNUZ = CodeType("fp8_fnuz", 3, torch.float8_e4m3fnuz, -224.0, 224.0)


@torch.compiler.assume_constant_result
def uses_fnuz(device: torch.device) -> bool:
    """Whether the device's own e4m3 is `E4M3_FNUZ`."""
    if device.type != "cuda" or not torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94")


def code_type_named(name: str) -> CodeType:
    if not isinstance(name, str) or name not in CODE_TYPES:
        raise ValueError(f"Unknown cache dtype {name!r}. Choose one of: {', '.join(CODE_TYPES)}.")
    return CODE_TYPES[name]


@dataclass(frozen=True)
class Scheme:
    """How one layer's keys, or its values, are quantized."""

    code_type: CodeType
    scales: tuple[float, ...] | None = None  # One per head or one in all. None: fitted to each token and head.
    zero_points: tuple[float, ...] | None = None


def encode(states: Tensor, scale: Tensor, zero: Tensor, code_type: CodeType) -> Tensor:
    """Quantize, rounding each step to the arguments' dtype as compressed-tensors does.

    NaN becomes code 0, so that stored codes are always finite.
    """
    scaled = (states / scale + zero).float().nan_to_num(nan=0.0).clamp(code_type.lowest, code_type.highest)
    return (scaled.round() if code_type == INT8 else scaled).to(code_type.dtype)


def decode(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (codes.to(scale.dtype) - zero) * scale


def fit_token_scales(states: Tensor, code_type: CodeType) -> tuple[Tensor, Tensor]:
    """Fit a float32 scale and zero point `[..., 1]` to each row of float32 `states` `[..., dim]`.

    int8 spans the row's minimum and maximum; fp8 is symmetric. A row that is not finite gets a NaN scale.
    """
    low, high = states.amin(-1, keepdim=True).clamp(max=0), states.amax(-1, keepdim=True).clamp(min=0)
    # Halved first: the whole range may overflow.
    radius = high * 0.5 - low * 0.5 if code_type == INT8 else torch.maximum(high, -low)
    scale = (radius * (2 / (code_type.highest - code_type.lowest))).clamp(min=SMALLEST_DYNAMIC_SCALE)
    # Round up to 24 bits, which leaves a byte for the zero point.
    scale = ((scale.view(torch.int32) + 256) & -256).view(torch.float32)
    finite = radius.isfinite()
    zero = (code_type.lowest - low / scale).round() if code_type == INT8 else torch.zeros_like(scale)
    return scale.where(finite, torch.nan), zero.where(finite, 0.0) + 0.0


def pack_token_scales(scale: Tensor, zero: Tensor) -> Tensor:
    """One int32 per token and head: the float32 scale's top 24 bits, then the int8 zero point."""
    return (scale.view(torch.int32) & -256) | (zero.to(torch.int32) & 255)


def unpack_token_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    return (words & -256).view(torch.float32), words.to(torch.int8).float()
