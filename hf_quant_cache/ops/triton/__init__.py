"""The operations on Triton kernels. `operations.py` launches them, with tile sizes from `plans.py`."""

from .operations import attend, read, scatter, write

__all__ = ["attend", "read", "scatter", "write"]
