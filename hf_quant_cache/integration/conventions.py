"""What the arguments of transformers' attention functions mean, in the kernel's terms.

Each function here reads one convention. It gets the function that would run, the attention module, the query
`[batch, heads, steps, dim]`, the number of keys, the mask and the other keywords. It returns their `Scoring`, or the
reason why the kernel has none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ..ops import Scoring
from ..ops.arguments import NO_WINDOW
from .keywords import is_read_by

# A score that is replaced by this or less, or has it added, has no weight. Masks use their dtype's lowest number.
HIDDEN = torch.finfo(torch.float16).min

# Arguments that models pass on, and that leave the result of attention with a mask as it is.
_WITHOUT_EFFECT = frozenset(
    {
        "cache_position",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)
_COMMON = _WITHOUT_EFFECT | {"dropout", "scaling", "is_causal"}
# A sparse model's choice of tokens. Under SDPA and eager attention it is in the mask as well.
SPARSE_INDICES = frozenset({"indices", "block_indices"})
_SDPA = _COMMON | {"position_bias"} | SPARSE_INDICES
_FLASH = _COMMON | {"softcap", "s_aux"}
_FLEX = _FLASH | {"position_bias", "kernel_options"}
_NAMED = _FLASH | {"position_bias", "sinks"}
_EAGER = _NAMED | SPARSE_INDICES

Keywords = dict[str, Any]
Attention = Callable[..., tuple[Tensor, Tensor | None]]


def sdpa(
    function: Attention, module: nn.Module, query: Tensor, columns: int, mask: Any, keywords: Keywords
) -> Scoring | str:
    if (mask is None or type(mask) is Tensor) and _COMMON.issuperset(keywords) and query.shape[2] == 1:
        # Nearly every decode step, for which a GPU waits.
        scale = keywords.get("scaling")
        if scale is not None and not keywords.get("dropout"):
            return Scoring(float(scale), 0.0, None, mask)
    known = _known(function, keywords, _SDPA)
    return known if isinstance(known, str) else _if_explicit(module, query, columns, mask, known)


def named(
    function: Attention, module: nn.Module, query: Tensor, columns: int, mask: Any, keywords: Keywords
) -> Scoring | str:
    """Ours: SDPA's masks, with softcap and sinks."""
    known = _known(None, keywords, _NAMED)
    return known if isinstance(known, str) else _if_explicit(module, query, columns, mask, known)


def _if_explicit(module: nn.Module, query: Tensor, columns: int, mask: Any, keywords: Keywords) -> Scoring | str:
    if is_implicitly_causal(module, query, mask, keywords):
        return "Several tokens came without a mask."
    return scoring(query, columns, mask, keywords)


def eager(
    function: Attention, module: nn.Module, query: Tensor, columns: int, mask: Any, keywords: Keywords
) -> Scoring | str:
    """What models' own functions usually compute."""
    known = _known(function, keywords, _EAGER)
    return known if isinstance(known, str) else scoring(query, columns, mask, known)


def flash(
    function: Attention, module: nn.Module, query: Tensor, columns: int, mask: Any, keywords: Keywords
) -> Scoring | str:
    """The mask `[batch, keys]` tells only of padding. Causality and the window count over the real tokens."""
    steps, window = query.shape[2], keywords.get("sliding_window")
    if isinstance(known := _known(function, keywords, _FLASH), str):
        return known
    is_causal = _is_causal(module, keywords)
    is_plain_window = window is None or (is_causal and isinstance(window, int))
    if not is_plain_window or (mask is not None and mask.shape[1:] != (columns,)):
        return "Flash attention got a window or a mask of a kind that the kernel does not take."
    seen = None if mask is None else mask.bool()[:, None, None]
    # The kernel's own window counts padding too, and is for several queries.
    if window is not None and window < columns and (seen is not None or steps == 1):
        is_real = query.new_ones((1, 1, 1, columns), dtype=torch.bool) if seen is None else seen
        positions = is_real.cumsum(3)
        seen = is_real & (positions > positions[..., -steps:].mT - window)
    result = scoring(query, columns, seen, known)
    if isinstance(result, str) or not is_causal or steps == 1:
        return result
    return result._replace(causal_window=window if window and seen is None else NO_WINDOW)


