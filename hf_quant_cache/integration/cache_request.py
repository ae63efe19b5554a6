"""What a `generate` call's `cache_config` asks for."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import is_optimum_quanto_available

from ..cache.options import OPTIONS
from ..checkpoint.weight_scales import check_weights
from ..config import BACKEND
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..layer_specs import layer_specs
from .model_scheme import checkpoint_config, has_kv_scheme

_CONFIG_KEYS = tuple(field.name for field in fields(Config))
_KEYS_OF_NO_OTHER_CACHE = {*OPTIONS, *_CONFIG_KEYS} - {"max_cache_len"}
# "paged" asks for continuous batching. "hybrid" is an old default of some checkpoints, which transformers ignores.
_AGREEING_IMPLEMENTATIONS = (None, "quantized", "paged", "hybrid")


def names_our_backend(cache_config: object) -> bool:
    if not isinstance(cache_config, Mapping):
        return isinstance(cache_config, Config | str)
    if "backend" in cache_config:
        return cache_config["backend"] == BACKEND
    return not _KEYS_OF_NO_OTHER_CACHE.isdisjoint(cache_config)


def is_ours(model: PreTrainedModel, implementation: str | None, settings: object) -> bool:
    """Whether a call with this `cache_implementation` and `cache_config` asks for our cache."""
    if names_our_backend(settings):
        return implementation in _AGREEING_IMPLEMENTATIONS or _overrides(model, implementation, settings)
    if implementation != "quantized":
        return False
    if settings:
        return isinstance(settings, Mapping) and list(settings) == ["max_cache_len"]
    return not is_optimum_quanto_available() or has_kv_scheme(model)


def resolve(
    model: PreTrainedModel, cache_config: Config | str | Mapping[str, Any] | None
) -> tuple[Config, dict[str, Any]]:
    """The config, fitted to the model's layers, and the cache's other arguments."""
    check_weights(model)
    if not isinstance(cache_config, Mapping | None):
        return _fitted(cache_config, model), {}
    settings = dict(cache_config or {})
    valid = ("backend", *OPTIONS, *_CONFIG_KEYS)
    if unknown := [key for key in settings if key not in valid]:
        raise ValueError(f"Unknown `cache_config` keys {unknown}. The valid keys are: {', '.join(valid)}.")
    options = {name: settings.pop(name) for name in OPTIONS if name in settings}
    config = Config.from_dict({"dtype": "int8"} | settings)
    if not settings.keys() - {"backend", "dtype"} and config.value_dtype is None:
        config = checkpoint_config(model, settings.get("dtype")) or config
    return _fitted(config, model), options


def _overrides(model: PreTrainedModel, implementation: str | None, settings: object) -> bool:
    """Whether our config wins over another implementation. What the call says wins over the model's defaults."""
    defaults = getattr(model, "generation_config", None)
    is_default_implementation = implementation == getattr(defaults, "cache_implementation", None)
    if is_default_implementation != (_as_data(settings) == _as_data(getattr(defaults, "cache_config", None))):
        return is_default_implementation
    raise ValueError(
        f"`cache_implementation={implementation!r}` contradicts this `cache_config`, which asks for the quantized "
        "cache. Leave one out. For a quantized cache of fixed size, or an offloaded one, put `max_cache_len` or "
        "`offloading` into `cache_config`."
    )


def _as_data(settings: object) -> object:
    return settings.to_dict() if isinstance(settings, Config) else settings


def _fitted(given: Config | str, model: PreTrainedModel) -> Config:
    config, layers = Config._coerce(given), layer_specs(model.config)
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
