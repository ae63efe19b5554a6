"""Where attention's splits leave their states, and the tickets by which they learn who finished last."""

from functools import cache

import torch
from torch import Tensor

from ..first_use import is_capturing
from .device import Device

_STREAM_TICKETS = 1 << 12
_RESERVED_TICKETS = 1 << 20
_KEPT_FLOATS = 1 << 20


class Scratch:
    """Tickets start at zero, and each kernel leaves them so.

    Launches that may run at once never share any: a stream has its own, and so has each launch in a CUDA graph. They
    come from a reserve, since memory that is allocated in a graph's warm-up or capture belongs to that graph.
    """

    def __init__(self, device: Device) -> None:
        self._place = device.place
        in_capture = is_capturing(self._place)
        self._reserve = self._zeros(0 if in_capture else _RESERVED_TICKETS)
        self._of_stream: dict[int, Tensor] = {}
        # The default stream is never captured. It keeps room for states too, which saves a decode step an allocation.
        self._kept_floats = -1 if in_capture else _KEPT_FLOATS
        self._of_default_stream = self._floats(self._kept_floats), self._set_aside(_STREAM_TICKETS)
        if self._place.type == "cuda" and not in_capture:
            torch.cuda.current_stream(self._place).synchronize()  # Other streams must find the zeros.

    def take(self, stream: int, floats: int, tickets: int) -> tuple[Tensor, Tensor]:
        """Room for at least as many of each."""
        if not tickets or (not stream and floats <= self._kept_floats and tickets <= _STREAM_TICKETS):
            return self._of_default_stream
        if tickets > _STREAM_TICKETS or is_capturing(self._place):
            return self._floats(floats), self._set_aside(tickets)
        if stream not in self._of_stream:
            self._of_stream[stream] = self._set_aside(_STREAM_TICKETS)
        return self._floats(floats), self._of_stream[stream]

    def _set_aside(self, count: int) -> Tensor:
        count = -(-count // 4) * 4  # Keeps the next ones aligned.
        if count > min(len(self._reserve), _STREAM_TICKETS):
            return self._zeros(count)  # As right, but it costs a launch.
        tickets, self._reserve = self._reserve[:count], self._reserve[count:]
        return tickets

    def _floats(self, count: int) -> Tensor:
        return torch.empty(max(count, 1), dtype=torch.float32, device=self._place)

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._place)


scratch_of = cache(Scratch)
