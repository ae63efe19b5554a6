"""Measure what quantized caches cost in quality, against an unquantized one."""

import argparse
from pathlib import Path

from ..checkpoint.staging import check_writable, staged
from ..config import DYNAMIC_FORMATS
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..evaluation import evaluate
from ..evaluation.peers import PEERS
from ..integration.model_scheme import checkpoint_config
from ..named_formats import is_format_name
from .fp8_linears import add_linear_arguments, quantize_linears_if_asked
from .models import add_model_arguments, load_model_and_tokenizer, positive_int
from .text_arguments import add_text_arguments, texts_from

MAX_TOKENS = 8192
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--plot", metavar="FILE", type=Path, help=f"also draw a plot: {', '.join(_PLOT_SUFFIXES)}")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier plot")
    add_text_arguments(parser, required=True, split="test", max_tokens=str(MAX_TOKENS))
    add_linear_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        _check_plot(arguments.plot, arguments.overwrite)
    configs = dict(_named_config(name, arguments) for name in arguments.config or ("int8", "fp8"))
    texts = texts_from(arguments)
    assert texts is not None  # The parser requires them.
    model, tokenizer = load_model_and_tokenizer(arguments)
    quantize_linears_if_asked(model, arguments)
    if not arguments.config and (own := checkpoint_config(model)):
        configs = {"checkpoint": own} | configs

    max_tokens = arguments.max_tokens or MAX_TOKENS
    report = evaluate(
        model,
        tokenizer,
        texts,
        configs,
        max_length=arguments.max_length,
        max_tokens=max_tokens,
        prompt_length=arguments.prompt_length,
    )
    print(report.to_json() if arguments.json else report)
    if arguments.plot:
        with staged(arguments.plot, arguments.overwrite) as file:
            report.plot().savefig(file, dpi=150)


def _named_config(name: str, arguments: argparse.Namespace) -> tuple[str, Config | str]:
    if name in PEERS:
        return name, name
    if is_format_name(name):
        return f"{name} dynamic", name
    return name, Config.from_pretrained(name, revision=arguments.revision if name == arguments.model else None)


def _check_plot(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() not in _PLOT_SUFFIXES or file.is_dir():
        raise ValueError(f"--plot takes a file that ends in {', '.join(_PLOT_SUFFIXES)}, not {file}.")
    check_writable(file, overwrite)
    from ..evaluation import plot  # noqa: F401  A missing matplotlib should stop the run before it starts.
