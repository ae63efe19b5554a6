"""Guidance and draft models keep a second cache, which takes the first one's format."""

import warnings
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.generation.candidate_generator import AssistedCandidateGenerator, PromptLookupCandidateGenerator

from .._compat import CACHE_ARGUMENT
from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from . import long_prompts, reusing
from .fit import check_takes_our_cache
from .pairs import options_of, our_half
from .resuming import resume


def _cache_among(kwargs: dict[str, Any]) -> CompressedTensorsCache | None:
    return our_half((kwargs.get("model_kwargs") or {}).get(CACHE_ARGUMENT))


def quantize_guidance(get_processors: Callable[..., Any]) -> Callable[..., Any]:
    def get(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        processors = get_processors(model, *args, **kwargs)
        if (cache := _cache_among(kwargs)) is not None:
            for processor in processors:
                if isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor) and processor.model is model:
                    context = processor.unconditional_context
                    if context["use_cache"] and context[CACHE_ARGUMENT] is None:
                        context[CACHE_ARGUMENT] = CompressedTensorsCache(cache.config, **options_of(cache))
                        context[CACHE_ARGUMENT]._owners.budget = cache._owners.budget
        return processors

    return get


def quantize_drafts(get_generator: Callable[..., Any]) -> Callable[..., Any]:
    def get(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        generator = get_generator(model, *args, **kwargs)
        cache = _cache_among(kwargs)
        if cache is not None:
            _resume_for_drafts(model, cache, generator, kwargs)
        if cache is not None and not isinstance(generator, PromptLookupCandidateGenerator):
            if reason := _why_unquantized(generator):
                warnings.warn(f"The draft model's cache is not quantized. {reason}", stacklevel=2)
            else:  # Static scales are the main model's alone.
                settings = Config.dynamic(cache.config._format).to_dict() | options_of(cache)
                generator.generation_config.cache_implementation = "quantized"
                generator.generation_config.cache_config = settings
        return generator

    return get


def _resume_for_drafts(
    model: PreTrainedModel, cache: CompressedTensorsCache, generator: Any, kwargs: dict[str, Any]
) -> None:
    ids, settings, inputs = kwargs["input_ids"], kwargs["generation_config"], kwargs["model_kwargs"]
    is_whole = resume(model, ids, settings, inputs)
    if cache._length() and not is_whole:
        raise ValueError("Assisted decoding drafts from the whole text. Pass the cached tokens too.")
    # Assisted decoding would read a long prompt at once, and knows of no store.
    shortest = 0 if reusing.turn_of(cache) else long_prompts.EXACT_TOKENS
    if (
        getattr(generator, "requires_model_outputs", False)
        or settings.output_hidden_states
        or settings.output_attentions
    ):
        inputs[CACHE_ARGUMENT].reset()  # Those are wanted for every token.
    elif "inputs_embeds" not in inputs and (read := ids.shape[1] - 1) - cache._length() > shortest:
        start = {
            name: value[..., :read] if name in long_prompts.BY_POSITION and value is not None else value
            for name, value in inputs.items()
        }
        if long_prompts.may_be_cut(model, start):
            settings._mask_length = read
            model._prefill(ids[:, :read], settings, start)
    cache._is_resumed_for_drafts = cache._length() > 0


def _why_unquantized(generator: Any) -> str | None:
    if not isinstance(generator, AssistedCandidateGenerator):
        return f"{type(generator).__name__} manages it."
    try:
        check_takes_our_cache(generator.assistant_model)
    except ValueError as error:
        return str(error)
    return None
