"""Tensor-level kernels over quantized keys and values. Nothing here knows of transformers.

`PagePool` is the public interface. The names below it serve the rest of this package, and may change.
"""

from .dispatch import allocate as allocate
from .dispatch import append as append
from .dispatch import attend as attend
from .dispatch import dequantize as dequantize
from .dispatch import scatter as scatter
from .page_pool import PagePool
from .store import Span as Span
from .store import Store as Store

__all__ = ["PagePool"]
