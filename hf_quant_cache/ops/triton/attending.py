"""Attention's way to its kernel. The first layer of a step plans the launch, and the others only swap addresses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import POSITION_LIMIT, Context, Exact, Memo, Pair, Scoring, Store, output_width
from ..first_use import Variant, guarded, is_capturing, is_checking
from ..reference.attention import attend_to_states
from ..self_check import Trial
from .device import Device, describe
from .launch import RUNTIME, Grid, Launcher, bound, specialisation
from .plans import DECODE_ROWS, AttentionPlan, Step, plan_attention, power_of_two
from .scratch import scratch_of
from .transfers import Arguments, describe_context, read, strides_of, write, write_launch, write_variant

plans: dict[tuple[Any, ...], AttentionPlan] = {}


class _Call(NamedTuple):
    store: Store
    context: Context  # With the layer's exact tokens.
    query: Tensor
    scoring: Scoring
    new: Pair | None  # Only what attention's own launch writes.
    own: Pair | None
    return_lse: bool

    def check(self) -> None:
        Trial.like(self.store, self.context, self.query).attend(*self[2:])

    def dequantized(self) -> Any:
        store, context, query, scoring, new, own, return_lse = self
        if new is not None:
            write(store, context, *new)
        if isinstance(context.length, Tensor) and scoring.mask is own is None and not is_capturing(query.device):
            longest = int(context.length.max()) - context.origin  # The columns may be no more than a bound.
            context = context._replace(columns=max(min(context.columns, longest), 1))
        states: Any = read(store, context, (True, True))
        return attend_to_states(store, context, states, query, scoring, own, return_lse)


class _Direct(NamedTuple):
    """The driver's own launch of a kernel that has passed its check, for aligned tensors."""

    launch: Callable[..., None]
    numbers_and_facts: Arguments


class _Planned(NamedTuple):
    stream: int | None  # None in a CUDA graph, where each launch needs scratch of its own.
    device: Device
    output_shape: tuple[int, ...]
    shared: Arguments  # See `describe_context`.
    strides: Arguments  # Of the keys, the values and the query.
    room: tuple[Tensor, Tensor] | None
    writes_apart: bool  # Whether the new tokens have a launch of their own.
    direct_write: _Direct | None
    direct: _Direct | None
    step: tuple[Any, ...]
    general: Callable[[Arguments], None] | None  # Takes any tensors. None if the kernel is not to be used.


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
    extras, addresses = (mask, sinks, qk_scale, v_scale, chosen), query.data_ptr()
    for tensor in (keys, values, mask, sinks, qk_scale, v_scale, chosen):
        if tensor is not None:
            addresses |= tensor.data_ptr()
    planned = memo.of_step
    if (
        planned is None
        or planned.stream != planned.device.current_stream()
        or (planned.stream and torch.cuda.is_current_stream_capturing())
    ):
        call = _Call(store, context._replace(exact=exact), query, scoring, new, own, return_lse)
        planned = memo.of_step = _plan(call, memo.of_signature, not addresses & 15)
    _, device, shape, shared, strides, room, writes_apart, direct_write, direct, step, general = planned
    if device.index >= 0 and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return attend(store, context, exact, query, scoring, new, own, return_lse, memo)

    memory, hook = ((pages, constants, firsts, recents, marks), shared), RUNTIME.launch_enter_hook  # A profiler's.
    key_part, value_part = (keys, strides[0]), (values, strides[1])
    is_direct = not (addresses & 15 or getattr(hook, "calls", hook))
    if writes_apart:
        if not (is_direct and direct_write and _is_launched(direct_write, memory, key_part, value_part)):
            write(store, context._replace(exact=exact), keys, values)  # type: ignore[arg-type]
        new, key_part, value_part = None, _NO_STATES, _NO_STATES
    output = query.new_empty(*shape)
    lse = query.new_empty(shape[:3], dtype=torch.float32) if return_lse else None
    tuples = memory, key_part, value_part, (query, strides[2]), extras, output, lse, room
    result = output if lse is None else (output, lse)
    if is_direct and direct:
        try:
            direct[0](*(tuples + direct[1]))
            return result
        except Exception:  # The general way meets it again, and deals with it.
            pass
    if not output.numel():
        return result
    call = _Call(store, context._replace(exact=exact), query, scoring, new, own, return_lse)
    if general is None:
        return call.dequantized()
    return guarded(
        _variant(store, device, step, tuples), call.check, lambda: general(tuples) or result, call.dequantized
    )


_NO_STATES = None, None


def _is_launched(direct: _Direct, *tuples: Any) -> bool:
    try:
        direct.launch(*tuples, *direct.numbers_and_facts)
    except Exception:  # As in `attend`.
        return False
    return True


