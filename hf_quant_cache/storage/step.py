"""The plan of one step, which all layers of a kind run. `generate` and continuous batching both make it here."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops import Context, Plan, Store
from ..ops.allocation import empty_exact, empty_pages
from ..ops.arguments import Pair
from ..ops.layout import TILE
from .exact import ExactTokens

SHORT_STEP = TILE


class Step(NamedTuple):
    """A short step is stored and then read, as in decoding. A long one reads the codes before it, then itself."""

    tokens: int
    is_first: bool
    is_long: bool
    written: Context  # It ends with the new tokens.
    read: Context
    launches: Plan | None  # None while compiling.


def plan_step(end: Context, tokens: int, is_first: bool = False) -> Step:
    """`end` has the length after the step, the columns of its mask, and the model's window."""
    is_long = is_first or tokens > SHORT_STEP
    written = read = end._replace(window=min(end.window - 1 + tokens, end.columns))
    if is_long:
        read = end._replace(length=end.length - tokens, window=min(end.window - 1, end.columns))
    return Step(tokens, is_first, is_long, written, read, None if torch.compiler.is_compiling() else Plan(read))


def round_trip(like: Store, keys: Tensor, values: Tensor) -> Pair:
    """The states, as they would read from pages like those of `like`."""
    (batch, _, tokens, _), device = keys.shape, keys.device
    pages = batch * max(-(-tokens // like.layout.page_tokens), 1)
    store = like._replace(pages=empty_pages(like.layout, pages, device))
    table = torch.arange(pages, dtype=torch.int32, device=device).view(batch, -1)
    context = Context(
        table, tokens, tokens, 0, tokens, empty_exact(like.layout, ExactTokens([0] * batch, [0] * batch, device).marks)
    )
    ops.write(store, context, keys, values)
    return ops.read(store, context)
