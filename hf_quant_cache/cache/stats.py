"""What `stats()` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..ops.backends import backend_in_use
from ..ops.layout import Layout
from ..storage import PAGE_TOKENS, Owners, Sequences
from ..storage.table import NO_PAGE
from .layer import QuantizedLayer


@dataclass(frozen=True)
class CacheStats:
    allocated_bytes: int  # All pages, spare ones and those of forks too. Linear-attention states are not counted.
    used_bytes: int  # Codes, scales, centres and exact tokens. What several sequences share counts once.
    fused_calls: int  # Attention calls answered from the codes.
    dequantized_calls: int  # Steps, per layer, that built a float copy of the history.
    backend: str | None  # "triton", "cpu" or "reference"; joined by "+" when layers differ; None while empty.
    layer_dtypes: dict[int, str] = field(default_factory=dict)  # What each layer holds now: "int8", "int8/int4", ...
    evicted_tokens: int = 0  # Of each sequence.


def stats_of(owners: Owners, layers: Sequence[QuantizedLayer]) -> CacheStats:
    allocated, used, by_index = 0, 0, {layer.index: layer for layer in layers}
    for sequences in owners.all():
        sequences.catch_up()
        allocated += sum(tensor.untyped_storage().nbytes() for tensor in sequences.tensors())
        used += _used_bytes(sequences, by_index[sequences.layers[0]].first_held())
    calls = [layer.routes.counts() for layer in layers]
    stores = {layer: sequences.pool.stores[layer] for layer, sequences in sorted(owners.of.items())}
    return CacheStats(
        allocated_bytes=allocated if owners.budget is None else owners.budget.allocated(),
        used_bytes=used,
        fused_calls=sum(fused for fused, _ in calls),
        dequantized_calls=sum(dequantized for _, dequantized in calls),
        backend="+".join(sorted(set(map(backend_in_use, stores.values())))) or None,
        layer_dtypes={layer: _name_of(store.layout) for layer, store in stores.items()},
        evicted_tokens=max((sequences.evicted for sequences in owners.all()), default=0),
    )


def _name_of(layout: Layout) -> str:
    return "/".join(dict.fromkeys(side.code_type.name.removesuffix("_fnuz") for side in layout.sides))


def _used_bytes(sequences: Sequences, origin: int) -> int:
    """Of the tokens from `origin` on. A page that several sequences share counts once."""
    if origin >= sequences.length:
        return 0
    with sequences.pool.lock:
        entries, first = sequences.held_pages(sequences.length, origin)
    starts, is_held = (first + np.arange(entries.shape[1])) * PAGE_TOKENS, entries != NO_PAGE
    low, high = (np.array(sequences.slots(position))[:, None] for position in (origin, sequences.length))
    counts = np.minimum(starts + PAGE_TOKENS, high) - np.maximum(starts, low)  # [batch, pages]
    tokens = np.zeros(entries.max(initial=0) + 1, np.int64)
    np.maximum.at(tokens, entries[is_held], counts[is_held])
    filled, pages = int(tokens.sum()), int(np.count_nonzero(tokens))
    return sum(
        each.heads * (filled * each.token_bytes + pages * each.centre_bytes + sequences.batch * each.exact_bytes)
        for each in (sequences.pool.stores[layer].layout for layer in sequences.layers)
    )
