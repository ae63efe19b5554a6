"""Watches each forward call that is given our cache. The cache itself never sees its model."""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from transformers import Cache, PreTrainedModel

from ..cache import CompressedTensorsCache
from ..storage import SHORT_STEP
from . import steps
from .fingerprint import record_or_check
from .fit import check_fixed_size, check_knows_the_layers, check_takes_our_cache
from .handover import takes_a_cache
from .pairs import our_half, self_attention_half
from .patch import Patch

LONG_CONTEXT = 2048  # Below it, dequantizing takes little of a step's time.

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

_judged_caches: WeakSet[CompressedTensorsCache] = WeakSet()
_warned_models: WeakSet[PreTrainedModel] = WeakSet()


def _inherited_call(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*args, **kwargs)


def _watch(call: Callable[..., Any]) -> Callable[..., Any]:
    if call is torch.nn.Module.__call__:  # Tracers replace that for a while, so it is looked up at each call.
        call = _inherited_call

    def call_model(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        cache = None if torch.compiler.is_compiling() else our_half(_cache_in(kwargs))
        if cache is None or getattr(steps.running.get(), "cache", None) is cache:  # Or a model inside the one called.
            return call(model, *args, **kwargs)
        check_takes_our_cache(model)
        check_knows_the_layers(model, cache)
        check_fixed_size(model, cache)
        record_or_check(model, cache)
        length = _length_if_long(model, cache)
        dequantized_calls = cache.stats().dequantized_calls if length else 0
        wants_weights = kwargs.get("output_attentions") or getattr(model.config, "output_attentions", False)
        step = steps.Step(cache, bool(wants_weights))
        token = steps.running.set(step)
        try:
            with cache._all_layers_or_none():
                outputs = call(model, *args, **kwargs)
        finally:
            steps.running.reset(token)
        _check_history(model, cache, outputs, kwargs.get("use_cache", False))
        if length and _length(cache) - length <= SHORT_STEP:
            _judged_caches.add(cache)
            if cache.stats().dequantized_calls > dequantized_calls and not step.was_warned_of:
                _warn_of_dequantizing(model, step.why_dequantized)
        return outputs

    return call_model


def _cache_in(fields: dict[str, Any]) -> Any:
    for name in _CACHE_NAMES:
        if name in fields and fields[name] is not None:
            return fields[name]
    return None


def _check_history(model: PreTrainedModel, cache: CompressedTensorsCache, outputs: Any, must_fill: bool) -> None:
    returned = self_attention_half(_cache_in(outputs)) if isinstance(outputs, dict) else None
    layers = cache._quantized_layers()
    has_no_attention = cache.layers and not layers
    is_unused = must_fill and not has_no_attention and not any(layer.is_initialized for layer in layers)
    if (isinstance(returned, Cache) and returned is not cache) or (is_unused and takes_a_cache(model)):
        raise ValueError(
            f"{type(model).__name__} did not put its history into the quantized cache that it was given"
            + ("." if returned is None or returned is cache else f", but into a {type(returned).__name__} of its own.")
            + " Use transformers' default cache for this model."
        )


def _length(cache: CompressedTensorsCache) -> int:
    """0 where only the device knows it."""
    length = next((layer.get_seq_length() for layer in cache._quantized_layers()), 0)
    return length if isinstance(length, int) else 0


def _length_if_long(model: PreTrainedModel, cache: CompressedTensorsCache) -> int:
    """The length of a cache whose route is still to be judged, and otherwise 0."""
    if not cache._fused_attention or cache in _judged_caches or model in _warned_models:
        return 0
    length = _length(cache)
    return length if length >= LONG_CONTEXT else 0


def _warn_of_dequantizing(model: PreTrainedModel, reason: str | None) -> None:
    _warned_models.add(model)
    reason = reason or "The model computes with its keys and values itself, as in latent or inline attention."
    warnings.warn(
        f"{type(model).__name__} dequantizes its history at every step, so the quantized cache saves memory but not "
        f"time. {reason} Pass `fused_attention=False` to choose this route without a warning.",
        stacklevel=3,
    )


CALL_HOOK = Patch.of_method(lambda: PreTrainedModel, "__call__", _watch)
