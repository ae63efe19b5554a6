"""The arguments with which `generate` and `serve` are told the cache's format and memory."""

import argparse
import re
from typing import Any

from ..cache.forecast import size_in_bytes
from ..config import DYNAMIC_FORMATS
from ..ops.arguments import NO_WINDOW


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--dtype", choices=DYNAMIC_FORMATS, help="of the cache (default: the checkpoint's scheme, else dynamic int8)"
    )
    group.add_argument("--cache-config", metavar="FOLDER", help="a folder or hub id with a saved config, or a format")


def add_budget_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("memory")
    group.add_argument(
        "--max-cache-memory",
        type=memory_size,
        metavar="SIZE",
        help="such as 2GiB: layers step down to fewer bits to fit",
    )
    group.add_argument("--min-dtype", choices=("int8", "int4", "int3", "int2"), help="how far (default: int3)")
    group.add_argument("--evict", action="store_true", help="past that, drop old tokens rather than stop")


def budget_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """For `CompressedTensorsCache`."""
    if arguments.max_cache_memory is None:
        if arguments.min_dtype or arguments.evict:
            raise ValueError("--min-dtype and --evict need --max-cache-memory.")
        return {}
    return {
        "max_cache_memory": arguments.max_cache_memory,
        "min_dtype": arguments.min_dtype or "int3",
        "evict": arguments.evict,
    }


def memory_size(text: str) -> int:
    try:
        return size_in_bytes("a size", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def token_count(text: str) -> int:
    """ "128k" is 131,072, as in models' names."""
    found = re.fullmatch(r"(\d{1,9})([km]?)", text.replace(",", "").replace("_", "").strip().lower())
    if found is None or not 0 < (count := int(found[1]) * 1024 ** " km".index(found[2] or " ")) < NO_WINDOW:
        raise argparse.ArgumentTypeError(f"expected a number of tokens such as 8000 or 128k, below 512m, got {text!r}")
    return count
