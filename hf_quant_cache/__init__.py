"""A KV cache of 8 bits or fewer for transformers, with fused Triton and CPU attention kernels."""

from . import integration, ops
from .cache import CompressedTensorsCache
from .calibration import calibrate
from .config import CompressedTensorsQuantizedCacheConfig
from .evaluation import evaluate
from .linears import quantize_linears
from .reuse import PromptStore
from .serving import generate_batch, init_continuous_batching

__all__ = [
    "CompressedTensorsCache",
    "CompressedTensorsQuantizedCacheConfig",
    "PromptStore",
    "calibrate",
    "evaluate",
    "generate_batch",
    "init_continuous_batching",
    "ops",
    "quantize_linears",
]

integration.install()
