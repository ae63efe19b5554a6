"""Fit static KV scales to a model and write a checkpoint that has them, or balance a dynamic format."""

import argparse
import sys
from pathlib import Path

from ..calibration import METHODS, STRATEGIES, calibrate
from ..calibration.balancing import check_balanceable
from ..checkpoint import CheckpointFiles, read_scheme
from ..checkpoint.export import Export, check_exportable
from ..checkpoint.vllm import vllm_caveat
from ..checkpoint.writing import check_destination
from ..formats import CODE_TYPES, DYNAMIC_TYPES, code_type_named
from .models import add_model_arguments, load_model_and_tokenizer
from .text_arguments import add_text_arguments, texts_from

MAX_TOKENS = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        parser, required=False, split="train", max_tokens=f"{MAX_TOKENS}; 8192 if balanced, or sampled with no texts"
    )


def run(arguments: argparse.Namespace) -> None:
    # Refuse what can be refused before the slow part.
    if is_balanced := arguments.strategy == "balanced":
        check_balanceable(DYNAMIC_TYPES[arguments.dtype])
        arguments.scales_only = True
    else:
        code_type_named(arguments.dtype, CODE_TYPES)
    source = CheckpointFiles(arguments.model, revision=arguments.revision)
    check_destination(arguments.output, arguments.overwrite, None if arguments.scales_only else source)
    if not arguments.scales_only:
        check_exportable(arguments.dtype)
        Export(source)
    texts = texts_from(arguments)

    config = calibrate(
        *load_model_and_tokenizer(arguments),
        texts,
        arguments.dtype,
        arguments.strategy,
        symmetric=not arguments.zero_points,
        method=arguments.method,
        max_length=arguments.max_length,
        max_tokens=arguments.max_tokens or (None if texts is None or is_balanced else MAX_TOKENS),
    )
    model = None if arguments.scales_only else arguments.model
    config.save_pretrained(arguments.output, model, overwrite=arguments.overwrite, revision=arguments.revision)
    what = "settings" if is_balanced else "scales" if arguments.scales_only else "scales and the model's weights"
    print(f"Wrote {arguments.dtype} {what} to {arguments.output}")
    if caveat := vllm_caveat(read_scheme(CheckpointFiles(arguments.output)).declaration):
        print(caveat, file=sys.stderr)
