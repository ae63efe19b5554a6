"""The operations on Triton kernels, which `transfers.py` and `attending.py` launch with tile sizes from `plans.py`."""

from .attending import attend
from .transfers import read, scatter, write

__all__ = ["attend", "read", "scatter", "write"]
