"""Watches each forward call that is given our cache. The cache itself never sees its model."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from transformers import Cache, PreTrainedModel

from ..cache import CompressedTensorsCache
from ..storage import SHORT_STEP
from . import budgeting, cutting, origins, step_inputs, steps
from .fit import check_fixed_size, check_takes_our_cache, fit_layers
from .handover import takes_a_cache
from .pairs import our_half, self_attention_half

LONG_CONTEXT = 2048  # Below it, dequantizing takes little of a step's time.

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

_judged_caches: WeakSet[CompressedTensorsCache] = WeakSet()
_warned_models: WeakSet[PreTrainedModel] = WeakSet()


def _inherited_call(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*args, **kwargs)


def watch(call: Callable[..., Any]) -> Callable[..., Any]:
    if call is torch.nn.Module.__call__:  # Tracers replace that for a while, so it is looked up at each call.
        call = _inherited_call

    def call_model(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        cache = our_half(_cache_in(kwargs))
        if cache is None or cache._is_watched:  # Or a model inside the one called.
            return call(model, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return _step_on_the_host(call, model, cache, args, kwargs)
        if cache._max_cache_len is None:  # Its layers leave the graph anyway.
            return _step_outside_graph(call, model, cache, args, kwargs)
        return _step_in_graph(call, model, cache, args, kwargs)

    return call_model


def _step_on_the_host(
    call: Callable[..., Any], model: PreTrainedModel, cache: CompressedTensorsCache, args: Any, kwargs: dict[str, Any]
) -> Any:
    watch = _Watch(model, cache, args, kwargs)
    try:
        watch.begin()
        if watch.needs_care:
            outputs = cutting.take_step(model, partial(call, model), watch.inputs, watch.past)
        else:
            outputs = call(model, *args, **kwargs)
    except BaseException as error:
        watch.end(error)
        raise
    watch.end(None)
    watch.judge(outputs)
    return outputs


# The compiler skips this frame, and takes up the model's. It must not take up those of `_Watch`.
_step_outside_graph = torch.compiler.disable(_step_on_the_host, recursive=False)


class _Watch:
    @torch.compiler.disable
    def __init__(self, model: PreTrainedModel, cache: CompressedTensorsCache, args: Any, kwargs: Any) -> None:
        check_takes_our_cache(model)
        fit_layers(model, cache)
        check_fixed_size(model, cache)
        self.model, self.cache, self.inputs = model, cache, step_inputs.named(model, args, kwargs)
        self.needs_care, self._exits = cutting.needs_care(model), ExitStack()
        cache._check_whole()
        self._is_captured = first.is_in_graph if (first := cache._first_layer()) else False
        self.past: Any = first.get_seq_length() if first and self._is_captured else cache._length()

    @torch.compiler.disable
    def begin(self) -> None:
        model, cache, origin = self.model, self.cache, self.cache._origin
        is_vouched_for, cache._is_vouched_for = cache._is_vouched_for, False
        self._frequencies, self._long_length = origin.frequencies, 0
        if not self._is_captured:
            origins.lend_states(model, origin, self.inputs, self.past)
            if origin.is_kept and not (is_vouched_for and (self.past or origin.has_met_model)):
                origins.meet(model, origin, is_empty=not self.past)
            self._frequencies = origins.check_frequencies(model, origin, self.inputs, self.past)
            self._long_length = _length_if_long(model, cache)
            self._make_room()
        self._dequantized_calls = cache.stats().dequantized_calls if self._long_length else 0
        wants_weights = self.inputs.get("output_attentions") or getattr(model.config, "output_attentions", False)
        self._step = steps.Call(_cache_in(self.inputs), bool(wants_weights))
        self._exits.callback(steps.running.reset, steps.running.set(self._step))
        self._exits.callback(setattr, cache, "_is_watched", False)
        cache._is_watched = True
        self._exits.enter_context(cache._one_call(None if self._is_captured else self._padding()))

    def _make_room(self) -> None:
        """Before the model makes its mask, which eviction would outdate."""
        owners, given = self.cache._owners, step_inputs.new_tokens(self.model, self.inputs)
        if owners.budget is None:
            return
        self._exits.enter_context(owners.budget.lock)  # Forks in other threads may not change our formats meanwhile.
        is_foreseen = given is None or (owners.budget.expected and not owners.of)
        if (
            given is not None
            and not is_foreseen
            and (
                not owners.of
                or any(each.needs_pages(given.shape[1]) for each in filter(self.cache._is_text, owners.all()))
            )
        ):
            budgeting.expect(self.model, self.cache, *given.shape[:2])

    def _padding(self) -> list[int] | None:
        """The first real tokens are kept exact. `update()` never sees a mask."""
        cache, first = self.cache, self.cache._first_layer()
        sequences = None if first is None else first.sequences
        is_stack = sequences is not None and max(sequences.shifts) > sequences.evicted
        if is_stack and step_inputs.own(self.model, self.inputs, "attention_mask") is None:
            raise ValueError("The histories in this stack differ in length, so a step needs an attention mask for all.")
        if sequences is not None and not sequences.lacks_real_tokens():
            return None
        firsts = step_inputs.first_real_tokens(self.model, self.inputs, self.past, cache._max_cache_len is not None)
        return None if firsts is None else firsts.tolist()

    @torch.compiler.disable
    def end(self, error: BaseException | None) -> None:
        self._exits.__exit__(None if error is None else type(error), error, getattr(error, "__traceback__", None))

    @torch.compiler.disable
    def judge(self, outputs: Any) -> None:
        model, cache = self.model, self.cache
        _check_history(model, cache, outputs, self.inputs.get("use_cache", False))
        if self._is_captured:
            return origins.record_in_graph(model, cache, self.inputs, self.past)
        cache._origin.frequencies = self._frequencies
        origins.take_states(model, cache._origin, cache._batch())
        if cache._origin.is_kept:
            origins.record(model, cache, self.inputs, self.past)
        if self._long_length and _length(cache) - self._long_length <= SHORT_STEP:
            _judged_caches.add(cache)
            if cache.stats().dequantized_calls > self._dequantized_calls and not self._step.was_warned_of:
                _warn_of_dequantizing(model, self._step.why_dequantized)


def _step_in_graph(
    call: Callable[..., Any], model: PreTrainedModel, cache: CompressedTensorsCache, args: Any, kwargs: dict[str, Any]
) -> Any:
    """A model inside this one comes here too. What the outer one records, later, is what counts."""
    cache._check_whole()
    inputs, first = step_inputs.named(model, args, kwargs), cache._first_layer()
    past = 0 if first is None else first.get_seq_length()
    if (given := step_inputs.new_tokens(model, inputs)) is not None and given.shape[1] > 1:
        cache._owners.padding = step_inputs.first_real_tokens(model, inputs, past, is_fixed=True)
    cache._owners.is_in_call = True
    origins.lend_states(model, cache._origin, inputs, past)
    if cache._origin.is_kept:
        origins.meet_in_graph(model, cache, inputs)
    if cutting.needs_care(model):
        outputs = cutting.take_step(model, partial(call, model), inputs, past)
    else:
        outputs = call(model, *args, **kwargs)
    cache._owners.end_call()
    origins.take_states(model, cache._origin, cache._batch())
    if cache._origin.is_kept:
        origins.record_in_graph(model, cache, inputs, past)
    return outputs


def _cache_in(fields: dict[str, Any]) -> Any:
    for name in _CACHE_NAMES:
        if name in fields and fields[name] is not None:
            return fields[name]
    return None


def _check_history(model: PreTrainedModel, cache: CompressedTensorsCache, outputs: Any, must_fill: bool) -> None:
    returned = self_attention_half(_cache_in(outputs)) if isinstance(outputs, dict) else None
    is_unused = must_fill and not cache._owners.of and (not cache.layers or cache._quantized_layers())
    if (isinstance(returned, Cache) and returned is not cache) or (is_unused and takes_a_cache(model)):
        raise ValueError(
            f"{type(model).__name__} did not put its history into the quantized cache that it was given"
            + ("." if returned is None or returned is cache else f", but into a {type(returned).__name__} of its own.")
            + " Use transformers' default cache for this model."
        )


def _length(cache: CompressedTensorsCache) -> int:
    """0 where only the device knows it."""
    length = first.get_seq_length() if (first := cache._first_layer()) else 0
    return length if isinstance(length, int) else 0


def _length_if_long(model: PreTrainedModel, cache: CompressedTensorsCache) -> int:
    """The length of a cache whose route is still to be judged, and otherwise 0."""
    if not cache._fused_attention or cache in _judged_caches or model in _warned_models:
        return 0
    length = _length(cache)
    return length if length >= LONG_CONTEXT else 0


def _warn_of_dequantizing(model: PreTrainedModel, reason: str | None) -> None:
    _warned_models.add(model)
    reason = reason or "The model computes with its keys and values itself."
    warnings.warn(
        f"{type(model).__name__} dequantizes its history at every step, so the quantized cache saves memory but not "
        f"time. {reason} Pass `fused_attention=False` to choose this route without a warning.",
        stacklevel=3,
    )
