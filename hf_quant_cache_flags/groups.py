"""The flags that several commands share."""

import argparse
from pathlib import Path

from .choices import DYNAMIC_FORMATS, SCALINGS
from .values import positive_int

MODEL_DTYPES = ("auto", "float32", "bfloat16", "float16")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type="device", default="auto", help="default: cuda if there is one, else cpu")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a local folder")
    parser.add_argument("--revision", help="a hub branch, tag or commit")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's own Python code")
    parser.add_argument(
        "--model-dtype", choices=MODEL_DTYPES, help="default: the checkpoint's on a GPU, float32 on a CPU"
    )
    add_device_argument(parser)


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
        type="size",
        metavar="SIZE",
        help="such as 2GiB: layers step down to fewer bits to fit",
    )
    group.add_argument("--min-dtype", choices=("int8", "int4", "int3", "int2"), help="how far (default: int3)")
    group.add_argument("--evict", action="store_true", help="past that, drop old tokens rather than stop")


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt reuse")
    group.add_argument(
        "--prompt-memory",
        type="size",
        default="2GiB",
        metavar="SIZE",
        help="the most memory for earlier prompts, or 0 for none (default: %(default)s)",
    )
    group.add_argument("--prompt-folder", type=Path, metavar="DIR", help="also keep them there; they reveal their text")
    group.add_argument("--prompt-disk", type="size", default="20GiB", metavar="SIZE", help="default: %(default)s")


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


def add_linear_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("FP8 linears")
    group.add_argument(
        "--fp8-linears",
        action=argparse.BooleanOptionalAction,
        help="quantize the linear layers and experts (default: only an FP8 checkpoint runs in FP8)",
    )
    group.add_argument("--fp8-scaling", choices=SCALINGS, help="default: ptpc, per token and per output channel")
    group.add_argument(
        "--fp8-ignore", action="append", default=[], metavar="NAME", help="leave these layers too; may be repeated"
    )
