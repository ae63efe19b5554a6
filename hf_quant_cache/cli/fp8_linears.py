"""What the `--fp8-linears` flags ask for."""

import argparse

from torch import nn

from ..linears import quantize_linears


def quantize_linears_if_asked(model: nn.Module, arguments: argparse.Namespace) -> str | None:
    """Returns the scaling, if it was asked for. `--fp8-scaling` and `--fp8-ignore` ask for it too."""
    if not (arguments.fp8_linears or arguments.fp8_scaling or arguments.fp8_ignore):
        return None
    scaling = arguments.fp8_scaling or "ptpc"
    quantize_linears(model, arguments.fp8_ignore, scaling=scaling)
    return scaling
