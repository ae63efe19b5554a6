"""The memory under the pages.

A CPU's is reserved as addresses, and the system backs them as they are written, so pages never move. A GPU's is taken
at once: captured graphs hold its addresses, and growing would need the old pages and the new side by side.
"""

import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache_allocators import CachePool


def reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, mmap.mmap | None]:
    """Zeros, and on a CPU the mapping that they lie in."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device), None
    mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=dtype).view(shape), mapping


class SectorPool(CachePool):
    """transformers' free lists, with their memory. If `is_elastic`, a sector that falls free returns to the system."""

    on_demand: Callable[[int], None] | None = None  # Told how many bytes it will hold, before it takes a sector.

    def __init__(self, sectors: int, sector_bytes: int, kinds: int, device: torch.device, is_elastic: bool) -> None:
        # transformers sets two sectors aside for padding tokens, which our kernels neither store nor read.
        super().__init__(sectors, kinds, num_reserved_sectors=0)
        self.memory, self._mapping = reserve((sectors * sector_bytes,), torch.uint8, device)
        self.is_elastic, self._sector_bytes = is_elastic, sector_bytes

    @property
    def allocated_bytes(self) -> int:
        return (self.num_sectors - self.is_elastic * self.num_free_sectors) * self._sector_bytes

    def allocate_sector(self, index: int) -> None:
        if self.on_demand is not None:
            self.on_demand(self.allocated_bytes + self.is_elastic * self._sector_bytes)
        super().allocate_sector(index)

    def try_to_free_sectors(self) -> None:
        free_before = self.num_free_sectors
        super().try_to_free_sectors()
        if not self.is_elastic or self._mapping is None or not hasattr(mmap, "MADV_DONTNEED"):  # Windows lacks it.
            return
        for sector in self.free_sectors[free_before:]:
            # Only the system's pages that lie wholly inside: the others hold a neighbour's bytes.
            first = -(-sector * self._sector_bytes // mmap.PAGESIZE)
            if (count := (sector + 1) * self._sector_bytes // mmap.PAGESIZE - first) > 0:
                self._mapping.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, count * mmap.PAGESIZE)
