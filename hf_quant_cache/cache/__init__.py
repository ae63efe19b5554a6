"""The cache, its layers and its saved files."""

from .cache import CompressedTensorsCache
from .stats import CacheStats

__all__ = ["CacheStats", "CompressedTensorsCache"]
