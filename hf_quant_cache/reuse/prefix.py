"""The names under which a text's pages are stored. Each is a hash of all that shaped the page."""

import hashlib
from typing import NamedTuple

from ..storage import PAGE_TOKENS

TOKEN_BYTES = 16  # Its id, and a sum of what else it came with.
_PAGE_BYTES = PAGE_TOKENS * TOKEN_BYTES


class Name(NamedTuple):
    before: bytes  # A hash of all earlier pages, and of the model and the format.
    tokens: bytes  # Of one page, or of its start.
    part: str

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Prefix:
    def __init__(self, root: bytes, tokens: bytes) -> None:
        self.root, self.tokens, self._hashes = root, tokens, [root]
        for start in range(0, len(tokens) - _PAGE_BYTES + 1, _PAGE_BYTES):
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens[start : start + _PAGE_BYTES]).digest())

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def name(self, part: str, page: int, end: int) -> Name:
        """For that page's tokens before the position `end`."""
        start = page * _PAGE_BYTES
        return Name(self._hashes[page], self.tokens[start : min(start + _PAGE_BYTES, end * TOKEN_BYTES)], part)

    def name_at(self, part: str, end: int) -> Name:
        return self.name(part, (end - 1) // PAGE_TOKENS, end)
