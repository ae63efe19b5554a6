"""Linux's pages of 2 MiB, over which attention is faster: its prefetches then wait for no page table."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
# The first advice covers fresh memory, and the second, from Linux 6.1 on, what `malloc` has used before.
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def _system_allows_them() -> bool:
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


ARE_ALLOWED = _system_allows_them()


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Asks for them under a new, contiguous tensor. The system may decline."""
    if not ARE_ALLOWED or torch.compiler.is_compiling() or type(tensor) is not Tensor or not tensor.is_cpu:
        return tensor
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    if (size := (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size), advice)
    return tensor
