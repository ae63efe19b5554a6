"""Takes our cache past the proxy with which compressed-tensors fake-quantizes K and V at every step.

That would be wasted work, and in bf16 a second int8 rounding can change values. Other caches still get it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from . import steps
from .model_scheme import has_format_of_hook, has_scales_of_hook

QUANTIZING_CACHES: list[type] = [CompressedTensorsCache]  # Their `update` takes `round_trip`.


_verdicts: WeakKeyDictionary[nn.Module, tuple[Config, bool]] = WeakKeyDictionary()  # The latest, by attention module.


def _is_scheme_of_hook(config: Config, attention: nn.Module, layer: int) -> bool:
    if not getattr(attention, "quantization_enabled", True) or not has_format_of_hook(config, attention):
        return False
    if torch.compiler.is_compiling():  # A graph cannot branch on the scales.
        return True
    judged, verdict = _verdicts.get(attention, (None, False))
    if judged is not config:
        _verdicts[attention] = config, (verdict := has_scales_of_hook(config, attention, layer))
    return verdict


def skip_fake_quantization(forward: Callable[..., Any]) -> Callable[..., Any]:
    def update(proxy: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The proxy keeps the call's cache on the model, where two threads would swap theirs.
        step, held = steps.current(), proxy.past_key_values
        cache: Any = step.cache if step is not None else held and held()
        if not issubclass(type(cache), tuple(QUANTIZING_CACHES)):
            return forward(proxy, key_states, value_states, *args, **kwargs)
        proxy.past_key_values = None
        config = cache.config if isinstance(cache, CompressedTensorsCache) else cache._cache_config
        is_own = _is_scheme_of_hook(config, proxy.attn_module(), args[0] if args else kwargs["layer_idx"])
        # Only then is the prompt rounded: as the proxy would have, so that its logits equal the plain model's.
        return cache.update(key_states, value_states, *args, round_trip=is_own, **kwargs)

    return update
