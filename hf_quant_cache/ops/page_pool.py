"""The public face of the kernels: one layer's keys and values in pages, for people who bring their own scheduler."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import CODE_TYPES, DYNAMIC_TYPES, E4M3_FNUZ, MODEL_DTYPES, Scheme, code_type_named
from . import dispatch
from .allocation import allocate
from .arguments import NO_WINDOW, Context, Scoring
from .backends import backend_in_use
from .layout import Side

Scales = float | Sequence[float] | Tensor


class PagePool:
    """One layer's keys and values as codes of 8 bits or fewer in pages. You decide which sequence owns which page.

    No method waits for the device, so all can be captured in a CUDA graph, after one such call outside it. Use a pool
    from one stream at a time. Under `torch.compile` the methods break the graph. Wrong shapes, dtypes and devices raise
    `ValueError`.

    Slots belong to no sequence, so a pool has no centres or exact tokens. On AMD's gfx94x, `"fp8"` is stored as
    `float8_e4m3fnuz` under doubled scales: always give scales as the checkpoint has them.

    Args:
        pages: how many there are. Token `t` of page `p` has the slot `p * page_tokens + t`.
        page_tokens: a multiple of 16.
        kv_heads, head_dim: of the keys and of the values. A head may be up to 512 wide. It is padded to a multiple
            of 16, or for codes of fewer than 8 bits of 32.
        codes: `"int8"`, `"int4"`, `"fp8"` (e4m3) or `"fp8_e5m2"`; without static scales also `"int3"` or `"int2"`.
        dtype: of the states that go in and come out: float32, bfloat16 or float16.
        key_scales, value_scales: static scales, one per KV head or one in all; values beyond them saturate.
            Without them, each token and head gets a scale of 4 bytes in its page, and integer codes are rotated.
    """

    def __init__(
        self,
        pages: int,
        page_tokens: int,
        kv_heads: int,
        head_dim: int,
        codes: str = "int8",
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        key_scales: Scales | None = None,
        value_scales: Scales | None = None,
    ) -> None:
        sizes = {"pages": pages, "page_tokens": page_tokens, "kv_heads": kv_heads, "head_dim": head_dim}
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise ValueError(f"`{name}` must be a positive integer, got {size!r}.")
        code_type = code_type_named(codes, DYNAMIC_TYPES if key_scales is value_scales is None else CODE_TYPES)
        keys = Scheme(code_type, _static_scales("key_scales", key_scales, kv_heads))
        values = Scheme(code_type, _static_scales("value_scales", value_scales, kv_heads))
        like = torch.empty(1, kv_heads, 0, head_dim, dtype=dtype, device=device)
        self._store = allocate((keys, values), like, like, pages, page_tokens)

    @property
    def backend(self) -> str:
        """The kernels in use: `"triton"`, `"cpu"` or `"reference"`."""
        return backend_in_use(self._store)

    @property
    def nbytes(self) -> int:
        """Of the pages: codes, and scales where they are dynamic."""
        return self._store.pages.nbytes

    @torch.compiler.disable
    def append(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Quantize the new tokens of any number of sequences into their slots, in one launch.

        Args:
            keys, values: `[tokens, kv_heads, head_dim]`.
            slots: int64 `[tokens]`, all different. A token whose slot is outside the pool, such as -1, is dropped.
        """
        dispatch.scatter(self._store, slots, keys, values)

    @torch.compiler.disable
    def attend(
        self,
        query: Tensor,
        block_table: Tensor,
        lengths: Tensor,
        *,
        scale: float | None = None,
        qk_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """One decode step's attention over the codes, as `[batch, query_heads, head_dim]`. Append its token first.

        For query head `h`, it is `v_scale[h] * softmax(scale * qk_scale[h] * query[h] @ key_codes.T) @ value_codes`.
        Stale or NaN bytes past a length never reach it.

        Args:
            query: `[batch, query_heads, head_dim]`; `query_heads` is a multiple of `kv_heads`.
            block_table: int32 `[batch, columns]`, each sequence's pages in order. Tokens whose entry is missing or
                outside the pool are not seen, and a sequence that sees nothing gets zeros.
            lengths: int32 or int64 `[batch]`, the new token included. int32 costs one more launch.
            scale: multiplies the scores; by default `head_dim ** -0.5`.
            qk_scale, v_scale: float32 `[query_heads]`, used in place of the pool's static key and value scales.
            window: see only this many of the newest tokens. Entries for older pages may be -1.
            softcap: the scores become `softcap * tanh(scores / softcap)`.
            sinks: `[query_heads]`, one more logit in each softmax, which has no value.
            return_lse: return a pair, whose second is each softmax's log-sum-exp: float32 `[batch, query_heads]`.
                It is the natural log, after `softcap` and with the sink. Minus infinity if there is nothing to sum.
        """
        store, context = self._store, self._context(block_table, lengths)
        if window is not None:
            if type(window) is not int or window < 1:
                raise ValueError(f"`window` must be a positive integer or None, got {window!r}.")
            context = context._replace(window=min(window, NO_WINDOW))
        if query.ndim != 3:
            raise ValueError(f"The query must be [batch, query_heads, head_dim], got {tuple(query.shape)}.")
        query = query[:, :, None]
        scale = float(query.shape[3] ** -0.5 if scale is None else scale)
        qk_scale = _query_head_scales("qk_scale", qk_scale, store.layout.keys, query)
        v_scale = _query_head_scales("v_scale", v_scale, store.layout.values, query)
        scoring = Scoring(scale, float(softcap or 0), sinks, qk_scale=qk_scale, v_scale=v_scale)
        result = dispatch.attend(store, context, query, scoring, return_lse=return_lse)
        return (result[0][:, 0], result[1][:, 0]) if return_lse else result[:, 0]

    @torch.compiler.disable
    def dequantize(self, block_table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values `[batch, kv_heads, columns * page_tokens, head_dim]`, zero past each length."""
        return dispatch.read(self._store, self._context(block_table, lengths))

    @torch.compiler.disable
    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        """Copy whole pages with their scales, to fork a sequence. Both are int64 `[count]` on the CPU."""
        memory = self._store.pages
        for pages in (sources, targets):
            fits = pages.ndim == 1 and pages.shape == sources.shape and pages.dtype == torch.int64 and pages.is_cpu
            if not fits or not ((pages >= 0) & (pages < len(memory))).all():
                raise ValueError(f"Give two int64 CPU tensors of as many pages, each below {len(memory)}.")
        memory.index_copy_(0, targets.to(memory.device), memory.index_select(0, sources.to(memory.device)))

    def _context(self, block_table: Tensor, lengths: Tensor) -> Context:
        device = self._store.pages.device
        if block_table.ndim != 2 or not block_table.shape[1] or block_table.dtype != torch.int32:
            raise ValueError(
                f"The block table must be int32 [batch, columns], got {block_table.dtype} {tuple(block_table.shape)}."
            )
        if lengths.shape != block_table.shape[:1] or lengths.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"The lengths must be int32 or int64 [{len(block_table)}], got {lengths.dtype} {tuple(lengths.shape)}."
            )
        if block_table.device != device or lengths.device != device:
            raise ValueError(f"The block table and the lengths must be on the pool's device, {device}.")
        columns = block_table.shape[1] * self._store.layout.page_tokens
        if columns >= NO_WINDOW:
            raise ValueError(f"A block table may cover fewer than {NO_WINDOW} tokens, got {columns}.")
        return Context(block_table.contiguous(), lengths.long().contiguous(), NO_WINDOW, 0, columns)


def _static_scales(name: str, scales: Scales | None, heads: int) -> tuple[float, ...] | None:
    if scales is None:
        return None
    numbers = tuple(torch.as_tensor(scales, dtype=torch.float64).flatten().tolist())
    if len(numbers) not in (1, heads) or not all(0 < number < math.inf for number in numbers):
        raise ValueError(f"`{name}` must be 1 or {heads} positive, finite numbers, got {numbers}.")
    return numbers


def _query_head_scales(name: str, scales: Tensor | None, side: Side, query: Tensor) -> Tensor | None:
    if scales is None:
        return None
    heads = query.shape[1]
    if side.is_dynamic:
        raise ValueError(f"`{name}` stands in for static scales, but this pool stores one for each token.")
    if scales.shape != (heads,) or scales.dtype not in MODEL_DTYPES or scales.device != query.device:
        raise ValueError(f"`{name}` must hold one float for each of the {heads} query heads, on the pool's device.")
    scales = scales.float().contiguous()
    return scales * 2 if side.code_type == E4M3_FNUZ else scales
