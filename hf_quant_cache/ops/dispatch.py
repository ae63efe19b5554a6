"""One signature per operation: check the arguments, then run the store's backend."""

import torch
from torch import Tensor

from ..formats import MODEL_DTYPES, Scheme
from . import traced
from .backends import choose_backend, kernels
from .store import (
    CAPACITY_STEP,
    MAX_ATTENTION_WIDTH,
    POSITION_LIMIT,
    TICKETS,
    TILE,
    Span,
    Store,
    allocate_plane,
    batch_size,
)


def allocate(schemes: tuple[Scheme, Scheme], keys: Tensor, values: Tensor, pages: int, page_tokens: int) -> Store:
    """An empty store for states like `keys` and `values` `[batch, heads, tokens, width]`."""
    if keys.ndim != 4 or values.ndim != 4 or keys.shape[:3] != values.shape[:3]:
        raise ValueError(
            "Keys and values must be [batch, heads, tokens, dim] and differ only in dim, "
            f"got {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    if values.dtype not in MODEL_DTYPES or keys.dtype != values.dtype:
        raise ValueError(
            f"Keys and values must both be float32, bfloat16 or float16, got {keys.dtype} and {values.dtype}."
        )
    if page_tokens <= 0 or page_tokens % TILE:
        raise ValueError(f"A page must hold a multiple of {TILE} tokens, got {page_tokens}.")
    backend = choose_backend(keys.device)
    return Store(
        allocate_plane(schemes[0], keys, pages, page_tokens),
        allocate_plane(schemes[1], values, pages, page_tokens),
        keys.dtype,
        _new_tickets(backend, keys.device),
        backend,
    )


def moved(store: Store, device: torch.device) -> Store:
    """A copy on `device`, served by that device's kernels."""
    backend = choose_backend(device)
    store = store.map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"))
    return store._replace(tickets=_new_tickets(backend, device), backend=backend)


def append(store: Store, span: Span, keys: Tensor, values: Tensor) -> None:
    """Quantize `keys` and `values` `[batch, heads, tokens, width]` into the positions just before `span.end`."""
    _check_span(store, span)
    check_states(store, batch_size(store, span), keys, values)
    if torch.compiler.is_compiling():
        traced.append(*traced.flatten(store, span), keys.detach(), values.detach())
    else:
        kernels(store.backend).append(store, span, keys, values)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Quantize `keys` and `values` `[tokens, heads, width]` into `slots` `[tokens]`, counted through all the pages."""
    if slots.ndim != 1 or slots.dtype != torch.int64 or slots.device != store.device:
        raise ValueError(f"The slots must be int64 [tokens] on {store.device}, got {slots.dtype} {list(slots.shape)}.")
    for name, states, plane in (("keys", keys, store.keys), ("values", values, store.values)):
        shape = [len(slots), store.heads, plane.width]
        if list(states.shape) != shape or states.dtype != store.dtype or states.device != slots.device:
            raise ValueError(
                f"The {name} must be {shape} in {store.dtype} on {slots.device}, "
                f"got {list(states.shape)} in {states.dtype} on {states.device}."
            )
    kernels(store.backend).scatter(store, slots, keys, values)


def dequantize(store: Store, span: Span, new: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """The keys and values `[batch, heads, span.columns, width]`, zero where not live.

    `new` keys and values are appended first, by the same kernel.
    """
    _check_span(store, span)
    if torch.compiler.is_compiling():
        if new is not None:
            append(store, span, *new)
        return traced.dequantize(*traced.flatten(store, span))
    if new is not None:
        check_states(store, batch_size(store, span), *new)
    return kernels(store.backend).dequantize(store, span, *(new or (None, None)))


def attend(
    store: Store,
    span: Span,
    query: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention over the codes, returned as `[batch, steps, heads, value_width]`. A row that sees nothing is zero.

    Args:
        query: `[batch, heads, steps, key_width]`; `heads` is a multiple of the store's.
        mask: `[batch | 1, heads | 1, steps | 1, span.columns]`, bool (True attends) or added to the scores.
            Without one, every step sees every live position.
        scale: multiplies the scores; by default `key_width ** -0.5`.
        softcap: the scores become `softcap * tanh(scores / softcap)` before the mask.
        sinks: `[heads]`, one more logit in each softmax, which has no value.
    """
    _check_span(store, span)
    if problem := attention_problem(store, span, query, mask, sinks):
        raise ValueError(problem)
    return attend_unchecked(store, span, query, mask, scale, softcap, sinks)


def attend_unchecked(
    store: Store,
    span: Span,
    query: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For callers that have asked `attention_problem` already: a short step's time is mostly Python's."""
    arguments = (query, mask, query.shape[3] ** -0.5 if scale is None else float(scale), float(softcap or 0), sinks)
    if torch.compiler.is_compiling():
        return traced.attend(*traced.flatten(store, span), *arguments)
    return kernels(store.backend).attend(store, span, *arguments)


def attention_problem(store: Store, span: Span, query: Tensor, mask: Tensor | None, sinks: Tensor | None) -> str | None:
    """Why `attend` cannot take these arguments, if it cannot."""
    if query.ndim != 4 or query.dtype not in MODEL_DTYPES:
        return f"The query must be a 4-D float32, bfloat16 or float16 tensor, got {query.dtype} {tuple(query.shape)}."
    batch, heads, steps, width = query.shape
    if batch != batch_size(store, span) or heads % store.heads or width != store.keys.width:
        return f"The query {tuple(query.shape)} does not fit the stored keys."
    if max(width, store.values.width) > MAX_ATTENTION_WIDTH:
        return f"Fused attention takes heads up to {MAX_ATTENTION_WIDTH} wide."
    if mask is not None:
        shape = mask.shape
        fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] in (1, heads) and shape[2] in (1, steps)
        if not fits or shape[3] != span.columns or not (mask.dtype == torch.bool or mask.dtype in MODEL_DTYPES):
            return f"The mask must be bool or float and broadcast to {(batch, heads, steps, span.columns)}."
    if sinks is not None and (sinks.shape != (heads,) or sinks.dtype not in MODEL_DTYPES):
        return f"There must be one float sink for each of the {heads} query heads."
    device = store.device
    if query.device != device or any(extra is not None and extra.device != device for extra in (mask, sinks)):
        return f"The query, mask and sinks must be on the store's device, {device}."
    return None


def check_states(store: Store, batch: int, keys: Tensor, values: Tensor) -> None:
    expected = (batch, store.heads, keys.shape[2] if keys.ndim == 4 else 0)
    device = store.device
    for name, states, plane in (("keys", keys, store.keys), ("values", values, store.values)):
        if states.shape != (*expected, plane.width) or states.dtype != store.dtype or states.device != device:
            raise ValueError(
                f"The cache holds {name} of shape [{batch}, {store.heads}, tokens, {plane.width}] in {store.dtype} on "
                f"{device}, but got {list(states.shape)} in {states.dtype} on {states.device}."
            )


def _check_span(store: Store, span: Span) -> None:
    end, reach, origin, columns, table = span
    if reach < 0 or origin < 0 or columns < 0 or reach + origin + columns >= POSITION_LIMIT:
        raise ValueError(f"A span's reach, origin and columns must be positive, and below {POSITION_LIMIT} together.")
    if table is None:
        if store.page_tokens % CAPACITY_STEP or min(reach, columns) > store.page_tokens:
            raise ValueError(f"Without a block table, a page must be a multiple of {CAPACITY_STEP} and hold the span.")
    elif store.overlay is not None:
        raise ValueError("An overlay belongs to one sequence, so it cannot be used with a block table.")
    elif table.ndim != 2 or table.dtype != torch.int32 or not table.is_contiguous() or table.device != store.device:
        raise ValueError("The block table must be contiguous int32 [batch, pages] on the store's device.")
    if isinstance(end, Tensor):
        fits = end.shape in ((), (batch_size(store, span),)) and end.is_contiguous()
        if not fits or end.dtype != torch.int64 or end.device != store.device:
            raise ValueError("A span's end must be an int, or contiguous int64 [] or [batch] on the store's device.")


def _new_tickets(backend: str, device: torch.device) -> Tensor:
    return torch.zeros(TICKETS if backend == "triton" else 0, dtype=torch.int32, device=device)
