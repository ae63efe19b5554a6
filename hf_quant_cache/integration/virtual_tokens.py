"""PEFT's prefix and prompt tuning put virtual tokens before every call. A cache needs them only once."""

from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from ..cache.origin import UNMATCHED


def learns_prompts(model: Any) -> bool:
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def prompt_learner_of(model: PreTrainedModel) -> Any:
    """PEFT puts its own method on the model itself, for the length of a `generate` call."""
    prepare = vars(model).get("prepare_inputs_for_generation")
    owner = getattr(getattr(prepare, "args", [None, prepare])[1], "__self__", None)
    return owner if learns_prompts(owner) else None


def read_virtual_tokens(learner: Any, cache: Cache, batch: int) -> None:
    """Into an empty cache, on which the model without its adapter can then go on."""
    prompt, model = learner.get_prompt(batch), learner.get_base_model()
    if isinstance(prompt, Cache):
        copy_history(prompt, cache)
    else:
        model(inputs_embeds=prompt.to(model.dtype), use_cache=True, **{cache_argument_of(model): cache})


def copy_history(source: Cache, target: Cache) -> None:
    specs = target.config.layers if isinstance(target, CompressedTensorsCache) else None
    for index, layer in enumerate(source.layers):
        # PEFT also makes a prefix for layers that keep no keys, such as those that borrow another's.
        keeps_keys = specs is None or (index < len(specs) and specs[index].has_attention)
        if getattr(layer, "keys", None) is not None and keeps_keys:
            length, held = layer.get_seq_length(), layer.keys.shape[2]
            # Tokens that have left a sliding window only take up positions, so the others stand in for them.
            tokens = torch.arange(held - length, held, device=layer.keys.device) % held
            target.update(layer.keys[:, :, tokens], layer.values[:, :, tokens], index)
    if isinstance(target, CompressedTensorsCache) and (length := target._length()):
        target._origin.make_room(target._batch(), length, torch.device("cpu"))[:, :length] = UNMATCHED
        target._origin.length = length
