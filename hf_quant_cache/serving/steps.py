"""One forward pass over a ragged batch: which tokens decode, which are chunks of prompts, and what each attends to."""

from collections.abc import Sequence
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


def write_and_attend(layer: Layer, step: Step, query: Tensor, states: Pair, scoring: Scoring, rounds: bool) -> Tensor:
    """All arguments are `[1, heads, tokens, dim]`, and the result `[1, tokens, heads, dim]`.

    With `rounds`, a long chunk sees its own tokens quantized, as compressed-tensors' hook would show them.
    """
    if step.decoding is not None and step.decoding_tokens is None:
        return _decode(layer, step, query, states, scoring)
    output = query.new_zeros(1, query.shape[2], query.shape[1], states[1].shape[3])
    for tokens, request in step.chunks:
        new = states[0][:, :, tokens], states[1][:, :, tokens]
        output[:, tokens] = _prefill(layer, request, step.window, query[:, :, tokens], new, scoring, rounds)
    if (chosen := step.decoding_tokens) is not None:
        new = states[0][:, :, chosen], states[1][:, :, chosen]
        output[:, chosen] = _decode(layer, step, query[:, :, chosen], new, scoring)
    return output


def _decode(layer: Layer, step: Step, query: Tensor, states: Pair, scoring: Scoring) -> Tensor:
    assert step.decoding is not None
    context, new = layer.context(step.decoding, step.window), (states[0].transpose(0, 2), states[1].transpose(0, 2))
    return ops.attend(layer.store, context, query.transpose(0, 2), scoring, new).transpose(0, 1)


def _prefill(
    layer: Layer, request: Sequences, window: int, query: Tensor, states: Pair, scoring: Scoring, rounds: bool
) -> Tensor:
    tokens, scoring = query.shape[2], scoring._replace(causal_window=window)
    context = layer.context(request, min(window - 1 + tokens, NO_WINDOW))
    if tokens <= SHORT_STEP:
        return ops.attend(layer.store, context, query, scoring, new=states)
    own, past = round_trip(layer.store, *states) if rounds else states, context.length - tokens
    is_plain = not past and tokens <= window and not scoring.softcap and scoring.sinks is None
    if is_plain and (query.is_cpu or query.dtype != torch.float32):  # There, torch has a kernel for grouped heads.
        output = scaled_dot_product_attention(query, *own, is_causal=True, scale=scoring.scale, enable_gqa=True)
        output = output.transpose(1, 2)
    else:
        output = ops.attend(layer.store, context._replace(length=past, window=window - 1), query, scoring, own=own)
    ops.write(layer.store, context, *states)  # Only now: it overwrites recent tokens, and may lap a ring.
    return output
