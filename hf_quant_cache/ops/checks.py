"""What the operations refuse. A problem is returned, since its caller may have another way to attend."""

import torch
from torch import Tensor

from ..formats import MODEL_DTYPES
from .arguments import POSITION_LIMIT, Context, Exact, Pair, Scoring, Store


def query_problem(store: Store, batch: int, query: Tensor, scoring: Scoring, own: Pair | None = None) -> str | None:
    if query.ndim != 4 or query.dtype not in MODEL_DTYPES:
        return f"The query must be a 4-D float32, bfloat16 or float16 tensor, got {query.dtype} {tuple(query.shape)}."
    layout, device, sinks, heads = store.layout, store.pages.device, scoring.sinks, query.shape[1]
    width = layout.keys.width + layout.values.width * scoring.is_latent
    if query.shape[0] != batch or heads % layout.heads or query.shape[3] != width:
        return f"The query {tuple(query.shape)} does not fit the stored keys."
    if own is not None and own[0].shape[2] != query.shape[2]:
        return "A long step has more or fewer queries than keys."
    if sinks is not None and (sinks.shape != (heads,) or sinks.dtype not in MODEL_DTYPES):
        return f"There must be one float sink for each of the {heads} query heads."
    if query.device != device or (sinks is not None and sinks.device != device):
        return f"The query and sinks must be on the store's device, {device}."
    if (chosen := scoring.chosen) is not None:
        fits = chosen.shape[:-1] in ((batch, 1, query.shape[2]), (batch, layout.heads, query.shape[2]))
        if not (fits and chosen.dtype == torch.int32 and chosen.is_contiguous() and chosen.device == device):
            return "Chosen tokens must be contiguous int32 [batch, 1 | heads, steps, count] on the store's device."
        if own is not None:
            return "A long step cannot choose its tokens."
    return None


def mask_problem(query: Tensor, mask: Tensor, columns: int) -> str | None:
    """For a query that has no problem."""
    (batch, heads, steps, _), shape = query.shape, mask.shape
    fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] in (1, heads) and shape[2] in (1, steps)
    if not fits or shape[3] != columns or not (mask.dtype == torch.bool or mask.dtype in MODEL_DTYPES):
        return f"The mask must be bool or float and broadcast to {(batch, heads, steps, columns)}."
    return None if mask.device == query.device else f"The mask must be on the store's device, {query.device}."


def check_states(store: Store, batch: int, keys: Tensor, values: Tensor) -> None:
    layout, device, tokens = store.layout, store.pages.device, keys.shape[2] if keys.ndim == 4 else 0
    for name, states, side in (("keys", keys, layout.keys), ("values", values, layout.values)):
        is_alike = states.dtype == layout.dtype and states.device == device
        if states.shape != (batch, layout.heads, tokens, side.width) or not is_alike:
            raise ValueError(
                f"The cache holds {name} of shape [{batch}, {layout.heads}, tokens, {side.width}] in {layout.dtype} on "
                f"{device}, but got {list(states.shape)} in {states.dtype} on {states.device}."
            )


def check_context(store: Store, context: Context, exact: Exact | None) -> None:
    table, length, window, origin, columns, _, shifts = context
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
