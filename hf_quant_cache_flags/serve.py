"""The flags of `serve`."""

import argparse

from .groups import add_cache_arguments


def serve(parser: argparse.ArgumentParser) -> None:
    """Run transformers' OpenAI-compatible server on the quantized cache."""
    parser.usage = "%(prog)s MODEL [options]"
    parser.epilog = "All other flags, such as --continuous-batching, are those of `transformers serve --help`."
    parser.allow_abbrev = False
    parser.set_defaults(passed_on=[])
    add_cache_arguments(parser)
    parser.add_argument("--model-dtype", default="auto", help="of the weights (default: the checkpoint's)")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
