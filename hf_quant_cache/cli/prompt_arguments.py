"""The `--prompt-*` flags of `chat` and `serve`."""

import argparse
from pathlib import Path

from .cache_arguments import memory_size


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt reuse")
    group.add_argument(
        "--prompt-memory",
        type=memory_size,
        default="2GiB",
        metavar="SIZE",
        help="the most memory for earlier prompts, or 0 for none (default: %(default)s)",
    )
    group.add_argument("--prompt-folder", type=Path, metavar="DIR", help="also keep them there; they reveal their text")
    group.add_argument("--prompt-disk", type=memory_size, default="20GiB", metavar="SIZE", help="default: %(default)s")
