"""Tells the cache where a prompt's padding ends. `update()` never sees a mask, but every model builds one first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..cache import CompressedTensorsCache
from .patch import Patch

_BLOCKED = -1e4  # A float mask blocks with minus infinity or its dtype's lowest number. No bias comes near either.


def _announce_steps(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    def preprocess_mask_arguments(
        config: Any, embeddings: Tensor, mask: Any, cache: Any, *args: Any, **kwargs: Any
    ) -> Any:
        own = getattr(cache, "self_attention_cache", cache)
        is_encoders_mask = (args[2] if len(args) > 2 else kwargs.get("encoder_hidden_states")) is not None
        if isinstance(own, CompressedTensorsCache) and not is_encoders_mask and not torch.compiler.is_compiling():
            own._announce_step(embeddings.shape[1], partial(_first_real_tokens, mask))
        return preprocess(config, embeddings, mask, cache, *args, **kwargs)

    return preprocess_mask_arguments


def _first_real_tokens(mask: Any, length: int) -> list[int] | None:
    """The position of each sequence's first token that is no padding, or `length` if it has none."""
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < length:
        return None
    if mask.ndim == 4:  # The last query sees every token that later ones will.
        mask = mask[:, 0, -1] > _BLOCKED if mask.is_floating_point() else mask[:, 0, -1]
    return (mask[:, :length].bool().cumsum(1) == 0).sum(1).tolist()


MASK_HOOK = Patch.of_method(lambda: masking_utils, "_preprocess_mask_arguments", _announce_steps)
