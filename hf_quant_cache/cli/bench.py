"""Time decode steps beside transformers' caches, interleaved in one run."""

import argparse
import json
import sys
from collections.abc import Iterable
from itertools import starmap
from typing import Any

import torch

from hf_quant_cache_flags.choices import RANDOM_MODELS

from ..bench import report
from ..bench.contenders import contender_named, is_installed, load_model
from ..bench.conversation import Chat, time_chat
from ..bench.fp8_products import Product, time_products
from ..bench.gpu_steps import gpu_tables
from ..bench.kernel_alone import COLD_BYTES, copy_bandwidth, time_kernels, time_page_sizes
from ..bench.layers import Shape
from ..bench.model_steps import Case, time_decode, time_prefill
from ..bench.serving import Workload, time_serving
from ..formats import CODE_TYPES
from .fp8_linears import linear_options
from .serve import require_server

DEFAULT_CASES = [Case(1, 128), Case(1, 8000)]


def cache_name(text: str) -> str:
    try:
        contender_named(text)
    except (ValueError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def run(arguments: argparse.Namespace) -> None:
    device, rounds = arguments.device, arguments.rounds
    dtype_name = arguments.model_dtype or ("float32" if device.type == "cpu" else "bfloat16")
    dtype = getattr(torch, dtype_name)
    asks_for_others = any(vars(arguments)[name] for name in ("prefill", "kernel", "paged", "serve", "chat", "matmul"))
    cases = [Case(*sizes) for sizes in arguments.decode] or ([] if asks_for_others or arguments.gpu else DEFAULT_CASES)
    cases = [case._replace(padding=int(arguments.padded)) for case in cases]
    paged_dtypes = [name for name in dict.fromkeys(arguments.caches) if name in CODE_TYPES]
    for flag in ("gpu", "serve", "chat"):
        if getattr(arguments, flag) and not paged_dtypes:
            raise ValueError(f"--{flag} needs one of {', '.join(CODE_TYPES)} in --caches.")
    if arguments.chat and (arguments.model in RANDOM_MODELS or arguments.fp8_linears):
        raise ValueError("--chat serves a checkpoint as it is, so it takes neither a random model nor --fp8-linears.")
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
            for shape in starmap(Shape, arguments.kernel):
                record("kernel", time_kernels(shape, dtype, device, rounds, 1 if is_toy else COLD_BYTES))
        for section, table in gpu_tables(paged_dtypes, device, rounds, is_toy) if arguments.gpu else ():
            record(section, table)
        for shape in starmap(Shape, arguments.paged):
            record("paged", time_page_sizes(shape, dtype, device, rounds, 1 if is_toy else COLD_BYTES))
        for product in starmap(Product, arguments.matmul):
            record("matmul", time_products(product, dtype, device, rounds))
        for chat in starmap(Chat, arguments.chat):
            require_server()
            record("chat", time_chat(arguments.model, paged_dtypes[0], dtype_name, device, chat))
        if cases or arguments.prefill or arguments.serve:
            with (linears := linear_options(arguments)).loading() as loaded:
                loaded.append(model := load_model(arguments.model, dtype, device))
            results["environment"]["fp8_linears"] = linears.scaling
            results["environment"]["model"] = arguments.model
            names = _installed(arguments.caches, model.config)
            for tokens in arguments.prefill:
                record("prefill", time_prefill(model, names, tokens, rounds))
            for workload in starmap(Workload, arguments.serve):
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
