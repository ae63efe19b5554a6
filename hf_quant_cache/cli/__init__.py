"""The `hf-quant-cache` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType
from typing import Any

import torch

from ..integration.loading import mending_weights
from . import bench, calibrate, chat, doctor, evaluate, generate, inspect, lm_eval, plan, serve
from .terminal import plain_output

COMMANDS: dict[str, ModuleType] = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "plan": plan,
    "inspect": inspect,
    "calibrate": calibrate,
    "evaluate": evaluate,
    "lm-eval": lm_eval,
    "bench": bench,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    with plain_output(), mending_weights():
        try:
            arguments = _parse(argv)
            COMMANDS[arguments.command].run(arguments)
        except (ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError) as error:
            return _fail(str(error))
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if source := _files_being_loaded(error):
                return _fail(
                    f"Cannot load {source}. Check its config.json and other files: {type(error).__name__}: {error}"
                )
            traceback.print_exc()  # The interpreter would print it with its escape codes.
            return 1
    return 0


def _fail(message: str) -> int:
    print(f"hf-quant-cache: {' '.join(message.split())}", file=sys.stderr)
    return 1


def _files_being_loaded(error: Exception) -> object:
    """transformers raises whatever a bad file makes it run into, whichever library asked it to load that."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "from_pretrained")
    return next(filter(None, (frame.f_locals.get("pretrained_model_name_or_path") for frame in frames)), None)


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
