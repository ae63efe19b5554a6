"""Texts from a list, a `.txt` or `.jsonl` file, or the rows of a data set."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TextIO

Chat = list[dict[str, Any]]
Texts = str | os.PathLike[str] | Iterable[Any]

MAX_CHARACTERS = 2**24  # Of a line or a document.
_DEFAULT_COLUMNS = ("text", "messages")
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # How `surrogateescape` marks such a byte.


def read_texts(texts: Texts, column: str | None = None) -> Iterator[str | Chat]:
    """Each text, or each chat as a list of messages, one at a time. Blank ones are left out."""
    if isinstance(texts, str | os.PathLike):
        for _ in _file_texts(Path(texts), column):  # A bad last line should not cost a whole run.
            pass
        return _file_texts(Path(texts), column)
    if isinstance(texts, Mapping):
        raise ValueError(f"`texts` is a mapping with the keys {list(texts)}. Pass one split or one column of it.")
    if not isinstance(texts, Iterable):
        raise ValueError(f"`texts` must be a list, a data set or the path of a file, got {type(texts).__name__}.")
    return filter(None, (_text(row, column, f"texts[{index}]") for index, row in enumerate(texts)))


def _file_texts(path: Path, column: str | None) -> Iterator[str | Chat]:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl") or not os.path.isfile(path):
        raise ValueError(f"{str(path)[:200]!r} is not a .txt or .jsonl file. In Python, a single text goes in a list.")
    if suffix == ".txt" and column is not None:
        raise ValueError(f"{path} is plain text, so it has no column {column!r}.")
    for place, line in _lines(path):
        if text := line if suffix == ".txt" else _text(_parsed(line, place), column, place):
            yield text


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), start=1):
            place = f"{path}, line {number}"
            if line := checked_text(line.removesuffix("\n"), place):
                yield place, line


def open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def checked_text(text: str, place: object) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{place} is longer than the limit of {MAX_CHARACTERS:,} characters.")
    if _UNDECODABLE.search(text):
        raise ValueError(f"{place} is not UTF-8 text. Save the file again with the UTF-8 encoding.")
    if "\0" in text:
        raise ValueError(f"{place} holds a NUL byte, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text.strip()


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {getattr(error, 'msg', error)}.") from error


def _text(row: Any, column: str | None, place: str) -> str | Chat | None:
    if isinstance(row, Mapping):
        wanted = _DEFAULT_COLUMNS if column is None else (column,)
        if (name := next((name for name in wanted if name in row), None)) is None:
            raise ValueError(
                f"{place} has no column {' or '.join(map(repr, wanted))}. Name one of its columns: {list(row)}."
            )
        row = row[name]
    if row is None:
        return None
    if isinstance(row, str):
        return _encodable(row, place) if row.strip() else None
    if not isinstance(row, list | tuple) or not all(map(_is_message, row)):
        raise ValueError(f"{place} must be a text, or a list of messages that each have a `role` and a `content`.")
    _encodable(json.dumps(row, ensure_ascii=False, default=str), place)
    return [dict(turn) for turn in row]


def _is_message(turn: Any) -> bool:
    return isinstance(turn, Mapping) and "role" in turn and ("content" in turn or "tool_calls" in turn)


def _encodable(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{place} holds half of a surrogate pair, which is not a character.") from error
    return text
