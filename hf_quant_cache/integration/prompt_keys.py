"""The keys by which a store finds a prompt: all that shapes its states. What has no key is not reused."""

import json
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from ..sums import row_sums
from . import long_prompts, step_inputs
from .identity import has_adapters_by_row
from .long_prompts import BY_POSITION
from .virtual_tokens import prompt_learner_of

_WITHOUT_EFFECT = ("use_cache", "logits_to_keep", "return_dict", "output_attentions", "output_hidden_states")


def conditions_of(
    model: PreTrainedModel, cache: CompressedTensorsCache, inputs: dict[str, Any]
) -> dict[str, Any] | None:
    """What holds for all tokens, beside the model's identity. None if such a call cannot go on from a stored prefix."""
    has_cross_attention = any(layer.policy.is_cross_attention for layer in cache._quantized_layers())
    is_special = model.training or prompt_learner_of(model) is not None or has_adapters_by_row(model)
    if is_special or has_cross_attention or not cache._quantized_layers() or not long_prompts.may_be_cut(model, inputs):
        return None
    keyed_apart = {
        cache_argument_of(model),
        "inputs_embeds",
        *BY_POSITION,
        *_WITHOUT_EFFECT,
        *step_inputs.media_of(inputs),
    }
    # The tokenizer comes along for `stop_strings`.
    others = {
        name: each for name, each in inputs.items() if name not in {*keyed_apart, "tokenizer"} and _is_given(each)
    }
    try:
        arguments = json.dumps(others, sort_keys=True)
    except TypeError:
        return None
    device = model.device.type
    return {
        "arguments": arguments,
        "format": cache.config.to_dict() | {"layer_sensitivity": None},
        "attention": model.config.get_text_config(decoder=True)._attn_implementation,
        "autocast": torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
    }


def _is_given(value: Any) -> bool:
    return any(map(_is_given, value.values())) if isinstance(value, dict) else value is not None


def token_keys(model: PreTrainedModel, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """int64 `[tokens, 2]` for one sequence: what each token is, and a sum of how it departs from running text.

    That sum is 0 for a token that follows the one before it, as those of an answer do.
    """
    embeddings = inputs.get("inputs_embeds")
    tokens = (ids[0].long() if embeddings is None else step_inputs.hashes_of(embeddings)[0]).cpu()
    departures = torch.zeros_like(tokens)
    for number, name in enumerate(BY_POSITION):
        if (values := inputs.get(name)) is not None:
            values = values.cpu().long().reshape(-1, len(tokens)).T  # [tokens, dimensions]
            first, step = (-1, 1) if name == "position_ids" else (int(name == "attention_mask"), 0)
            changes = values.diff(dim=0, prepend=torch.full_like(values[:1], first)) - step
            departures += row_sums(torch.nn.functional.pad(changes, (8 * number, 0)).contiguous())
    if media := step_inputs.media_of(inputs):
        digest = int(step_inputs.digest_of(step_inputs.tensors_in(media))[:15], 16)
        departures += torch.isin(tokens, tokens.new_tensor(step_inputs.placeholder_ids(model))) * (digest | 1)
    return torch.stack([tokens, departures], 1)
