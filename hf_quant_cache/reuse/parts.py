"""One sequence of a cache as the parts that a store keeps, and back. Pages are copied as bytes, so nothing is rounded.

`START` has the layers' shapes and the exact first tokens. Each window's layers, and all that grow, have a part for
each page. `STATES` has what cannot be cropped, at one position.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

from ..cache import CompressedTensorsCache, saved_states
from ..cache.layer import QuantizedLayer
from ..ops.layout import TILE, Layout
from ..storage import PAGE_TOKENS, Policy, Sequences
from ..storage.records import with_room
from ..storage.table import NO_PAGE
from .memory import Part

START, STATES = "start", "states"
GROWING = "pages"  # Every text has these, if only empty ones, so they tell how far it is known.

_PAGES_AT_ONCE = 32


def kinds_of(cache: CompressedTensorsCache) -> dict[str, Policy]:
    """By the name of their pages' part."""
    return {GROWING: Policy()} | {kind_of(layer.policy): layer.policy for layer in cache._quantized_layers()}


def kind_of(policy: Policy) -> str:
    return GROWING if policy.window is None else f"window {policy.window}"


class Source(Protocol):
    """One sequence, of a cache or of continuous batching. It is valid until that changes."""

    kinds: list[str]
    first_page: dict[str, int]  # That each kind still holds.
    page_bytes: dict[str, int]

    def pages(self, kind: str, wanted: Sequence[tuple[int, int]]) -> Iterator[Part]:
        """For each page's number and count of tokens. Only the last may be less than full."""

    def start(self) -> Part: ...


class Row:
    """The `Source` for one sequence of a cache."""

    def __init__(self, cache: CompressedTensorsCache, row: int) -> None:
        cache._settle()
        self._cache, self._row = cache, row
        self._layers = {kind: list[QuantizedLayer]() for kind in kinds_of(cache)}
        for layer in cache._quantized_layers():
            if layer.is_initialized:
                self._layers[kind_of(layer.policy)].append(layer)
        self._owners, self.kinds = cache._owners.of, list(self._layers)
        self._pages = {sequences: self._held(sequences) for sequences in cache._owners.all()}
        self.first_page, self.page_bytes = dict[str, int](), dict[str, int]()
        for kind, layers in self._layers.items():
            self.first_page[kind] = max((min(self._pages[self._owners[each.index]]) for each in layers), default=0)
            self.page_bytes[kind] = sum(layout.heads * layout.page_bytes for layout in map(self._layout, layers))
        self.length = next(iter(self._pages)).slots(cache._length())[row]

    def pages(self, kind: str, wanted: Sequence[tuple[int, int]]) -> Iterator[Part]:
        full = [page for page, count in wanted if count == PAGE_TOKENS]
        runs = [(full[at : at + _PAGES_AT_ONCE], PAGE_TOKENS) for at in range(0, len(full), _PAGES_AT_ONCE)]
        for numbers, count in (*runs, *(([page], count) for page, count in wanted[len(full) :])):
            columns = [torch.empty(len(numbers), 0, dtype=torch.uint8, device="cpu")]
            for layer in self._layers[kind]:
                sequences = self._owners[layer.index]
                with sequences.pool.lock:
                    pages = sequences.pool.stores[layer.index].pages[[self._pages[sequences][n] for n in numbers]].cpu()
                columns += [pages[:, :, span].flatten(1) for span in _spans(self._layout(layer), count)]
            yield from ({"bytes": page.clone()} for page in torch.cat(columns, 1))

    def start(self) -> Part:
        shapes = {}
        for layer in (layer for layers in self._layers.values() for layer in layers):
            layout = self._layout(layer)
            widths = [side.width for side in layout.sides]
            shapes[layer.index] = layout.index, layout.heads, widths, str(layout.dtype)[6:], layer.latent_widths
        return _as_part(shapes, self._exact(0))

    def states(self) -> Part:
        descriptions, tensors = {}, self._exact(1)
        for index, layer in enumerate(self._cache.layers):
            descriptions[index], own = saved_states.describe(layer)
            tensors |= {f"{index}.{name}": tensor[self._row : self._row + 1] for name, tensor in own.items()}
        sequences = next(iter(self._pages))
        recent_from = sequences.exact.oldest_recent(sequences.slots(sequences.length))[self._row]
        return _as_part([descriptions, recent_from], tensors)

    def _exact(self, which: int) -> Part:
        """The first tokens, or the recent ones."""
        held = {index: sequences.exact.layers[index] for index, sequences in self._owners.items()}
        return {str(index): exact[which][self._row] for index, exact in held.items() if exact is not None}

    def _layout(self, layer: QuantizedLayer) -> Layout:
        return self._owners[layer.index].pool.stores[layer.index].layout

    def _held(self, sequences: Sequences) -> dict[int, int]:
        entries, first = sequences.held_pages(sequences.length, sequences.oldest)
        return {first + int(at): int(entries[self._row, at]) for at in np.flatnonzero(entries[self._row] != NO_PAGE)}


