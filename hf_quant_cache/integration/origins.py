"""Around each step: refuse a history that another model wrote, and record what writes this one."""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..cache import CompressedTensorsCache
from ..cache.origin import ADAPTERS, MIXED, WEIGHTS, Origin, differences
from ..storage import SHORT_STEP
from . import cutting, step_inputs
from .fingerprint import fits_fingerprint
from .identity import identity_of, stamp_of
from .step_inputs import Inputs

# Qwen-VL keeps the positions that its images saved, and RecurrentGemma its recurrence, outside the cache.
POSITION_SHIFT = "rope_deltas"
_MODEL_STATES = (POSITION_SHIFT, "conv1d_state", "recurrent_states")

_holders: WeakKeyDictionary[PreTrainedModel, tuple[tuple[str, str], ...]] = WeakKeyDictionary()


def changes_since(model: PreTrainedModel, origin: Origin) -> list[str]:
    """What differs from the model that wrote the history, as far as that is known."""
    if origin.identity is not None:
        return differences(origin.identity, identity_of(model, reread=origin.is_from_file))
    return [] if origin.fingerprint is None or fits_fingerprint(model, origin.fingerprint) else [WEIGHTS]


def refusal(model: PreTrainedModel, origin: Origin, changes: list[str]) -> ValueError:
    return ValueError(
        f"This cache was {'saved from' if origin.is_from_file else 'filled by'} a model with other "
        f"{', '.join(changes[:4])} than this {type(model).__name__}'s, so its history would give wrong answers. "
        "Use the model and the adapters that filled it, or start a new cache."
    )


def meet(model: PreTrainedModel, origin: Origin, is_empty: bool) -> None:
    """A cache in memory may go on under other adapters. Its history then belongs to neither."""
    if origin.has_met_model and not is_empty and origin.stamp == stamp_of(model):
        return
    changes = [] if is_empty else changes_since(model, origin)
    if changes and (origin.is_from_file or changes != [ADAPTERS]):
        raise refusal(model, origin, changes)
    if is_empty:
        origin.clear()
    if origin.identity is None:
        origin.identity, origin.fingerprint = identity_of(model), None
    elif changes:
        origin.identity = {name: part | {ADAPTERS: MIXED} for name, part in origin.identity.items()}
    origin.stamp, origin.is_from_file, origin.has_met_model = stamp_of(model), False, True


def check_frequencies(model: PreTrainedModel, origin: Origin, inputs: Inputs, past: int) -> int:
    """Returns those of the history after the step."""
    given = step_inputs.new_tokens(model, inputs)
    if given is None or not cutting.has_frequencies_by_length(model):
        return 0
    now = cutting.frequencies_for(model, positions_in(inputs, past + given.shape[1]))
    if not past or now == origin.frequencies:
        return now
    if cutting.frequencies_keep_changing(model) and given.shape[1] <= SHORT_STEP:
        return -1
    raise ValueError(
        f"{type(model).__name__} chooses its rotary frequencies by the length of the text, and this step would get "
        f"others than the {past} cached tokens got. Use `generate`, or `reset()` the cache and read the text at once."
    )


def positions_in(inputs: Inputs, length: int) -> int:
    """How many the longest sequence takes."""
    positions = inputs.get("position_ids")
    return length if positions is None else int(positions.max()) + 1


def record(model: PreTrainedModel, cache: CompressedTensorsCache, inputs: Inputs, past: int) -> None:
    """After a step that has gone well."""
    origin, length, limit = cache._origin, cache._length(), cache._max_cache_len
    tokens = step_inputs.tokens_of(model, inputs, past, limit is not None)
    if tokens is None or past < origin.length or length < past + tokens.shape[1]:  # Something has evicted tokens.
        origin.crop(0)
    origin.length = length
    if tokens is None:
        return
    held = origin.make_room(len(tokens), limit or length, tokens.device)
    if limit is not None:
        torch._dynamo.mark_static_address(held)
    if length == past + tokens.shape[1]:
        held[:, past:length] = tokens
    is_read = not past or (tokens.shape[1] > 1 and not model.config.is_encoder_decoder)
    if is_read and (media := step_inputs.media_of(inputs)):
        origin.media.append(step_inputs.digest_of(step_inputs.tensors_in(media)))


