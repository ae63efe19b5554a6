"""An int8 and fp8 KV cache for transformers, with fused Triton and CPU attention kernels."""

from . import integration, ops
from .cache import CompressedTensorsCache
from .calibration import calibrate
from .config import CompressedTensorsQuantizedCacheConfig
from .evaluation import evaluate

__all__ = ["CompressedTensorsCache", "CompressedTensorsQuantizedCacheConfig", "calibrate", "evaluate", "ops"]

integration.install()
