"""The names under which a text's pages are stored. Each is a hash of all that shaped the page."""

import hashlib
from typing import NamedTuple

from ..storage import PAGE_TOKENS

TOKEN_BYTES = 16  # Its id, and a sum of what else it came with.


class Name(NamedTuple):
    before: bytes  # A hash of all earlier pages, and of the model and the format.
    tokens: bytes  # Of one page, or of its start.
    part: str

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Prefix:
    def __init__(self, root: bytes, tokens: bytes, page_tokens: int = PAGE_TOKENS) -> None:
        self.root, self.tokens, self.page_tokens, self._hashes = root, tokens, page_tokens, [root]
        size = page_tokens * TOKEN_BYTES
        for start in range(0, len(tokens) - size + 1, size):
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens[start : start + size]).digest())

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def name(self, part: str, page: int, end: int) -> Name:
        """For that page's tokens before the position `end`."""
        start, end = page * self.page_tokens, min((page + 1) * self.page_tokens, end)
        return Name(self._hashes[page], self.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES], part)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def name_at(self, part: str, end: int) -> Name:
        return self.name(part, (end - 1) // self.page_tokens, end)
