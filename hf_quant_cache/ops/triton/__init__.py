"""The operations on Triton kernels."""

from .attention_launch import attend
from .transfer import append, dequantize

__all__ = ["append", "attend", "dequantize"]
