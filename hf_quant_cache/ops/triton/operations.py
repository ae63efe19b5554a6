"""The backend's four operations: each gathers a kernel's arguments, sizes its grid and launches it."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import (
    POSITION_LIMIT,
    Context,
    Pair,
    Scoring,
    Store,
    empty_attention_output,
    empty_states,
    with_contiguous_rows,
)
from .device import describe
from .plans import (
    DECODE_ROWS,
    AttentionPlan,
    Step,
    plan_attention,
    power_of_two,
    read_launcher,
    scatter_launcher,
    write_launcher,
)
from .tickets import tickets_of

plans: dict[tuple[Any, ...], AttentionPlan] = {}


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    batch, heads, tokens, _ = keys.shape
    if not (batch and tokens):
        if context.counter is not None:
            context.counter.fill_(context.length)
        return
    launch = write_launcher(store.layout, describe(keys.device))
    part = launch.facts[0].part_tokens
    parts = (tokens + 2 * part - 2) // part  # The first token may be anywhere in its part.
    memory, counts = _describe_context(store, context, context.counter)
    numbers = (*counts, context.origin + context.columns, tokens, parts)
    launch((batch * heads * parts, 2, 1), (memory, _strided(keys), _strided(values)), numbers)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    pages, tokens = store.pages, len(slots)
    if tokens:
        launch = scatter_launcher(store.layout, describe(pages.device))
        memory = (pages, pages.stride(0), store.constants, with_contiguous_rows(slots))
        states = [(side, 0, side.stride(1), side.stride(0)) for side in map(with_contiguous_rows, (keys, values))]
        launch((-(-tokens // launch.facts[1].chunk), store.layout.heads, 2), (memory, *states), (len(pages), tokens))


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys, values = (
        empty_states(store, context, side) if is_wanted else None
        for side, is_wanted in zip(store.layout.sides, wanted, strict=True)
    )
    table, _, window, origin, columns, _, _ = context
    if columns and len(table) and any(wanted):
        launch = read_launcher(store.layout, describe(table.device))
        block = launch.facts[1].block
        blocks = -(-(origin + columns) // block) - origin // block
        memory, counts = _describe_context(store, context, None)
        grid = (len(table) * store.layout.heads * blocks, 2, 1)
        launch(grid, (memory, (keys, values)), (*counts, window, origin, columns, blocks))
    return keys, values


def attend(
    store: Store, context: Context, query: Tensor, scoring: Scoring, new: Pair | None, own: Pair | None
) -> Tensor:
    layout, device = store.layout, describe(query.device)
    batch, query_heads, steps, _ = query.shape
    if new is not None and not (batch and steps == 1 == new[0].shape[2]):
        write(store, context, *new)  # Several tokens may push others out of the exact ones, which then need codes.
        new = None
    output = empty_attention_output(store, query)
    if not (batch and steps):
        return output

    scale, softcap, sinks, mask, causal_window, qk_scale, v_scale = scoring
    _, _, window, origin, columns, _, counter = context
    mask_strides: Any = (0, 0, 0)
    if mask is not None:
        mask = with_contiguous_rows(mask)
        mask_strides = [stride * (size > 1) for size, stride in zip(mask.shape[:3], mask.stride(), strict=False)]
    group = query_heads // layout.heads
    is_causal = causal_window > 0 and steps > 1
    step = (  # The fields of `Step`, which takes longer to build.
        group,
        min(power_of_two(group * steps), 128),
        own is not None or (steps > 1 and group * steps > DECODE_ROWS),
        new is not None,
        own is not None,
        is_causal,
        is_causal and (own is None or causal_window < columns),
        mask is not None,
        bool(mask_strides[1] or mask_strides[2]),
        bool(softcap),
    )
    memory, counts = _describe_context(store, context, None if new is None else counter)
    pair = new or own
    keys, values = (None, None) if pair is None else (_strided(pair[0]), _strided(pair[1]))
    extras = (mask, None if sinks is None else with_contiguous_rows(sinks), qk_scale, v_scale)
    tuples = (memory, _strided(query), keys, values, extras)
    causal_window = min(causal_window or POSITION_LIMIT, POSITION_LIMIT)
    numbers = (*counts, window, origin, columns, steps, causal_window, *mask_strides)
    scratch = tickets_of(device)
    if (plan := plans.get((layout, device, step))) is None:
        example = (*tuples, (output, scratch.unused, scratch.take(1))), (*numbers, 0, scale, softcap)
        plan = plans[layout, device, step] = plan_attention(layout, device, Step(*step), *example)

    launch, tiling, wanted = plan
    programs = batch * layout.heads * -(-group * steps // tiling.rows)
    blocks = min(window, columns) // tiling.block + tiling.last_split_blocks
    splits = min(wanted // programs, blocks // tiling.min_blocks, tiling.fan_in**2)
    partials, program_tickets = scratch.unused, 0
    if splits > 1:
        partials = output.new_empty(
            programs * splits * tiling.rows * (launch.facts[0].values.span + 2), dtype=torch.float32
        )
        program_tickets = tiling.fan_in + 1
    results = (output, partials, scratch.take(programs * program_tickets))
    grid = (programs, max(splits, 1) + tiling.writers, 1)
    launch(grid, (*tuples, results), (*numbers, program_tickets, scale, softcap))
    return output


def _strided(states: Tensor) -> tuple[Any, ...]:
    states = with_contiguous_rows(states)
    return (states, *states.stride()[:3])


def _describe_context(store: Store, context: Context, counter: Tensor | None) -> tuple[tuple[Any, ...], ...]:
    """The two tuples that `open_head` takes."""
    pages, table, length, exact = store.pages, context.block_table, context.length, context.exact
    if isinstance(length, Tensor):
        lengths, lengths_stride, length = length, length.ndim, 0
    else:
        lengths, lengths_stride, length = None, None, min(max(length, 0), POSITION_LIMIT)
    memory = (pages, pages.stride(0), store.constants, table, lengths, lengths_stride, counter)
    if exact is None:
        return (*memory, None, None, None, None), (pages.shape[0], table.shape[1], 0, 0, length)
    firsts, recents, marks = exact
    counts = (pages.shape[0], table.shape[1], firsts.shape[0], recents.shape[0], length)
    return (*memory, marks, firsts, firsts.stride(0), recents), counts