@torch.inference_mode(False)
@torch.no_grad()
def restore(
    cache: CompressedTensorsCache,
    device: torch.device,
    length: int,
    start: Part,
    pages: Mapping[str, Sequence[tuple[int, Part]]],
    states: Part | None,
) -> bool:
    """Into an empty cache. `pages` has each kind's last ones, with the count of tokens that each was stored with.

    Returns False, with the cache still empty, if this device lays its pages out in another way.
    """
    owners, (descriptions, recent_from) = dict[str, Sequences](), _data_in(states) if states else ({}, length)
    for index, (layout, heads, widths, dtype, _) in (shapes := _data_in(start)).items():
        layer = cache.layers[int(index)]
        empty = (torch.empty(1, heads, 0, width, dtype=getattr(torch, dtype), device=device) for width in widths)
        if (store := layer.new_store(*empty)).layout.index != layout:
            return False
        if (kind := kind_of(layer.policy)) not in owners:
            origin = ((length - 1) // PAGE_TOKENS + 1 - len(pages[kind])) * PAGE_TOKENS
            owners[kind] = with_room(layer.policy, [0], device, origin, length)
            owners[kind].exact.mark([0], [recent_from])
        owners[kind].add_layer(layer.index, store)
        if (exact := owners[kind].exact.layers[layer.index]) is not None:
            exact.firsts.copy_(start[index])
            exact.recents.copy_(states[index]) if states else exact.recents.zero_()
    for kind, sequences in owners.items():
        _fill(sequences, pages[kind])
        cache._owners.adopt(sequences)
    for index, (*_, latent_widths) in shapes.items():
        layer = cache.layers[int(index)]
        layer.latent_widths = latent_widths and tuple(latent_widths)
        layer.record_anew()
        if cache.offloading:
            layer.offload()
    for index, description in descriptions.items():
        own = {
            name.removeprefix(f"{index}."): each
            for name, each in (states or {}).items()
            if name.startswith(f"{index}.")
        }
        saved_states.restore(cache.layers[int(index)], description, own, device, length)
    return True


def _fill(sequences: Sequences, pages: Sequence[tuple[int, Part]]) -> None:
    targets = torch.tensor(sequences.held_pages(sequences.length, sequences.oldest)[0][0], device=sequences.device)
    full = len(pages) - (pages[-1][0] < PAGE_TOKENS)
    runs = [slice(at, min(at + _PAGES_AT_ONCE, full)) for at in range(0, full, _PAGES_AT_ONCE)]
    for run in (*runs, *[slice(full, None)] * (full < len(pages))):
        rows, at = torch.stack([part["bytes"] for _, part in pages[run]]).to(sequences.device), 0
        for layer in sorted(sequences.layers):
            store = sequences.pool.stores[layer]
            for span in _spans(store.layout, pages[run][0][0]):
                size = store.layout.heads * (span.stop - span.start)
                store.pages[targets[run], :, span] = rows[:, at : at + size].unflatten(1, (store.layout.heads, -1))
                at += size


@cache
def _spans(layout: Layout, tokens: int) -> list[slice]:
    """Of one head's bytes in a page, all but the tiles that so many tokens do not reach."""
    is_kept = np.ones(layout.page_bytes, bool)
    for side in layout.sides:
        codes = is_kept[side.codes_at : side.codes_at + PAGE_TOKENS * side.row_bytes]
        codes[-(-tokens // TILE) * TILE * side.row_bytes :] = False
    edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))


def _as_part(data: Any, tensors: Part) -> Part:
    text = torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)
    copies = {name: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, each in tensors.items()}
    return copies | {"json": text}


def _data_in(part: Part) -> Any:
    return json.loads(part["json"].numpy().tobytes())
