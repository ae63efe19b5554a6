"""The table of formats, and the rounding rule that every backend reproduces bit for bit.

One formula covers all formats: `x = (code - zero) * scale`. With dynamic integer codes, `x` is the token after
`rotate`, less its page's centre where that narrows its range.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MODEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Keeps `1 / scale` far inside float32's range, also for a token of zeros.
SMALLEST_DYNAMIC_SCALE = 2.0**-80
GROUP_WIDTH = 128  # Codes that share a scale, in an FP8 weight that has several for each channel.
MAX_ROTATION = 64


@dataclass(frozen=True)
class CodeType:
    """What one stored code means. The kernels know a format by these numbers alone."""

    name: str
    dtype: torch.dtype  # Of a code on its own.
    bits: int
    lowest: float
    highest: float
    # The share of a token's range that dynamic codes span: finer steps gain more than clipping its extremes loses.
    span: float = 1.0
    exponent_bits: int = 0
    exponent_bias: int = 0

    @property
    def is_integer(self) -> bool:
        return not self.exponent_bits

    @property
    def planes(self) -> tuple[int, ...]:
        """A code is stored in parts of 8, 4, 2 or 1 bits, which divide a byte. The most significant comes first."""
        return tuple(bits for bits in (8, 4, 2, 1) if self.bits & bits)

    @property
    def zero_steps(self) -> int:
        """A dynamic zero point has a whole byte, so that of a narrower code counts fractions of a code."""
        return 256 >> self.bits

    def bytes_for(self, codes: int) -> int:
        return -(-codes * self.bits // 8)

    def token_bytes(self, width: int, is_dynamic: bool) -> int:
        """One head's key or value, with its word from `pack_token_scales` if it has one."""
        return self.bytes_for(width) + 4 * is_dynamic


INT8 = CodeType("int8", torch.int8, 8, -128.0, 127.0)
INT5 = CodeType("int5", torch.int8, 5, -16.0, 15.0, span=0.984375)
INT4 = CodeType("int4", torch.int8, 4, -8.0, 7.0, span=0.9375)
INT3 = CodeType("int3", torch.int8, 3, -4.0, 3.0, span=0.84375)
INT2 = CodeType("int2", torch.int8, 2, -2.0, 1.0, span=0.6875)
INT1 = CodeType("int1", torch.int8, 1, -1.0, 0.0, span=0.375)
E4M3 = CodeType("fp8", torch.float8_e4m3fn, 8, -448.0, 448.0, exponent_bits=4, exponent_bias=7)
E5M2 = CodeType("fp8_e5m2", torch.float8_e5m2, 8, -57344.0, 57344.0, exponent_bits=5, exponent_bias=15)
# What MI300 stores for E4M3. The same bits mean half as much, so its scales are doubled; it has no -0. Nobody asks
# for it by name, and it never reaches a file. It could count to 240, but stops where E4M3 does.
E4M3_FNUZ = CodeType("fp8_fnuz", torch.float8_e4m3fnuz, 8, -224.0, 224.0, exponent_bits=4, exponent_bias=8)

CODE_TYPES = {code_type.name: code_type for code_type in (INT8, E4M3, E5M2, INT4)}  # These take static scales too.
DYNAMIC_TYPES = CODE_TYPES | {code_type.name: code_type for code_type in (INT3, INT2)}
# Balancing needs a step on either side of 2 to 4 bits.
LAYER_TYPES = DYNAMIC_TYPES | {code_type.name: code_type for code_type in (INT5, INT1)}
STORED_TYPES = LAYER_TYPES | {E4M3_FNUZ.name: E4M3_FNUZ}


@torch.compiler.assume_constant_result
def uses_fnuz(device: torch.device) -> bool:
    """Whether the device's own e4m3 is `E4M3_FNUZ`."""
    if device.type != "cuda" or not torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94")


def code_type_named(name: str, choices: dict[str, CodeType] = DYNAMIC_TYPES) -> CodeType:
    if isinstance(name, str) and name in choices:
        return choices[name]
    if choices is CODE_TYPES and isinstance(name, str) and name in DYNAMIC_TYPES:
        raise ValueError(f"{name} needs dynamic scales. Static ones are for: {', '.join(CODE_TYPES)}.")
    raise ValueError(f"Unknown cache dtype {name!r}. Choose one of: {', '.join(choices)}.")


@dataclass(frozen=True)
class Scheme:
    """How one layer's keys, or its values, are quantized."""

    code_type: CodeType
    scales: tuple[float, ...] | None = None  # One per head or one in all. None: fitted to each token and head.
    zero_points: tuple[float, ...] | None = None
    # [heads][width], for dynamic integers: what each channel is multiplied by before `rotate`.
    balance: tuple[tuple[float, ...], ...] | None = None

    @property
    def is_dynamic_integer(self) -> bool:
        """Only evenly spaced codes, fitted to each token, gain from a rotation and a centre."""
        return self.scales is None and self.code_type.is_integer

    def rotation(self, width: int) -> int:
        """How many channels `rotate` mixes."""
        return rotation_size(width) if self.is_dynamic_integer else 1


def encode(states: Tensor, scale: Tensor, zero: Tensor, code_type: CodeType) -> Tensor:
    """Quantize, rounding each step to the arguments' dtype as compressed-tensors does.

    NaN becomes code 0, so that stored codes are always finite.
    """
    scaled = (states / scale + zero).float().nan_to_num(nan=0.0).clamp(code_type.lowest, code_type.highest)
    return (scaled.round() if code_type.is_integer else scaled).to(code_type.dtype)


