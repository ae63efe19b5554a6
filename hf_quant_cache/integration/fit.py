"""Models that cannot run on our cache are refused by name, before any work."""

from functools import partial
from weakref import WeakSet

from transformers import GenerationMixin, PreTrainedModel

from ..cache import CompressedTensorsCache
from ..checkpoint.weight_scales import check_weights
from ..layer_specs import LayerSpec
from . import step_inputs
from .cache_request import resolve
from .latent_attention import watch_latent_modules

# These build or join masks in their own way, and fail with transformers' static cache too. Nothing in their classes
# tells them from the many that work without declaring so.
_GROWING_ONLY = frozenset(
    {"cpmant", "fsmt", "git", "kosmos-2", "kosmos_2_text_model", "led", "moshi", "prophetnet", "t5gemma2", "xlm"}
)

_NO_EVICTION = _GROWING_ONLY | {"gpt_neo"}  # Its local layers count columns.

_accepted: WeakSet[PreTrainedModel] = WeakSet()  # Every step asks.


def check_takes_our_cache(model: PreTrainedModel) -> None:
    if model in _accepted:
        return
    name = type(model).__name__
    # A model without a head lacks the method, which goes by the class's name and so fits it too.
    by_name = partial(GenerationMixin._supports_default_dynamic_cache.__func__, type(model))
    if not getattr(model, "_supports_default_dynamic_cache", by_name)():
        raise ValueError(f"{name} keeps a cache of its own kind, which cannot be quantized.")
    for spec in _declared_layers(model):
        if spec.has_keys_of_its_own_kind:
            raise ValueError(
                f"{name} has layers of type {spec.kind!r}, which CompressedTensorsCache cannot store. "
                "Use transformers' default cache for this model."
            )
    check_weights(model)
    watch_latent_modules()  # Its class may have been imported after the cache was built.
    _accepted.add(model)


def fit_layers(model: PreTrainedModel, cache: CompressedTensorsCache) -> None:
    """A cache that was told nothing of its model learns which layers slide, and which are not attention layers."""
    is_untold = not cache.layers or cache._has_learnt_layers
    if (
        cache._owners.of
        or cache._is_cross_attention
        or not (is_untold or cache.config._named_layers)
        or cache._length()
    ):
        return
    fitted, _ = resolve(model, cache.config)  # It refuses settings that were made for another model.
    if is_untold and (not cache.layers or fitted.layers != cache.config.layers):
        cache._has_learnt_layers = True
        cache._configure(fitted)


def check_can_evict(model: PreTrainedModel, cache: CompressedTensorsCache) -> None:
    """Only where a key carries its position with it, and attention takes the width of the mask that it is given."""
    config = model.config.get_text_config(decoder=True)
    counts_columns = getattr(config, "alibi", False) or hasattr(config, "relative_attention_num_buckets")
    takes_positions = "position_ids" in step_inputs.parameter_names(type(model))
    has_index = any(spec.is_indexed for spec in cache.config.layers or ())
    if counts_columns or has_index or not takes_positions or model.config.model_type in _NO_EVICTION:
        raise ValueError(
            f"{type(model).__name__} finds its tokens by their place in the cache, so none can be evicted."
        )


def _declared_layers(model: PreTrainedModel) -> list[LayerSpec]:
    return [LayerSpec(kind) for kind in getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()]


def check_fixed_size(model: PreTrainedModel, cache: CompressedTensorsCache, tokens: int = 0) -> None:
    """A compiled step cannot raise, so refuse before the first one."""
    if cache._max_cache_len is None:
        return
    if model.config.model_type in _GROWING_ONLY:
        raise ValueError(f"{type(model).__name__} cannot mask a cache of fixed size. Leave out `max_cache_len`.")
    if tokens > cache._max_cache_len:
        raise ValueError(
            f"This call may cache {tokens} tokens, but max_cache_len is {cache._max_cache_len}. "
            "Raise it, or lower `max_new_tokens`."
        )
    if "flash" in str(model.config.get_text_config(decoder=True)._attn_implementation):
        raise ValueError(
            "Flash attention would attend to the unused part of a cache with `max_cache_len`. "
            'Load the model with `attn_implementation="sdpa"`.'
        )
