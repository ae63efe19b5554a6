"""The operations on Triton kernels."""

from .attention_launch import attend
from .scattering import scatter
from .transfer import append, dequantize

__all__ = ["append", "attend", "dequantize", "scatter"]
