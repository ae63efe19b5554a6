"""The plan of a ragged batch: which tokens decode, which are chunks of prompts, and what each attends to."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops import Context
from ..ops.arguments import NO_WINDOW
from ..storage import Step, plan_step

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


def table_and_marks(rows: Tensor, parts: int, ring_blocks: int | None) -> tuple[Tensor, Tensor]:
    """Nothing is read on the host, so a CUDA graph can replay this."""
    blocks = rows[:, :-EXTRA_COLUMNS][:, :ring_blocks]
    pages = blocks[:, :, None] * parts + torch.arange(parts, dtype=torch.int32, device=rows.device)
    return pages.flatten(1), torch.stack([torch.zeros_like(rows[:, 0]), rows[:, -2], rows[:, 0], rows[:, -1]], 1)


def decode_step(table: Tensor, lengths: Tensor, window: int, is_reference: bool) -> Step:
    # Columns only bound the positions here, but the reference backend builds them all.
    return plan_step(Context(table, lengths, window, 0, int(lengths.max()) if is_reference else NO_WINDOW - 1), 1)


def mixed_batch(
    table: Tensor, marks: Tensor, spans: Sequence[tuple[int, int]], window: int, is_reference: bool, only_chunks: bool
) -> Batch:
    """`spans` has each request's past and new tokens. The batch holds the new ones in a row, and then padding."""
    chunks, decoding, starts = [], [], accumulate((new for _, new in spans), initial=0)
    for row, ((past, new), start) in enumerate(zip(spans, starts, strict=False)):
        if new > 1 or only_chunks:
            step = plan_step(Context(table[row, None], past + new, window, 0, past + new), new)
            chunks.append(Requests(slice(start, start + new), marks[row, None], step))
        else:
            decoding.append((row, start, past + 1))
    if not decoding:
        return Batch(window, None, chunks)
    rows, tokens, lengths = torch.tensor(decoding).T.contiguous().to(marks.device, non_blocking=True)
    return Batch(window, Requests(tokens, marks[rows], decode_step(table[rows], lengths, window, is_reference)), chunks)


def mask_of(spans: Sequence[tuple[int, int]], window: int, ids: Tensor) -> Tensor:
    """bool `[1, 1, tokens, columns]` for the batch's `ids`, over its requests' whole histories in a row."""
    blocks = (ids.new_ones(new, past + new, dtype=torch.bool).tril(past).triu(past + 1 - window) for past, new in spans)
    mask = torch.block_diag(*blocks)
    return pad(mask, (0, 0, 0, ids.shape[1] - len(mask)), value=True)[None, None]
