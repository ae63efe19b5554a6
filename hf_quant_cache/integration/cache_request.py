"""What a `generate` call's `cache_config` asks for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel

from ..checkpoint import CheckpointFiles, declares_kv_scheme
from ..checkpoint.reading import loaded_declaration, stored_dtype
from ..config import BACKEND
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..layer_specs import layer_specs

_OPTIONS = ("fused_attention", "max_cache_len", "offloading")
_CONFIG_KEYS = tuple(field.name for field in fields(Config))

_checkpoint_configs: WeakKeyDictionary[PreTrainedModel, Config] = WeakKeyDictionary()
_checkpoint_dtypes: WeakKeyDictionary[PreTrainedModel, str] = WeakKeyDictionary()


def names_our_backend(cache_config: object) -> bool:
    return isinstance(cache_config, Config) or (
        isinstance(cache_config, Mapping) and cache_config.get("backend") == BACKEND
    )


def is_ours(model: PreTrainedModel, implementation: str | None, settings: object) -> bool:
    """Whether a call with this `cache_implementation` and `cache_config` asks for our cache."""
    if names_our_backend(settings):
        return implementation in (None, "quantized")
    return implementation == "quantized" and not settings and has_kv_scheme(model)


def has_kv_scheme(model: PreTrainedModel) -> bool:
    # Loading can delete the declaration, and the files may be out of reach. compressed-tensors' hook stays.
    return (
        model in _checkpoint_configs
        or declares_kv_scheme(model.config)
        or any(type(module).__name__ == "QuantizedKVCache" for module in model.modules())
    )


def resolve(model: PreTrainedModel, cache_config: Config | Mapping[str, Any] | None) -> tuple[Config, dict[str, Any]]:
    """The config, fitted to the model's layers, and the cache's other arguments."""
    if isinstance(cache_config, Config):
        return _fitted(cache_config, model), {}
    settings = dict(cache_config or {})
    valid = ("backend", *_OPTIONS, *_CONFIG_KEYS)
    if unknown := [key for key in settings if key not in valid]:
        raise ValueError(f"Unknown `cache_config` keys {unknown}. The valid keys are: {', '.join(valid)}.")
    options = {name: settings.pop(name) for name in _OPTIONS if name in settings}
    if settings.keys() - {"backend", "dtype"}:
        return _fitted(Config.from_dict(settings), model), options
    # A checkpoint's scales suit only its own dtype. For any other they are not even read.
    if has_kv_scheme(model) and ("dtype" not in settings or _checkpoint_dtype(model) in (None, settings["dtype"])):
        config = _checkpoint_config(model)
        if settings.get("dtype", config.dtype) == config.dtype:
            return _fitted(config, model), options
    return _fitted(Config.dynamic(settings.get("dtype", "int8")), model), options


def _checkpoint_dtype(model: PreTrainedModel) -> str | None:
    """None if neither the files nor the loaded config tell."""
    if model not in _checkpoint_dtypes:
        dtype = None
        with suppress(OSError, ValueError):  # Reading the scales reports it, if they are needed.
            revision = getattr(model.config, "_commit_hash", None)
            dtype = stored_dtype(CheckpointFiles(model.config.name_or_path, revision=revision))
        if dtype is None:
            declaration = loaded_declaration(model.config)
            return None if declaration is None else declaration.dtype
        _checkpoint_dtypes[model] = dtype
    return _checkpoint_dtypes[model]


def _checkpoint_config(model: PreTrainedModel) -> Config:
    """From the files, since loading a model can round its scales or drop them."""
    if model not in _checkpoint_configs:
        try:
            revision = getattr(model.config, "_commit_hash", None)
            _checkpoint_configs[model] = Config.from_pretrained(model.config.name_or_path, revision=revision)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"The model has a KV-cache scheme, but its scales cannot be used from {model.config.name_or_path!r}: "
                f"{error} If they are elsewhere, pass "
                "`cache_config=CompressedTensorsQuantizedCacheConfig.from_pretrained(...)`."
            ) from error
    return _checkpoint_configs[model]


def _fitted(config: Config, model: PreTrainedModel) -> Config:
    layers = layer_specs(model.config)
    text_config = model.config.get_text_config(decoder=True)
    if config.key_scales is not None:
        # A trailing layer may borrow another's keys, and then has no scales.
        scaled = max((index + 1 for index, row in enumerate(config.key_scales) if row), default=0)
        if scaled > max(len(layers), getattr(text_config, "num_hidden_layers", 0)):
            raise ValueError(
                f"The cache config has scales for {scaled} layers, but the model has {len(layers)}: "
                "it was made for another model."
            )
    return replace(config, layers=layers)
