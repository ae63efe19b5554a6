"""Linux's pages of 2 MiB, over which attention is faster: its prefetches then wait for no page table."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Asks for them under a new, contiguous tensor, before it is first written. The system may decline."""
    if sys.platform != "linux" or torch.compiler.is_compiling() or type(tensor) is not Tensor or not tensor.is_cpu:
        return tensor
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    if (size := (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
        )
    return tensor
