"""A KV cache of 8 bits or fewer for transformers, with fused Triton and CPU attention kernels."""

import sys

# `python -m hf_quant_cache` runs this file before `__main__`, and its help should not wait for the imports below.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__:
    from hf_quant_cache_flags import parse

    parse()

from ._releases import naming_the_release

with naming_the_release():
    from . import integration, ops
    from .cache import CompressedTensorsCache
    from .calibration import calibrate
    from .config import CompressedTensorsQuantizedCacheConfig
    from .evaluation import evaluate
    from .linears import load_fp8, quantize_linears
    from .reuse import PromptStore
    from .serving import generate_batch, init_continuous_batching

    integration.install()

__all__ = [
    "CompressedTensorsCache",
    "CompressedTensorsQuantizedCacheConfig",
    "PromptStore",
    "calibrate",
    "evaluate",
    "generate_batch",
    "init_continuous_batching",
    "load_fp8",
    "ops",
    "quantize_linears",
]
