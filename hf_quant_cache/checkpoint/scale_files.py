"""JSON files that hold scales and no weights: our own, and the one that early vLLM releases read."""

import math
from typing import Any

from .files import OWN_FILE, VLLM_FILE
from .geometry import Geometry

FORMAT_VERSION = 3
# The version that brought each field. A file has the lowest version that can hold it.
LATER_FIELDS = {"layer_dtypes": 2, "key_balance": 2, "value_balance": 2, "scales_misfit": 3, "layer_sensitivity": 3}

_VLLM_DTYPES = {"float8_e4m3fn": "fp8", "fp8": "fp8", "fp8_e4m3": "fp8", "float8_e5m2": "fp8_e5m2"}


def own_file_content(fields: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": max(LATER_FIELDS.get(name, 1) for name in fields)} | fields


def own_file_fields(content: dict[str, Any]) -> dict[str, Any]:
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{OWN_FILE} has `format_version` {version!r}, and this release reads up to version {FORMAT_VERSION}. "
            "Upgrade hf-quant-cache, or calibrate again."
        )
    return {key: value for key, value in content.items() if key != "format_version"}


def vllm_file_dtype(content: dict[str, Any]) -> str | None:
    section = content.get("kv_cache")
    return _VLLM_DTYPES.get(str(section.get("dtype"))) if isinstance(section, dict) else None


def vllm_file_fields(content: dict[str, Any], geometry: Geometry | None) -> dict[str, Any]:
    """The file has one scale for each tensor-parallel rank and layer, which keys and values share."""
    try:
        dtype, table = str(content["kv_cache"]["dtype"]), content["kv_cache"]["scaling_factor"]
        ranks = [{int(layer): float(x) for layer, x in table[str(rank)].items()} for rank in range(len(table))]
        layer_count = len(ranks[0])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{VLLM_FILE} must hold `kv_cache.dtype` and `kv_cache.scaling_factor[rank][layer]`: {error!r}"
        ) from error
    if dtype not in _VLLM_DTYPES:
        raise ValueError(f"{VLLM_FILE} is for {dtype}, which this cache does not store. Calibrate the model again.")
    heads = [1] * layer_count if geometry is None else [shape.heads if shape else 0 for shape in geometry.shapes]
    if layer_count > len(heads):
        raise ValueError(f"{VLLM_FILE} has {layer_count} layers and the model {len(heads)}. Calibrate this model.")
    scales = [_spread_over_heads(_layer_scales(ranks, layer), n) if n else [] for layer, n in enumerate(heads)]
    layers = None if geometry is None else geometry.layers
    return {"dtype": _VLLM_DTYPES[dtype], "key_scales": scales, "value_scales": scales, "layers": layers}


def _layer_scales(ranks: list[dict[int, float]], layer: int) -> list[float]:
    for rank, scales in enumerate(ranks):
        if not 0 < scales.get(layer, math.nan) < math.inf:
            raise ValueError(
                f"`scaling_factor[{rank}][{layer}]` in {VLLM_FILE} must be positive and finite, but is "
                f"{scales.get(layer, 'missing')}. Make new scales with `hf-quant-cache calibrate`."
            )
    return [scales[layer] for scales in ranks]


def _spread_over_heads(by_rank: list[float], heads: int) -> list[float]:
    """A rank holds a contiguous run of heads. A head that several ranks hold takes the widest of their ranges."""
    ranks = len(by_rank)
    if ranks == 1:
        return by_rank
    return [max(by_rank[head * ranks // heads : math.ceil((head + 1) * ranks / heads)]) for head in range(heads)]
