"""The flags of `bench`."""

import argparse
from pathlib import Path
from typing import Any

from .choices import CONTENDERS, RANDOM_MODELS
from .groups import MODEL_DTYPES, add_device_argument, add_linear_arguments
from .values import positive_int


def _sizes(form: str) -> dict[str, Any]:
    """For tuples of numbers, written as in `form`."""

    def parse(text: str) -> tuple[int, ...]:
        if text.count("x") not in (form.partition("[")[0].count("x"), form.count("x")):
            raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}")
        return tuple(map(positive_int, text.split("x")))

    return {"type": parse, "metavar": form, "nargs": "+", "default": []}


def _plot_file(text: str) -> Path:
    """The file that matplotlib would write."""
    return Path(text if Path(text).suffix else f"{text.rstrip('.')}.png")


def bench(parser: argparse.ArgumentParser) -> None:
    """Time decode steps beside transformers' caches, interleaved in one run."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a hub id, a folder, or one of {', '.join(RANDOM_MODELS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--decode",
        **_sizes("BATCHxCONTEXT[xSTEP]"),
        help="time decode steps (default, if nothing else is asked for: 1x128 1x8000)",
    )
    parser.add_argument("--padded", action="store_true", help="give --decode a mask that hides the first token")
    parser.add_argument("--prefill", type=positive_int, nargs="+", default=[], metavar="TOKENS", help="time prefills")
    parser.add_argument(
        "--kernel", **_sizes("BATCHxKV_HEADSxGROUPxDIMxTOKENS"), help="time one layer's attention beside SDPA"
    )
    parser.add_argument(
        "--paged",
        **_sizes("BATCHxKV_HEADSxGROUPxDIMxTOKENS"),
        help="time it over pages of 16, 32 and 64 tokens",
    )
    parser.add_argument(
        "--serve",
        **_sizes("REQUESTSxPROMPTxNEWxAT_ONCE"),
        help="time continuous batching beside transformers', in the memory that holds AT_ONCE requests unquantized",
    )
    parser.add_argument(
        "--chat",
        **_sizes("HISTORYxTURNS"),
        help="time each turn's first token in `hf-quant-cache serve`, beside `transformers serve`",
    )
    parser.add_argument("--gpu", action="store_true", help="time one layer's step on a GPU, and what it costs the host")
    parser.add_argument("--page-size", type=positive_int, default=256, help="for --serve (default: %(default)s)")
    parser.add_argument("--serve-rounds", type=positive_int, default=1, help="default: %(default)s")
    parser.add_argument(
        "--matmul", **_sizes("TOKENSxINPUTSxOUTPUTS"), help="time one linear layer's FP8 product in each form"
    )
    parser.add_argument(
        "--caches",
        nargs="+",
        type="cache",
        default=["int8", "fp8", "dynamic", "static"],
        metavar="CACHE",
        help=f"folders with a saved config, or of {', '.join(CONTENDERS)}; "
        "times are relative to the first (default: int8 fp8 dynamic static)",
    )
    parser.add_argument("--in-pairs", action="store_true", help="hold only the first cache and one other at a time")
    parser.add_argument("--rounds", type=positive_int, default=15, help="default: %(default)s")
    parser.add_argument("--model-dtype", choices=MODEL_DTYPES[1:], help="default: bfloat16 on a GPU, float32 on a CPU")
    add_device_argument(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=_plot_file, metavar="FILE", help="draw step time against context")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an existing plot, or a JSON file that holds something else"
    )
    add_linear_arguments(parser)
