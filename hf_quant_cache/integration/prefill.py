"""How `generate` reads a prompt: only what the cache lacks, in steps that fit, and once for all beams."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from . import budgeting, cutting, long_prompts, reusing, step_inputs
from .identity import has_adapters_by_row
from .long_prompts import Read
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

        def read_into(cache: CompressedTensorsCache, copies: int, ids: Tensor, inputs: dict[str, Any]) -> Any:
            settings._mask_length = ids.shape[1]
            return _read_what_fits(model, cache, read, settings, True, 1, copies, ids, inputs)

        turn = reusing.turn_of(given)
        if turn is not None and (outputs := turn.read(model, read_into, ids, settings, inputs)) is not None:
            return outputs
        is_whole = resume(model, ids, settings, inputs)
        if is_whole and cache._length():  # Without a mask, `generate` would take all the ids for new.
            settings._mask_length = ids.shape[1]
            if model.config.is_encoder_decoder and inputs.get("decoder_attention_mask") is None:
                inputs["decoder_attention_mask"] = torch.ones_like(ids)
        copies = max(settings.num_beams or 1, settings.num_return_sequences or 1)
        read_all = partial(_read_what_fits, model, cache, read, settings, is_whole, len(ids) // copies, copies)
        rows = {name: inputs[name] for name in _BY_ROW if inputs.get(name) is not None}
        can_share = copies > 1 and given is cache and _can_share(model, cache, inputs)
        if not can_share or not all(_repeats(tensor, len(ids), copies) for tensor in (ids, *rows.values())):
            return read_all(ids, inputs)
        outputs = read_all(ids[::copies], inputs | {name: tensor[::copies] for name, tensor in rows.items()})
        cache.batch_repeat_interleave(copies)
        outputs["logits"] = outputs["logits"].repeat_interleave(copies, 0)
        return outputs

    return read_prompt


def _read_what_fits(
    model: PreTrainedModel,
    cache: CompressedTensorsCache,
    read: Read,
    settings: GenerationConfig,
    is_whole: bool,
    batch: int,
    copies: int,
    ids: Tensor,
    inputs: dict[str, Any],
) -> Any:
    embeddings, start = None if model.config.is_encoder_decoder else inputs.get("inputs_embeds"), cache._length()
    end = (ids if embeddings is None else embeddings).shape[1] + (0 if is_whole else start)
    is_cuttable = prompt_learner_of(model) is None and not settings.is_assistant
    if not is_cuttable or cutting.why_not_cut(model, inputs) or model.config.model_type == "recurrent_gemma":
        settings.prefill_chunk_size = None  # The call's own copy. transformers needs a cache back from each step.
    is_cuttable = is_cuttable and long_prompts.may_be_cut(model, inputs)
    step = asked = settings.prefill_chunk_size
    if step is None and is_cuttable and long_prompts.cuts_unasked(model.device, end - start):
        step = long_prompts.STEP_TOKENS
    budget = cache._owners.budget
    may_evict_on_the_way = is_cuttable and budget is not None and budget.evicts
    is_cut = (step or end) < end - start or may_evict_on_the_way
    if not budgeting.expect(model, cache, batch, end - start, copies, is_cut):
        step = asked or min(long_prompts.STEP_TOKENS, budgeting.tokens_per_step(model, cache, batch))

    def in_steps(tokens: int) -> Any:
        length = positions_in(inputs, end) if cutting.has_frequencies_by_length(model) else 0
        with cutting.as_one_pass(model, length):
            # transformers can cut an image's features and compile its steps, but cuts only the ids of a new cache.
            if asked and embeddings is None and not (start and is_cuttable):
                return read(ids, inputs)
            settings.prefill_chunk_size = None
            try:
                if not is_cuttable:
                    return read(ids, inputs)
                return long_prompts.read_in_steps(model, cache, read, ids, settings, inputs, end, tokens)
            finally:
                settings.prefill_chunk_size = asked

    if step is not None:
        return in_steps(step)
    try:
        return read(ids, inputs)
    except torch.OutOfMemoryError:
        if not is_cuttable or end - start <= long_prompts.STEP_TOKENS or cache._is_torn:
            raise
    return in_steps(long_prompts.STEP_TOKENS)  # The failed step was taken back, and its tensors are gone by now.


def _can_share(model: PreTrainedModel, cache: CompressedTensorsCache, inputs: dict[str, Any]) -> bool:
    """Whether only the cache and the logits are wanted of the prefill, and depend on nothing but the rows."""
    others = (value for name, value in inputs.items() if name not in _BY_ROW and value is not cache)
    wants_more = inputs.get("output_attentions") or inputs.get("output_hidden_states")
    return (
        not step_inputs.tensors_in(dict(enumerate(others)))  # type: ignore[arg-type]
        and not (wants_more or model.training or cache.is_compileable)
        and model.config.get_text_config() is model.config
        and not cache._length()
        and not has_adapters_by_row(model)
    )


def _repeats(tensor: Tensor, batch: int, copies: int) -> bool:
    return len(tensor) == batch and torch.equal(tensor[::copies].repeat_interleave(copies, 0), tensor)
