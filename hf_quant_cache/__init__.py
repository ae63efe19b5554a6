"""An int8 and fp8 KV cache for transformers, with fused Triton and CPU attention kernels."""

from . import integration, ops
from .cache import CompressedTensorsCache
from .config import CompressedTensorsQuantizedCacheConfig

__all__ = ["CompressedTensorsCache", "ops", "CompressedTensorsQuantizedCacheConfig"]

integration.install()
