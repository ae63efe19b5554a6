"""Checksums of tensors' rows, taken on the device where they lie."""

import hashlib
from functools import cache

import torch
from torch import Tensor


def row_sums(rows: Tensor) -> Tensor:
    """int64 `[...]` from the bits of `[..., width]`. Rows that differ have equal sums by a chance of 1 in 2^32."""
    words = rows.detach().view(torch.int32 if rows.itemsize >= 4 else torch.int16)
    return (words * _factors(words.shape[-1], words.device)).sum(-1)


@cache
def _factors(count: int, device: torch.device) -> Tensor:
    """Odd, and the same in every release: saved caches hold such sums."""
    stream = bytearray(hashlib.shake_128(b"hf-quant-cache").digest(8 * count + 8))
    return (torch.frombuffer(stream, dtype=torch.int64)[:count] | 1).to(device)
