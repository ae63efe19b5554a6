"""Configs, file names and models' answers are other people's text, and a terminal obeys the escape codes in it."""

import argparse
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from ..texts.tables import printable

# Control characters but tabs and line ends, and the undecodable bytes of file names.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\udc80-\udcff]|\r(?!\n)")
# A progress bar returns to the start of its line, or moves up to another bar with a write of its own.
_BAR_MOVEMENT = re.compile(r"\r|(?:\x1b\[A)+\Z")
# As in `max_length` or `evict=True`. A single word, such as `dtype`, may mean something other than the flag.
_PYTHON_ARGUMENT = re.compile(r'`(\w+_\w+|\w+(?==))(?:=True|="([\w/]+)")?`')


def with_flags(message: str, arguments: argparse.Namespace) -> str:
    """An error's advice names Python arguments. Whoever ran a command needs its flags."""

    def flag(found: re.Match[str]) -> str:
        name, value = found.groups("")
        return f"--{name.replace('_', '-')} {value}".rstrip() if name in arguments else found[0]

    return _PYTHON_ARGUMENT.sub(flag, message)


class _PlainStream:
    def __init__(self, stream: Any, shows_progress: bool) -> None:
        self._stream, self._shows_progress = stream, shows_progress

    def write(self, text: str) -> int:
        kept = movement.end() if self._shows_progress and (movement := _BAR_MOVEMENT.match(text)) else 0
        self._stream.write(text[:kept] + _CONTROLS.sub(lambda found: printable(found[0]), text[kept:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """Libraries colour their reports if standard output is a terminal, and the colours would be spelled out."""
        return self._shows_progress and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def plain_output() -> Iterator[None]:
    """Spells out control characters in all that is printed, warned or logged, by us or by a library."""
    stdout: Any = _PlainStream(sys.stdout, shows_progress=False)
    stderr: Any = _PlainStream(sys.stderr, shows_progress=True)
    with ExitStack() as restore:
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):  # Each holds the stream that it found at import.
                if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is sys.stderr:
                    restore.callback(handler.setStream, handler.setStream(stderr))
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
