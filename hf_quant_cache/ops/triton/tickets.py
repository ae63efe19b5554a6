"""The counters by which attention's splits learn who finished last. Each kernel leaves its own at zero again."""

from functools import cache

import torch
from torch import Tensor
from triton.runtime import driver

from .device import Device

STREAM_TICKETS = 1 << 12
_RESERVE = 1 << 18


class Tickets:
    """Launches that may run at once never share any: a stream has its own, and so has each launch in a CUDA graph.

    They come from a reserve, since memory that is allocated in a graph's warm-up or capture belongs to that graph.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._is_gpu = device, device.place.type == "cuda"
        self._reserve = self._zeros(0 if self._is_capturing() else _RESERVE)
        self._of_stream: dict[int, Tensor] = {}
        self.unused = self._zeros(4).view(torch.float32)  # Stands in for the states of splits where there is but one.
        if self._is_gpu and len(self._reserve):
            torch.cuda.current_stream(device.place).synchronize()  # Other streams must find them zeroed.

    def take(self, count: int) -> Tensor:
        if count > STREAM_TICKETS or self._is_capturing():
            return self._set_aside(count)
        stream = driver.active.get_current_stream(self._device.place.index) if self._is_gpu else 0
        if (tickets := self._of_stream.get(stream)) is None:
            tickets = self._of_stream[stream] = self._set_aside(STREAM_TICKETS)
        return tickets

    def _set_aside(self, count: int) -> Tensor:
        count = -(-count // 4) * 4  # Keeps the next ones aligned.
        if count > min(len(self._reserve), STREAM_TICKETS):
            return self._zeros(count)  # As right, but it costs a launch.
        tickets, self._reserve = self._reserve[:count], self._reserve[count:]
        return tickets

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device.place)

    def _is_capturing(self) -> bool:
        return self._is_gpu and torch.cuda.is_current_stream_capturing()


tickets_of = cache(Tickets)
