"""Attention for a chunk of one request's prompt. It is matrix-bound, so torch does it, on dequantized states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from ..ops.reference import float_attention

MAX_ROWS = 256  # Per masked call: each skips the keys that none of its rows sees.
MAX_SCORES = 1 << 26  # Per call that has to hold its scores.
# Not cuDNN, which plans anew for each shape: here hardly two calls have the same.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Scoring(NamedTuple):
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [query heads]


@sdpa_kernel(_BACKENDS)
def causal_attention(query: Tensor, keys: Tensor, values: Tensor, window: int | None, scoring: Scoring) -> Tensor:
    """`query` `[rows, heads, dim]` holds the newest tokens of `keys` and `values` `[1, kv_heads, tokens, dim]`."""
    query = query.transpose(0, 1)[None]
    (_, heads, rows, _), tokens = query.shape, keys.shape[2]
    is_plain = not scoring.softcap and scoring.sinks is None
    # A GPU's kernels can align causality to the last key without a mask.
    needs_mask = not is_plain or tokens > (window or tokens) or (rows < tokens and not query.is_cuda)
    # With a mask or in float32, only a GPU's quadratic fallback would take the heads in groups.
    if query.is_cuda and is_plain and (needs_mask or query.dtype == torch.float32):
        keys, values = (side.repeat_interleave(heads // side.shape[1], 1) for side in (keys, values))
    options: dict[str, Any] = {"scale": scoring.scale, "enable_gqa": heads != keys.shape[1]}
    if not needs_mask:
        causality: dict[str, Any]
        causality = {"is_causal": True} if rows == tokens else {"attn_mask": _aligned_to_last_key(rows, tokens)}
        return scaled_dot_product_attention(query, keys, values, **causality, **options)[0].transpose(0, 1)

    size = MAX_ROWS if is_plain else max(min(MAX_SCORES // (heads * tokens), MAX_ROWS), 1)
    outputs = []
    for first in range(0, rows, size):
        block, position = query[:, :, first : first + size], tokens - rows + first
        start, stop = max(position - (window or tokens) + 1, 0), position + block.shape[2]
        mask = block.new_ones((block.shape[2], stop - start), dtype=torch.bool).tril_(position - start)
        if window is not None:
            mask.triu_(position - start - window + 1)
        seen = keys[:, :, start:stop], values[:, :, start:stop]
        if is_plain:
            outputs.append(scaled_dot_product_attention(block, *seen, mask, **options)[0].transpose(0, 1))
        else:
            outputs.append(float_attention(block, *seen, mask, scoring.scale, scoring.softcap or 0.0, scoring.sinks)[0])
    return torch.cat(outputs)


def _aligned_to_last_key(rows: int, tokens: int) -> Tensor:
    bias = causal_lower_right(1, 1)  # At its true size, it would reserve host memory for a mask that it never fills.
    bias.seq_len_q, bias.seq_len_kv = rows, tokens
    return bias
