"""Lets a model's continuous batching honour `cache_implementation="quantized"`. Every other call passes through."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from ..config import CompressedTensorsQuantizedCacheConfig as Config
from .cache_request import is_ours, resolve

_SETTINGS = ("cache_implementation", "cache_config")
PENALTIES = ("presence_penalty", "frequency_penalty")
_KNOWN = {*vars(GenerationConfig()), *PENALTIES, "seed"}
_COLDEST = 1e-5  # A lower temperature is greedy, and dividing by it could overflow.
_KEPT_MANAGER = "_cached_continuous_batching_manager"
# `serving` signs up here, with a function that gives a model's batching methods on our pages.
SERVED: list[Callable[[PreTrainedModel, Any], Any]] = []


def paged_config(model: PreTrainedModel, settings: Any) -> Config:
    config, options = resolve(model, settings)
    if options:
        raise ValueError(f"{list(options)} apply to `generate` only. Size pages with `continuous_batching_config`.")
    return config


def check_prompt(model: PreTrainedModel, prompt: Sequence[int]) -> list[int]:
    """A bad token would stop the generation thread, and every other request with it."""
    try:
        ids = [operator.index(token) for token in prompt]
    except TypeError as error:
        raise ValueError(f"A prompt must be a list of token ids: {error}.") from error
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", model.config.get_text_config().vocab_size)
    if not ids or min(ids) < 0 or max(ids) >= vocabulary:
        raise ValueError(f"A prompt must hold at least one token, and only ids from 0 to {vocabulary - 1}.")
    return ids


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set. A request that says how to sample wants to sample, even from a model that is greedy."""
    settings = {name: value for name, value in settings.items() if value is not None}
    if unknown := settings.keys() - _KNOWN:
        raise ValueError(f"Unknown generation settings: {', '.join(sorted(unknown))}.")
    if isinstance(temperature := settings.get("temperature"), int | float):
        if 0 <= temperature < _COLDEST:
            return settings | {"do_sample": False, "temperature": 1.0}
        settings["temperature"] = float(temperature)
    if settings.keys() & {"temperature", "top_p", "top_k", "min_p"}:
        settings.setdefault("do_sample", True)
    return settings


def _request(model: PreTrainedModel, generation_config: GenerationConfig | None) -> tuple[bool, Any]:
    """Whether the call is ours, and its `cache_config`. As in `generate`, the model's own settings fill any gap."""
    sources = generation_config, getattr(model, "generation_config", None)
    implementation, settings = (
        next((value for source in sources if (value := getattr(source, name, None)) is not None), None)
        for name in _SETTINGS
    )
    return is_ours(model, implementation, settings), settings


def choose_manager(init: Callable[..., Any]) -> Callable[..., Any]:
    def choose(model: PreTrainedModel, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_quantized, settings = _request(model, generation_config)
        config = paged_config(model, settings) if is_quantized else None
        # transformers hands out the manager that an earlier call kept, whatever this call asks for.
        if (kept := vars(model).get(_KEPT_MANAGER)) is not None:
            take_on = getattr(kept, "take_on", None)  # Only ours has it.
            if not (config is None if take_on is None else take_on(config, generation_config, *args, **kwargs)):
                delattr(model, _KEPT_MANAGER)
        if config is None or _KEPT_MANAGER in vars(model):
            return init(model, generation_config, *args, **kwargs)
        return SERVED[0](model, config).init_continuous_batching(generation_config, *args, **kwargs)

    return choose


def check_batch(generate_batch: Callable[..., Any]) -> Callable[..., Any]:
    """transformers drops keywords that it does not know, and only logs a bad prompt."""
    own_keywords = {*inspect.signature(generate_batch).parameters, "tokenizer"}

    def generate(model: PreTrainedModel, inputs: Any, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if keywords := {name: kwargs[name] for name in _SETTINGS if name in kwargs}:
            generation_config = _updated(generation_config or model.generation_config, keywords)
        if isinstance(model, PreTrainedModel) and _request(model, generation_config)[0]:
            inputs = [check_prompt(model, prompt) for prompt in inputs]
            settings = {name: value for name, value in kwargs.items() if name not in own_keywords}
            generation_config = _updated(generation_config or model.generation_config, checked_settings(settings))
        return generate_batch(model, inputs, generation_config, *args, **kwargs)

    return generate


def _updated(generation_config: GenerationConfig, settings: Mapping[str, Any]) -> GenerationConfig:
    generation_config = deepcopy(generation_config)
    vars(generation_config).update(settings)
    return generation_config
