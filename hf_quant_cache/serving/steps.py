"""One forward pass over a ragged batch: which tokens decode, which are chunks of prompts, and what each attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from ..ops import Context, Exact, Scoring, Store
from ..ops.arguments import NO_WINDOW, Pair
from ..storage import SHORT_STEP
from ..storage.fixed import round_trip

# A request's row is its blocks, then -1, and last its `recent_from` and its slot in `Recents`.
EXTRA_COLUMNS = 2


class Sequences(NamedTuple):
    """Some requests, the same for all layers of one kind."""

    block_table: Tensor  # Of our pages.
    marks: Tensor  # See `Exact`.
    lengths: int | Tensor  # After the step.


class Chunk(NamedTuple):
    """Several new tokens of one request."""

    tokens: slice  # Among the batch's.
    request: Sequences


class Step(NamedTuple):
    window: int
    decoding: Sequences | None  # The requests with one new token.
    decoding_tokens: Tensor | None  # int64 [those requests]. None: all the batch's.
    chunks: Sequence[Chunk] = ()


class Layer(NamedTuple):
    store: Store
    firsts: Tensor | None
    recents: Tensor | None

    def context(self, sequences: Sequences, window: int) -> Context:
        exact = (
            None if self.firsts is None or self.recents is None else Exact(self.firsts, self.recents, sequences.marks)
        )
        table, lengths = sequences.block_table, sequences.lengths
        # Columns only bound the positions here, but the reference backend builds them all.
        columns = (
            lengths
            if isinstance(lengths, int)
            else int(lengths.max())
            if self.store.backend == "reference"
            else NO_WINDOW - 1
        )
        return Context(table, lengths, window, 0, columns, exact)


def from_rows(rows: Tensor, lengths: int | Tensor, parts: int, ring_blocks: int | None) -> Sequences:
    """Nothing is read on the host, so a CUDA graph can replay this."""
    blocks = rows[:, :-EXTRA_COLUMNS][:, :ring_blocks]
    pages = blocks[:, :, None] * parts + torch.arange(parts, dtype=torch.int32, device=rows.device)
    marks = torch.stack([torch.zeros_like(rows[:, 0]), rows[:, -2], rows[:, 0], rows[:, -1]], 1)
    return Sequences(pages.flatten(1), marks, lengths)


def mixed_step(everyone: Sequences, spans: Sequence[tuple[int, int]], window: int) -> Step:
    """`spans` has each request's past and new tokens. The batch holds the new ones in a row, and then padding."""
    starts = list(accumulate((new for _, new in spans), initial=0))
    chunks = [
        Chunk(
            slice(start, start + new), Sequences(everyone.block_table[row, None], everyone.marks[row, None], past + new)
        )
        for row, (start, (past, new)) in enumerate(zip(starts, spans, strict=False))
        if new > 1
    ]
    decoding = [(row, starts[row], past + 1) for row, (past, new) in enumerate(spans) if new == 1]
    if not decoding:
        return Step(window, None, None, chunks)
    rows, tokens, lengths = torch.tensor(decoding).T.contiguous().to(everyone.marks.device, non_blocking=True)
    return Step(window, Sequences(everyone.block_table[rows], everyone.marks[rows], lengths), tokens, chunks)


@dataclass
class Tally:
    """Of one forward pass."""

    updates: int = 0
    attended_updates: int = 0
    fused_calls: int = 0


class Update(NamedTuple):
    """A layer's new keys and values `[1, heads, tokens, dim]`, and where they belong."""

    layer: Layer
    step: Step
    states: Pair
    rounds: bool  # Whether a long chunk sees its own tokens quantized, as compressed-tensors' hook would show them.
    tally: Tally


def attend(update: Update, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
    """The query is `[1, heads, tokens, dim]`, and the result `[1, tokens, heads, dim]`.

    With `writes` the kernel first stores all new tokens but the long chunks, which `write_long_chunks` does.
    """
    step, (keys, values) = update.step, update.states
    update.tally.attended_updates += writes
    if step.decoding is not None and step.decoding_tokens is None:
        return _decode(update, query, scoring, writes)
    output = query.new_zeros(1, query.shape[2], query.shape[1], values.shape[3])
    for tokens, request in step.chunks:
        own = update._replace(states=(keys[:, :, tokens], values[:, :, tokens]))
        output[:, tokens] = _prefill(own, request, query[:, :, tokens], scoring, writes)
    if (chosen := step.decoding_tokens) is not None:
        own = update._replace(states=(keys[:, :, chosen], values[:, :, chosen]))
        output[:, chosen] = _decode(own, query[:, :, chosen], scoring, writes)
    return output


def write_long_chunks(update: Update) -> None:
    """Only after their last reader: this overwrites recent tokens, and may lap a ring."""
    layer, step, (keys, values) = update[:3]
    for tokens, request in step.chunks:
        if (count := tokens.stop - tokens.start) > SHORT_STEP:
            ops.write(layer.store, _chunk_context(update, request, count), keys[:, :, tokens], values[:, :, tokens])


def _decode(update: Update, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
    layer, step, (keys, values) = update[:3]
    assert step.decoding is not None
    context = layer.context(step.decoding, step.window)
    new = (keys.transpose(0, 2), values.transpose(0, 2)) if writes else None
    return _fused(update, context, query.transpose(0, 2), scoring, new=new).transpose(0, 1)


def _prefill(update: Update, request: Sequences, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
    store, window, tokens = update.layer.store, update.step.window, query.shape[2]
    context, scoring = _chunk_context(update, request, tokens), scoring._replace(causal_window=window)
    if tokens <= SHORT_STEP:
        return _fused(update, context, query, scoring, new=update.states if writes else None)
    own, past = round_trip(store, *update.states) if update.rounds else update.states, context.length - tokens
    is_plain = not past and tokens <= window and not scoring.softcap and scoring.sinks is None
    if is_plain and (query.is_cpu or query.dtype != torch.float32):  # There, torch has a kernel for grouped heads.
        output = scaled_dot_product_attention(query, *own, is_causal=True, scale=scoring.scale, enable_gqa=True)
        return output.transpose(1, 2)
    return _fused(update, context._replace(length=past, window=window - 1), query, scoring, own=own)


def _fused(update: Update, context: Context, query: Tensor, scoring: Scoring, **tokens: Pair | None) -> Tensor:
    # As in `generate`, the first chunk of a prompt does not count: it reads no codes.
    update.tally.fused_calls += isinstance(context.length, Tensor) or context.length > 0
    return ops.attend(update.layer.store, context, query, scoring, **tokens)


def _chunk_context(update: Update, request: Sequences, tokens: int) -> Context:
    return update.layer.context(request, min(update.step.window - 1 + tokens, NO_WINDOW))
