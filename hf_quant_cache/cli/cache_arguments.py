"""What the flags for a cache's memory ask for."""

import argparse
from typing import Any

from ..cache.forecast import size_in_bytes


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
