"""Parts of stored prompts, one file each, in a folder that several processes may share.

A file is `MAGIC`, a SHA-256 of its name and the rest, and safetensors. Its time of change says when it was last used.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load, save

from .memory import Part
from .prefix import Name

MAGIC = b"hf-quant-cache prompt 1\n"
OVERHEAD = 4096  # At most, beside a page's bytes.

_OUR_NAME = re.compile(r"[0-9a-f]{64}\.prompt")
_LEDGER_BYTES = 20
_logger = logging.getLogger("hf_quant_cache")


class Folder:
    def __init__(self, path: Path, limit: int) -> None:
        self.limit, self._path, self._unreadable = limit, path.absolute(), set[Name]()
        # The ledger has the bytes in use, or more: listing a large folder for each write would be slow.
        self._ledger, self._draft = (self._path / f".hf-quant-cache.{name}" for name in ("bytes", "draft"))
        self._lock = FileLock(self._path / ".hf-quant-cache.lock", mode=0o600)
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._lock:
                self._draft.unlink(missing_ok=True)
                self._note(self._evict_to(limit - _LEDGER_BYTES))
        except OSError as error:
            raise ValueError(f"Cannot keep prompts in {path}: {error}") from error

    @property
    def bytes(self) -> int:
        return sum(size for _, size, _ in self._files())

    def __contains__(self, name: Name) -> bool:
        return name not in self._unreadable and os.path.exists(self._file(name))

    def get(self, name: Name) -> Part | None:
        file = self._file(name)
        try:
            contents = file.read_bytes()
            body = contents[len(MAGIC) + 32 :]
            if contents.startswith(_header(file, body)):
                return load(body)
            cause = "it is damaged, or was not written by this release"
        except FileNotFoundError:  # Another process has evicted it.
            cause = None
        except OSError as error:
            cause = str(error)
        if cause is not None:
            _logger.warning("Ignoring the stored prompt in %s: %s.", file, cause)
        self._unreadable.add(name)
        return None

    def touch(self, names: Iterable[Name]) -> None:
        """The first of them counts as the most recent."""
        now = time.time_ns()
        for age, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._file(name), ns=(now, now - 100 * age))

    def put(self, name: Name, part: Part) -> bool:
        """Returns whether it could be written."""
        file, body = self._file(name), save(part)
        header = _header(file, body)
        if (room := self.limit - _LEDGER_BYTES - len(header) - len(body)) < 0:
            return False
        try:
            with self._lock:
                if (used := self._noted()) is None or used > room:
                    used = self._evict_to(room, spare=self.limit // 16)
                self._note(used + len(header) + len(body))
                try:
                    _write(self._draft, header, body)
                    self._draft.replace(file)
                finally:
                    self._draft.unlink(missing_ok=True)
        except OSError as error:
            _logger.warning("Cannot keep a prompt in %s: %s", self._path, error)
            return False
        self._unreadable.discard(name)
        return True

    def _file(self, name: Name) -> Path:
        return self._path / f"{hashlib.sha256(name.before + name.tokens + name.part.encode()).hexdigest()}.prompt"

    def _files(self) -> list[tuple[int, int, str]]:
        """The time, size and path of each that is named like ours."""
        found = []
        with suppress(FileNotFoundError), os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OUR_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        return found

    def _evict_to(self, size: int, spare: int = 0) -> int:
        """If any file has to go, `spare` bytes more do. Returns the bytes that are left."""
        files = sorted(self._files(), reverse=True)
        used = sum(each for _, each, _ in files)
        target = size - spare * (used > size)
        while files and used > target:
            _, each, path = files.pop()
            used -= each
            with suppress(FileNotFoundError, PermissionError):
                with open(path, "rb") as stream:
                    is_ours = stream.read(len(MAGIC) - 2) == MAGIC[:-2]  # Of any version.
                if is_ours:
                    os.unlink(path)
        return used

    def _noted(self) -> int | None:
        with suppress(FileNotFoundError):
            text = self._ledger.read_bytes()
            return int(text) if len(text) == _LEDGER_BYTES and text.isdigit() else None
        return None

    def _note(self, used: int) -> None:
        _write(self._ledger, str(used).zfill(_LEDGER_BYTES).encode())


def _header(file: Path, body: bytes) -> bytes:
    digest = hashlib.sha256(file.name.encode())
    digest.update(body)
    return MAGIC + digest.digest()


def _write(file: Path, *chunks: bytes) -> None:
    """As a new file that only its owner can read, whatever stood there."""
    file.unlink(missing_ok=True)
    with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.writelines(chunks)
