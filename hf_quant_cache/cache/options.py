"""A cache's options, checked before anything is built."""

from typing import Any

from ..config import CompressedTensorsQuantizedCacheConfig
from ..storage.budget import Budget
from ..storage.making_room import describe_bytes
from .forecast import size_in_bytes

OPTIONS = ("max_cache_len", "fused_attention", "offloading", "max_cache_memory", "min_dtype", "evict")
_FLOORS = {"int8": 8, "int4": 4, "int3": 3, "int2": 2}
_SMALLEST_LAYER = 1536  # In bytes: one page of the narrowest head, in 2 bits.


def check_options(config: object, max_cache_len: object, fused_attention: object, offloading: object) -> None:
    if not isinstance(config, CompressedTensorsQuantizedCacheConfig):
        raise ValueError(
            f"`config` must be a CompressedTensorsQuantizedCacheConfig, got {type(config).__name__}. "
            "Build one with its `dynamic()` or `from_pretrained()`."
        )
    if min(config._named_layers, default=0) < 0:
        raise ValueError(
            "A negative index in `layer_dtypes` needs the model's depth. Build the config with `model_config`, or "
            "pass it to `generate` as `cache_config`."
        )
    if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
        raise ValueError(f"`max_cache_len` must be a positive integer or None, got {max_cache_len!r}.")
    for name, flag in (("fused_attention", fused_attention), ("offloading", offloading)):
        if not isinstance(flag, bool):
            raise ValueError(f"`{name}` must be True or False, got {flag!r}.")
    if offloading and max_cache_len is not None:
        raise ValueError("`offloading` moves the buffers that `max_cache_len` keeps in place. Choose one of them.")


def budget_for(
    config: CompressedTensorsQuantizedCacheConfig, size: Any, min_dtype: Any, evict: Any, max_cache_len: int | None
) -> Budget | None:
    if not isinstance(min_dtype, str) or min_dtype not in _FLOORS:
        raise ValueError(f"`min_dtype` must be one of {', '.join(_FLOORS)}, got {min_dtype!r}.")
    if not isinstance(evict, bool):
        raise ValueError(f"`evict` must be True or False, got {evict!r}.")
    if evict and (size is None or max_cache_len is not None):
        raise ValueError("`evict` needs `max_cache_memory`, and a cache that grows: leave out `max_cache_len`.")
    if size is None:
        return None
    limit = size_in_bytes("`max_cache_memory`", size)
    layers = 1 if config.layers is None else sum(spec.has_attention for spec in config.layers)
    if limit < layers * _SMALLEST_LAYER:
        raise ValueError(f"`max_cache_memory` is {describe_bytes(limit)}, which is too small for one page per layer.")
    return Budget(limit, _FLOORS[min_dtype], evict, config.layer_sensitivity or ())
