"""One layer's step on a GPU, with storing its tokens, beside bfloat16 SDPA at its fastest. Both run as CUDA graphs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..formats import STORED_TYPES
from ..ops.first_use import has_failed
from ..ops.layout import Layout
from ..ops.self_check import sample_layout
from .host_time import time_host
from .layers import Layers, Shape
from .measuring import beside_first, per_call
from .report import Row


class Sizes(NamedTuple):
    heads: int
    group: int
    width: int
    contexts: tuple[int, ...]  # Of decode steps. The last two give the time per context token.
    long_step: int
    long_context: int
    cold_bytes: int  # See `Layers`. Codes of 4 bits are half as many.

    def layers(self, device: torch.device, context: int, steps: int = 1, batch: int = 1) -> Layers:
        shape = Shape(batch, self.heads, self.group, self.width, context + steps)
        return Layers(shape, torch.bfloat16, device, self.cold_bytes, steps)

    def layout(self, dtype: str) -> Layout:
        return sample_layout(STORED_TYPES[dtype], True, self.heads, self.width)


LLAMA = Sizes(8, 4, 128, (256, 512, 1024, 2048, 4096, 8192, 32768, 131072), 512, 32768, 512 << 20)
TOY = Sizes(1, 2, 32, (30, 70), 17, 40, 1)


@torch.no_grad()
def time_steps(
    dtypes: Sequence[str], sizes: Sizes, device: torch.device, rounds: int, context: int, steps: int = 1
) -> Iterator[Row]:
    """A row for the fastest SDPA, and one for each of `dtypes`."""
    layers = sizes.layers(device, context, steps)
    sdpa = layers.unquantized(torch.bfloat16)
    kernels = sdpa | {name: layers.quantized(name) for name in dtypes}
    timings = per_call({name: kernel.step for name, kernel in kernels.items()}, layers.calls, rounds, device)
    best = min(sdpa, key=lambda name: timings[name].median)
    for name, columns in beside_first({name: timings[name] for name in (best, *dtypes)}).items():
        is_torch = name in dtypes and has_failed(torch.empty(0, device=device).device, sizes.layout(name))
        note = "kernel failed" if is_torch else None
        yield {"context": context, "step": steps, "cache": name} | columns | {"note": note}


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
    if device.type == "cuda" or is_toy:
        for case in (*((context, 1) for context in sizes.contexts), (sizes.long_context, sizes.long_step)):
            table = list(time_steps(dtypes, sizes, device, rounds, *case))
            rows += table
            yield "gpu_steps", table
    yield "gpu_summary", list(summary(dtypes, rows))
    yield "host", time_host(dtypes, device, rounds)
