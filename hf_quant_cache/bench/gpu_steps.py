"""One layer's step on a GPU, with storing its tokens, beside bfloat16 SDPA at its fastest. Both run as CUDA graphs."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from ..formats import STORED_TYPES, Scheme
from ..ops.allocation import empty_exact
from ..ops.backends import choose_backend
from ..ops.self_check import sample_layout
from ..storage import PAGE_TOKENS, SHORT_STEP
from .host_time import time_host
from .measuring import graphed, interleaved
from .report import Row


class Sizes(NamedTuple):
    heads: int
    group: int
    width: int
    contexts: tuple[int, ...]  # Of decode steps. The last two give the time per context token.
    long_step: int
    long_context: int
    cold_bytes: int  # A run walks this much in separate layers, as a model does, so that the GPU's cache is no help.
    least_calls: int  # In a graph of decode steps, whose own launch is timed too.


LLAMA = Sizes(8, 4, 128, (256, 512, 1024, 2048, 4096, 8192, 32768, 131072), 512, 32768, 256 << 20, 32)
TOY = Sizes(1, 2, 32, (30, 70), 17, 40, 1, 1)
_MAX_LAYERS = 128


class Work:
    """Steps of `steps` tokens after `context` others, through several layers. Each method gives a run of `calls`."""

    def __init__(self, sizes: Sizes, device: torch.device, context: int, steps: int = 1, batch: int = 1) -> None:
        like: dict[str, Any] = {"dtype": torch.bfloat16, "device": device}
        self._states = torch.randn(2, batch, sizes.heads, context + steps, sizes.width, **like)
        self._new = self._states[:, :, :, context:].clone()
        self._query = torch.randn(batch, sizes.heads * sizes.group, steps, sizes.width, **like)
        self._layers = min(math.ceil(sizes.cold_bytes / (self._states.numel() / 2)), _MAX_LAYERS)  # At 4 bits.
        self._context, self._steps = context, steps
        self.calls = self._layers if steps > SHORT_STEP else max(self._layers, sizes.least_calls)

    def quantized(self, dtype: str) -> Callable[[], None]:
        _, batch, _, length, width = self._states.shape
        scheme, pages = Scheme(STORED_TYPES[dtype]), batch * -(-length // PAGE_TOKENS)
        first = ops.allocate((scheme, scheme), self._states[0], self._states[1], pages, PAGE_TOKENS, centred=True)
        table = torch.arange(pages, dtype=torch.int32, device=self._query.device).view(batch, -1)
        exact = empty_exact(first.layout, table.new_tensor([[0, 0, row, row] for row in range(batch)]))
        after = ops.Context(table, length, length, 0, length, exact)
        before = after._replace(length=self._context)
        ops.write(first, before, *self._states[:, :, :, : self._context])
        stores = [first._replace(pages=first.pages.clone()) for _ in range(self._layers)]
        new, scoring = (self._new[0], self._new[1]), ops.Scoring(width**-0.5, causal_window=length)

        def run() -> None:
            for call in range(self.calls):
                store = stores[call % self._layers]
                if self._steps > SHORT_STEP:
                    ops.attend(store, before, self._query, scoring, own=new)
                    ops.write(store, after, *new)
                else:
                    ops.attend(store, after, self._query, scoring, new)

        return run

    def unquantized(self) -> dict[str, Callable[[], None]]:
        """Each form of SDPA that works here. It gets no mask, and stores keys and values in one launch."""
        caches = [self._states.clone() for _ in range(self._layers)]
        packed = self._query.view(len(self._query), self._states.shape[2], -1, self._query.shape[3])

        def run(backend: SDPBackend, query: Tensor) -> None:
            with sdpa_kernel(backend):
                for call in range(self.calls):
                    cache = caches[call % self._layers]
                    cache[:, :, :, self._context :].copy_(self._new)
                    scaled_dot_product_attention(query, cache[0], cache[1], enable_gqa=query is not packed)

        forms: dict[str, Callable[[], None]] = {}
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            for name, query in (("packed", packed), ("grouped", self._query)):
                with warnings.catch_warnings(action="ignore"):
                    try:
                        run(backend, query)
                    except RuntimeError:
                        continue
                forms[f"sdpa {backend.name.split('_')[0].lower()} {name}"] = partial(run, backend, query)
        if not forms:
            raise ValueError("This GPU has no fused SDPA for bfloat16 to compare with.")
        return forms


@torch.no_grad()
def time_steps(
    dtypes: Sequence[str], sizes: Sizes, device: torch.device, rounds: int, context: int, steps: int = 1
) -> Iterator[Row]:
    """A row for the fastest SDPA, and one for each of `dtypes`."""
    work = Work(sizes, device, context, steps)
    sdpa = work.unquantized()
    runs = {
        name: graphed(run, device) for name, run in (sdpa | {name: work.quantized(name) for name in dtypes}).items()
    }
    timings = {name: timing.per(work.calls) for name, timing in interleaved(runs, rounds, device).items()}
    best = min(sdpa, key=lambda name: timings[name].median)
    for name in (best, *dtypes):
        relative = timings[name].median / timings[best].median
        yield {
            "context": context,
            "step": steps,
            "cache": name,
            "ms": timings[name]._asdict(),
            "relative_time": relative,
        }


def summary(dtypes: Sequence[str], rows: Sequence[Row]) -> Iterator[Row]:
    """The three figures that sum up the rows of `time_steps`. Without rows, each says why it is missing."""
    names = ("context_token_over_sdpa", "break_even_context", "long_step_over_sdpa")
    for dtype in dtypes:
        ours = [row for row in rows if row["cache"] == dtype]
        yield {"cache": dtype} | dict(zip(names, _figures(ours) if ours else ["needs a GPU"] * 3, strict=True))


def _figures(rows: Sequence[Row]) -> tuple[float, int | str, float]:
    decoding = sorted((row for row in rows if row["step"] == 1), key=lambda row: row["context"])
    (ours, theirs), (more_ours, more_theirs) = (
        (row["ms"]["median"], row["ms"]["median"] / row["relative_time"]) for row in decoding[-2:]
    )
    last_loss = max((row["context"] for row in decoding if row["relative_time"] > 1), default=0)
    break_even = next((row["context"] for row in decoding if row["context"] > last_loss), f"over {last_loss}")
    long_step = next(row["relative_time"] for row in rows if row["step"] > 1)
    return round((more_ours - ours) / (more_theirs - theirs), 3), break_even, round(long_step, 3)


def gpu_tables(
    dtypes: Sequence[str], device: torch.device, rounds: int, is_toy: bool
) -> Iterator[tuple[str, list[Row]]]:
    """Named tables, each as soon as it is measured. A toy run goes through the steps on any device."""
    sizes, rows = TOY if is_toy else LLAMA, []
    if device.type == "cuda":  # A format whose kernels fail their check has had its warning, and is left out.
        layouts = {name: sample_layout(STORED_TYPES[name], True, sizes.heads, sizes.width) for name in dtypes}
        dtypes = [name for name, layout in layouts.items() if choose_backend(device, layout) == "triton"]
    if device.type == "cuda" or is_toy:
        for case in (*((context, 1) for context in sizes.contexts), (sizes.long_context, sizes.long_step)):
            table = list(time_steps(dtypes, sizes, device, rounds, *case))
            rows += table
            yield "gpu_steps", table
    yield "gpu_summary", list(summary(dtypes, rows))
    yield "host", time_host(dtypes, device, rounds)
