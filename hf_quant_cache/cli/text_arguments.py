"""The arguments with which `calibrate` and `evaluate` are given their texts."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

from ..texts import read_texts
from .models import positive_int

_JOINED_CHARACTERS = 2**20


def add_text_arguments(parser: argparse.ArgumentParser, required: bool, split: str, max_tokens: str) -> None:
    group = parser.add_argument_group("texts")
    source = group.add_mutually_exclusive_group(required=required)
    source.add_argument("--texts", metavar="FILE", help="a UTF-8 .txt or .jsonl file with one text per line")
    source.add_argument("--dataset", metavar="NAME", help="a Hugging Face data set: a hub id or a folder")
    group.add_argument("--dataset-config", metavar="NAME", help="one of the data set's configurations")
    group.add_argument("--split", default=split, help="the data set's split (default: %(default)s)")
    group.add_argument("--column", help="the column that holds the text (default: text, else messages)")
    group.add_argument("--join", action="store_true", help="join consecutive texts, so that windows are full")
    group.add_argument(
        "--max-length", type=positive_int, default=512, metavar="N", help="tokens per window (default: %(default)s)"
    )
    group.add_argument("--max-tokens", type=positive_int, metavar="N", help=f"tokens in all (default: {max_tokens})")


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