# What a model keeps outside the cache.


def holders_of(model: PreTrainedModel) -> dict[str, tuple[Any, str]]:
    """By a key that a model and its base model share: a module, and the name of its attribute."""
    return {f"{name}.{index}": (model.get_submodule(path), name) for index, (path, name) in enumerate(_paths(model))}


@torch.compiler.assume_constant_result
def _paths(model: PreTrainedModel) -> tuple[tuple[str, str], ...]:
    if model not in _holders:
        modules = model.named_modules()
        _holders[model] = tuple((path, name) for path, each in modules for name in _MODEL_STATES if name in vars(each))
    return _holders[model]


def lend_states(model: PreTrainedModel, origin: Origin, inputs: Inputs, past: int | Tensor) -> None:
    for key, (module, name) in holders_of(model).items():
        if key in origin.model_states:
            setattr(module, name, origin.model_states[key].to(next(module.parameters(), torch.empty(0)).device))
        elif name == POSITION_SHIFT:
            if inputs.get("position_ids") is None:  # Otherwise `generate` has just set it.
                setattr(module, name, None)
        elif not origin.is_from_file or not past:
            setattr(module, name, None)
        else:
            raise ValueError(f"This file lacks the recurrent states that {type(model).__name__} needs to go on.")


def take_states(model: PreTrainedModel, origin: Origin, batch: int) -> None:
    held = {key: getattr(module, name) for key, (module, name) in holders_of(model).items()}
    origin.model_states = {
        key: states.detach().repeat_interleave(batch // len(states), 0)  # `generate` repeats no shift for its beams.
        for key, states in held.items()
        if states is not None and batch % len(states) == 0
    }


# A compiled step on a cache of fixed size, which has to stay one graph.

_in_graphs: WeakValueDictionary[int, PreTrainedModel] = WeakValueDictionary()


def meet_in_graph(model: PreTrainedModel, cache: CompressedTensorsCache, inputs: Inputs) -> None:
    """Only a cache's first step leaves the device for this."""
    if not cache._origin.has_met_model:
        given = step_inputs.new_tokens(model, inputs)
        _enrol_model(model)
        media = step_inputs.tensors_in(step_inputs.media_of(inputs))
        _meet(cache._handle, id(model), 0 if given is None else given.shape[1], media)


def record_in_graph(model: PreTrainedModel, cache: CompressedTensorsCache, inputs: Inputs, past: int | Tensor) -> None:
    if (tokens := step_inputs.tokens_of(model, inputs, past, is_fixed=True)) is not None:
        assert cache._max_cache_len is not None
        slots = (past + torch.arange(tokens.shape[1], device=tokens.device)).clamp(max=cache._max_cache_len - 1)
        cache._origin.make_room(len(tokens), cache._max_cache_len, tokens.device).index_copy_(1, slots, tokens)


@torch.compiler.assume_constant_result
def _enrol_model(model: PreTrainedModel) -> bool:
    _in_graphs[id(model)] = model
    return True


@torch.library.custom_op("hf_quant_cache::meet", mutates_args=["handle"], tags=[torch.Tag.cudagraph_unsafe])
def _meet(handle: Tensor, model_id: int, tokens: int, media: list[Tensor]) -> None:
    origin, model = CompressedTensorsCache._by_handle[int(handle)]._origin, _in_graphs[model_id]
    is_empty = not (origin.is_from_file or origin.length)
    if not origin.has_met_model:  # A model inside this one asks again.
        meet(model, origin, is_empty=False)  # Nothing needs clearing, and the graph may be writing the tokens.
        if is_empty:
            origin.frequencies = cutting.frequencies_for(model, tokens)
            origin.media = [step_inputs.digest_of(media)] if media else []
