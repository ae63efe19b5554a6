"""The tools that write KV scales: where each declares its scheme, and what it calls its tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

MODELOPT_CONFIG = "hf_quant_config.json"
OWN_SIGNATURE = {"producer": {"name": "hf-quant-cache"}}  # In the form that ModelOpt uses, which engines expect there.

Section = Mapping[str, Any]


@dataclass(frozen=True)
class Declaration:
    """A KV scheme in compressed-tensors' words, whoever wrote it. It may be one that we cannot honour."""

    dtype: str
    strategy: str = "tensor"
    symmetric: bool = True
    dynamic: bool = False
    group_size: int | None = None
    rotation: str | None = None  # The name of a transform that rotates keys on their way into the cache.
    after_rope: bool = False  # Set where the config itself says so, whatever the tensors are called.


@dataclass(frozen=True)
class Layout:
    """Tensor names below an attention module. `{}` stands for `k` or `v`."""

    scale: str
    zero_point: str = "{}_zero_point"
    before_rope: bool = False
    omits_zeros: bool = False  # Whether a zero point of 0 is left out of the file.


@dataclass(frozen=True)
class Producer:
    name: str
    section: str  # A key of config.json, or a file beside it.
    quant_method: str | None
    declaration: Callable[[Section], Declaration | None]
    layouts: tuple[Layout, ...]  # The first one that the checkpoint has tensors for applies.
    may_omit_scales: bool = False  # Whether it declares a static scheme for a mere cast too.


_DTYPES_BY_TYPE_AND_BITS = {("int", 8): "int8", ("float", 8): "fp8", ("float", 4): "NVFP4"}
_QUARK_DTYPES = {"fp8_e4m3": "fp8", "fp4": "NVFP4"}


def declared_dtype(kind: str, bits: int) -> str:
    return _DTYPES_BY_TYPE_AND_BITS.get((kind, bits), f"{kind}{bits}")


def attention_group(section: Section) -> Section | None:
    """The config group that quantizes attention as a whole: queries, keys and values."""
    for group in (section.get("config_groups") or {}).values():
        if not isinstance(group, Mapping) or group.get("weights") or not group.get("input_activations"):
            continue
        if any(re.search(r"(attention|attn)\W*$", target, re.IGNORECASE) for target in group.get("targets", ())):
            return group
    return None


def key_rotation(section: Section) -> str | None:
    for name, transform in ((section.get("transform_config") or {}).get("config_groups") or {}).items():
        if any(step.get("location") == "k_cache" for step in transform.get("apply", ())):
            return f"{name}, {transform.get('type')}"
    return None


def _scheme(section: Section, key: str) -> Any:
    """Some tools spell out that there is none."""
    scheme = section.get(key)
    return None if isinstance(scheme, str) and scheme.strip().lower() in ("none", "null", "no_quant") else scheme


def _compressed_tensors(section: Section) -> Declaration | None:
    # compressed-tensors lets an attention group override the cache's own scheme.
    group = attention_group(section)
    if not (scheme := group["input_activations"] if group else _scheme(section, "kv_cache_scheme")):
        return None
    kind, bits = str(scheme.get("type", "int")).lower(), scheme.get("num_bits", 8)
    return Declaration(
        declared_dtype(kind, bits),
        str(scheme.get("strategy") or ("group" if scheme.get("group_size") else "tensor")).lower(),
        bool(scheme.get("symmetric", True)),
        bool(scheme.get("dynamic")),
        scheme.get("group_size"),
        key_rotation(section),
    )


def _own(section: Section) -> Declaration | None:
    return _compressed_tensors(section) if section.get("producer") == OWN_SIGNATURE["producer"] else None


def _modelopt(section: Section) -> Declaration | None:
    section = section.get("quantization", section)
    algorithm = _scheme(section, "kv_cache_quant_algo") or _scheme(section, "kv_cache_scheme")
    if isinstance(algorithm, str):
        return Declaration("fp8" if algorithm.upper() == "FP8" else algorithm)
    return _compressed_tensors(section)


def _autofp8(section: Section) -> Declaration | None:
    scheme = _scheme(section, "kv_cache_scheme")
    return Declaration("fp8", dynamic=scheme == "dynamic") if scheme else None


def _quark(section: Section) -> Declaration | None:
    export = section.get("export") or {}
    patterns = export.get("kv_cache_group") or ()
    if not patterns:
        return None
    layers = (section.get("layer_quant_config") or {}) | (section.get("kv_cache_quant_config") or {})
    declarations = {
        Declaration(
            _QUARK_DTYPES.get(spec["dtype"], spec["dtype"]),
            spec.get("qscheme", "per_tensor").removeprefix("per_"),
            spec.get("symmetric") is not False,
            bool(spec.get("is_dynamic")),
            after_rope=bool(section.get("kv_cache_post_rope") or export.get("kv_cache_post_rope")),
        )
        for name, layer in layers.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns) and (spec := layer.get("output_tensors"))
    }
    if len(declarations) != 1:
        raise ValueError(f"the layers of `kv_cache_group` have {len(declarations)} `output_tensors` schemes, not one")
    return declarations.pop()


_ON_ATTENTION = Layout("{}_scale")
_ON_PROJECTION = Layout("{0}_proj.{0}_scale")
_ON_FUSED_PROJECTION = Layout("qkv_proj.{}_scale")
_PROJECTION_OUTPUT = Layout("{}_proj.output_scale", "{}_proj.output_zero_point", before_rope=True, omits_zeros=True)
_RENAMED_OUTPUT = Layout("{}_scale", "{}_proj.output_zero_point", before_rope=True, omits_zeros=True)
_FUSED_OUTPUT = Layout("qkv_proj.{}_scale", before_rope=True)
_ONE_FOR_BOTH = Layout("kv_scale", before_rope=True)

_CURRENT_LAYOUTS = (_ON_ATTENTION, _ON_PROJECTION, _ON_FUSED_PROJECTION, _PROJECTION_OUTPUT)
_OUTPUT_LAYOUTS = (_RENAMED_OUTPUT, _PROJECTION_OUTPUT, _FUSED_OUTPUT, _ONE_FOR_BOTH)

LLM_COMPRESSOR = Producer(
    "llm-compressor", "quantization_config", "compressed-tensors", _compressed_tensors, _CURRENT_LAYOUTS
)
PRODUCERS = (
    Producer("hf-quant-cache", "quantization_config", "compressed-tensors", _own, _CURRENT_LAYOUTS),
    LLM_COMPRESSOR,
    Producer("compressed-tensors 0.5/0.6", "compression_config", None, _compressed_tensors, _OUTPUT_LAYOUTS),
    Producer("AutoFP8", "quantization_config", "fp8", _autofp8, _OUTPUT_LAYOUTS),
    Producer("AMD Quark", "quantization_config", "quark", _quark, _OUTPUT_LAYOUTS),
    # The file comes first: only it tells NVFP4 from FP8.
    Producer("NVIDIA ModelOpt", MODELOPT_CONFIG, None, _modelopt, _CURRENT_LAYOUTS, may_omit_scales=True),
    Producer("NVIDIA ModelOpt", "quantization_config", "modelopt", _modelopt, _CURRENT_LAYOUTS, may_omit_scales=True),
)


def find_declaration(section_named: Callable[[str], Any]) -> tuple[Producer, Declaration] | None:
    for producer in PRODUCERS:
        if not (section := section_named(producer.section)):
            continue
        try:
            if producer.quant_method not in (None, section.get("quant_method")):
                continue
            if declaration := producer.declaration(section):
                return producer, declaration
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"`{producer.section}` is not as {producer.name} writes it: {error}.") from error
    return None
