"""Measure what quantized caches cost in quality, against an unquantized one."""

import argparse
from pathlib import Path

from hf_quant_cache_flags.commands import EVALUATED_TOKENS, PLOT_SUFFIXES

from ..checkpoint.staging import check_writable, staged
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..evaluation import evaluate
from ..evaluation.peers import PEERS
from ..integration.model_scheme import checkpoint_config
from ..named_formats import is_format_name
from .models import load_model_and_tokenizer
from .text_arguments import texts_from


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        _check_plot(arguments.plot, arguments.overwrite)
    configs = dict(_named_config(name, arguments) for name in arguments.config or ("int8", "fp8"))
    texts = texts_from(arguments)
    assert texts is not None  # The parser requires them.
    model, tokenizer = load_model_and_tokenizer(arguments)
    if not arguments.config and (own := checkpoint_config(model)):
        configs = {"checkpoint": own} | configs

    max_tokens = arguments.max_tokens or EVALUATED_TOKENS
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
    if file.suffix.lower() not in PLOT_SUFFIXES or file.is_dir():
        raise ValueError(f"--plot takes a file that ends in {', '.join(PLOT_SUFFIXES)}, not {file}.")
    check_writable(file, overwrite)
    from ..evaluation import plot  # noqa: F401  A missing matplotlib should stop the run before it starts.
