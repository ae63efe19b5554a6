"""Parts of stored prompts, in host memory. The least recently used go first."""

from bisect import bisect_left, insort
from collections import OrderedDict

import numpy as np
from torch import Tensor

from .prefix import TOKEN_BYTES, Name

Part = dict[str, Tensor]

OVERHEAD = 1024  # About what Python takes for a part, beside its tensors and tokens.


def size_of(part: Part) -> int:
    return sum(tensor.nbytes for tensor in part.values())


def _common_bytes(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other))
    return int(np.append(np.frombuffer(one, np.uint8, count) == np.frombuffer(other, np.uint8, count), False).argmin())


class Memory:
    """The store's lock guards it."""

    def __init__(self, limit: int) -> None:
        self.limit, self.bytes = limit, 0
        self._parts = OrderedDict[Name, Part]()
        self._siblings: dict[tuple[bytes, str], list[bytes]] = {}  # The sorted tokens of pages after the same ones.

    def __contains__(self, name: Name) -> bool:
        return name in self._parts

    def nearest(self, name: Name) -> tuple[int, Name]:
        """The page that begins with the most of these tokens, and with how many."""
        siblings = self._siblings.get((name.before, name.part), [])
        place = bisect_left(siblings, name.tokens)
        matches = (
            (_common_bytes(tokens, name.tokens) // TOKEN_BYTES, name._replace(tokens=tokens))
            for tokens in siblings[max(place - 1, 0) : place + 1]
        )
        return max(matches, default=(0, name))

    def get(self, name: Name) -> Part | None:
        return self._parts.get(name)

    def touch(self, name: Name) -> None:
        if name in self._parts:
            self._parts.move_to_end(name)

    def put(self, name: Name, part: Part) -> None:
        size = size_of(part) + OVERHEAD
        if name not in self._parts and size <= self.limit:
            self.shrink_to(self.limit - size)
            self._parts[name], self.bytes = part, self.bytes + size
            insort(self._siblings.setdefault((name.before, name.part), []), name.tokens)

    def drop_start_of(self, name: Name) -> None:
        """A page that was stored before it had all these tokens."""
        siblings = self._siblings.get((name.before, name.part), [])
        if (place := bisect_left(siblings, name.tokens)) and name.tokens.startswith(siblings[place - 1]):
            self._remove(name._replace(tokens=siblings[place - 1]))

    def shrink_to(self, size: int) -> None:
        while self.bytes > max(size, 0):
            self._remove(next(iter(self._parts)))

    def _remove(self, name: Name) -> None:
        self.bytes -= size_of(self._parts.pop(name)) + OVERHEAD
        siblings = self._siblings[name.before, name.part]
        del siblings[bisect_left(siblings, name.tokens)]
        if not siblings:
            del self._siblings[name.before, name.part]
