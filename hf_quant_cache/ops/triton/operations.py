"""The backend's four operations: each gathers a kernel's arguments, sizes its grid and launches it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import (
    POSITION_LIMIT,
    Context,
    Exact,
    Memo,
    Pair,
    Scoring,
    Store,
    empty_states,
    output_width,
    with_contiguous_rows,
)
from .device import Device, describe
from .launch import RUNTIME, Grid, Launcher, bound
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

Arguments = tuple[Any, ...]
plans: dict[tuple[Any, ...], AttentionPlan] = {}


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    if not keys.numel():
        return
    memory, counts = _describe_context(store, context, context.exact)
    launch, grid, numbers = _write_launch(store, context, counts, keys)
    scratch_of(launch.device)  # A prompt comes before any CUDA graph, which would own what is allocated in it.
    launch(grid, launch.device.current_stream(), (memory, _strided(keys), _strided(values)), numbers)


def _write_launch(store: Store, context: Context, counts: Arguments, keys: Tensor) -> tuple[Launcher, Grid, Arguments]:
    launch, (batch, heads, tokens, _) = write_launcher(store.layout, describe(keys.device)), keys.shape
    part = launch.facts[0].part_tokens
    parts = (tokens + 2 * part - 2) // part  # The first token may be anywhere in its part.
    return launch, (batch * heads * parts, 2, 1), (*counts, context.columns, tokens, parts)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    pages, tokens = store.pages, len(slots)
    if tokens:
        launch = scatter_launcher(store.layout, describe(pages.device))
        memory = (pages, pages.stride(0), store.constants, with_contiguous_rows(slots))
        states = [(side, (0, side.stride(1), side.stride(0))) for side in map(with_contiguous_rows, (keys, values))]
        grid = (-(-tokens // launch.facts[1].chunk), store.layout.heads, 2)
        launch(grid, launch.device.current_stream(), (memory, *states), (len(pages), tokens))


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys, values = (
        empty_states(store, context, side) if is_wanted else None
        for side, is_wanted in zip(store.layout.sides, wanted, strict=True)
    )
    table, _, window, origin, columns, exact, shifts = context
    if columns and len(table) and any(wanted):
        launch = read_launcher(store.layout, describe(table.device))
        block = launch.facts[1].block
        lead = origin % block if shifts is None else block - 1  # Of the first block, before column 0.
        blocks = -(-(lead + columns) // block)
        memory, counts = _describe_context(store, context, exact)
        grid = (len(table) * store.layout.heads * blocks, 2, 1)
        numbers = (*counts, window, columns, blocks)
        launch(grid, launch.device.current_stream(), (memory, (keys, values)), numbers)
    return keys, values


class _Launch(NamedTuple):
    """It lacks only the first `count_of_tuples` of attention's tuples."""

    count_of_tuples: int
    general: Callable[..., None]  # Takes those and the numbers.
    numbers: Arguments
    direct: Callable[..., None] | None  # Takes all parameters, of which the tensors must be aligned.
    numbers_and_facts: Arguments


class _Planned(NamedTuple):
    stream: int | None  # None in a CUDA graph, where each launch needs scratch of its own.
    device: Device
    output_shape: tuple[int, ...]
    shared: Arguments  # See `_describe_context`.
    strides: Arguments  # Of the keys, the values and the query.
    room: tuple[Tensor, Tensor] | None
    launches: list[_Launch]


def attend(
    store: Store,
    context: Context,
    exact: Exact | None,
    query: Tensor,
    scoring: Scoring,
    new: Pair | None,
    own: Pair | None,
    return_lse: bool,
    memo: Memo,
) -> Tensor | tuple[Tensor, Tensor]:
    """Every layer of every step comes through here, and at short contexts the kernel is done sooner."""
    _, pages, constants, _ = store
    _, _, sinks, mask, _, _, chosen, qk_scale, v_scale = scoring
    keys, values = new or own or (None, None)
    firsts, recents, marks = exact or (None, None, None)
    addresses = query.data_ptr()
    for tensor in (keys, values, mask, sinks, qk_scale, v_scale, chosen):
        if tensor is not None:
            addresses |= tensor.data_ptr()
    planned, is_aligned = memo.of_step, not addresses & 15
    if (
        planned is None
        or planned.stream != planned.device.current_stream()
        or (planned.stream and torch.cuda.is_current_stream_capturing())
    ):
        planned = _plan(store, context, exact, query, scoring, new, own, return_lse, memo.of_signature, is_aligned)
        memo.of_step = planned
    _, device, shape, shared, (key_strides, value_strides, query_strides), room, launches = planned
    if device.index >= 0 and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return attend(store, context, exact, query, scoring, new, own, return_lse, memo)

    output = query.new_empty(*shape)
    lse = query.new_empty(shape[:3], dtype=torch.float32) if return_lse else None
    memory, extras = ((pages, constants, firsts, recents, marks), shared), (mask, sinks, qk_scale, v_scale, chosen)
    tuples = memory, (keys, key_strides), (values, value_strides), (query, query_strides), extras, output, lse, room
    hook = RUNTIME.launch_enter_hook  # A profiler's.
    for count, general, numbers, direct, numbers_and_facts in launches:
        if direct and is_aligned and not getattr(hook, "calls", hook):
            direct(*(tuples[:count] + numbers_and_facts))
        else:
            general(tuples[:count], numbers)
    return output if lse is None else (output, lse)


