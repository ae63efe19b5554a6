"""Tensor-level kernels over quantized keys and values. Nothing here knows of transformers.

`PagePool` is the public interface. The names below it serve the rest of this package, and may change.
"""

from .allocation import allocate as allocate
from .arguments import Context as Context
from .arguments import Exact as Exact
from .arguments import Scoring as Scoring
from .arguments import Store as Store
from .dispatch import attend as attend
from .dispatch import read as read
from .dispatch import scatter as scatter
from .dispatch import write as write
from .page_pool import PagePool
from .plan import Plan as Plan

__all__ = ["PagePool"]
