"""A sparse model's index hides most tokens through the mask. This lists the rest, so that only those are read."""

import torch
from torch import nn

from ..ops import Scoring
from .conventions import HIDDEN, Keywords

_WORTH_A_LIST = 2  # Tokens in a row are read about this much faster than scattered ones.


def with_chosen_tokens(scoring: Scoring, module: nn.Module, keywords: Keywords) -> Scoring:
    """The indices only tell how many a row may see. A list made from the mask is in order and names no token twice."""
    mask, indices, blocks = scoring.mask, keywords.get("indices"), keywords.get("block_indices")
    block_size = getattr(getattr(module, "indexer", None), "block_size", None)
    if mask is None or mask.ndim != 4:
        return scoring
    if indices is not None and indices.ndim == 3 and mask.shape[:3] == (indices.shape[0], 1, indices.shape[1]):
        count = indices.shape[2]
    elif blocks is not None and blocks.ndim == 4 and block_size:  # [batch, KV heads, steps, count]
        count, mask = blocks.shape[3] * block_size, mask[:, :: mask.shape[1] // blocks.shape[1]]
    else:
        return scoring
    if count * _WORTH_A_LIST > mask.shape[3]:
        return scoring
    seen_so_far = (mask if mask.dtype == torch.bool else mask > HIDDEN).cumsum(3, dtype=torch.int32)
    ranks = torch.arange(1, count + 1, dtype=torch.int32, device=mask.device).repeat(*mask.shape[:3], 1)
    return scoring._replace(chosen=torch.searchsorted(seen_so_far, ranks, out_int32=True))
