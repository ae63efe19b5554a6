"""What the plans and launches need to know of a GPU, as Triton's driver reports it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import triton
from triton.compiler import make_backend
from triton.runtime import driver


@dataclass(frozen=True, eq=False)  # There is one of each, so it hashes fast.
class Device:
    place: torch.device
    capability: int  # NVIDIA's, such as 90. For any other target 0.
    multiprocessors: int
    shared_bytes: int  # That one program may use.
    warp_threads: int
    compiler: Any  # Triton's backend for it. None in the interpreter.
    current_stream: Callable[[], int]
    # Triton launches on the current GPU, which under `device_map` need not be this one. -1 if there is no other.
    index: int

    @property
    def is_interpreted(self) -> bool:
        return self.compiler is None


@cache
def describe(place: torch.device) -> Device:
    if triton.knobs.runtime.interpret:
        return Device(place, 0, 2, 1 << 20, 32, None, int, -1)
    with torch.cuda.device(place if place.type == "cuda" else -1):
        target, index = driver.active.get_current_target(), driver.active.get_current_device()
        properties = driver.active.utils.get_device_properties(index)
    return Device(
        place,
        target.arch if target.backend == "cuda" else 0,
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
        target.warp_size,
        make_backend(target),
        partial(driver.active.get_current_stream, index),
        index if place.type == "cuda" and torch.cuda.device_count() > 1 else -1,
    )
