"""How `generate` reads a prompt: only what the cache lacks, cut only where that is right, and once for all beams."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from . import cutting
from .identity import has_adapters_by_row
from .origins import positions_in
from .pairs import our_half
from .resuming import resume
from .virtual_tokens import prompt_learner_of

# Inputs with one row per sequence. Others, such as an image's patches, cannot be told apart here: then all copies are
# read, and the cache stores those that come out equal once.
_BY_ROW = ("attention_mask", "position_ids", "token_type_ids", "inputs_embeds")


def read_prompts(prefill: Callable[..., Any]) -> Callable[..., Any]:
    def read_prompt(
        model: PreTrainedModel,
        ids: Tensor,
        settings: GenerationConfig,
        inputs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def read(ids: Tensor, inputs: dict[str, Any]) -> Any:
            return prefill(model, ids, settings, inputs, *args, **kwargs)

        given: Any = inputs.get(cache_argument_of(model))
        cache: Any = our_half(given)
        if cache is None:
            return read(ids, inputs)
        if resume(model, ids, settings, inputs) and cache._length():
            # Without a mask, `generate` would take all the ids for new.
            settings._mask_length = ids.shape[1]
            if model.config.is_encoder_decoder and inputs.get("decoder_attention_mask") is None:
                inputs["decoder_attention_mask"] = torch.ones_like(ids)
        if settings.prefill_chunk_size and not _can_be_chunked(model, inputs):
            settings.prefill_chunk_size = None  # The call's own copy.
        length = positions_in(inputs, ids.shape[1]) if cutting.has_frequencies_by_length(model) else 0
        copies = max(settings.num_beams or 1, settings.num_return_sequences or 1)
        with cutting.as_one_pass(model, length if settings.prefill_chunk_size else 0):
            if copies == 1 or given is not cache or not _can_share(model, cache, inputs):
                return read(ids, inputs)
            rows = {name: inputs[name] for name in _BY_ROW if inputs.get(name) is not None}
            if not all(_repeats(tensor, len(ids), copies) for tensor in (ids, *rows.values())):
                return read(ids, inputs)
            outputs = read(ids[::copies], inputs | {name: tensor[::copies] for name, tensor in rows.items()})
        cache.batch_repeat_interleave(copies)
        outputs["logits"] = outputs["logits"].repeat_interleave(copies, 0)
        return outputs

    return read_prompt


def _can_be_chunked(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """transformers cuts only ids, and needs the cache back from each call."""
    returns_cache = model.config.model_type != "recurrent_gemma"
    is_plain = inputs.get("inputs_embeds") is None and prompt_learner_of(model) is None
    return is_plain and returns_cache and cutting.why_not_cut(model, inputs) is None


def _can_share(model: PreTrainedModel, cache: CompressedTensorsCache, inputs: dict[str, Any]) -> bool:
    """Whether only the cache and the logits are wanted of the prefill, and depend on nothing but the rows."""
    others = (value for name, value in inputs.items() if name not in _BY_ROW and value is not cache)
    wants_more = inputs.get("output_attentions") or inputs.get("output_hidden_states")
    return (
        all(isinstance(value, int | None) for value in others)
        and not (wants_more or model.training or cache.is_compileable)
        and model.config.get_text_config() is model.config
        and not cache._length()
        and not has_adapters_by_row(model)
    )


def _repeats(tensor: Tensor, batch: int, copies: int) -> bool:
    return len(tensor) == batch and torch.equal(tensor[::copies].repeat_interleave(copies, 0), tensor)
