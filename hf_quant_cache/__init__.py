"""An int8 and fp8 KV cache for transformers, with fused Triton and CPU attention kernels."""

from .config import CompressedTensorsQuantizedCacheConfig

__all__ = ["CompressedTensorsQuantizedCacheConfig"]
