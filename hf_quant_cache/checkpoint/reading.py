"""Turn any producer's checkpoint into the fields of a cache config."""

import math
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from ..formats import CODE_TYPES
from .files import MODEL_CONFIG, OWN_FILE, VLLM_FILE, CheckpointFiles
from .geometry import Geometry, read_geometry, text_section
from .producers import Declaration, Layout, Producer, find_declaration
from .scale_files import own_file_fields, vllm_file_dtype, vllm_file_fields
from .tensor_names import attention_modules

_WAY_OUT = (
    "Make new scales with `hf-quant-cache calibrate`, "
    "or use `CompressedTensorsQuantizedCacheConfig.dynamic()`, which needs none."
)
_BEFORE_ROPE = "they were measured before RoPE, and the cache receives keys after it"
_NEED_A_BIAS = "they are for keys and values less a bias (`k_bias`, `v_bias`), which this cache does not subtract"
_SIDES = {"k": "key", "v": "value"}


class NoSchemeError(ValueError):
    """The files are in order, and say nothing of a KV cache."""


@dataclass(frozen=True)
class StoredScheme:
    producer: str
    fields: dict[str, Any]  # For `CompressedTensorsQuantizedCacheConfig.from_dict`.
    declaration: Declaration | None = None  # None for a file of scales, which no model config declares.
    warning: str | None = None


def read_scheme(files: CheckpointFiles, trust_remote_code: bool = False) -> StoredScheme:
    config = files.json(MODEL_CONFIG)
    if files.named_file != VLLM_FILE and (own := files.json(OWN_FILE)) is not None:
        fields = own_file_fields(own)
        return StoredScheme(f"hf-quant-cache ({OWN_FILE})", fields, warning=_misfit_warning(fields))
    if files.named_file is None and config is not None and (found := declared_scheme(files, config)):
        refuse_unsupported(found[1], files.source)
        return _read_declared(files, *found, read_geometry(files, config, trust_remote_code))
    if (vllm := files.json(VLLM_FILE)) is not None:
        geometry = None if config is None else read_geometry(files, config, trust_remote_code)
        return StoredScheme(f"vLLM ({VLLM_FILE})", vllm_file_fields(vllm, geometry))
    if config is None:
        raise NoSchemeError(
            f"Found neither {MODEL_CONFIG} nor {OWN_FILE} in {files.source}. "
            "Check the path or the hub id, the subfolder and, for files that are not cached, the connection."
        )
    among = " among its cached files, and the hub was not reached" if files.is_offline else ""
    raise NoSchemeError(f"{files.source} has no KV cache scheme (`kv_cache_scheme`, `k_scale`){among}. {_WAY_OUT}")


def declared_scheme(files: CheckpointFiles, config: dict[str, Any]) -> tuple[Producer, Declaration] | None:
    return find_declaration(
        lambda name: files.json(name) if name.endswith(".json") else config.get(name) or text_section(config).get(name)
    )


def stored_dtype(files: CheckpointFiles) -> str | None:
    """The dtype of the scheme that `read_scheme` would choose, even if its scales are missing or unusable."""
    if (own := files.json(OWN_FILE)) is not None:
        return own.get("dtype")
    if (config := files.json(MODEL_CONFIG)) is not None and (found := declared_scheme(files, config)):
        return found[1].dtype
    return None if (vllm := files.json(VLLM_FILE)) is None else vllm_file_dtype(vllm)


def loaded_declaration(model_config: PreTrainedConfig) -> Declaration | None:
    def section_named(name: str) -> Any:
        section = getattr(model_config, name, None) or getattr(model_config.get_text_config(decoder=True), name, None)
        return section.to_dict() if section is not None and hasattr(section, "to_dict") else section

    return found[1] if (found := find_declaration(section_named)) else None


def refuse_unsupported(declaration: Declaration, source: str) -> None:
    if declaration.rotation:
        cause = f"rotated keys (`transform_config`: {declaration.rotation}), a rotation that transformers never applies"
    elif declaration.dtype not in CODE_TYPES:
        cause = f"{declaration.dtype} codes, and this cache stores {', '.join(CODE_TYPES)}"
    elif not declaration.dynamic and declaration.strategy not in ("tensor", "attn_head"):
        cause = f"the static strategy {declaration.strategy!r}, and this cache scales by 'tensor' or 'attn_head'"
    else:
        return
    raise ValueError(f"The KV scheme of {source} is for {cause}. {_WAY_OUT}")