def decode(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (codes.to(scale.dtype) - zero) * scale


def rotation_size(width: int) -> int:
    """The largest power of two that divides `width`, up to `MAX_ROTATION`."""
    return min(width & -width, MAX_ROTATION)


def rotate(states: Tensor, size: int) -> Tensor:
    """Flip some signs, then take the Hadamard transform of each `size` channels, divided by `size`."""
    return states if size == 1 else hadamard(states * (_signs(states) / size), size)


def unrotate(states: Tensor, size: int) -> Tensor:
    return states if size == 1 else hadamard(states, size) * _signs(states)


def _signs(states: Tensor) -> Tensor:
    """Without them, an offset that all channels share would pile up in one. These spread it evenly."""
    channels = torch.arange(states.shape[-1], device=states.device)
    pairs = channels & channels >> 1
    return (1 - 2 * ((pairs ^ pairs >> 2 ^ pairs >> 4) & 1)).to(states.dtype)


def hadamard(states: Tensor, size: int) -> Tensor:
    for stage in range(size.bit_length() - 1):
        low, high = states.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        states = torch.stack([low + high, low - high], -2).flatten(-3)
    return states


def is_narrower(centred: Tensor, states: Tensor) -> Tensor:
    """For each row, `[..., 1]`. Asking this of each token is why no centre, however stale, can do harm."""
    return _radius(*_extremes(centred)) < _radius(*_extremes(states))


def fit_token_scales(states: Tensor, code_type: CodeType) -> tuple[Tensor, Tensor]:
    """Fit a float32 scale and zero point `[..., 1]` to each row of float32 `states` `[..., dim]`.

    Integers span the row's minimum and maximum; fp8 is symmetric. A row that is not finite gets a NaN scale.
    """
    low, high = (extreme * code_type.span for extreme in _extremes(states))
    radius = _radius(low, high) if code_type.is_integer else torch.maximum(high, -low)
    scale = (radius * (2 / (code_type.highest - code_type.lowest))).clamp(min=SMALLEST_DYNAMIC_SCALE)
    # Round up to 24 bits, which leaves a byte for the zero point.
    scale = ((scale.view(torch.int32) + 256) & -256).view(torch.float32)
    finite, steps = radius.isfinite(), code_type.zero_steps
    zero = ((code_type.lowest - low / scale) * steps).round() / steps
    return scale.where(finite, torch.nan), zero.where(finite & code_type.is_integer, 0.0) + 0.0


def quantize_tokens(states: Tensor, code_type: CodeType) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of float32 `states` `[..., dim]`, and their dynamic scales and zero points `[..., 1]`."""
    scale, zero = fit_token_scales(states, code_type)
    codes = encode(states, scale, zero, code_type)
    if code_type.span == 1:
        return codes, scale, zero
    # Clipping shrinks a token, and so lowers the very scores that are highest. Stretch it until its error is at right
    # angles to it. The sums are of integers, so their order does not matter.
    unit = 1024 >> code_type.bits
    exact, rounded = (((side - zero) * unit).nan_to_num(0.0).round().int() for side in (states / scale + zero, codes))
    squares, products = ((exact * side).sum(-1, keepdim=True).clamp(min=1).float() for side in (exact, rounded))
    stretched = scale * (squares / products).clamp(0.5, 2.0)
    return codes, (stretched.view(torch.int32) & -256).view(torch.float32), zero


def pack_token_scales(scale: Tensor, zero: Tensor, code_type: CodeType, is_centred: Tensor | None = None) -> Tensor:
    """One int32 per token and head: whether it is centred, 23 bits of the float32 scale, and the zero point."""
    words = (scale.view(torch.int32) & 0x7FFFFF00) | ((zero * code_type.zero_steps).to(torch.int32) & 255)
    return words if is_centred is None else words | is_centred.to(torch.int32) << 31


def unpack_token_scales(words: Tensor, code_type: CodeType) -> tuple[Tensor, Tensor]:
    return (words & 0x7FFFFF00).view(torch.float32), words.to(torch.int8).float() / code_type.zero_steps


def quantize_symmetric(states: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Integers and a float32 scale `[..., 1]` for each row: int8 for a centre, and int16 for an exact token.

    A row that is not finite gets zeros and a NaN scale.
    """
    largest, highest = states.abs().amax(-1, keepdim=True), torch.iinfo(dtype).max
    scale = (largest * (1 / highest)).clamp(min=SMALLEST_DYNAMIC_SCALE).where(largest.isfinite(), torch.nan)
    return (states / scale).nan_to_num(0.0).round().to(dtype), scale


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """uint8 numbers of 8, 4, 2 or 1 `bits` as `[..., count * bits / 8]`, each byte's first in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    return (fields.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def pack_codes(codes: Tensor, code_type: CodeType) -> list[Tensor]:
    """The bytes of each plane. Codes of 8 bits keep theirs; narrower ones are stored as `code - lowest`."""
    if code_type.bits == 8:
        return [codes.view(torch.uint8)]
    levels = (codes - int(code_type.lowest)).view(torch.uint8)
    return [pack_fields(levels >> code_type.bits % bits & (1 << bits) - 1, bits) for bits in code_type.planes]


def unpack_codes(planes: list[Tensor], code_type: CodeType) -> Tensor:
    if code_type.bits == 8:
        return planes[0].view(code_type.dtype)
    parts = [
        unpack_fields(plane, bits) << code_type.bits % bits
        for plane, bits in zip(planes, code_type.planes, strict=True)
    ]
    return sum(parts[1:], parts[0]).view(torch.int8) + int(code_type.lowest)


def _extremes(states: Tensor) -> tuple[Tensor, Tensor]:
    return states.amin(-1, keepdim=True).clamp(max=0), states.amax(-1, keepdim=True).clamp(min=0)


def _radius(low: Tensor, high: Tensor) -> Tensor:
    return high * 0.5 - low * 0.5  # Halved first: the whole range may overflow.
