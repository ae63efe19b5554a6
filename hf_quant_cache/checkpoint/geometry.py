"""The shape of a model's cache, as far as its config.json tells."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from ..layer_specs import LayerSpec, context_length, layer_specs
from .files import MODEL_CONFIG, CheckpointFiles

MAX_LAYERS = 4096
_LAYER_COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
# These keep an index beside plain keys and values. transformers 5.17 has the other names for the first.
_INDEXED_KINDS = ("indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse")
# transformers' kinds, and the names that models with their own code give them.
_KINDS_WITHOUT_KEYS = re.compile(r"linear|conv|mamba|recurrent|moe|mlp|dummy")


class LayerShape(NamedTuple):
    heads: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class Geometry:
    shapes: tuple[LayerShape | None, ...]  # None for a layer that stores no keys and values.
    layers: tuple[LayerSpec, ...] | None  # None when only the checkpoint's own code could tell.
    context: int | None = None


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config.json that describes the language model."""
    sections = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return next((section for section in sections if isinstance(section, dict)), config)


def read_geometry(files: CheckpointFiles, config: dict[str, Any], trust_remote_code: bool = False) -> Geometry:
    for count in map(text_section(config).get, _LAYER_COUNT_KEYS):
        if isinstance(count, int) and not 0 < count <= MAX_LAYERS:
            raise ValueError(f"{MODEL_CONFIG} declares {count} layers. The limit is 1 to {MAX_LAYERS}.")
    try:
        model_config = _model_config(files, config, trust_remote_code)
        if model_config is None:
            return _geometry_of_unknown_model(text_section(config))
        return geometry_of(model_config)
    except Exception as error:  # Config classes raise whatever their own arithmetic and validation run into.
        raise ValueError(f"{MODEL_CONFIG} in {files.source} does not describe a model's attention: {error}") from error


def geometry_of(model_config: PreTrainedConfig) -> Geometry:
    text_config = model_config.get_text_config(decoder=True)
    specs = layer_specs(model_config)
    # Some releases leave layers that share another's keys out of the specs.
    kinds = [spec.kind for spec in specs] + ["dummy"] * (text_config.num_hidden_layers - len(specs))
    per_layer = getattr(text_config, "per_layer_config", None) or [text_config] * len(kinds)
    return Geometry(_shapes(kinds, per_layer), specs, context_length(model_config))


def _model_config(files: CheckpointFiles, config: dict[str, Any], trust_remote_code: bool) -> PreTrainedConfig | None:
    if trust_remote_code and "auto_map" in config:
        return AutoConfig.from_pretrained(files.source, trust_remote_code=True, **files.hub_arguments)
    if config.get("model_type") not in CONFIG_MAPPING:
        return None
    return CONFIG_MAPPING[config["model_type"]].from_dict(PreTrainedConfig._decode_special_floats(config))  # A copy.


def _geometry_of_unknown_model(section: dict[str, Any]) -> Geometry:
    count = next((section[key] for key in _LAYER_COUNT_KEYS if key in section), None)
    if count is None:
        raise ValueError("it has no `num_hidden_layers`")
    kinds = section.get("layer_types") or ["full_attention"] * count
    return Geometry(_shapes(kinds, [type("Section", (), section)] * len(kinds)), None)


def _shapes(kinds: list[str], configs: Any) -> tuple[LayerShape | None, ...]:
    shapes = tuple(_shape(configs[i], kind) if _stores_keys(kind) else None for i, kind in enumerate(kinds))
    if not any(shapes):
        raise ValueError("none of its layers stores keys and values")
    return shapes


def _stores_keys(kind: str) -> bool:
    """Never a guess: a layer that is wrongly taken to have no keys loses its scales."""
    if LayerSpec(kind).has_attention or kind in ("attention", *_INDEXED_KINDS):
        return True
    if _KINDS_WITHOUT_KEYS.match(kind):
        return False
    raise ValueError(f"this release does not know how layers of type {kind!r} store keys and values")


def _shape(config: Any, kind: str) -> LayerShape:
    def first(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    if kind == "deepseek_sparse_attention":  # Under this name, transformers expands the latents before it caches them.
        key_width = config.qk_nope_head_dim + config.qk_rope_head_dim
        return LayerShape(config.num_attention_heads, key_width, config.v_head_dim)
    if first("kv_lora_rank"):  # Latent attention caches one compressed key and one rotary key for all heads.
        return LayerShape(1, config.kv_lora_rank, config.qk_rope_head_dim)
    query_heads = config.num_attention_heads
    is_multi_query = first("multi_query") and not first("new_decoder_architecture")
    heads = 1 if is_multi_query else first("num_key_value_heads", "multi_query_group_num") or query_heads
    heads *= 2 if (kind, first("model_type")) == ("sliding_attention", "mimo_v2_flash") else 1
    width = first("head_dim", "d_kv", "kv_channels") or config.hidden_size // query_heads
    return LayerShape(int(heads), int(width), int(first("v_head_dim") or width))