def _variant(store: Store, device: Device, step: tuple[Any, ...], tuples: Arguments) -> Variant:
    return Variant(device.place, "attention", store.layout, (step, specialisation(device, tuples)))


def _plan(call: _Call, kept: dict[Any, Any], is_aligned: bool) -> _Planned:
    """`kept` has what earlier steps found for this signature."""
    store, context, query, scoring, new, own, return_lse = call
    layout, device, (batch, query_heads, steps, _) = store.layout, describe(query.device), query.shape
    scale, softcap, sinks, mask, causal_window, is_latent, chosen, qk_scale, v_scale = scoring
    window, columns = context.window, context.columns
    memory, counts = describe_context(store, context, context.exact)
    keys, values = new or own or (None, None)
    scratch, stream = scratch_of(device), device.current_stream()
    if (strides := kept.get("strides")) is None:
        strides = kept["strides"] = tuple(None if each is None else strides_of(each) for each in (keys, values, query))
    states = (keys, strides[0]), (values, strides[1])
    # Several new tokens may push others out of the exact ones, and any split may have chosen a single one.
    writes_apart = new is not None and not (steps == 1 == new[0].shape[2] and chosen is None)
    form = is_aligned, *[part.data_ptr() & 15 if hasattr(part, "data_ptr") else part for part in memory[1]]
    direct_write = direct = general = room = None

    def direct_launch(compiled: Any, launcher: Launcher, grid: Grid, numbers: Arguments) -> _Direct | None:
        is_direct = compiled and is_aligned and device.capability  # AMD's kernels also depend on each storage's size.
        return _Direct(bound(compiled, grid, stream), numbers + launcher.facts) if is_direct else None

    if new is not None and writes_apart:
        if new[0].numel() and device.capability:
            launcher, grid, numbers = write_launch(store, context, counts, new[0])
            if (compiled := kept.get(("write", form))) is None:
                compiled = kept["write", form] = guarded(
                    write_variant(store, launcher, (memory, *states)),
                    lambda: Trial.like(store, context).write(new),
                    partial(launcher.compiled_for, (memory, *states), numbers),
                    lambda: None,
                )
            direct_write = direct_launch(compiled, launcher, grid, numbers)
        call, states = call._replace(new=None), (_NO_STATES, _NO_STATES)

    group, mask_strides = query_heads // layout.heads, (0, 0, 0) if mask is None else strides_of(mask)
    rows, is_causal = group * steps if chosen is None else group, causal_window > 0 and steps > 1
    step = (  # The fields of `Step`, which takes longer to build.
        8 if rows <= 8 else min(power_of_two(rows), 128),
        own is not None or (steps > 1 and rows > DECODE_ROWS) or is_latent or chosen is not None,
        call.new is not None,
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
    if (found := kept.get((step, form))) is None and query.numel():
        lse = query.new_empty(1, dtype=torch.float32) if return_lse else None
        extras = mask, sinks, qk_scale, v_scale, chosen
        example = memory, *states, (query, strides[2]), extras, query.new_empty(1), lse, scratch.take(stream, 0, 0)
        load = partial(_load, store, device, step, example, numbers)
        found = kept[step, form] = guarded(_variant(store, device, step, example), call.check, load, lambda: None)
    if found is not None:
        (launcher, tiling, wanted), compiled = found
        programs = batch * layout.heads * -(-rows // tiling.rows) * (1 if chosen is None else steps)
        blocks = (min(window, columns) if chosen is None else choices[1]) // tiling.block + tiling.last_split_blocks
        splits = blocks if is_checking.get() else wanted // programs  # A check should reach the merge's second level.
        splits = min(splits, blocks // tiling.min_blocks, tiling.most_splits) or 1
        room = scratch.take(stream, programs * splits * tiling.state_floats, (splits > 1) * programs * tiling.tickets)
        grid = programs, splits + tiling.writers, 1
        direct, general = (
            direct_launch(compiled, launcher, grid, numbers),
            partial(launcher, grid, stream, numbers=numbers),
        )
    kept_for = None if stream and torch.cuda.is_current_stream_capturing() else stream
    shape = batch, steps, query_heads, output_width(layout, is_latent)
    return _Planned(
        kept_for, device, shape, memory[1], strides, room, writes_apart, direct_write, direct, step, general
    )


def _load(
    store: Store, device: Device, step: tuple[Any, ...], example: Arguments, numbers: Arguments
) -> tuple[AttentionPlan, Any]:
    """The plan, and its compiled kernel for such arguments."""
    if (plan := plans.get(key := (store.layout, device, step))) is None:
        plan = plans[key] = plan_attention(store.layout, device, Step(*step), example, numbers)
    return plan, None if device.is_interpreted else plan.launch.compiled_for(example, numbers)
