"""Chooses the attention kernel's tiling and grid. Neither depends on a length that lives on the device."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..store import TICKETS, Span, Store, empty_attention_output, with_contiguous_rows
from .attention import attention_kernel
from .conversion import PLAIN_BITS
from .launch import (
    Call,
    Device,
    Layout,
    describe,
    launch_options,
    layout_of,
    place_arguments,
    place_variant,
    power_of_two,
)


class Tiling(NamedTuple):
    group: int  # Query heads per KV head.
    rows: int  # Query rows per program: at least the 8 of a matrix instruction (16 on AMD).
    live_rows: int  # A power of two that covers those of them which exist.
    mask_has_rows: bool
    block: int  # Tokens per loop iteration.
    min_blocks: int  # Per split: a shorter one costs more to merge than it saves.
    merge_splits: int  # Splits per iteration of the merge.
    stages: int


class Plan(NamedTuple):
    tiling: Tiling
    warps: int
    programs: int  # How many the device should get in all.


@cache
def plan_for(layout: Layout, device: Device, group: int, steps: int, mask_has_rows: bool) -> Plan:
    live_rows = min(power_of_two(group * steps), 16)
    is_nvidia = layout.keys.conversion != PLAIN_BITS.value
    rows = max(live_rows, 8 if is_nvidia else 16)
    # As few warps as hold the sums without spills: one alone never waits at a barrier.
    warps = rows // 8 if is_nvidia and max(layout.keys.span, layout.values.span) <= 128 else 4
    per_multiprocessor = max(4 // warps, 2) if is_nvidia else 4
    if layout.page_tiles:  # Each block first waits for its page numbers, so more must be under way.
        warps, per_multiprocessor = max(warps, 2), 6
    merge_splits = max(4096 // (live_rows * layout.values.span), 1)
    tiling = Tiling(group, rows, live_rows, mask_has_rows, min(32 * warps, 64), 2, min(merge_splits, 32), 3)
    return Plan(tiling, warps, per_multiprocessor * device.multiprocessors)


def attend(
    store: Store,
    span: Span,
    query: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    qk_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    output = empty_attention_output(store, query)
    if output.numel():
        device = describe(query.device)
        call = attention_call(device, store, span, query, mask, scale, softcap, sinks, output, qk_scale, v_scale)
        call.run(query.device)
    return output


def attention_call(
    device: Device,
    store: Store,
    span: Span,
    query: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    output: Tensor,
    qk_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Call:
    layout = layout_of(store, span, device)
    query = with_contiguous_rows(query)
    batch, query_heads, steps, _ = query.shape
    mask_strides = [0, 0, 0]
    if mask is not None:
        mask = with_contiguous_rows(mask)
        mask_strides = [stride * (size > 1) for size, stride in zip(mask.shape[:3], mask.stride(), strict=False)]
    tiling, warps, wanted = plan_for(layout, device, query_heads // layout.heads, steps, any(mask_strides[1:]))

    programs = batch * layout.heads * -(-tiling.group * steps // tiling.rows)
    useful_splits = -(-min(span.reach, span.columns) // (tiling.block * tiling.min_blocks))
    useful_splits += store.overlay is not None and useful_splits > 1
    splits = max(min(wanted // programs, useful_splits), 1) if programs <= TICKETS else 1
    slots = programs * splits * tiling.live_rows if splits > 1 else 1
    partials = query.new_empty(slots * (layout.values.span + 2), dtype=torch.float32)
    inputs = (query, *query.stride()[:3], mask, *mask_strides, None if sinks is None else with_contiguous_rows(sinks))
    rest = (qk_scale, v_scale, output, partials, store.tickets, steps, scale, softcap or None, layout, tiling)
    arguments = (*place_arguments(store, span), *inputs, *rest)
    dtypes = (query.dtype, None if mask is None else mask.dtype, None if sinks is None else sinks.dtype)
    absent = (not softcap, qk_scale is None, v_scale is None)
    variant = (layout, tiling, warps, *place_variant(store, span), *dtypes, steps, *absent)
    return Call(
        attention_kernel,
        (programs, splits, 1),
        arguments,
        launch_options(warps, fuses_multiply_add=True),
        variant,
    )
