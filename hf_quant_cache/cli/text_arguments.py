"""The texts that the flags of `calibrate` and `evaluate` name."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

from ..texts import read_texts

_JOINED_CHARACTERS = 2**20


def texts_from(arguments: argparse.Namespace) -> Iterator[Any] | None:
    if arguments.texts is None and arguments.dataset is None:
        return None
    texts = read_texts(_dataset(arguments) if arguments.texts is None else arguments.texts, arguments.column)
    return _joined(texts) if arguments.join else texts


def _dataset(arguments: argparse.Namespace) -> Iterable[Any]:
    try:
        from datasets import load_dataset
    except ImportError as error:
        raise ImportError("--dataset needs the datasets package: pip install 'hf-quant-cache[datasets]'") from error
    return load_dataset(arguments.dataset, arguments.dataset_config, split=arguments.split, streaming=True)


def _joined(texts: Iterable[Any]) -> Iterator[str]:
    lines, characters = [], 0
    for text in texts:
        if not isinstance(text, str):
            raise ValueError("--join works on plain texts, and these are chats.")
        lines.append(text)
        characters += len(text)
        if characters >= _JOINED_CHARACTERS:
            yield "\n".join(lines)
            lines, characters = [], 0
    yield "\n".join(lines)
