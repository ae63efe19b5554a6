"""Score a model on lm-eval's tasks, with every prediction read from the quantized cache."""

import argparse
import sys

_OTHER_COMMANDS = ("ls", "validate")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.passed_on:
        raise ValueError("Name a model and tasks: hf-quant-cache lm-eval --model_args pretrained=MODEL --tasks TASK.")
    try:
        from lm_eval.__main__ import cli_evaluate
        from lm_eval.api import registry

        from ..evaluation.harness import HFLM, NAME, UnquantizedCacheLM
    except ImportError as error:
        raise ImportError(f"lm-eval cannot be imported ({error}): pip install 'hf-quant-cache[lm-eval]'") from error
    flags = arguments.passed_on
    if flags[0] not in _OTHER_COMMANDS:
        flags = ["run", "--model", NAME, *flags[flags[0] == "run" :]]  # A later `--model` wins.
    own, sys.argv = sys.argv, ["lm-eval", *flags]  # Its command takes no arguments.
    find = registry.get_model
    registry.get_model = lambda name: UnquantizedCacheLM if find(name) is HFLM else find(name)
    try:
        cli_evaluate()
    finally:
        sys.argv, registry.get_model = own, find
