"""The operations on the C kernels."""

import importlib

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..store import NO_SPAN, Span, Store, empty_attention_output, empty_history, with_contiguous_rows

# After torch, so that both share one OpenMP runtime and its threads.
_kernels = importlib.import_module(f"{__name__}._kernels")


def append(store: Store, span: Span, keys: Tensor, values: Tensor) -> None:
    _kernels.transfer(_place(store, span), _capsule(keys), _capsule(values), None, None)


def scatter(store: Store, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    _kernels.scatter(_place(store, NO_SPAN), _capsule(slots), _capsule(keys[None]), _capsule(values[None]))


def dequantize(store: Store, span: Span, keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor]:
    history = empty_history(store, span)
    _kernels.transfer(_place(store, span), _capsule(keys), _capsule(values), *map(to_dlpack, history))
    return history


def attend(
    store: Store,
    span: Span,
    query: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    qk_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    output = empty_attention_output(store, query)
    per_head = _capsule(None if sinks is None else sinks.float()), _capsule(qk_scale), _capsule(v_scale)
    _kernels.attend(_place(store, span), _capsule(query), _capsule(mask), scale, softcap, *per_head, to_dlpack(output))
    return output


def _capsule(tensor: Tensor | None) -> object:
    return None if tensor is None else to_dlpack(with_contiguous_rows(tensor))


def _place(store: Store, span: Span) -> tuple:
    keys, values = store.keys, store.values
    return (
        (to_dlpack(keys.codes), to_dlpack(keys.scales), keys.code_type.kernel_id, keys.width, keys.rotation),
        (to_dlpack(values.codes), to_dlpack(values.scales), values.code_type.kernel_id, values.width, values.rotation),
        to_dlpack(span.end) if isinstance(span.end, Tensor) else span.end,
        span.reach,
        span.origin,
        span.columns,
        _capsule(span.table),
        torch.get_num_threads(),
        store.overlay and (to_dlpack(store.overlay.rows), to_dlpack(store.overlay.marks)),
    )
