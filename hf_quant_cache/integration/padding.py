"""Tells the cache where a prompt's padding ends. `update()` never sees a mask, but every model builds one first."""

from collections.abc import Callable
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
        if isinstance(own, CompressedTensorsCache) and not is_encoders_mask:
            if not torch.compiler.is_compiling():
                _announce(own, embeddings.shape[1], mask)
            elif own._max_cache_len is None:  # Its steps leave the graph anyway.
                _announce_outside_graph(own, embeddings.shape[1], mask)
            elif embeddings.shape[1] > 1 and (firsts := _first_real_tokens(mask)) is not None:
                own._skip_padding_in_graph(firsts)
        return preprocess(config, embeddings, mask, cache, *args, **kwargs)

    return preprocess_mask_arguments


def _announce(cache: CompressedTensorsCache, tokens: int, mask: Any) -> None:
    def find_padding(length: int) -> list[int] | None:
        firsts = _first_real_tokens(mask)
        return None if firsts is None or mask.shape[-1] < length else firsts.clamp(max=length).tolist()

    cache._announce_step(tokens, find_padding)


_announce_outside_graph = torch.compiler.disable(_announce)


def _first_real_tokens(mask: Any) -> Tensor | None:
    """`[batch]`: the position of each sequence's first token that is no padding, or the mask's width if it has none."""
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        return None
    is_real = (
        mask.bool() if mask.ndim == 2 else is_seen(mask[:, 0, -1])
    )  # The last query sees all that later ones will.
    return (is_real.cumsum(1) == 0).sum(1)


def is_seen(mask: Tensor) -> Tensor:
    """For a part of a 4-D mask."""
    return mask > _BLOCKED if mask.is_floating_point() else mask.bool()


MASK_HOOK = Patch.of_method(lambda: masking_utils, "_preprocess_mask_arguments", _announce_steps)
