"""The backend's four operations: each gathers a kernel's arguments, sizes its grid and launches it."""

from typing import Any

from torch import Tensor

from ..arguments import (
    POSITION_LIMIT,
    Context,
    Pair,
    Scoring,
    Store,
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
from .scratch import scratch_of

plans: dict[tuple[Any, ...], AttentionPlan] = {}


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    batch, heads, tokens, _ = keys.shape
    if not (batch and tokens):
        if context.counter is not None:
            context.counter.fill_(context.length)
        return
    launch = write_launcher(store.layout, describe(keys.device))
    scratch_of(launch.device)  # A prompt comes before any CUDA graph, which would own what is allocated in it.
    part = launch.facts[0].part_tokens
    parts = (tokens + 2 * part - 2) // part  # The first token may be anywhere in its part.
    memory, counts = _describe_context(store, context, context.counter)
    numbers = (*counts, context.columns, tokens, parts)
    tuples = (memory, _strided(keys), _strided(values))
    launch((batch * heads * parts, 2, 1), launch.device.current_stream(), tuples, numbers)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    pages, tokens = store.pages, len(slots)
    if tokens:
        launch = scatter_launcher(store.layout, describe(pages.device))
        memory = (pages, pages.stride(0), store.constants, with_contiguous_rows(slots))
        states = [(side, 0, side.stride(1), side.stride(0)) for side in map(with_contiguous_rows, (keys, values))]
        grid = (-(-tokens // launch.facts[1].chunk), store.layout.heads, 2)
        launch(grid, launch.device.current_stream(), (memory, *states), (len(pages), tokens))


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys, values = (
        empty_states(store, context, side) if is_wanted else None
        for side, is_wanted in zip(store.layout.sides, wanted, strict=True)
    )
    table, _, window, origin, columns, _, _, shifts = context
    if columns and len(table) and any(wanted):
        launch = read_launcher(store.layout, describe(table.device))
        block = launch.facts[1].block
        lead = origin % block if shifts is None else block - 1  # Of the first block, before column 0.
        blocks = -(-(lead + columns) // block)
        memory, counts = _describe_context(store, context, None)
        grid = (len(table) * store.layout.heads * blocks, 2, 1)
        numbers = (*counts, window, columns, blocks)
        launch(grid, launch.device.current_stream(), (memory, (keys, values)), numbers)
    return keys, values


def attend(
    store: Store, context: Context, query: Tensor, scoring: Scoring, new: Pair | None, own: Pair | None
) -> Tensor:
    """Every layer of every step comes through here, and at short contexts this is slower than the kernel."""
    layout, device = store.layout, describe(query.device)
    batch, query_heads, steps, _ = query.shape
    if new is not None and not (batch and steps == 1 == new[0].shape[2]):
        write(store, context, *new)  # Several tokens may push others out of the exact ones, which then need codes.
        new = None
    output = query.new_empty(batch, steps, query_heads, layout.values.width)
    if not (batch and steps):
        return output

    scale, softcap, sinks, mask, causal_window, qk_scale, v_scale = scoring
    _, _, window, _, columns, _, counter, _ = context
    mask_strides: tuple[int, ...] = (0, 0, 0)
    if mask is not None:
        mask = with_contiguous_rows(mask)
        sizes, strides = mask.shape, mask.stride()
        mask_strides = strides[0] * (sizes[0] > 1), strides[1] * (sizes[1] > 1), strides[2] * (sizes[2] > 1)
    group = query_heads // layout.heads
    rows, is_causal = group * steps, causal_window > 0 and steps > 1
    step = (  # The fields of `Step`, which takes longer to build.
        8 if rows <= 8 else min(power_of_two(rows), 128),
        own is not None or (steps > 1 and rows > DECODE_ROWS),
        new is not None,
        own is not None,
        is_causal,
        is_causal and (own is None or causal_window < columns),
        mask is not None,
        mask_strides[1] + mask_strides[2] > 0,
        softcap != 0,
    )
    memory, counts = _describe_context(store, context, None if new is None else counter)
    pair = new or own
    keys, values = (None, None) if pair is None else (_strided(pair[0]), _strided(pair[1]))
    extras = (mask, None if sinks is None else with_contiguous_rows(sinks), qk_scale, v_scale)
    if not 0 < causal_window < POSITION_LIMIT:
        causal_window = POSITION_LIMIT
    numbers = (*counts, window, columns, group, steps, causal_window, *mask_strides, scale, softcap)
    scratch, stream = scratch_of(device), device.current_stream()
    if (plan := plans.get((layout, device, step))) is None:
        example = (memory, _strided(query), keys, values, extras, output, scratch.take(stream, 0, 0))
        plan = plans[layout, device, step] = plan_attention(layout, device, Step(*step), example, numbers)

    launch, tiling, wanted = plan
    programs = batch * layout.heads * -(-rows // tiling.rows)
    blocks = (window if window < columns else columns) // tiling.block + tiling.last_split_blocks
    splits = min(wanted // programs, blocks // tiling.min_blocks, tiling.most_splits) or 1
    room = scratch.take(stream, programs * splits * tiling.state_floats, (splits > 1) * programs * tiling.tickets)
    grid = (programs, splits + tiling.writers, 1)
    launch(grid, stream, (memory, _strided(query), keys, values, extras, output, room), numbers)
    return output


def _strided(states: Tensor) -> tuple[Tensor, int, int, int]:
    batch_stride, head_stride, token_stride, channel_stride = states.stride()
    if channel_stride != 1 or type(states) is not Tensor:
        states = with_contiguous_rows(states)
        batch_stride, head_stride, token_stride, _ = states.stride()
    return states, batch_stride, head_stride, token_stride


def _describe_context(store: Store, context: Context, counter: Tensor | None) -> tuple[tuple[Any, ...], ...]:
    """The two tuples that `open_head` takes."""
    _, pages, constants, _ = store
    table, length, _, origin, _, exact, _, shifts = context
    lengths = lengths_stride = firsts = firsts_stride = recents = marks = None
    firsts_count = recents_count = 0
    if not isinstance(length, int):
        lengths, lengths_stride, length = length, length.ndim, 0
    elif not 0 <= length <= POSITION_LIMIT:
        length = min(max(length, 0), POSITION_LIMIT)
    if exact is not None:
        firsts, recents, marks = exact
        firsts_stride, firsts_count, recents_count = firsts.stride()[0], firsts.shape[0], recents.shape[0]
    layer = pages, pages.stride()[0], constants, marks, firsts, firsts_stride, recents
    return (
        (layer, (table, lengths, lengths_stride, shifts, counter)),
        (pages.shape[0], firsts_count, recents_count, table.shape[1], length, origin),
    )
