"""The `--fp8-linears` flags, which several commands share."""

import argparse

from torch import nn

from ..linears import SCALINGS, quantize_linears


def add_linear_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("FP8 linears")
    group.add_argument("--fp8-linears", action="store_true", help="quantize the model's linear layers after loading")
    group.add_argument("--fp8-scaling", choices=SCALINGS, help="default: ptpc, per token and per output channel")
    group.add_argument(
        "--fp8-ignore", action="append", default=[], metavar="NAME", help="leave these layers too; may be repeated"
    )


def quantize_linears_if_asked(model: nn.Module, arguments: argparse.Namespace) -> str | None:
    """Returns the scaling, if it was asked for. `--fp8-scaling` and `--fp8-ignore` ask for it too."""
    if not (arguments.fp8_linears or arguments.fp8_scaling or arguments.fp8_ignore):
        return None
    scaling = arguments.fp8_scaling or "ptpc"
    quantize_linears(model, arguments.fp8_ignore, scaling=scaling)
    return scaling
