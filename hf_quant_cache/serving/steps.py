"""One forward pass over a ragged batch: where its tokens go, and what each of them attends to.

Every token attends to codes, its own included. So a request's answer does not depend on how its prompt was cut into
chunks, on whose pages it shares, or on whether it was evicted.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import ops
from ..ops import Span, Store
from .prefill import Scoring, causal_attention


class Request(NamedTuple):
    pages: list[int]  # Under a sliding window they are a ring, with position `p` at `p % window`.
    past: int
    new: int


class Chunk(NamedTuple):
    """Several new tokens of one request."""

    rows: slice  # Among the batch's tokens.
    past: int
    end: int
    table: Tensor  # int32 [1, pages]


class Step(NamedTuple):
    """The same for all layers of one kind."""

    window: int | None
    slots: Tensor  # int64 [tokens]; negative for a token that is not stored.
    decoding: Span | None  # Of the requests with one new token.
    decoding_rows: Tensor | None  # int64 [those requests], their tokens. None: all the batch's.
    chunks: Sequence[Chunk]


def decode_step(table: Tensor, lengths: Tensor, page_tokens: int, window: int | None) -> Step:
    """One new token for each row of `table`. Nothing is read on the host, so a CUDA graph can replay it."""
    rows = torch.arange(len(table), device=table.device)
    slots = _slots(table, rows, (lengths - 1).clamp(min=0), page_tokens, window)
    return Step(window, slots, _decoding_span(table, lengths, page_tokens, window), None, ())


def mixed_step(
    requests: Sequence[Request], tokens: int, page_tokens: int, window: int | None, device: torch.device
) -> Step:
    """The `requests`' new tokens one after another, then padding up to `tokens`."""
    pages = [torch.tensor(request.pages, dtype=torch.int32) for request in requests]
    table = pad_sequence(pages, batch_first=True, padding_value=-1)
    counts = torch.tensor([request.new for request in requests])
    ends = counts + torch.tensor([request.past for request in requests])
    stops = counts.cumsum(0)
    owners = torch.repeat_interleave(counts)
    positions = torch.arange(len(owners)) + (ends - stops)[owners]
    slots = _slots(table, owners, positions, page_tokens, window)
    if window is not None:  # A chunk that laps the ring would write slots twice.
        slots[positions < ends[owners] - window] = -1
    slots = torch.nn.functional.pad(slots, (0, tokens - len(slots)), value=-1)

    is_decoding = counts == 1
    on_host = slots, table, table[is_decoding], ends[is_decoding], stops[is_decoding] - 1
    slots, table, decoding_table, lengths, rows = (tensor.to(device, non_blocking=True) for tensor in on_host)
    starts = accumulate((request.new for request in requests), initial=0)
    chunks = [
        Chunk(slice(start, start + new), past, past + new, table[index : index + 1])
        for index, (start, (_, past, new)) in enumerate(zip(starts, requests, strict=False))
        if new > 1
    ]
    decoding = _decoding_span(decoding_table, lengths, page_tokens, window) if len(rows) else None
    return Step(window, slots, decoding, rows, chunks)


def append_and_attend(
    store: Store, step: Step, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> Tensor:
    """Store the new `keys` and `values`, and attend. All tensors, and the result, are `[tokens, heads, dim]`."""
    if step.decoding is not None and step.decoding_rows is None:
        ops.scatter(store, step.slots, keys, values)
        return ops.attend(store, step.decoding, query[:, :, None], None, *scoring)[:, 0]

    output = query.new_zeros(*query.shape[:2], values.shape[2])

    def attend_chunk(chunk: Chunk, history: Sequence[Tensor]) -> None:
        output[chunk.rows] = causal_attention(query[chunk.rows], history[0], history[1], step.window, scoring)

    in_order = []
    for chunk in step.chunks:
        if step.window is None or chunk.end <= step.window:
            in_order.append(chunk)
        else:  # Its tokens are about to overwrite some that they attend to.
            attend_chunk(chunk, _wrapping_history(store, chunk, step.window, keys[chunk.rows], values[chunk.rows]))
    ops.scatter(store, step.slots, keys, values)
    for chunk in in_order:
        attend_chunk(chunk, ops.dequantize(store, Span(chunk.end, chunk.end, 0, chunk.end, chunk.table)))
    if step.decoding is not None:
        rows = step.decoding_rows
        output[rows] = ops.attend(store, step.decoding, query[rows][:, :, None], None, *scoring)[:, 0]
    return output


def _slots(table: Tensor, rows: Tensor, positions: Tensor, page_tokens: int, window: int | None) -> Tensor:
    if window is not None:
        positions = positions % window
    return table[rows, positions // page_tokens].long() * page_tokens + positions % page_tokens


def _decoding_span(table: Tensor, lengths: Tensor, page_tokens: int, window: int | None) -> Span:
    """A single query does not care in which order a ring holds its window."""
    columns = table.shape[1] * page_tokens
    return Span(lengths if window is None else lengths.clamp(max=window), columns, 0, columns, table)


def _wrapping_history(store: Store, chunk: Chunk, window: int, keys: Tensor, values: Tensor) -> list[Tensor]:
    """The ring's tokens in order, then the chunk's own, rounded as if they had been stored."""
    held, count = min(chunk.past, window), len(keys)
    pages = -(-count // store.page_tokens)
    scratch = store.map_pages(lambda tensor: tensor.new_empty((pages, *tensor.shape[1:])))
    ops.scatter(scratch, torch.arange(count, device=store.device), keys, values)
    table = torch.arange(pages, dtype=torch.int32, device=store.device)[None]
    new = ops.dequantize(scratch, Span(count, count, 0, count, table))
    ring = ops.dequantize(store, Span(held, held, 0, held, chunk.table))
    oldest = (chunk.past - held) % window
    return [torch.cat([old[:, :, oldest:], old[:, :, :oldest], added], 2) for old, added in zip(ring, new, strict=True)]