def flex(
    function: Attention, module: nn.Module, query: Tensor, columns: int, mask: Any, keywords: Keywords
) -> Scoring | str:
    if isinstance(known := _known(function, keywords, _FLEX), str):
        return known
    if not (mask is None or (isinstance(mask, BlockMask) and mask.shape[2] == query.shape[2])):
        return "Flex attention got something other than a block mask for its queries."
    return scoring(query, columns, None if mask is None else _dense(mask, query), known)


def scoring(query: Tensor, columns: int, mask: Any, keywords: Keywords) -> Scoring | str:
    if mask is not None and not isinstance(mask, Tensor):
        return f"The attention mask is a {type(mask).__name__}."
    if (bias := keywords.get("position_bias")) is not None:
        mask = _with_bias(mask, bias)
    sinks = keywords.get("s_aux")
    if (own_sinks := keywords.get("sinks")) is not None:
        if sinks is not None or own_sinks.shape != (*query.shape[:3], 1):
            return "Attention got `sinks` that are not one for each query."
        # Softmax ignores a shift, so each query's sink becomes a sink of zero and a bias on its scores.
        shift = -own_sinks.float().expand(-1, -1, -1, columns)
        mask, sinks = _with_bias(mask, shift), query.new_zeros(query.shape[1])
    scale = keywords.get("scaling")
    return Scoring(
        float(query.shape[-1] ** -0.5 if scale is None else scale), float(keywords.get("softcap") or 0), sinks, mask
    )


def unknown_keywords(keywords: Keywords, known: frozenset[str] = _NAMED) -> list[str]:
    return [name for name, value in keywords.items() if value is not None and value is not False and name not in known]


def is_implicitly_causal(module: nn.Module, query: Tensor, mask: Any, keywords: Keywords) -> bool:
    """SDPA's rule: several steps without a mask are causal, counted from the first key."""
    return mask is None and query.shape[2] > 1 and _is_causal(module, keywords)


def _is_causal(module: nn.Module, keywords: Keywords) -> bool:
    is_causal = keywords.get("is_causal")
    return getattr(module, "is_causal", True) if is_causal is None else is_causal


def _known(function: Attention | None, keywords: Keywords, known: frozenset[str]) -> Keywords | str:
    """The keywords that count, if the function ignores all others. Ours, which is None, refuses only tensors."""
    if keywords.get("dropout"):
        return "Attention has dropout. Call `model.eval()` to turn it off."
    if known.issuperset(keywords):
        return keywords
    for name in unknown_keywords(keywords, known):
        if isinstance(keywords[name], Tensor) if function is None else is_read_by(function, name):
            return f"Attention gets `{name}`, which the kernel does not take under this `attn_implementation`."
    return {name: value for name, value in keywords.items() if name in known}


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _dense(mask: Any, query: Tensor) -> Tensor:
    """bool `[batch | 1, heads | 1, steps, keys]` from a `BlockMask`, which keeps it for the layers that follow."""
    if (dense := getattr(mask, "_dense_for_quantized_cache", None)) is None:
        batch, heads, steps, columns = mask.shape
        blocks = mask.to_dense().bool().repeat_interleave(mask.BLOCK_SIZE[1], 3)[..., :columns]
        blocks = blocks[:, :, torch.arange(steps, device=blocks.device) // mask.BLOCK_SIZE[0]]
        dense = create_mask(mask.mask_mod, batch, heads, steps, columns, blocks.device) & blocks
        mask._dense_for_quantized_cache = dense
    return dense.to(query.device)
