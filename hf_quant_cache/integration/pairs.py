"""Our cache alone, or as the self-attention half of an encoder-decoder pair."""

from typing import Any

from transformers import EncoderDecoderCache

from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config


def self_attention_half(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def our_half(cache: Any) -> CompressedTensorsCache | None:
    half = self_attention_half(cache)
    return half if isinstance(half, CompressedTensorsCache) else None


def options_of(cache: CompressedTensorsCache) -> dict[str, Any]:
    """For a second cache. It grows, since `max_cache_len` was chosen for the first one's text."""
    return {"fused_attention": cache._fused_attention, "offloading": cache.offloading}


def paired(cache: CompressedTensorsCache) -> EncoderDecoderCache:
    # Static scales describe self-attention only, and the encoder's states neither slide nor grow.
    cross = CompressedTensorsCache(Config.dynamic(cache.config._format), **options_of(cache))
    cross._is_cross_attention, cross._owners.budget = True, cache._owners.budget
    return EncoderDecoderCache(cache, cross)
