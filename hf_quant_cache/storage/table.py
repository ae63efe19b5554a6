"""Which page holds which slots of each sequence. Nothing here touches a page's bytes."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

NO_PAGE = -1


class BlockTable:
    """A sequence's `n`-th page is in column `n % width`, for the `width` pages from `first` on."""

    def __init__(self, tensor: Tensor, first: int | None = 0) -> None:
        self.tensor = tensor  # int32 [batch, width], for the kernels.
        self.first = first  # None for a ring that each sequence goes round by itself.

    @cached_property
    def entries(self) -> np.ndarray:
        """The same on the host, where changes are made."""
        return self.tensor.cpu().numpy().copy()

    def between(self, first: int, stop: int) -> np.ndarray:
        """`[batch, stop - first]`, in order."""
        pages, width = np.arange(first, stop), self.entries.shape[1]
        entries = self.entries[:, pages % width]
        if self.first is not None:
            entries[:, (pages < self.first) | (pages >= self.first + width)] = NO_PAGE
        return entries

    def set(self, entries: np.ndarray, first: int) -> None:
        """From entries in order. The kernels see them after `upload`."""
        self.entries, self.first = np.roll(entries, first, 1) if first else entries, first

    def upload(self, in_place: bool = False) -> None:
        entries = torch.from_numpy(np.array(self.entries, np.int32, order="C"))
        with torch.inference_mode(False):
            if in_place and entries.shape == self.tensor.shape:
                self.tensor.copy_(entries)
            else:
                self.tensor = entries.clone().to(self.tensor.device, non_blocking=True)


def must_copy(pages: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Of the `pages` that are about to be written, those that are missing or that someone else names.

    Of writers that share a page with each other alone, the first keeps it.
    """
    if pages.max(initial=NO_PAGE) == NO_PAGE:  # As for each new page in decoding.
        return pages == NO_PAGE
    distinct, firsts, writers = np.unique(pages, return_index=True, return_counts=True)
    is_copied = np.ones(len(pages), bool)
    is_copied[firsts[(distinct != NO_PAGE) & (references[distinct] == writers)]] = False
    return is_copied
