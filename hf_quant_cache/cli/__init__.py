"""The `hf-quant-cache` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType

from . import bench, calibrate, evaluate, generate, inspect

COMMANDS: dict[str, ModuleType] = {
    "generate": generate,
    "inspect": inspect,
    "calibrate": calibrate,
    "evaluate": evaluate,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hf-quant-cache", description="An int8, fp8 and int4 KV cache for transformers."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"hf-quant-cache: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
