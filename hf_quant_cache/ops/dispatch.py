"""One signature per operation. Each backend is a module with these four functions, less the checks."""

import torch
from torch import Tensor

from ..formats import MODEL_DTYPES
from . import traced
from .arguments import POSITION_LIMIT, Context, Exact, Pair, Scoring, Store
from .backends import kernels


def write(store: Store, context: Context, keys: Tensor, values: Tensor) -> None:
    """Quantize `keys` and `values` `[batch, heads, tokens, width]` into the positions just before `context.length`.

    A sequence that is longer than `origin + columns` is left as it is. The window is ignored. A token gets no codes
    if it has no slot, or if its page is missing or so old that a newer one has its entry in the table; without a page
    it may be exact all the same. Writing one token twice changes nothing. `reference/writing.py` has the centres.
    """
    check_context(store, context)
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
    check_context(store, context)
    if torch.compiler.is_compiling():
        return traced.read(*traced.flatten(store, context))
    return kernels(store.backend).read(store, context, wanted)


def attend(
    store: Store, context: Context, query: Tensor, scoring: Scoring, new: Pair | None = None, own: Pair | None = None
) -> Tensor:
    """Attention over the codes, as `[batch, query length, heads, value width]`. A row that sees nothing is zero.

    It checks nothing, since a short step's time is mostly Python's: ask `attention_problem` first.

    Args:
        query: `[batch, heads, query length, key width]`, of any length. `heads` is a multiple of the store's.
        new: up to `TILE` tokens to `write` first.
        own: in place of `new`, one token for each query row, which are not stored. They follow the stored ones, from
            position `context.length`, and are read as they are.
    """
    if not torch.compiler.is_compiling():
        return kernels(store.backend).attend(store, context, query, scoring, new, own)
    if new is not None:
        write(store, context, *new)
    return traced.attend(*traced.flatten(store, context), query, *scoring[:5], *(own or (None, None)))


class Plan:
    """One step's attention, for all the layers that share its `context`, whose `exact` is None."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def attend(
        self,
        store: Store,
        exact: Exact | None,
        query: Tensor,
        scoring: Scoring,
        new: Pair | None = None,
        own: Pair | None = None,
    ) -> Tensor | str:
        """`attend` on one layer, or the reason why the kernels cannot take these arguments."""
        context = self.context._replace(exact=exact)
        return attention_problem(store, context, query, scoring) or attend(store, context, query, scoring, new, own)


def attention_problem(store: Store, context: Context, query: Tensor, scoring: Scoring) -> str | None:
    """Why `attend` cannot take these arguments, if it cannot."""
    if query.ndim != 4 or query.dtype not in MODEL_DTYPES:
        return f"The query must be a 4-D float32, bfloat16 or float16 tensor, got {query.dtype} {tuple(query.shape)}."
    layout, device, mask, sinks = store.layout, store.pages.device, scoring.mask, scoring.sinks
    batch, heads, query_length, width = query.shape
    if batch != context.block_table.shape[0] or heads % layout.heads or width != layout.keys.width:
        return f"The query {tuple(query.shape)} does not fit the stored keys."
    if mask is not None:
        shape = mask.shape
        fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] in (1, heads) and shape[2] in (1, query_length)
        if not fits or shape[3] != context.columns or not (mask.dtype == torch.bool or mask.dtype in MODEL_DTYPES):
            return f"The mask must be bool or float and broadcast to {(batch, heads, query_length, context.columns)}."
        if mask.device != device:
            return f"The mask must be on the store's device, {device}."
    if sinks is not None and (sinks.shape != (heads,) or sinks.dtype not in MODEL_DTYPES):
        return f"There must be one float sink for each of the {heads} query heads."
    if query.device != device or (sinks is not None and sinks.device != device):
        return f"The query and sinks must be on the store's device, {device}."
    return None


def check_states(store: Store, batch: int, keys: Tensor, values: Tensor) -> None:
    layout, device, tokens = store.layout, store.pages.device, keys.shape[2] if keys.ndim == 4 else 0
    for name, states, side in (("keys", keys, layout.keys), ("values", values, layout.values)):
        is_alike = states.dtype == layout.dtype and states.device == device
        if states.shape != (batch, layout.heads, tokens, side.width) or not is_alike:
            raise ValueError(
                f"The cache holds {name} of shape [{batch}, {layout.heads}, tokens, {side.width}] in {layout.dtype} on "
                f"{device}, but got {list(states.shape)} in {states.dtype} on {states.device}."
            )


def check_context(store: Store, context: Context) -> None:
    table, length, window, origin, columns, exact, _, shifts = context
    device = store.pages.device
    if window < 0 or origin < 0 or columns < 0 or window + origin + columns >= POSITION_LIMIT:
        raise ValueError(f"A window, an origin and columns must be positive, and below {POSITION_LIMIT} together.")
    is_table = table.ndim == 2 and table.shape[1] > 0 and table.dtype == torch.int32 and table.is_contiguous()
    if not is_table or table.device != device:
        raise ValueError("The block table must be contiguous int32 [batch, entries] on the store's device.")
    if (exact is None) != (store.layout.centre_dtype is None):
        raise ValueError("Pages with centres need exact tokens, and other pages take none.")
    if isinstance(length, Tensor):
        fits = length.shape in ((), table.shape[:1]) and length.is_contiguous()
        if not fits or length.dtype != torch.int64 or length.device != device:
            raise ValueError("A length must be an int, or contiguous int64 [] or [batch] on the store's device.")
    if shifts is not None:
        fits = shifts.shape == table.shape[:1] and shifts.is_contiguous()
        if not fits or shifts.dtype != torch.int32 or shifts.device != device:
            raise ValueError("The shifts must be contiguous int32 [batch] on the store's device.")
