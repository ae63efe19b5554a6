"""Writing and reading: each operation gathers a kernel's arguments, sizes its grid and launches it."""

from functools import partial
from typing import Any

from torch import Tensor

from .. import reference
from ..arguments import POSITION_LIMIT, Context, Exact, Store, empty_states, with_contiguous_rows
from ..first_use import Variant, guarded
from ..self_check import Trial
from .device import describe
from .launch import Grid, Launcher, specialisation
from .plans import read_launcher, scatter_launcher, write_launcher
from .scratch import scratch_of

Arguments = tuple[Any, ...]


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    if not keys.numel():
        return
    memory, counts = describe_context(store, context, context.exact)
    launch, grid, numbers = write_launch(store, context, counts, keys)
    scratch_of(launch.device)  # A prompt comes before any CUDA graph, which would own what is allocated in it.
    tuples = memory, _strided(keys), _strided(values)
    guarded(
        write_variant(store, launch, tuples),
        lambda: Trial.like(store, context).write((tuples[1][0], tuples[2][0])),
        partial(launch, grid, launch.device.current_stream(), tuples, numbers),
        partial(reference.write, store, context, keys, values),
    )


def write_variant(store: Store, launch: Launcher, tuples: Arguments) -> Variant:
    return Variant(launch.device.place, "writing", store.layout, specialisation(launch.device, tuples))


def write_launch(store: Store, context: Context, counts: Arguments, keys: Tensor) -> tuple[Launcher, Grid, Arguments]:
    launch, (batch, heads, tokens, _) = write_launcher(store.layout, describe(keys.device)), keys.shape
    part = launch.facts[0].part_tokens
    parts = (tokens + 2 * part - 2) // part  # The first token may be anywhere in its part.
    return launch, (batch * heads * parts, 2, 1), (*counts, context.columns, tokens, parts)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    pages, tokens = store.pages, len(slots)
    if not tokens:
        return
    launch = scatter_launcher(store.layout, describe(pages.device))
    slots, keys, values = map(with_contiguous_rows, (slots, keys, values))
    states = [(side, (0, side.stride(1), side.stride(0))) for side in (keys, values)]
    grid, tuples = (
        (-(-tokens // launch.facts[1].chunk), store.layout.heads, 2),
        ((pages, pages.stride(0), store.constants, slots), *states),
    )
    guarded(
        Variant(pages.device, "scattering", store.layout, specialisation(launch.device, tuples)),
        lambda: Trial.like(store).scatter((slots, keys, values)),
        partial(launch, grid, launch.device.current_stream(), tuples, (len(pages), tokens)),
        partial(reference.scatter, store, slots, keys, values),
    )


def read(store: Store, context: Context, wanted: tuple[bool, bool]) -> tuple[Tensor | None, Tensor | None]:
    keys, values = (
        empty_states(store, context, side) if is_wanted else None
        for side, is_wanted in zip(store.layout.sides, wanted, strict=True)
    )
    table, _, window, origin, columns, exact, shifts = context
    if not (columns and len(table) and any(wanted)):
        return keys, values
    launch = read_launcher(store.layout, describe(table.device))
    block = launch.facts[1].block
    lead = origin % block if shifts is None else block - 1  # Of the first block, before column 0.
    blocks = -(-(lead + columns) // block)
    memory, counts = describe_context(store, context, exact)
    grid, tuples = (len(table) * store.layout.heads * blocks, 2, 1), (memory, (keys, values))

    def run() -> tuple[Tensor | None, Tensor | None]:
        launch(grid, launch.device.current_stream(), tuples, (*counts, window, columns, blocks))
        return keys, values

    variant = Variant(table.device, "reading", store.layout, specialisation(launch.device, tuples))
    return guarded(
        variant, lambda: Trial.like(store, context).read(wanted), run, partial(reference.read, store, context, wanted)
    )


def _strided(states: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    states = with_contiguous_rows(states)
    return states, strides_of(states)


def strides_of(tensor: Tensor) -> tuple[int, int, int]:
    """The first three. Along an axis of size 1 it is 0, so that the axis broadcasts and needs no other kernel."""
    sizes, strides = tensor.shape, tensor.stride()
    return strides[0] * (sizes[0] > 1), strides[1] * (sizes[1] > 1), strides[2] * (sizes[2] > 1)


def describe_context(store: Store, context: Context, exact: Exact | None) -> tuple[Arguments, Arguments]:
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
