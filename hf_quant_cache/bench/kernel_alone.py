"""One layer's decode attention: beside SDPA at its fastest and the memory's own speed, and over pages of each size."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..ops.huge_pages import with_huge_pages
from .layers import Layers, Shape
from .measuring import beside_first, interleaved, per_call
from .report import Row

COLD_BYTES = 256 << 20
_FORMATS = ("int8", "fp8", "int4", "int3", "int2")
_PAGE_SIZES = (16, 32, 64)  # Serving cuts larger ones into pages of 64.
# Which of torch's reductions comes closest to the memory's speed depends on the machine.
_READS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": Tensor.sum,
    "max": Tensor.amax,
    "dot": lambda memory: memory.dot(memory),
}


@torch.no_grad()
def copy_bandwidth(device: torch.device, rounds: int, size: int = 1 << 30) -> float:
    """GB/s, read plus written: the faster of a plain copy and an element-wise kernel."""
    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)
    copies = {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}
    runs = {name: lambda copy=copy: [copy() for _ in range(8)] for name, copy in copies.items()}
    interleaved(runs, 1, device)
    return 8 * 2 * size / min(timing.median for timing in interleaved(runs, rounds, device).values()) / 1e6


@torch.no_grad()
def time_kernels(shape: Shape, dtype: torch.dtype, device: torch.device, rounds: int, cold_bytes: int) -> Iterator[Row]:
    """A row for each kernel: attention alone, beside a pass that only reads, and with storing the new token."""
    layers = Layers(shape, dtype, device, cold_bytes)
    ours = {code: layers.quantized(code) for code in _FORMATS}
    ours["int8, pages of 16"] = layers.quantized("int8", 16, is_shuffled=True)
    sdpa = layers.unquantized(*(() if device.type == "cuda" else (torch.float32,)), torch.bfloat16)
    kernels = ours | sdpa
    memory = with_huge_pages(torch.empty(layers.count, ours["int8"].bytes_read // 4, device=device)).normal_()
    runs = {name: kernel.attend for name, kernel in kernels.items()}
    runs |= {f"{name} step": kernel.step for name, kernel in kernels.items()}
    runs |= {name: partial(layers.walk, memory, read) for name, read in _READS.items()}
    timings = per_call(runs, layers.calls, rounds, device)
    read_gb_per_s = memory[0].nbytes / min(timings[name].median for name in _READS) / 1e6
    best_sdpa = min(sdpa, key=lambda name: timings[name].median)
    for name in (*ours, best_sdpa):
        gb_per_s = kernels[name].bytes_read / timings[name].median / 1e6
        yield shape._asdict() | {
            "kernel": name,
            "ms": timings[name]._asdict(),
            "speed_over_sdpa": timings[best_sdpa].median / timings[name].median,
            "speed_over_int8": timings["int8"].median / timings[name].median,
            "gb_per_s": gb_per_s,
            "share_of_read": gb_per_s / read_gb_per_s,
            "ms_with_append": timings[f"{name} step"]._asdict(),
        }


@torch.no_grad()
def time_page_sizes(
    shape: Shape, dtype: torch.dtype, device: torch.device, rounds: int, cold_bytes: int
) -> Iterator[Row]:
    """What a block table costs: dynamic int8 in shuffled pages, beside pages in order."""
    layers = Layers(shape, dtype, device, cold_bytes)
    runs = {"contiguous": layers.quantized("int8").attend}
    runs |= {str(size): layers.quantized("int8", size, is_shuffled=True).attend for size in _PAGE_SIZES}
    for name, columns in beside_first(per_call(runs, layers.calls, rounds, device)).items():
        yield shape._asdict() | {"pages": name} | columns
