"""Tensor-level kernels over quantized keys and values. Nothing here knows of transformers."""

from .dispatch import allocate, append, attend, dequantize
from .store import Span, Store

__all__ = ["Span", "Store", "allocate", "append", "attend", "dequantize"]
