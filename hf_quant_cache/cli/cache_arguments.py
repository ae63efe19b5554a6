"""The arguments with which `generate` and `serve` are told the cache's format."""

import argparse

from ..config import DYNAMIC_FORMATS


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--dtype", choices=DYNAMIC_FORMATS, help="of the cache (default: the checkpoint's scheme, else dynamic int8)"
    )
    group.add_argument("--cache-config", metavar="FOLDER", help="a folder or hub id with a saved config, or a format")
