"""Every difference between the transformers releases that we support, and nothing else."""

import inspect
from typing import Any

import transformers
from packaging.version import Version
from transformers import Cache, GenerationConfig, LlamaForCausalLM, PreTrainedConfig, cache_utils

from ._releases import warn_if_untested

warn_if_untested(transformers.__version__)

# The name of the models' cache argument and output field.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"


# A positive `crop` once meant the length to keep. That meaning left together with its deprecation wrapper.
CROP_TAKES_ABSOLUTE_LENGTH = hasattr(cache_utils.DynamicLayer.crop, "__wrapped__")

# The paged cache that we extend. Earlier releases have another, or have not been tried.
HAS_CONTINUOUS_BATCHING = Version(transformers.__version__).release >= (5, 27)

# The classes that keep a sparse model's index. Earlier releases have other ones, whose models we refuse.
DynamicCompressedLayer: Any = getattr(cache_utils, "DynamicCompressedLayer", type("Absent", (), {}))
StaticCompressedLayer: Any = getattr(cache_utils, "StaticCompressedLayer", DynamicCompressedLayer)
HAS_INDEXED_LAYERS = hasattr(cache_utils, "DynamicCompressedLayer")


# Earlier releases give these no causal mask in some steps, or cannot take a step without one.
UNCUTTABLE_IN_THIS_RELEASE = frozenset(
    () if HAS_CONTINUOUS_BATCHING else ("big_bird", "doge", "git", "megatron-bert", "rembert", "roformer")
)


def require_continuous_batching() -> None:
    if not HAS_CONTINUOUS_BATCHING:
        raise ValueError(
            f"Continuous batching over quantized pages needs transformers 5.27 or newer, and this is "
            f'{transformers.__version__}. Run `pip install "transformers>=5.27"`.'
        )


def cache_argument_of(model: object) -> str:
    if CACHE_ARGUMENT == "past_key_values" and "mamba" in type(model).__name__.lower():
        return "cache_params"
    return CACHE_ARGUMENT


def layer_types_and_kwargs(model_config: PreTrainedConfig) -> list[tuple[str, dict[str, Any]]]:
    """The kind and the constructor arguments of each layer of the `DynamicCache` that this model would get."""
    kinds, kwargs = cache_utils.get_layer_types_and_kwargs(model_config.get_text_config(decoder=True))
    return list(zip(kinds, [kwargs] * len(kinds) if isinstance(kwargs, dict) else kwargs, strict=False))


def start_recording_drafts(cache: Cache, generation_config: GenerationConfig) -> None:
    """As `generate` does for a draft model's cache, whose newest tokens may be taken back."""
    takes_keywords = "kwargs" in inspect.signature(Cache.activate_past_recording).parameters
    keywords = {"recurrent_states_to_keep": generation_config.num_assistant_tokens} if takes_keywords else {}
    cache.activate_past_recording(**keywords)
