"""What a model's call is given, in the terms of a history's `Origin`."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from ..cache.origin import PADDING, UNKNOWN, UNMATCHED
from ..sums import row_sums
from . import weights

Inputs = Mapping[str, Any]

_BLOCKED = -1e4  # A float mask blocks with minus infinity or its dtype's lowest number. No bias comes near either.

# Tensors that come with every step. All others belong to images, sound or an encoder's text.
_BY_STEP = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "labels",
    "cache_position",
    "logits_to_keep",
)


def named(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(type(model)), args, strict=False)) | kwargs if args else kwargs


def own(model: PreTrainedModel, inputs: Inputs, name: str) -> Any:
    """The decoder's input of that name."""
    return inputs.get(f"decoder_{name}" if model.config.is_encoder_decoder else name)


def new_tokens(model: PreTrainedModel, inputs: Inputs) -> Tensor | None:
    """Ids `[batch, tokens]`, or embeddings `[batch, tokens, width]`."""
    embeddings = own(model, inputs, "inputs_embeds")
    return own(model, inputs, "input_ids") if embeddings is None else embeddings


def tokens_of(model: PreTrainedModel, inputs: Inputs, past: int | Tensor, is_fixed: bool) -> Tensor | None:
    """int64 `[batch, tokens, 2]`, as `Origin.tokens`. A compiler can trace this."""
    if (given := new_tokens(model, inputs)) is None:
        return None
    ids = given.long() if given.ndim == 2 else hashes_of(given)
    batch, count = ids.shape
    slots = past + torch.arange(count, device=ids.device)
    positions, types, mask = (own(model, inputs, name) for name in ("position_ids", "token_type_ids", "attention_mask"))
    if positions is None:
        positions = slots if not hasattr(model.config, "vision_config") else torch.full_like(slots, UNKNOWN)
    elif positions.ndim != 2 or positions.shape[1] != count:  # They follow from the images.
        positions = torch.full_like(slots, UNKNOWN)
    elif types is not None and types.shape == ids.shape and not placeholder_ids(model):
        positions = positions + (types.long() << 32)
    positions = positions.to(ids.device).expand(batch, count)
    is_callers_own = not is_fixed and mask is not None and getattr(mask, "ndim", 0) != 2
    if is_callers_own:
        ids = torch.full_like(ids, UNMATCHED)
    elif (is_real := _real_tokens(mask, slots, is_fixed)) is not None:
        ids, positions = ids.where(is_real, 0), positions.where(is_real, PADDING)
    return torch.stack([ids, positions], 2)


def first_real_tokens(model: PreTrainedModel, inputs: Inputs, past: int | Tensor, is_fixed: bool) -> Tensor | None:
    """`[batch]`: the position of each sequence's first new token that is no padding, or else the step's end."""
    if (given := new_tokens(model, inputs)) is None:
        return None
    positions = past + torch.arange(given.shape[1], device=given.device)
    is_real = _real_tokens(own(model, inputs, "attention_mask"), positions, is_fixed)
    return None if is_real is None else past + (is_real.cumsum(1) == 0).sum(1)


def _real_tokens(mask: Any, positions: Tensor, is_fixed: bool) -> Tensor | None:
    """bool `[batch, tokens]` for the new tokens, at these positions. In a 4-D mask, a real token sees itself."""
    if isinstance(mask, dict):  # One for each kind of layer.
        mask = next((each for each in mask.values() if isinstance(each, Tensor) and each.ndim == 4), None)
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < len(positions):
        return None
    mask, queries = mask.to(positions.device), torch.arange(len(positions), device=positions.device)
    columns = positions.clamp(max=mask.shape[-1] - 1) if is_fixed else queries - len(positions)
    if mask.ndim == 2:
        return mask[:, columns].bool()
    seen = mask[:, 0, queries.clamp(max=mask.shape[2] - 1), columns]
    return seen > _BLOCKED if seen.is_floating_point() else seen.bool()


def hashes_of(embeddings: Tensor) -> Tensor:
    """Below every id and mark."""
    if torch.compiler.is_compiling():
        return torch.full(embeddings.shape[:2], UNMATCHED, device=embeddings.device)
    return row_sums(embeddings.contiguous()) >> 2 & ~4 | -(2**62)


def media_of(inputs: Inputs) -> dict[str, Any]:
    """The other inputs, if any of them holds floats. Sizes and grids alone are no image."""
    others = {
        name: value
        for name, value in inputs.items()
        if not name.endswith(_BY_STEP) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
    }
    return others if any(tensor.is_floating_point() for tensor in tensors_in(others)) else {}


def tensors_in(media: Inputs) -> list[Tensor]:
    return [leaf for name in sorted(media) for leaf in tree_leaves(media[name]) if isinstance(leaf, Tensor)]


def digest_of(tensors: list[Tensor]) -> str:
    return weights.digest(tensor.detach() for tensor in tensors)


def placeholder_ids(model: PreTrainedModel) -> list[int]:
    """The tokens that stand for an image or a sound."""
    names = [f"{kind}_token_{ending}" for kind in ("image", "video", "audio") for ending in ("id", "index")]
    return [token for name in names if isinstance(token := getattr(model.config, name, None), int)]


@torch.compiler.assume_constant_result
def parameter_names(model_class: type[PreTrainedModel]) -> tuple[str, ...]:
    return _signature_names(model_class.forward)


@cache
def _signature_names(forward: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
