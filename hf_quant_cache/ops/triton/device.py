"""What the plans need to know of a GPU, as Triton's driver reports it."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
from triton.runtime import driver


@dataclass(frozen=True, eq=False)  # There is one of each, so it hashes fast.
class Device:
    place: torch.device
    capability: int  # NVIDIA's, such as 90. For any other target 0.
    multiprocessors: int
    shared_bytes: int  # That one program may use.
    warp_threads: int
    is_interpreted: bool = False


@cache
def describe(place: torch.device) -> Device:
    if triton.knobs.runtime.interpret:
        return Device(place, 0, 2, 1 << 20, 32, is_interpreted=True)
    with torch.cuda.device(place if place.type == "cuda" else -1):
        target = driver.active.get_current_target()
        properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
    capability = target.arch if target.backend == "cuda" else 0
    return Device(place, capability, properties["multiprocessor_count"], properties["max_shared_mem"], target.warp_size)
