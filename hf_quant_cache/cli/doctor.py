"""Check this machine's kernels against the reference in every format, and print what a bug report needs."""

import argparse
import platform
import sys
import warnings
from importlib import metadata

import torch

from .. import ops
from ..bench import report
from ..bench.measuring import graphed, interleaved
from ..formats import CODE_TYPES, DYNAMIC_TYPES, E4M3, E4M3_FNUZ, uses_fnuz
from ..linears import product, self_check
from ..ops.backends import choose_backend
from ..ops.first_use import BACKEND_VARIABLE
from ..ops.layout import Layout
from ..ops.loading import kernels
from ..ops.self_check import empty_sequences, find_fault, sample_layout

HEADS, GROUP, WIDTH = 8, 4, 128  # Llama-3.1-8B's.


def run(arguments: argparse.Namespace) -> None:
    device = torch.empty(0, device=arguments.device).device  # With its index.
    versions = {
        package: next((found.version for found in metadata.distributions(name=package)), None)
        for package in ("hf-quant-cache", "compressed-tensors")
    }
    versions |= {"python": platform.python_version(), "cuda": torch.version.cuda, "rocm": torch.version.hip}
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)  # Why there are no kernels.
        backend = choose_backend(device)
    facts = versions | {"system": platform.platform()} | report.environment(device)
    facts |= {"backend": backend, "instruction set": _instruction_set(backend, device)}
    print(*(f"{name}: {value}" for name, value in facts.items() if value), "", sep="\n", flush=True)

    failed = []
    for name in dict.fromkeys(arguments.dtypes):
        code_type = E4M3_FNUZ if name == E4M3.name and uses_fnuz(device) else DYNAMIC_TYPES[name]
        if device.type == "mps" and not code_type.is_integer:
            continue  # The cache refuses it there.
        for scales in ("dynamic", "static") if name in CODE_TYPES else ("dynamic",):
            layout = sample_layout(code_type, scales == "dynamic", HEADS, WIDTH)
            fault = find_fault(backend, device, layout)
            verdict = f"FAILED  {fault}" if fault else f"ok  {_gb_per_s(backend, device, layout):8.1f} GB/s"
            print(f"{name:9} {scales:8} {verdict}", flush=True)
            failed += [f"{name} ({scales})"] if fault else []
    failed += [] if _check_linears(backend, device) else ["FP8 linears"]
    if failed:
        raise ValueError(f"The {backend} kernels failed for {', '.join(failed)}.")
    if backend == "reference" and device.type in ("cpu", "cuda"):
        raise ValueError(f"No kernels are in use: they did not load, or {BACKEND_VARIABLE} turns them off.")
    if backend == "reference":
        print(f"\nVerdict: the cache works on {device.type}, but slowly: there are no kernels for it.")
    else:
        print(f"\nVerdict: all is well. The {backend} kernels agree with the reference in each of these formats.")


def _check_linears(backend: str, device: torch.device) -> bool:
    if backend == "reference":
        return True
    kernels = product.kernels_for(device)
    fault = "their kernels did not load" if kernels is product.reference else self_check.find_fault(kernels, device)
    print("FP8 linears       ", f"FAILED  {fault}" if fault else f"ok  {product.route_on(device)}", flush=True)
    return not fault


def _instruction_set(backend: str, device: torch.device) -> str | None:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return f"{kernels(backend).instruction_set()}, on {kernels(backend).threading()}" if backend == "cpu" else None


def _gb_per_s(backend: str, device: torch.device, layout: Layout) -> float:
    """How fast a decode step reads its pages. On a GPU they are several times larger than its caches."""
    batch, tokens = (8, 32768) if backend == "triton" and device.type == "cuda" else (1, 8192)
    store, context = empty_sequences(layout, backend, device, tokens, batch)
    generator = torch.Generator(device).manual_seed(0)
    states = torch.randn(1, HEADS * GROUP, 1024, WIDTH, generator=generator, dtype=layout.dtype, device=device)
    query, keys = states[:, :, :1].expand(batch, -1, -1, -1), states[:, :HEADS].expand(batch, -1, -1, -1)
    for length in range(1024, tokens + 1, 1024):
        ops.write(store, context._replace(length=length), keys, keys)

    def step() -> None:
        ops.attend(store, context, query, ops.Scoring(WIDTH**-0.5), (keys[:, :, -1:], keys[:, :, -1:]))

    run = step if backend == "reference" else graphed(step, device)
    return store.pages.nbytes / interleaved({"step": run}, 5, device)["step"].median / 1e6