def _read_declared(
    files: CheckpointFiles, producer: Producer, declaration: Declaration, geometry: Geometry
) -> StoredScheme:
    fields: dict[str, Any] = {"dtype": declaration.dtype, "layers": geometry.layers}
    if declaration.dynamic:
        return StoredScheme(producer.name, fields, declaration, _dynamic_difference(declaration, geometry))
    if (found := _find_layout(files, producer)) is None:
        if not producer.may_omit_scales:
            raise ValueError(
                f"{files.source} declares static KV scales but has no `k_scale` or `v_scale` tensor. {_WAY_OUT}"
            )
        warning = f"The checkpoint casts its cache to {declaration.dtype} without scales, so it gets dynamic ones."
        return StoredScheme(producer.name, fields, declaration, warning)
    layout, modules = found
    for side, word in _SIDES.items():
        scales = _read_rows(files, modules, layout.scale.format(side), declaration, geometry)
        for name, row in scales:
            if not all(0 < scale < math.inf for scale in row):
                raise ValueError(f"`{name}` must be positive and finite, but is {row}. {_WAY_OUT}")
        fields[f"{word}_scales"] = [row for _, row in scales]
        if not declaration.symmetric:
            member = layout.zero_point.format(side)
            zero_points = _read_rows(files, modules, member, declaration, geometry, layout.omits_zeros)
            fields[f"{word}_zero_points"] = [row for _, row in zero_points]
    biases = (layout.scale.replace("_scale", "_bias").format(side) for side in _SIDES)
    if any(f"{module}.{bias}" in files.weight_map for bias in biases for module in modules.values()):
        fields["scales_misfit"] = _NEED_A_BIAS
    elif layout.before_rope and not declaration.after_rope:
        fields["scales_misfit"] = _BEFORE_ROPE
    return StoredScheme(producer.name, fields, declaration, _misfit_warning(fields))


def _misfit_warning(fields: dict[str, Any]) -> str | None:
    if not (reason := fields.get("scales_misfit")):
        return None
    return (
        f"These scales could clip: {reason}. A cache uses dynamic {fields.get('dtype')} scales in their place. "
        "`hf-quant-cache calibrate` makes static ones that fit."
    )


def _find_layout(files: CheckpointFiles, producer: Producer) -> tuple[Layout, dict[int, str]] | None:
    for layout in producer.layouts:
        member = "|".join(re.escape(layout.scale.format(side)) for side in _SIDES)
        if modules := attention_modules(files.weight_map, member):
            return layout, modules
    return None


def _read_rows(
    files: CheckpointFiles,
    modules: dict[int, str],
    member: str,
    declaration: Declaration,
    geometry: Geometry,
    zero_if_missing: bool = False,
) -> list[tuple[str, list[float]]]:
    """Each layer's tensor name and numbers. A layer that stores no keys has no numbers."""
    sibling, sibling_module = next(iter(modules.items()))
    names = [
        f"{modules.get(layer) or sibling_module.replace(f'.{sibling}.', f'.{layer}.', 1)}.{member}"
        for layer in range(len(geometry.shapes))
    ]
    needed = [name for name, shape in zip(names, geometry.shapes, strict=True) if shape]
    if (missing := [name for name in needed if name not in files.weight_map]) and not zero_if_missing:
        raise ValueError(f"`{missing[0]}` is missing from {files.source}. {_WAY_OUT}")
    tensors = files.tensors(name for name in needed if name not in missing)
    per_head = declaration.strategy == "attn_head"
    return [
        (name, _numbers(name, tensors.get(name), shape.heads if per_head else 1, declaration) if shape else [])
        for name, shape in zip(names, geometry.shapes, strict=True)
    ]


def _numbers(name: str, tensor: Tensor | None, count: int, declaration: Declaration) -> list[float]:
    if tensor is None:
        return [0.0] * count
    if tensor.numel() != count:
        raise ValueError(
            f"`{name}` holds {tensor.numel()} values, but strategy {declaration.strategy!r} and the KV heads in "
            f"{MODEL_CONFIG} call for {count}. {_WAY_OUT}"
        )
    return tensor.double().flatten().tolist()


def _dynamic_difference(declaration: Declaration, geometry: Geometry) -> str | None:
    widths = {width for shape in geometry.shapes if shape for width in (shape.key_width, shape.value_width)}
    per_token = declaration.strategy == "token" or widths == {declaration.group_size}
    symmetric = declaration.dtype != "int8"
    if per_token and declaration.symmetric == symmetric:
        return None
    zero_point = {True: "no zero point", False: "a zero point"}
    return (
        f"The checkpoint asks for dynamic {declaration.dtype} scales per {declaration.strategy!r} with "
        f"{zero_point[declaration.symmetric]}. This cache fits them per token and head with {zero_point[symmetric]}, "
        "so its results differ slightly from compressed-tensors' own."
    )
