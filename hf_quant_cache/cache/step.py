"""One layer's step: store the new tokens once, and give attention what it should see."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..ops import Context
from ..ops.arguments import Pair
from ..ops.dispatch import check_states
from ..storage import SHORT_STEP, FixedSequences, Sequences, window_start
from ..storage.fixed import round_trip as rounded
from .history import History
from .lazy_states import lazy_pair

if TYPE_CHECKING:
    from .layer import QuantizedLayer


_FULL = "The cache is full: a compiled or captured step does not fit its max_cache_len."


def take_step(
    layer: "QuantizedLayer",
    sequences: Sequences,
    keys: Tensor,
    values: Tensor,
    is_first: bool,
    round_trip: bool,
    in_graph: bool,
) -> Pair:
    check_states(sequences.store, sequences.batch, keys, values)
    tokens, ledger = keys.shape[2], layer.ledger
    if not in_graph:
        layer.check_room(sequences.length + tokens)
    if not torch.compiler.is_compiling():
        ledger.note_change()
        layer.close_loans()
    is_long, own = is_first or tokens > SHORT_STEP, (keys, values)
    if is_long and round_trip:
        own = rounded(sequences.store, keys, values)
    if is_first and not in_graph:
        sequences.append_prompt(keys, values, layer.keep_from)
        return _as_prompt(own, layer.max_cache_len)

    sequences.reserve(tokens, layer.keep_from)
    store, table = sequences.store, None if layer.max_cache_len else sequences.table
    context = _advance(sequences, tokens, in_graph)
    if is_long:
        # It sees the history as it was, so it gets a copy of all that the write replaces.
        seen = store._replace(pages=store.pages.clone()) if sequences.wraps else store
        exact = context.exact and context.exact._replace(recents=context.exact.recents.clone())
        before = context._replace(length=context.length - tokens, exact=exact, counter=None)
        history = History(seen, before, ledger, table, own, in_graph)
    else:
        history = History(store, context, ledger, table, None, in_graph)
    # A short step is stored by the kernel that attends, if that read the last one and no fork can move the pages.
    if not (is_long or in_graph or sequences.is_shared) and ledger.was_fused and ledger.is_in_step:
        ledger.pending, ledger.repeatable = (store, context, keys.detach(), values.detach()), _signature(keys, values)
    else:
        ops.write(store, context, keys, values)
    if not in_graph:
        ledger.was_fused, history.gradient_source = False, layer.gradient_source
    if is_first:
        return _as_prompt(own, layer.max_cache_len)
    return history.views() if layer.fused else history.plain()


def repeat_step(layer: "QuantizedLayer", keys: Tensor, values: Tensor) -> Pair | None:
    """`take_step`, if it is a fused short step just like the last one. On a GPU, Python sets the pace of those."""
    ledger, sequences = layer.ledger, layer.sequences
    is_alike = ledger.was_fused and ledger.is_in_step and ledger.repeatable == _signature(keys, values)
    if not is_alike or torch.is_grad_enabled():
        return None
    assert sequences is not None
    tokens = keys.shape[2]
    if not sequences.is_ready_for(tokens) or (layer.max_cache_len and layer.is_in_graph):
        return None
    store, context = sequences.pool.store, _advance(sequences, tokens, False)
    ledger.changes += 1
    ledger.pending, ledger.was_fused = (store, context, keys, values), False
    return lazy_pair(History(store, context, ledger, None if layer.max_cache_len else sequences.table))


def _signature(keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    return keys.shape, values.shape, keys.dtype, values.dtype, keys.device, values.device


def _advance(sequences: Sequences, tokens: int, in_graph: bool) -> Context:
    """Count the new tokens. The context ends with them, and has the columns that the layer promised the mask."""
    if not isinstance(sequences, FixedSequences):
        origin = window_start(sequences.length, sequences.window)
        sequences.advance(tokens)
        return sequences.context_from(origin)
    window = sequences.limit if sequences.window is None else sequences.window - 1 + tokens * (tokens <= SHORT_STEP)
    if in_graph:
        sequences.has_run_in_graph = True
        torch._assert_async(sequences.counter + tokens <= sequences.limit, _FULL)
        return sequences.context(sequences.counter.add_(tokens), window, 0, sequences.limit)
    sequences.advance(tokens)
    return Context(
        sequences.table.tensor, sequences.length, window, 0, sequences.limit, sequences.exact, sequences.counter
    )


def _as_prompt(states: Pair, columns: int | None) -> Pair:
    keys, values = (side if columns is None else pad(side, (0, 0, 0, columns - side.shape[2])) for side in states)
    return keys.contiguous(), values.contiguous()
