"""`rotate` and `unrotate` of `formats.py`, in the same order of additions, for float32 `[rows, span]`."""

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
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Without the division by SIZE, which keys and values need and a query does not."""
    if SIZE > 1:
        x = _butterflies(_flip_signs(x), SIZE)
    return x


@triton.jit
def unrotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE > 1:
        x = _flip_signs(_butterflies(x, SIZE))
    return x
