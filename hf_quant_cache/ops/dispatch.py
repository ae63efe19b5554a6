"""The operations, eager or traced, on whichever backend serves the store."""

from typing import Any, overload

import torch
from torch import Tensor

from . import traced
from .arguments import Context, Pair, Scoring, Store
from .checks import check_context, check_states, mask_problem, query_problem
from .loading import kernels
from .plan import attend_or_raise


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    """Quantize `keys` and `values` `[batch, heads, tokens, width]` into the positions just before `context.length`.

    A sequence that is longer than `origin + columns` is left as it is. The window is ignored. A token gets no codes
    if it has no slot, or if its page is missing or so old that a newer one has its entry in the table; without a page
    it may be exact all the same. Writing one token twice changes nothing. `reference/writing.py` has the centres.
    """
    check_context(store, context, context.exact)
    check_states(store, context.block_table.shape[0], keys, values)
    if torch.compiler.is_compiling():
        traced.write(*traced.flatten(store, context), keys.detach(), values.detach())
    else:
        kernels(store.backend).write(store, context, keys, values)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Quantize `keys` and `values` `[tokens, heads, width]` into `slots` `[tokens]` of pages that have no centres."""
    layout, device = store.layout, store.pages.device
    if slots.ndim != 1 or slots.dtype != torch.int64 or slots.device != device:
        raise ValueError(f"The slots must be int64 [tokens] on {device}, got {slots.dtype} {list(slots.shape)}.")
    for name, states, side in (("keys", keys, layout.keys), ("values", values, layout.values)):
        shape = [len(slots), layout.heads, side.width]
        if list(states.shape) != shape or states.dtype != layout.dtype or states.device != device:
            raise ValueError(
                f"The {name} must be {shape} in {layout.dtype} on {device}, "
                f"got {list(states.shape)} in {states.dtype} on {states.device}."
            )
    kernels(store.backend).scatter(store, slots, keys, values)


def read(store: Store, context: Context, wanted: tuple[bool, bool] = (True, True)) -> Pair:
    """The keys and the values `[batch, heads, columns, width]`, zero where not live. An unwanted side is None."""
    check_context(store, context, context.exact)
    if torch.compiler.is_compiling():
        return traced.read(*traced.flatten(store, context))
    return kernels(store.backend).read(store, context, wanted)


@overload
def attend(
    store: Store, context: Context, query: Tensor, scoring: Scoring, new: Pair | None = None, own: Pair | None = None
) -> Tensor: ...
@overload
def attend(
    store: Store,
    context: Context,
    query: Tensor,
    scoring: Scoring,
    new: Pair | None = None,
    own: Pair | None = None,
    *,
    return_lse: bool,
) -> Any: ...
def attend(
    store: Store,
    context: Context,
    query: Tensor,
    scoring: Scoring,
    new: Pair | None = None,
    own: Pair | None = None,
    *,
    return_lse: bool = False,
) -> Any:
    """Attention over the codes, as `[batch, query length, heads, value width]`. A row that sees nothing is zero.

    This plans anew, so layers that share a context are faster on one `Plan`.

    Args:
        query: `[batch, heads, query length, key width]`, of any length. `heads` is a multiple of the store's.
        new: up to `TILE` tokens to `write` first.
        own: in place of `new`, one token for each query row, which are not stored. They follow the stored ones, from
            position `context.length`, and are read as they are.
        return_lse: also return the natural log of each softmax's denominator, sink included, as float32
            `[batch, query length, heads]`. It is minus infinity for a row with neither a token nor a sink.
    """
    if not torch.compiler.is_compiling():
        return attend_or_raise(store, context, query, scoring, new, own, return_lse)
    if new is not None:
        write(store, context, *new)
    operation = traced.attend_with_lse if return_lse else traced.attend
    return operation(*traced.flatten(store, context), query, *scoring[:7], *(own or (None, None)))


def attention_problem(store: Store, context: Context, query: Tensor, scoring: Scoring) -> str | None:
    """Why `attend` cannot take these arguments, if it cannot. Unlike a `Plan`, this can be traced."""
    problem = query_problem(store, context.block_table.shape[0], query, scoring)
    return problem if problem or scoring.mask is None else mask_problem(query, scoring.mask, context.columns)
