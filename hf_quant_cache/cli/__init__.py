"""The `hf-quant-cache` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType
from typing import Any

import torch

from . import bench, calibrate, doctor, evaluate, generate, inspect, lm_eval, serve
from .terminal import plain_output

COMMANDS: dict[str, ModuleType] = {
    "generate": generate,
    "serve": serve,
    "inspect": inspect,
    "calibrate": calibrate,
    "evaluate": evaluate,
    "lm-eval": lm_eval,
    "bench": bench,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    with plain_output():
        try:
            arguments = _parse(argv)
            COMMANDS[arguments.command].run(arguments)
        except (ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError) as error:
            print(f"hf-quant-cache: {' '.join(str(error).split())}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except Exception:  # The interpreter would print it with its escape codes.
            traceback.print_exc()
            return 1
    return 0


class _Version(argparse.Action):
    """Looks the version up only when asked: a checkout that is not installed has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.prog, version("hf-quant-cache"))
        parser.exit()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """A command that wraps another program has `passed_on`, for all the arguments that it does not know."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if "passed_on" in arguments:
        arguments.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-quant-cache", description="A KV cache of 8 bits or fewer for transformers."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser
