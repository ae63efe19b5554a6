"""The operations as custom ops, for `torch.compile`. Eager calls skip these: the dispatcher costs tens of µs."""

import torch
from torch import Tensor

from ..formats import CODE_TYPES, E4M3_FNUZ, MODEL_DTYPES
from .backends import kernels
from .store import Overlay, Plane, Span, Store, empty_attention_output, empty_history

_CODE_TYPE_OF_ID = {code_type.kernel_id: code_type for code_type in (*CODE_TYPES.values(), E4M3_FNUZ)}
# A custom op takes no tuples of mixed kinds, so every op starts with a flattened store and span.
_PLACE = "Tensor{}[] tensors, Tensor? end, Tensor? table, SymInt[] numbers, str backend"

Place = tuple[list[Tensor], Tensor | None, Tensor | None, list[int], str]


def flatten(store: Store, span: Span) -> Place:
    end_tensor, end = (span.end, 0) if isinstance(span.end, Tensor) else (None, span.end)
    numbers = [end, span.reach, span.origin, span.columns, MODEL_DTYPES.index(store.dtype)]
    for plane in (store.keys, store.values):
        numbers += [plane.code_type.kernel_id, plane.width, plane.rotation]
    return store.tensors(), end_tensor, span.table, numbers, store.backend


def _unflatten(
    tensors: list[Tensor], end_tensor: Tensor | None, table: Tensor | None, numbers: list[int], backend: str
) -> tuple[Store, Span]:
    end, reach, origin, columns, dtype = numbers[:5]
    keys = Plane(tensors[0], tensors[1], _CODE_TYPE_OF_ID[numbers[5]], *numbers[6:8])
    values = Plane(tensors[2], tensors[3], _CODE_TYPE_OF_ID[numbers[8]], *numbers[9:11])
    overlay = Overlay(*tensors[5:]) if tensors[5:] else None
    span = Span(end if end_tensor is None else end_tensor, reach, origin, columns, table)
    return Store(keys, values, MODEL_DTYPES[dtype], tensors[4], backend, overlay), span


def _run(name: str, arguments: tuple) -> object:
    store, span = _unflatten(*arguments[:5])
    return getattr(kernels(store.backend), name)(store, span, *arguments[5:])


append = torch.library.custom_op(
    "hf_quant_cache::append",
    lambda *arguments: _run("append", arguments),
    mutates_args=["tensors"],
    schema=f"({_PLACE.format('(a!)')}, Tensor keys, Tensor values) -> ()",
)
dequantize = torch.library.custom_op(
    "hf_quant_cache::dequantize",
    lambda *arguments: _run("dequantize", (*arguments, None, None)),
    mutates_args=[],
    schema=f"({_PLACE.format('')}) -> (Tensor, Tensor)",
)
attend = torch.library.custom_op(
    "hf_quant_cache::attend",
    lambda *arguments: _run("attend", arguments),
    mutates_args=[],  # The tickets are back at zero when it ends.
    schema=f"({_PLACE.format('')}, Tensor query, Tensor? mask, float scale, float softcap, Tensor? sinks) -> Tensor",
)
dequantize.register_fake(lambda *place: empty_history(*_unflatten(*place)))
attend.register_fake(lambda *arguments: empty_attention_output(_unflatten(*arguments[:5])[0], arguments[5]))
