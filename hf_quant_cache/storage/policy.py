"""How much a layer holds: it grows, slides with a `window`, or has a fixed `limit`, which may slide too."""

from typing import Any, NamedTuple

PAGE_TOKENS = 64
CROP_ROOM = 96  # How far a sliding layer can be rolled back at least.


class Policy(NamedTuple):
    window: int | None = None
    limit: int | None = None
    is_cross_attention: bool = False  # Such layers hold an encoder's states, whose number is not the text's length.

    @property
    def is_evictable(self) -> bool:
        return self.window is None and self.limit is None and not self.is_cross_attention

    def first_seen(self, length: int) -> int:
        """The first position that a step after `length` tokens attends to."""
        return 0 if self.window is None else max(length - self.window + 1, 0)

    def first_kept(self, length: int, recorded_from: int | None = None) -> int:
        first = self.first_seen(length)
        return max(min(first, first if recorded_from is None else recorded_from) - CROP_ROOM, 0)

    def mask(self, length: int, tokens: int, evicted: int = 0) -> tuple[int, int]:
        """The width of a step's mask, and the position of its first column. With a limit they never change."""
        if self.limit is not None:
            return self.limit, 0
        first = max(self.first_seen(length), evicted)
        return length + tokens - first, first

    @property
    def fixed_pages(self) -> int:
        """For each sequence. Under a window they are a ring."""
        assert self.limit is not None
        pages = pages_for(self.limit)
        return pages if self.window is None else min(pages, pages_for(self.window + CROP_ROOM) + 1)

    def check_room(self, length: int) -> None:
        if self.limit is not None and length > self.limit:
            raise ValueError(
                f"The cache is full: {length} tokens do not fit max_cache_len={self.limit}. "
                "Raise it, or leave it out to let the cache grow."
            )


def pages_for(tokens: Any) -> Any:
    """Of a number, or of an array of them."""
    return -(-tokens // PAGE_TOKENS)