def _plan(
    store: Store,
    context: Context,
    exact: Exact | None,
    query: Tensor,
    scoring: Scoring,
    new: Pair | None,
    own: Pair | None,
    return_lse: bool,
    kept: dict[Any, Any],
    is_aligned: bool,
) -> _Planned:
    """`kept` has what earlier steps found for this signature."""
    layout, device, (batch, query_heads, steps, _) = store.layout, describe(query.device), query.shape
    scale, softcap, sinks, mask, causal_window, is_latent, chosen, qk_scale, v_scale = scoring
    window, columns = context.window, context.columns
    memory, counts = _describe_context(store, context, exact)
    keys, values = new or own or (None, None)
    scratch, stream = scratch_of(device), device.current_stream()
    if (strides := kept.get("strides")) is None:
        strides = kept["strides"] = tuple(None if each is None else _strides(each) for each in (keys, values, query))
    # Any split may have chosen the new token, so it must be there beforehand.
    writes, room, launches = new is not None and steps == 1 == new[0].shape[2] and chosen is None, None, []

    def example() -> Arguments:
        extras, lse = (
            (mask, sinks, qk_scale, v_scale, chosen),
            query.new_empty(1, dtype=torch.float32) if return_lse else None,
        )
        states = zip((keys, values, query), strides, strict=True)
        return memory, *states, extras, query.new_empty(1), lse, scratch.take(stream, 0, 0)

    def add(count: int, launcher: Launcher, grid: Grid, numbers: Arguments) -> None:
        direct = None
        if is_aligned and device.capability:  # AMD's kernels also depend on the size of each storage.
            key = launcher, *[part.data_ptr() & 15 if hasattr(part, "data_ptr") else part for part in memory[1]]
            if (compiled := kept.get(key)) is None:
                compiled = kept[key] = launcher.compiled_for(example()[:count], numbers)
            direct = bound(compiled, grid, stream)
        launches.append(_Launch(count, partial(launcher, grid, stream), numbers, direct, numbers + launcher.facts))

    if new is not None and not writes and new[0].numel():
        add(3, *_write_launch(store, context, counts, new[0]))  # Several may push others out of the exact tokens.
    if query.numel():
        group, mask_strides = query_heads // layout.heads, (0, 0, 0) if mask is None else _strides(mask)
        rows, is_causal = group * steps if chosen is None else group, causal_window > 0 and steps > 1
        step = (  # The fields of `Step`, which takes longer to build.
            8 if rows <= 8 else min(power_of_two(rows), 128),
            own is not None or (steps > 1 and rows > DECODE_ROWS) or is_latent or chosen is not None,
            writes,
            own is not None,
            is_causal,
            is_causal and (own is None or causal_window < columns),
            mask is not None,
            mask_strides[1] + mask_strides[2] > 0,
            softcap != 0,
            is_latent,
            chosen is not None,
        )
        causal_window = causal_window if 0 < causal_window < POSITION_LIMIT else POSITION_LIMIT
        choices = (0, 0) if chosen is None else chosen.shape[1::2]
        numbers = (*counts, window, columns, group, steps, causal_window, *choices, *mask_strides, scale, softcap)
        if (plan := plans.get((layout, device, step))) is None:
            plan = plans[layout, device, step] = plan_attention(layout, device, Step(*step), example(), numbers)
        launcher, tiling, wanted = plan
        programs = batch * layout.heads * -(-rows // tiling.rows) * (1 if chosen is None else steps)
        blocks = (min(window, columns) if chosen is None else choices[1]) // tiling.block + tiling.last_split_blocks
        splits = min(wanted // programs, blocks // tiling.min_blocks, tiling.most_splits) or 1
        room = scratch.take(stream, programs * splits * tiling.state_floats, (splits > 1) * programs * tiling.tickets)
        add(8, launcher, (programs, splits + tiling.writers, 1), numbers)
    kept_for = None if stream and torch.cuda.is_current_stream_capturing() else stream
    shape = batch, steps, query_heads, output_width(layout, is_latent)
    return _Planned(kept_for, device, shape, memory[1], strides, room, launches)


def _strided(states: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    states = with_contiguous_rows(states)
    return states, _strides(states)


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    """The first three. Along an axis of size 1 it is 0, so that the axis broadcasts and needs no other kernel."""
    sizes, strides = tensor.shape, tensor.stride()
    return strides[0] * (sizes[0] > 1), strides[1] * (sizes[1] > 1), strides[2] * (sizes[2] > 1)


def _describe_context(store: Store, context: Context, exact: Exact | None) -> tuple[Arguments, Arguments]:
    """What `open_head` takes: the layer's own tensors with what layers share, and the counts."""
    _, pages, constants, _ = store
    table, length, _, origin, _, _, shifts = context
    lengths = lengths_stride = firsts = firsts_stride = recents = marks = None
    page_count, firsts_count, recents_count = pages.shape[0], 0, 0
    if isinstance(length, Tensor):
        lengths, lengths_stride, length = length, length.ndim, 0
    if exact is not None:
        firsts, recents, marks = exact
        firsts_count, recents_count = firsts.shape[0], recents.shape[0]
        firsts_stride = firsts.stride(0) * (firsts_count > 1)
    shared = pages.stride(0) * (page_count > 1), firsts_stride, table, lengths, lengths_stride, shifts
    counts = page_count, firsts_count, recents_count, table.shape[1], min(max(length, 0), POSITION_LIMIT), origin
    return ((pages, constants, firsts, recents, marks), shared), counts
