"""Lets `generate(cache_implementation="quantized")` build our cache. Every other call passes through."""

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, PreTrainedModel

from .._compat import cache_argument_of, start_recording_drafts
from ..cache import CompressedTensorsCache
from . import handover, patch, resuming, reusing
from .cache_request import is_ours, resolve
from .fit import check_fixed_size, check_takes_our_cache, fit_layers
from .pairs import our_half, paired


def watch_our_calls(prepare_config: Callable[..., Any]) -> Callable[..., Any]:
    """`generate` does this first, while there is still time to get outside the methods that a model overrides."""

    def prepare(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        generation_config, model_kwargs = prepared = prepare_config(model, *args, **kwargs)
        given = model_kwargs.get(cache_argument_of(model))
        reusing.ask_for_our_cache(generation_config, given is not None)
        if our_half(given) is not None or _is_ours(model, generation_config):
            check_takes_our_cache(model)
            resuming.forget_position_shift(model)
            patch.install(patch.When.GENERATE, type(model))
        else:
            reusing.claim(None)
        return prepared

    return prepare


def claim_our_calls(prepare_cache: Callable[..., Any]) -> Callable[..., Any]:
    def prepare(
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def prepare_as_usual() -> Any:
            return prepare_cache(
                model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length, *args, **kwargs
            )

        argument = cache_argument_of(model)
        given = model_kwargs.get(argument)
        cache: Any = given
        # A draft model is asked in every round, and brings its cache from the second on.
        if (given is None or generation_config.is_assistant) and _is_ours(model, generation_config):
            cache = _build_cache(model, generation_config) if given is None else given
            generation_config.cache_implementation = generation_config.cache_config = None  # The call's own copy.
        if (ours := our_half(cache)) is None:
            if given is not None and not generation_config.is_assistant and _is_ours(model, generation_config):
                raise ValueError(f"`cache_config` asks for a quantized cache, but a {type(given).__name__} was given.")
            return prepare_as_usual()
        fit_layers(model, ours)
        reusing.claim(ours)
        check_fixed_size(model, ours, max_cache_length)
        handover.watch_instance(model, ours)
        if not isinstance(cache, EncoderDecoderCache) and _attends_to_an_encoder(model, model_kwargs):
            cache = paired(ours)
        # Models rebuild the cross-attention half by calling its class, so they get a stock one to play with.
        is_pair = our_half(getattr(cache, "cross_attention_cache", None)) is not None
        model_kwargs[argument] = EncoderDecoderCache(ours, DynamicCache()) if is_pair else cache
        prepare_as_usual()
        model_kwargs[argument], cache._is_user_defined = cache, given is not None
        return None

    return prepare


def _is_ours(model: PreTrainedModel, generation_config: GenerationConfig) -> bool:
    return is_ours(model, generation_config.cache_implementation, generation_config.cache_config)


def _attends_to_an_encoder(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> bool:
    """Decoders do so on their own too, when they are handed its states."""
    return model.config.is_encoder_decoder or any(
        model_kwargs.get(name) is not None for name in ("encoder_outputs", "encoder_hidden_states")
    )


def _build_cache(model: PreTrainedModel, generation_config: GenerationConfig) -> CompressedTensorsCache:
    if generation_config.use_cache is False:
        raise ValueError("A quantized cache contradicts `use_cache=False`. Pass `use_cache=True`.")
    if generation_config.max_cache_len is not None:
        raise ValueError("For the quantized cache, `max_cache_len` goes inside `cache_config`.")
    check_takes_our_cache(model)
    config, options = resolve(model, generation_config.cache_config)
    cache = CompressedTensorsCache(config, **options)
    cache._origin.is_kept = bool(generation_config.return_dict_in_generate) and not generation_config.is_assistant
    if generation_config.is_assistant:
        start_recording_drafts(cache, generation_config)
    return cache
