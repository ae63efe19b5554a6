"""The cache, its layers and its saved files."""

from .cache import CacheStats, CompressedTensorsCache

__all__ = ["CacheStats", "CompressedTensorsCache"]
