"""`generate` repeats a prompt for each beam or returned sequence. This reads one copy, and lets the others share it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from .patch import Patch

# Inputs with one row per sequence. Others, such as an image's patches, cannot be told apart here: then all copies are
# read, and the cache stores those that come out equal once.
_BY_ROW = ("attention_mask", "position_ids", "token_type_ids", "inputs_embeds")


def _prefill_once(prefill: Callable[..., Any]) -> Callable[..., Any]:
    def prefill_one_copy(
        model: PreTrainedModel,
        ids: Tensor,
        settings: GenerationConfig,
        inputs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        cache, copies = (
            inputs.get(cache_argument_of(model)),
            max(settings.num_beams or 1, settings.num_return_sequences or 1),
        )
        if copies == 1 or not isinstance(cache, CompressedTensorsCache) or not _can_share(model, cache, inputs):
            return prefill(model, ids, settings, inputs, *args, **kwargs)
        rows = {name: inputs[name] for name in _BY_ROW if inputs.get(name) is not None}
        if not all(_repeats(tensor, len(ids), copies) for tensor in (ids, *rows.values())):
            return prefill(model, ids, settings, inputs, *args, **kwargs)
        one_copy = inputs | {name: tensor[::copies] for name, tensor in rows.items()}
        outputs = prefill(model, ids[::copies], settings, one_copy, *args, **kwargs)
        if _keeps_states_itself(model):
            cache.reset()
            return prefill(model, ids, settings, inputs, *args, **kwargs)
        cache.batch_repeat_interleave(copies)
        outputs["logits"] = outputs["logits"].repeat_interleave(copies, 0)
        return outputs

    return prefill_one_copy


def _can_share(model: PreTrainedModel, cache: CompressedTensorsCache, inputs: dict[str, Any]) -> bool:
    """Whether only the cache and the logits are wanted of the prefill, and depend on nothing but the rows."""
    others = (value for name, value in inputs.items() if name not in _BY_ROW and value is not cache)
    wants_more = inputs.get("output_attentions") or inputs.get("output_hidden_states")
    return (
        all(isinstance(value, int | None) for value in others)
        and not (wants_more or model.training or cache.is_compileable)
        and model.config.get_text_config() is model.config
        and cache.get_seq_length() == 0
    )


def _keeps_states_itself(model: PreTrainedModel) -> bool:
    """As RecurrentGemma does, in its modules. Only a forward pass shows that."""
    return any(isinstance(value, Tensor) for module in model.modules() for value in vars(module).values())


def _repeats(tensor: Tensor, batch: int, copies: int) -> bool:
    return len(tensor) == batch and torch.equal(tensor[::copies].repeat_interleave(copies, 0), tensor)


PREFILL_HOOK = Patch.of_method(lambda: GenerationMixin, "_prefill", _prefill_once)
