"""The balance and rotation of `formats.py`, in the same order of operations, for float32 `[rows, span]`."""

import triton
import triton.language as tl


@triton.jit
def _flip_signs(x: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, x.shape[1])[None, :]
    pairs = channels & (channels >> 1)
    return x * tl.where(((pairs ^ (pairs >> 2) ^ (pairs >> 4)) & 1) != 0, -1.0, 1.0)


@triton.jit
def _butterfly(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """A sum over an axis of two finds each channel's partner with at most a shuffle, and never shared memory."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE))
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.reshape(tl.fma(pairs, signs, partners), x.shape)


@triton.jit
def _butterflies(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    for stage in tl.static_range(6):
        if (1 << stage) < SIZE:
            x = _butterfly(x, 1 << stage)
    return x


@triton.jit
def _balance(constants: tl.tensor, S: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, S.span)[None, :]
    return tl.load(constants + S.constants_at + channels, channels < S.width, 1.0)


@triton.jit
def rotate(x: tl.tensor, constants: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Keys or values, as they are stored."""
    if S.is_balanced:
        x *= _balance(constants, S)
    if S.rotation > 1:
        x = _butterflies(_flip_signs(x * (1.0 / S.rotation)), S.rotation)
    return x


@triton.jit
def rotate_query(x: tl.tensor, constants: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """So that its products with rotated keys are what they were."""
    if S.is_balanced:
        x /= _balance(constants, S)
    if S.rotation > 1:
        x = _butterflies(_flip_signs(x), S.rotation)
    return x


@triton.jit
def unrotate(x: tl.tensor, constants: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.rotation > 1:
        x = _flip_signs(_butterflies(x, S.rotation))
    if S.is_balanced:
        x = tl.div_rn(x, _balance(constants, S))
    return x
