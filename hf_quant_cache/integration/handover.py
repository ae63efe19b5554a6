"""Keeps our cache in a generation whose model, or adapter, would exchange it for another."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from .._compat import CACHE_ARGUMENT
from ..cache import CompressedTensorsCache
from .pairs import options_of, our_half, paired, self_attention_half
from .patch import OverridePatch


def takes_a_cache(model: PreTrainedModel) -> bool:
    return CACHE_ARGUMENT in inspect.signature(model.forward).parameters


def _keep_our_cache(model: PreTrainedModel, prepare_inputs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Follow what was meant: no cache starts anew (Phi-3 at its original length), another brings a prefix (PEFT)."""
    given: Any = kwargs.get(CACHE_ARGUMENT)
    inputs = prepare_inputs(*args, **kwargs)
    ours, chosen = our_half(given), inputs.get(CACHE_ARGUMENT)
    if ours is None or self_attention_half(chosen) is ours:
        return inputs
    if isinstance(chosen, Cache) or (chosen is None and takes_a_cache(model)):
        if chosen is None and kwargs.get("next_sequence_length") is not None:
            # Older releases drop the cache and still pass only the new tokens, which would lose the history.
            inputs = prepare_inputs(*args, **kwargs | {"next_sequence_length": None})
        given.reset()
        if chosen is not None:
            _copy_history(self_attention_half(chosen), ours)
        inputs[CACHE_ARGUMENT] = given
    return inputs


def _copy_history(source: Cache, target: CompressedTensorsCache) -> None:
    for index, layer in enumerate(source.layers):
        # PEFT also makes a prefix for layers that keep no keys, such as those that borrow another's.
        if getattr(layer, "keys", None) is not None and _keeps_keys(target, index):
            length, held = layer.get_seq_length(), layer.keys.shape[2]
            # Tokens that have left a sliding window only take up positions, so the others stand in for them.
            tokens = torch.arange(held - length, held, device=layer.keys.device) % held
            target.update(layer.keys[:, :, tokens], layer.values[:, :, tokens], index)


def _keeps_keys(cache: CompressedTensorsCache, index: int) -> bool:
    specs = cache.config.layers
    return specs is None or (index < len(specs) and specs[index].has_attention)


def _around_method(prepare_inputs: Callable[..., Any]) -> Callable[..., Any]:
    def prepare(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return _keep_our_cache(model, prepare_inputs, model, *args, **kwargs)

    return prepare


def watch_instance(model: PreTrainedModel, cache: CompressedTensorsCache) -> None:
    """PEFT puts its own method on the model itself, for the length of a call."""
    prepare = vars(model).get("prepare_inputs_for_generation")
    adapter = getattr(getattr(prepare, "__self__", None), "active_peft_config", None)
    if cache._max_cache_len is not None and getattr(adapter, "is_prompt_learning", False):
        raise ValueError("PEFT cannot mask its virtual tokens in a cache of fixed size. Leave out `max_cache_len`.")
    if prepare is not None and getattr(prepare, "func", None) is not _keep_our_cache:
        wrapper = functools.partial(_keep_our_cache, model, prepare)
        model.prepare_inputs_for_generation = functools.update_wrapper(wrapper, prepare, assigned=(), updated=())


def _remember_source(split: Callable[..., Any]) -> Callable[..., Any]:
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


def _return_source(stack: Callable[..., Any]) -> Callable[..., Any]:
    def stack_rows(model: PreTrainedModel, seek_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = stack(model, seek_outputs, *args, **kwargs)
        first, *others = (getattr(row.get(CACHE_ARGUMENT), "_quantized_source", None) for row in seek_outputs)
        if first is None:
            return outputs
        if any(other is not first for other in others):  # Some rows were generated again, at another temperature.
            ours, stacked = first.self_attention_cache, outputs[CACHE_ARGUMENT]
            first = paired(CompressedTensorsCache(ours.config, **options_of(ours)))
            _copy_history(stacked.self_attention_cache, first.self_attention_cache)
            _copy_history(stacked.cross_attention_cache, first.cross_attention_cache)
            first.is_updated = stacked.is_updated
        outputs[CACHE_ARGUMENT] = first
        return outputs

    return stack_rows


PATCHES = (
    OverridePatch("prepare_inputs_for_generation", _around_method),
    OverridePatch("_postprocess_outputs", _remember_source),
    OverridePatch("_stack_split_outputs", _return_source),
)
