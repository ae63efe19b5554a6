"""The flags of the commands that have no file of their own. A docstring is its command's help."""

import argparse
from pathlib import Path

from .choices import DYNAMIC_FORMATS, DYNAMIC_TYPES, METHODS, PEERS, STRATEGIES
from .groups import (
    add_budget_arguments,
    add_cache_arguments,
    add_device_argument,
    add_linear_arguments,
    add_model_arguments,
    add_prompt_arguments,
    add_text_arguments,
)
from .values import positive_int, token_count

SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}
CALIBRATED_TOKENS, EVALUATED_TOKENS = 65_536, 8192
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def generate(parser: argparse.ArgumentParser) -> None:
    """Stream a model's answer on the quantized cache, then report its memory, speed and kernel."""
    add_model_arguments(parser)
    parser.add_argument("prompt", help="sent as a user's message if the model has a chat template")
    add_cache_arguments(parser)
    add_budget_arguments(parser)
    parser.add_argument(
        "--context-file",
        type=Path,
        metavar="FILE",
        help="a UTF-8 document that the prompt is about, within the model's context and 16,777,216 characters",
    )
    parser.add_argument("--cache-file", type=Path, metavar="FILE", help="keeps the document's cache for later prompts")
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, help="default: %(default)s")
    add_linear_arguments(parser)


def chat(parser: argparse.ArgumentParser) -> None:
    """Talk to a model in the terminal. Each turn reads only what is new."""
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--context-file", type=Path, metavar="FILE", help="a UTF-8 document to talk about")
    parser.add_argument("--max-new-tokens", type=positive_int, default=1024, help="of an answer (default: %(default)s)")
    group = parser.add_argument_group("sampling", "The defaults are the model's. A temperature of 0 is greedy.")
    for name, kind in (SAMPLING | {"seed": int}).items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind)
    add_cache_arguments(parser)
    add_budget_arguments(parser)
    add_prompt_arguments(parser)
    add_linear_arguments(parser)


def plan(parser: argparse.ArgumentParser) -> None:
    """Show how much memory a model's cache takes in each format, and how long a context fits. No weights are read."""
    parser.add_argument("model", metavar="MODEL", help="a hub id or a local folder")
    parser.add_argument("--tokens", type=token_count, help="such as 8000 or 128k (default: the model's context)")
    parser.add_argument("--batch", type=positive_int, default=1, help="sequences at once (default: %(default)s)")
    parser.add_argument("--memory", type="size", help="such as 8GiB: also show the longest context that fits")
    parser.add_argument("--revision", help="a hub branch, tag or commit")
    parser.add_argument("--subfolder", help="the checkpoint's folder inside MODEL")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's own config class")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def inspect(parser: argparse.ArgumentParser) -> None:
    """Show a checkpoint's KV scheme, its scales and the memory that it saves."""
    parser.add_argument("model", metavar="MODEL", help="a hub id or a local folder")
    parser.add_argument("--revision", help="a hub branch, tag or commit")
    parser.add_argument("--subfolder", help="the checkpoint's folder inside MODEL")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def calibrate(parser: argparse.ArgumentParser) -> None:
    """Fit static KV scales to a model and write a checkpoint that has them, or balance a dynamic format."""
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True, help="where to write")
    parser.add_argument("--scales-only", action="store_true", help="write the scales without the weights")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier output's files, and no others")
    parser.add_argument(
        "--dtype", choices=DYNAMIC_TYPES, default="fp8", help="the cache's codes (default: %(default)s)"
    )
    parser.add_argument(
        "--strategy",
        choices=STRATEGIES,
        default="attn_head",
        help="a scale per head or per layer; SGLang, and vLLM before Hopper, need tensor; balanced writes a "
        "dynamic config, without the weights (default: %(default)s)",
    )
    parser.add_argument("--zero-points", action="store_true", help="fit zero points too")
    parser.add_argument(
        "--method",
        choices=METHODS,
        default="mse",
        help="cover all values, or minimise the error (default: %(default)s)",
    )
    add_text_arguments(
        parser,
        required=False,
        split="train",
        max_tokens=f"{CALIBRATED_TOKENS}; 8192 if balanced, or sampled with no texts",
    )


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Measure what quantized caches cost in quality, against an unquantized one."""
    add_model_arguments(parser)
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        help=f"{', '.join(DYNAMIC_FORMATS)} for dynamic scales; a folder or hub id with a saved config; or a "
        f"simulation of {', '.join(PEERS)}. Repeat it to compare several "
        "(default: the model's own scheme, int8 and fp8)",
    )
    parser.add_argument(
        "--prompt-length",
        type=positive_int,
        default=1,
        help="tokens of each window that are read as a prompt (default: 1)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--plot", metavar="FILE", type=Path, help=f"also draw a plot: {', '.join(PLOT_SUFFIXES)}")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier plot")
    add_text_arguments(parser, required=True, split="test", max_tokens=str(EVALUATED_TOKENS))
    add_linear_arguments(parser)


def lm_eval(parser: argparse.ArgumentParser) -> None:
    """Score a model on lm-eval's tasks, with every prediction read from the quantized cache."""
    parser.usage = "%(prog)s --model_args pretrained=MODEL[,cache_dtype=FORMAT | ,cache_config=FOLDER] --tasks ..."
    parser.epilog = "All flags are those of `lm-eval run --help`. Add `--model hf` for an unquantized baseline."
    parser.allow_abbrev = False
    parser.set_defaults(passed_on=[])


def doctor(parser: argparse.ArgumentParser) -> None:
    """Check this machine's kernels against the reference in every format, and print what a bug report needs."""
    parser.add_argument("--dtypes", nargs="+", choices=DYNAMIC_TYPES, default=DYNAMIC_TYPES, help="default: all")
    add_device_argument(parser)
