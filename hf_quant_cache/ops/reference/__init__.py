"""The operations in plain torch: what the kernels are tested against, and the fallback where none is built."""

from .attention import attend, float_attention
from .reading import read
from .writing import scatter, write

__all__ = ["attend", "float_attention", "read", "scatter", "write"]
