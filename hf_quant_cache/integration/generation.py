"""Lets `generate(cache_implementation="quantized")` build our cache. Every other call passes through."""

import warnings
from collections.abc import Callable
from typing import Any

from transformers import EncoderDecoderCache, GenerationConfig, GenerationMixin, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from .cache_request import has_kv_scheme, names_our_backend, resolve
from .patch import Patch


class _QuantizedEncoderDecoderCache(EncoderDecoderCache):
    def check_dynamic_cache(self, method: str) -> None:
        """Both halves can crop, select and repeat, which the parent believes only of `DynamicCache`."""


def _claim_our_calls(prepare_cache: Callable[..., Any]) -> Callable[..., Any]:
    def prepare(
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
        **others: Any,
    ) -> Any:
        def prepare_stock_cache() -> Any:
            return prepare_cache(
                model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length, **others
            )

        argument = cache_argument_of(model)
        if model_kwargs.get(argument) is not None or not _asks_for_our_cache(model, generation_config):
            _check_fixed_size(model, model_kwargs.get(argument), max_cache_length)
            return prepare_stock_cache()
        cache = _build_cache(model, generation_config)
        _check_fixed_size(model, cache, max_cache_length)
        # This config is the call's own copy. An assistant model inherits it, and brings its own cache.
        generation_config.cache_implementation = generation_config.cache_config = None
        model_kwargs[argument] = cache
        return None

    return prepare


def _asks_for_our_cache(model: PreTrainedModel, generation_config: GenerationConfig) -> bool:
    settings = generation_config.cache_config
    if generation_config.cache_implementation == "quantized":
        return names_our_backend(settings) or (not settings and has_kv_scheme(model))
    if names_our_backend(settings):
        warnings.warn(
            'This `cache_config` has no effect without `cache_implementation="quantized"`: the cache is not quantized.',
            stacklevel=2,
        )
    return False


def _build_cache(model: PreTrainedModel, generation_config: GenerationConfig) -> Any:
    if generation_config.use_cache is False:
        raise ValueError('`cache_implementation="quantized"` contradicts `use_cache=False`. Pass `use_cache=True`.')
    if not model._supports_default_dynamic_cache():
        raise ValueError(f"{type(model).__name__} keeps a cache of its own kind, which cannot be quantized.")
    if generation_config.max_cache_len is not None:
        raise ValueError("For the quantized cache, `max_cache_len` goes inside `cache_config`.")
    config, options = resolve(model, generation_config.cache_config)
    cache = CompressedTensorsCache(config, **options)
    if not model.config.is_encoder_decoder:
        return cache
    # Static scales describe self-attention only, and the encoder's states neither slide nor grow.
    options.pop("max_cache_len", None)
    cross = CompressedTensorsCache(Config._dynamic_format(config._format), **options)
    cross._is_cross_attention = True
    return _QuantizedEncoderDecoderCache(cache, cross)


def _check_fixed_size(model: PreTrainedModel, cache: Any, tokens: int) -> None:
    """A compiled step cannot raise, so refuse before the first one."""
    cache = getattr(cache, "self_attention_cache", cache)
    if not isinstance(cache, CompressedTensorsCache) or cache._max_cache_len is None:
        return
    if tokens > cache._max_cache_len:
        raise ValueError(
            f"This call may cache {tokens} tokens, but max_cache_len is {cache._max_cache_len}. "
            "Raise it, or lower `max_new_tokens`."
        )
    if "flash" in str(model.config.get_text_config(decoder=True)._attn_implementation):
        raise ValueError(
            "Flash attention would attend to the unused part of a cache with `max_cache_len`. "
            'Load the model with `attn_implementation="sdpa"`.'
        )


GENERATE_HOOK = Patch.of_method(lambda: GenerationMixin, "_prepare_cache_for_generation", _claim_our_calls)
