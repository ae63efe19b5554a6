"""The parser of the `hf-quant-cache` command, and its entry point.

It stands apart from `hf_quant_cache`, whose import takes seconds, so that help and usage errors come at once. Nothing
here may import torch. What a command does is `run` in the module of its name in `hf_quant_cache.cli`.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .bench import bench
from .commands import calibrate, chat, doctor, evaluate, generate, inspect, lm_eval, plan
from .serve import serve

COMMANDS = (generate, chat, serve, plan, inspect, calibrate, evaluate, lm_eval, bench, doctor)
# A flag names one of these as its `type` if only `hf_quant_cache` can convert its text.
_LATE_TYPES = ("device", "size", "cache")


def main() -> int:
    parse()
    from hf_quant_cache import cli

    return cli.main()


def parse(argv: Sequence[str] | None = None, **late_types: Callable[[str], Any]) -> argparse.Namespace:
    """A command that wraps another program has `passed_on`, for all the arguments that it does not know."""
    parser = _Parser(prog="hf-quant-cache", description="A KV cache of 8 bits or fewer for transformers.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for add_flags in COMMANDS:
        name, summary = add_flags.__name__.replace("_", "-"), add_flags.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        for late in _LATE_TYPES:
            command.register("type", late, late_types.get(late, str))
        add_flags(command)
    arguments, unknown = parser.parse_known_args(argv)
    if "passed_on" in arguments:
        arguments.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Spells out the escape codes in an argument, which a terminal would obey."""
        super().error("".join(each if each.isprintable() else repr(each)[1:-1] for each in message))


class _Version(argparse.Action):
    """Looks the version up only when asked: that is slow, and a checkout that is not installed has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("hf-quant-cache"))
        parser.exit()
