"""What the `--fp8-linears` flags ask for."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ..linears.loading import loading_in_fp8


class LinearOptions(NamedTuple):
    scaling: str | None = None  # None to quantize nothing.
    ignore: tuple[str, ...] = ()
    keeps_codes: bool = False  # Of an FP8 checkpoint.

    def loading(self) -> AbstractContextManager[list[Any]]:
        """See `loading_in_fp8`."""
        return loading_in_fp8(self.ignore, self.scaling) if self.keeps_codes else nullcontext([])


def linear_options(arguments: argparse.Namespace) -> LinearOptions:
    """`--fp8-scaling` and `--fp8-ignore` imply `--fp8-linears`."""
    if "fp8_linears" not in arguments:
        return LinearOptions()
    is_implied = arguments.fp8_scaling or arguments.fp8_ignore
    if arguments.fp8_linears is False and is_implied:
        raise ValueError("--no-fp8-linears goes with neither --fp8-scaling nor --fp8-ignore.")
    scaling = (arguments.fp8_scaling or "ptpc") if arguments.fp8_linears or is_implied else None
    return LinearOptions(scaling, tuple(arguments.fp8_ignore), arguments.fp8_linears is not False)
