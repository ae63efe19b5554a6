"""Show how much memory a model's cache takes in each format, and how long a context fits. No weights are read."""

import argparse
import json
from bisect import bisect_left
from dataclasses import replace
from typing import Any

import torch

from ..cache.forecast import Outline, outlines
from ..checkpoint import CheckpointFiles
from ..checkpoint.files import MODEL_CONFIG
from ..checkpoint.geometry import Geometry, read_geometry, text_section
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..ops.arguments import NO_WINDOW
from ..storage import PAGE_TOKENS
from ..storage.budget import Holding, entries_for
from ..texts.tables import table

FORMAT_VERSION = 1
FORMATS = ("int8", "fp8", "int8/int4", "int4", "int3", "int2")
_DEFAULT_TOKENS = 32 * 1024  # For a model that names no context.


def run(arguments: argparse.Namespace) -> None:
    files = CheckpointFiles(arguments.model, revision=arguments.revision, subfolder=arguments.subfolder)
    facts = plan_of(files, arguments.tokens, arguments.batch, arguments.memory, arguments.trust_remote_code)
    print(json.dumps(facts, indent=2) if arguments.json else as_text(facts))


def plan_of(
    files: CheckpointFiles, tokens: int | None = None, batch: int = 1, memory: int | None = None, trust: bool = False
) -> dict[str, Any]:
    if (config := files.json(MODEL_CONFIG)) is None:
        raise ValueError(f"Cannot find {MODEL_CONFIG} in {files.source}.")
    named = (section.get(key) for section in (config, text_section(config)) for key in ("dtype", "torch_dtype"))
    dtype = next((name for name in named if name in ("bfloat16", "float16", "float32")), "float32")
    facts = _plan_for(read_geometry(files, config, trust), dtype, tokens, batch, memory)
    return facts | {"has_encoder": bool(config.get("is_encoder_decoder"))}


def _plan_for(geometry: Geometry, dtype: str, tokens: int | None, batch: int, memory: int | None) -> dict[str, Any]:
    tokens, float_dtype, rows = tokens or geometry.context or _DEFAULT_TOKENS, getattr(torch, dtype), {}
    for name in (dtype, *FORMATS):
        config = replace(Config.dynamic(name if name in FORMATS else "int8"), layers=geometry.layers)
        layers = outlines(config, geometry.shapes, float_dtype)

        def size(count: int, spare: float = 0, layers: list[Outline] = layers, name: str = name) -> int:
            return (
                _quantized(layers, batch, count, spare)
                if name in FORMATS
                else _plain(layers, batch, count) * float_dtype.itemsize
            )

        growing = [layer for layer in layers if layer.policy.window is None]
        fitting = (
            None if memory is None else bisect_left(range(1, NO_WINDOW), True, key=lambda count: size(count) > memory)
        )
        rows[name] = {
            "bytes_per_token": (size(2 * PAGE_TOKENS, 0, growing) - size(PAGE_TOKENS, 0, growing))
            / PAGE_TOKENS
            / batch,
            "bytes": size(tokens, spare=0.5),
            "longest_context": None if fitting == NO_WINDOW - 1 else fitting,  # Then no length is too long.
        }
    return {
        "format_version": FORMAT_VERSION,
        "tokens": tokens,
        "batch": batch,
        "memory": memory,
        "model_context": geometry.context,
        "formats": rows,
    }


def _quantized(layers: list[Outline], batch: int, tokens: int, spare: float) -> int:
    """A pool has up to a sixteenth more pages than it needs, unless a budget forbids. `spare` is the share of those."""
    holdings = [layer.holding(batch, tokens) for layer in layers]
    extra = sum(Holding(each.key, each.layout, each.pages // 16, 0).bytes_in(None) for each in holdings)
    return (
        sum(each.bytes_in(None) for each in holdings)
        + int(spare * extra)
        + 8 * entries_for(batch, tokens) * bool(layers)
    )


def _plain(layers: list[Outline], batch: int, tokens: int) -> int:
    return batch * sum(layer.float_values * (tokens - layer.policy.first_seen(tokens)) for layer in layers)


def as_text(facts: dict[str, Any]) -> str:
    memory, plain = facts["memory"], next(iter(facts["formats"].values()))["bytes"]
    header = ["Format", "Bytes per token", f"MiB for {facts['batch']:,} x {facts['tokens']:,} tokens", "Share"]
    rows = [
        [name, f"{row['bytes_per_token']:,.0f}", f"{row['bytes'] / 2**20:,.1f}", f"{row['bytes'] / max(plain, 1):.2f}"]
        for name, row in facts["formats"].items()
    ]
    if memory is not None:
        header.append(f"Longest context in {memory / 2**20:,.0f} MiB")
        for cells, row in zip(rows, facts["formats"].values(), strict=True):
            cells.append("any" if row["longest_context"] is None else f"{row['longest_context']:,}")
    context = f"\nThe model takes {facts['model_context']:,} tokens." if facts["model_context"] else ""
    encoder = "\nThe encoder's states come on top: they grow with the source." * facts["has_encoder"]
    return table(header, rows, align="<".ljust(len(header), ">")) + context + encoder
