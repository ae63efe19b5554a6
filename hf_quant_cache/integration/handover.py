"""Keeps our cache in a generation whose model, or adapter, would exchange it for another."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from .._compat import CACHE_ARGUMENT, cache_argument_of
from ..cache import CompressedTensorsCache
from . import cutting, origins
from .pairs import options_of, our_half, paired, self_attention_half
from .virtual_tokens import copy_history, prompt_learner_of


def takes_a_cache(model: PreTrainedModel) -> bool:
    return CACHE_ARGUMENT in inspect.signature(model.forward).parameters


def _keep_our_cache(model: PreTrainedModel, prepare_inputs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Follow what was meant: no cache starts anew (Phi-3 at its original length), another brings a prefix (PEFT)."""
    given: Any = kwargs.get(cache_argument_of(model))
    if (ours := our_half(given)) is not None:
        kwargs = _with_the_right_tokens(model, given, ours, _ids_among(args, kwargs), kwargs)
    inputs = prepare_inputs(*args, **kwargs)
    chosen = inputs.get(cache_argument_of(model))
    if ours is None or self_attention_half(chosen) is ours:
        return inputs
    if isinstance(chosen, Cache) or (chosen is None and takes_a_cache(model)):
        if chosen is None and kwargs.get("next_sequence_length") is not None:
            # Older releases drop the cache and still pass only the new tokens, which would lose the history.
            inputs = prepare_inputs(*args, **kwargs | {"next_sequence_length": None})
        given.reset()
        if chosen is not None:
            copy_history(self_attention_half(chosen), ours)
        inputs[CACHE_ARGUMENT] = given
    return inputs


def _with_the_right_tokens(
    model: PreTrainedModel, given: Cache, cache: CompressedTensorsCache, ids: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Those that the cache lacks, or all again where LongRoPE turns to its other frequencies."""
    is_first, embeddings = kwargs.get("is_first_iteration"), kwargs.get("inputs_embeds")
    cache._is_vouched_for |= not is_first
    if cache._is_resumed_for_drafts:  # Assisted decoding takes every cache for empty.
        whole = (ids if embeddings is None or model.config.is_encoder_decoder else embeddings).shape[1]
        kwargs, cache._is_resumed_for_drafts = kwargs | {"next_sequence_length": whole - cache._length()}, False
    if is_first or not cutting.has_frequencies_by_length(model) or cutting.frequencies_keep_changing(model):
        return kwargs
    length = ids.shape[1] + (0 if embeddings is None else embeddings.shape[1])
    if cutting.frequencies_for(model, origins.positions_in(kwargs, length)) == cache._origin.frequencies:
        return kwargs
    if length < cache._length():  # Only the new tokens were given. The step says why it cannot be taken.
        return kwargs
    given.reset()
    if embeddings is not None:
        embeddings = torch.cat([embeddings, model.get_input_embeddings()(ids)], 1)
    return kwargs | {"next_sequence_length": None, "is_first_iteration": True, "inputs_embeds": embeddings}


def _ids_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next((each for each in args if isinstance(each, torch.Tensor)), kwargs.get("input_ids"))


def keep_our_cache(prepare_inputs: Callable[..., Any]) -> Callable[..., Any]:
    def prepare(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return _keep_our_cache(model, prepare_inputs, model, *args, **kwargs)

    return prepare


def watch_instance(model: PreTrainedModel, cache: CompressedTensorsCache) -> None:
    """PEFT puts its own method on the model itself, for the length of a call."""
    prepare = vars(model).get("prepare_inputs_for_generation")
    if cache._max_cache_len is not None and prompt_learner_of(model) is not None:
        raise ValueError("PEFT cannot mask its virtual tokens in a cache of fixed size. Leave out `max_cache_len`.")
    if prepare is not None and getattr(prepare, "func", None) is not _keep_our_cache:
        wrapper = functools.partial(_keep_our_cache, model, prepare)
        model.prepare_inputs_for_generation = functools.update_wrapper(wrapper, prepare, assigned=(), updated=())


def remember_source(split: Callable[..., Any]) -> Callable[..., Any]:
    """Whisper splits a result into rows of float caches, and later stacks those."""

    def split_rows(model: PreTrainedModel, seek_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        source = seek_outputs.get(CACHE_ARGUMENT) if isinstance(seek_outputs, dict) else None
        if our_half(source) is None or not kwargs.get("is_shortform"):  # Long audio returns no cache.
            return split(model, seek_outputs, *args, **kwargs)
        seek_outputs[CACHE_ARGUMENT] = copy.deepcopy(source)  # Reading it would count as dequantizing steps.
        tokens, rows = split(model, seek_outputs, *args, **kwargs)
        for row in rows:
            row[CACHE_ARGUMENT]._quantized_source = source
        return tokens, rows

    return split_rows


def return_source(stack: Callable[..., Any]) -> Callable[..., Any]:
    def stack_rows(model: PreTrainedModel, seek_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = stack(model, seek_outputs, *args, **kwargs)
        first, *others = (getattr(row.get(CACHE_ARGUMENT), "_quantized_source", None) for row in seek_outputs)
        if first is None:
            return outputs
        if any(other is not first for other in others):  # Some rows were generated again, at another temperature.
            ours, stacked = first.self_attention_cache, outputs[CACHE_ARGUMENT]
            first = paired(CompressedTensorsCache(ours.config, **options_of(ours)))
            copy_history(stacked.self_attention_cache, first.self_attention_cache)
            copy_history(stacked.cross_attention_cache, first.cross_attention_cache)
            first.is_updated = stacked.is_updated
        outputs[CACHE_ARGUMENT] = first
        return outputs

    return stack_rows
