"""One forward pass over a ragged batch: which tokens decode, which are chunks of prompts, and what each attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from ..ops import Context, Exact, Scoring, Store
from ..ops.arguments import NO_WINDOW, Pair
from ..storage import Step, plan_step
from ..storage.step import round_trip

# A request's row is its blocks, then -1, and last its `recent_from` and its slot in `Recents`.
EXTRA_COLUMNS = 2


class Requests(NamedTuple):
    """Some requests that take one step, the same for all layers of a kind."""

    tokens: slice | Tensor | None  # Theirs among the batch's: a chunk's, int64 [requests] if they decode, or all.
    marks: Tensor  # See `Exact`.
    step: Step


class Batch(NamedTuple):
    window: int
    decoding: Requests | None  # Those with one new token.
    chunks: Sequence[Requests] = ()  # One each.


class Layer(NamedTuple):
    store: Store
    firsts: Tensor | None
    recents: Tensor | None

    def exact(self, requests: Requests) -> Exact | None:
        return None if self.firsts is None or self.recents is None else Exact(self.firsts, self.recents, requests.marks)


def table_and_marks(rows: Tensor, parts: int, ring_blocks: int | None) -> tuple[Tensor, Tensor]:
    """Nothing is read on the host, so a CUDA graph can replay this."""
    blocks = rows[:, :-EXTRA_COLUMNS][:, :ring_blocks]
    pages = blocks[:, :, None] * parts + torch.arange(parts, dtype=torch.int32, device=rows.device)
    return pages.flatten(1), torch.stack([torch.zeros_like(rows[:, 0]), rows[:, -2], rows[:, 0], rows[:, -1]], 1)


def decode_step(table: Tensor, lengths: Tensor, window: int, is_reference: bool) -> Step:
    # Columns only bound the positions here, but the reference backend builds them all.
    return plan_step(Context(table, lengths, window, 0, int(lengths.max()) if is_reference else NO_WINDOW - 1), 1)


def mixed_batch(
    table: Tensor, marks: Tensor, spans: Sequence[tuple[int, int]], window: int, is_reference: bool
) -> Batch:
    """`spans` has each request's past and new tokens. The batch holds the new ones in a row, and then padding."""
    starts = list(accumulate((new for _, new in spans), initial=0))
    chunks = [
        Requests(
            slice(start, start + new),
            marks[row, None],
            plan_step(Context(table[row, None], past + new, window, 0, past + new), new),
        )
        for row, (start, (past, new)) in enumerate(zip(starts, spans, strict=False))
        if new > 1
    ]
    decoding = [(row, starts[row], past + 1) for row, (past, new) in enumerate(spans) if new == 1]
    if not decoding:
        return Batch(window, None, chunks)
    rows, tokens, lengths = torch.tensor(decoding).T.contiguous().to(marks.device, non_blocking=True)
    return Batch(window, Requests(tokens, marks[rows], decode_step(table[rows], lengths, window, is_reference)), chunks)


@dataclass
class Tally:
    """Of one forward pass."""

    updates: int = 0
    attended_updates: int = 0
    fused_calls: int = 0


class Update(NamedTuple):
    """A layer's new keys and values `[1, heads, tokens, dim]`, and where they belong."""

    layer: Layer
    batch: Batch
    states: Pair
    rounds: bool  # Whether a long chunk sees its own tokens quantized, as compressed-tensors' hook would show them.
    tally: Tally


def attend(update: Update, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
    """The query is `[1, heads, tokens, dim]`, and the result `[1, tokens, heads, dim]`.

    With `writes` the kernel first stores all new tokens but the long chunks, which `write_long_chunks` does.
    """
    (window, decoding, chunks), (keys, values) = update.batch, update.states
    update.tally.attended_updates += writes
    if decoding is not None and decoding.tokens is None:
        return _decode(update, decoding, query, scoring, writes)
    output = query.new_zeros(1, query.shape[2], query.shape[1], values.shape[3])
    for requests in (*chunks, *filter(None, [decoding])):
        tokens: Any = requests.tokens
        own, rows = update._replace(states=(keys[:, :, tokens], values[:, :, tokens])), query[:, :, tokens]
        if requests is decoding:
            output[:, tokens] = _decode(own, requests, rows, scoring, writes)
        else:
            output[:, tokens] = _prefill(own, requests, rows, scoring._replace(causal_window=window), writes)
    return output


def write_long_chunks(update: Update) -> None:
    """Only after their last reader: this overwrites recent tokens, and may lap a ring."""
    layer, batch, (keys, values) = update[:3]
    for chunk in batch.chunks:
        if chunk.step.is_long:
            context = chunk.step.written._replace(exact=layer.exact(chunk))
            ops.write(layer.store, context, keys[:, :, chunk.tokens], values[:, :, chunk.tokens])


def _decode(update: Update, requests: Requests, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
    new = (update.states[0].transpose(0, 2), update.states[1].transpose(0, 2)) if writes else None
    return _fused(update, requests, query.transpose(0, 2), scoring, new=new).transpose(0, 1)


def _prefill(update: Update, chunk: Requests, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
    step = chunk.step
    if not step.is_long:
        return _fused(update, chunk, query, scoring, new=update.states if writes else None)
    own = round_trip(update.layer.store, *update.states) if update.rounds else update.states
    is_plain = not step.read.length and step.tokens <= scoring.causal_window and not scoring.softcap
    if is_plain and scoring.sinks is None and (query.is_cpu or query.dtype != torch.float32):  # torch has a kernel.
        output = scaled_dot_product_attention(query, *own, is_causal=True, scale=scoring.scale, enable_gqa=True)
        return output.transpose(1, 2)
    return _fused(update, chunk, query, scoring, own=own)


def _fused(update: Update, requests: Requests, query: Tensor, scoring: Scoring, **tokens: Any) -> Tensor:
    step = requests.step
    assert step.launches is not None
    # As in `generate`, the first chunk of a prompt does not count: it reads no codes.
    update.tally.fused_calls += isinstance(step.read.length, Tensor) or step.read.length > 0
    output = step.launches.attend(update.layer.store, update.layer.exact(requests), query, scoring, **tokens)
    if isinstance(output, str):
        raise ValueError(f"This model's attention cannot be paged. {output}")
    return output
