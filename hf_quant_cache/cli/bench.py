"""Time decode steps beside transformers' caches, interleaved in one run."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..bench import report
from ..bench.contenders import CONTENDERS, RANDOM_MODELS, contender_named, is_installed, load_model
from ..bench.fp8_products import Product, time_products
from ..bench.gpu_steps import gpu_tables
from ..bench.kernel_alone import COLD_BYTES, copy_bandwidth, time_kernels, time_page_sizes
from ..bench.layers import Shape
from ..bench.model_steps import Case, time_decode, time_prefill
from ..bench.serving import Workload, time_serving
from ..formats import CODE_TYPES
from .fp8_linears import add_linear_arguments, quantize_linears_if_asked
from .models import MODEL_DTYPES, add_device_argument, positive_int

DEFAULT_CASES = [Case(1, 128), Case(1, 8000)]


def _sizes(kind: Callable[..., Any], form: str) -> dict[str, Any]:
    def parse(text: str) -> Any:
        try:
            return kind(*map(positive_int, text.split("x")))
        except TypeError:
            raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}") from None

    return {"type": parse, "metavar": form, "nargs": "+", "default": []}


def _cache_name(text: str) -> str:
    try:
        contender_named(text)
    except (ValueError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _plot_file(text: str) -> Path:
    """The file that matplotlib would write."""
    return Path(text if Path(text).suffix else f"{text.rstrip('.')}.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a hub id, a folder, or one of {', '.join(RANDOM_MODELS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--decode",
        **_sizes(Case, "BATCHxCONTEXT[xSTEP]"),
        help="time decode steps (default, if nothing else is asked for: 1x128 1x8000)",
    )
    parser.add_argument("--prefill", type=positive_int, nargs="+", default=[], metavar="TOKENS", help="time prefills")
    parser.add_argument(
        "--kernel", **_sizes(Shape, "BATCHxKV_HEADSxGROUPxDIMxTOKENS"), help="time one layer's attention beside SDPA"
    )
    parser.add_argument(
        "--paged",
        **_sizes(Shape, "BATCHxKV_HEADSxGROUPxDIMxTOKENS"),
        help="time it over pages of 16, 32 and 64 tokens",
    )
    parser.add_argument(
        "--serve",
        **_sizes(Workload, "REQUESTSxPROMPTxNEWxAT_ONCE"),
        help="time continuous batching beside transformers', in the memory that holds AT_ONCE requests unquantized",
    )
    parser.add_argument("--gpu", action="store_true", help="time one layer's step on a GPU, and what it costs the host")
    parser.add_argument("--page-size", type=positive_int, default=256, help="for --serve (default: %(default)s)")
    parser.add_argument("--serve-rounds", type=positive_int, default=1, help="default: %(default)s")
    parser.add_argument(
        "--matmul", **_sizes(Product, "TOKENSxINPUTSxOUTPUTS"), help="time one linear layer's FP8 product in each form"
    )
    parser.add_argument(
        "--caches",
        nargs="+",
        type=_cache_name,
        default=["int8", "fp8", "dynamic", "static"],
        metavar="CACHE",
        help=f"folders with a saved config, or of {', '.join(CONTENDERS)}; "
        "times are relative to the first (default: int8 fp8 dynamic static)",
    )
    parser.add_argument("--in-pairs", action="store_true", help="hold only the first cache and one other at a time")
    parser.add_argument("--rounds", type=positive_int, default=15, help="default: %(default)s")
    parser.add_argument("--model-dtype", choices=MODEL_DTYPES[1:], help="default: bfloat16 on a GPU, float32 on a CPU")
    add_device_argument(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=_plot_file, metavar="FILE", help="draw step time against context")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an existing plot, or a JSON file that holds something else"
    )
    add_linear_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    device, rounds = arguments.device, arguments.rounds
    dtype_name = arguments.model_dtype or ("float32" if device.type == "cpu" else "bfloat16")
    dtype = getattr(torch, dtype_name)
    asks_for_others = arguments.prefill or arguments.kernel or arguments.paged or arguments.serve or arguments.matmul
    cases = arguments.decode or ([] if asks_for_others or arguments.gpu else DEFAULT_CASES)
    paged_dtypes = [name for name in dict.fromkeys(arguments.caches) if name in CODE_TYPES]
    if (arguments.serve or arguments.gpu) and not paged_dtypes:
        raise ValueError(f"--{'gpu' if arguments.gpu else 'serve'} needs one of {', '.join(CODE_TYPES)} in --caches.")
    _check_outputs(arguments, has_steps=bool(cases))
    results: dict[str, Any] = {
        "environment": report.environment(device) | {"model_dtype": dtype_name, "rounds": rounds}
    }
    print(", ".join(f"{key}: {value}" for key, value in results["environment"].items() if value))

    def record(section: str, rows: Iterable[report.Row]) -> None:
        rows = list(rows)
        results.setdefault(section, []).extend(rows)
        if rows:
            print(f"\n{report.table(rows)}", flush=True)
        if arguments.json:  # After each table, so that a run which is cut short keeps what it measured.
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")

    torch.manual_seed(0)
    try:
        is_toy = arguments.model == "random-toy"
        if arguments.kernel:
            record("copy", [{"gb_per_s": copy_bandwidth(device, rounds, 1 << 16 if is_toy else 1 << 30)}])
            for shape in arguments.kernel:
                record("kernel", time_kernels(shape, dtype, device, rounds, 1 if is_toy else COLD_BYTES))
        for section, table in gpu_tables(paged_dtypes, device, rounds, is_toy) if arguments.gpu else ():
            record(section, table)
        for shape in arguments.paged:
            record("paged", time_page_sizes(shape, dtype, device, rounds, 1 if is_toy else COLD_BYTES))
        for product in arguments.matmul:
            record("matmul", time_products(product, dtype, device, rounds))
        if cases or arguments.prefill or arguments.serve:
            model = load_model(arguments.model, dtype, device)
            results["environment"]["fp8_linears"] = quantize_linears_if_asked(model, arguments)
            results["environment"]["model"] = arguments.model
            names = _installed(arguments.caches, model.config)
            for tokens in arguments.prefill:
                record("prefill", time_prefill(model, names, tokens, rounds))
            for workload in arguments.serve:
                record(
                    "serve", time_serving(model, paged_dtypes, workload, arguments.page_size, arguments.serve_rounds)
                )
            for case in cases:
                torch.compiler.reset()  # Each case is compiled for its own shapes.
                record("decode", time_decode(model, names, case, rounds, arguments.in_pairs))
    except torch.OutOfMemoryError as error:
        raise MemoryError("The caches do not fit the device together. Try --in-pairs, or a smaller case.") from error
    if arguments.plot:
        hardware = (
            results["environment"]["gpu"] or f"{torch.get_num_threads()} threads of {results['environment']['cpu']}"
        )
        report.plot_steps(results["decode"], f"{arguments.model}, {dtype_name}\n{hardware}", arguments.plot)


def _check_outputs(arguments: argparse.Namespace, has_steps: bool) -> None:
    """Before minutes of measuring, not after."""
    for file in (arguments.json, arguments.plot):
        if file and not file.parent.is_dir():
            raise ValueError(f"Cannot write {file}: there is no folder {file.parent}.")
        if file and file.is_dir():
            raise ValueError(f"Cannot write {file}: it is a folder.")
        is_taken = file and file.is_file() and file.stat().st_size > 0
        if is_taken and not arguments.overwrite and not (file is arguments.json and report.holds_results(file)):
            raise ValueError(f"{file} already exists. To replace it, pass --overwrite.")
    if arguments.plot:
        if not has_steps:
            raise ValueError("--plot draws decode steps: add --decode.")
        from matplotlib.backend_bases import FigureCanvasBase

        if arguments.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot takes an image file, such as .png, .svg or .pdf, not {arguments.plot}.")


def _installed(names: list[str], model_config: Any) -> list[str]:
    available = [name for name in dict.fromkeys(names) if is_installed(name, model_config)]
    if missing := [name for name in names if name not in available]:
        print(f"Left out, since they are not installed or refuse this model: {', '.join(missing)}", file=sys.stderr)
    if not available:
        raise ValueError("None of the chosen caches can run.")
    return available
