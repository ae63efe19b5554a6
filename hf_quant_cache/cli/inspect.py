"""Show a checkpoint's KV scheme, its scales and the memory that it saves."""

import argparse
import json
from typing import Any

from ..checkpoint import CheckpointFiles, read_scheme
from ..checkpoint.files import MODEL_CONFIG
from ..checkpoint.geometry import read_geometry, text_section
from ..checkpoint.reading import NoSchemeError
from ..checkpoint.vllm import vllm_caveat, vllm_objection
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..evaluation.evaluate import strategy_of
from ..texts.tables import printable, table
from . import plan

FORMAT_VERSION = 1
_COLUMNS = ("key_scales", "value_scales", "key_zero_points", "value_zero_points")


def run(arguments: argparse.Namespace) -> None:
    files = CheckpointFiles(arguments.model, revision=arguments.revision, subfolder=arguments.subfolder)
    try:
        facts, as_text = _facts(files), _as_text
    except NoSchemeError:
        if files.json(MODEL_CONFIG) is None or files.is_offline:  # Then it may well have one.
            raise
        facts, as_text = {"format_version": FORMAT_VERSION, "producer": None, "plan": plan.plan_of(files)}, _as_plan
    print(json.dumps(facts, indent=2) if arguments.json else as_text(facts))


def _as_plan(facts: dict[str, Any]) -> str:
    verdict = "This checkpoint has no KV cache scheme, and needs none: these formats work without calibration."
    return f"{verdict}\n\n{plan.as_text(facts['plan'])}"


def _facts(files: CheckpointFiles) -> dict[str, Any]:
    stored = read_scheme(files)
    config = Config.from_dict(stored.fields)
    declared = stored.declaration
    objection, caveat = vllm_objection(declared), vllm_caveat(declared)
    return {
        "format_version": FORMAT_VERSION,
        "producer": stored.producer,
        "dtype": config._format,
        "dynamic": config.is_dynamic,
        "balanced": config.key_balance is not None,
        "layer_dtypes": dict(config.layer_dtypes or ()),
        "strategy": declared.strategy if declared else strategy_of(config),
        "symmetric": declared.symmetric if declared else _is_symmetric(config),
        "bytes_per_token": _bytes_per_token(files, config),
        "vllm": {"accepted": objection is None, "reason": objection} | ({"caveat": caveat} if caveat else {}),
        "warning": stored.warning,
    } | {name: getattr(config, name) for name in _COLUMNS}


def _is_symmetric(config: Config) -> bool:
    return not (config._has_exact_tokens or config.key_zero_points or config.value_zero_points)


def _bytes_per_token(files: CheckpointFiles, config: Config) -> dict[str, int] | None:
    """None for scales that lie in a folder without their model."""
    if (model_config := files.json(MODEL_CONFIG)) is None:
        return None
    shapes = {layer: shape for layer, shape in enumerate(read_geometry(files, model_config).shapes) if shape}
    values = sum(shape.heads * (shape.key_width + shape.value_width) for shape in shapes.values())
    quantized = sum(
        shape.heads * code_type.token_bytes(width, config.is_dynamic)
        for layer, shape in shapes.items()
        for code_type, width in zip(config._code_types(layer), (shape.key_width, shape.value_width), strict=True)
    )
    sections = (model_config, text_section(model_config))
    dtype = next(filter(None, (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))), None)
    return {"quantized": quantized, "unquantized": values * (2 if dtype in ("bfloat16", "float16") else 4)}


def _as_text(facts: dict[str, Any]) -> str:
    sizes, vllm = facts["bytes_per_token"], facts["vllm"]
    scheme = (
        facts["dtype"],
        "dynamic" if facts["dynamic"] else "static",
        *["balanced"] * facts["balanced"],
        f"per {facts['strategy'].removeprefix('attn_')}",
        "symmetric" if facts["symmetric"] else "with zero points",
    )
    summary = {
        "Producer": facts["producer"],
        "Scheme": ", ".join(scheme),
        "Other layers": "; ".join(f"{layer}: {name}" for layer, name in facts["layer_dtypes"].items()),
        "Bytes per token": f"{sizes['quantized']:,} quantized, {sizes['unquantized']:,} unquantized"
        if sizes
        else f"unknown without the model's {MODEL_CONFIG}",
        "vLLM": "accepts it" if vllm["accepted"] else f"does not accept it: {vllm['reason']}",
        "Caveat": vllm.get("caveat"),
        "Warning": facts["warning"],
    }
    lines = [f"{label:<17}{printable(text)}" for label, text in summary.items() if text]
    if columns := [name for name in _COLUMNS if facts[name]]:
        header = ["Layer", *(name.replace("_", " ").capitalize() for name in columns)]
        rows = [
            [str(layer), *(" ".join(f"{number:.4g}" for number in row) or "-" for row in cells)]
            for layer, cells in enumerate(zip(*(facts[name] for name in columns), strict=True))
        ]
        lines += ["", table(header, rows, align=">".ljust(len(header), "<"))]
    return "\n".join(lines)
