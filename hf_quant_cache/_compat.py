"""Every difference between the transformers releases that we support, and nothing else."""

import inspect
from typing import Any

from transformers import LlamaForCausalLM, PreTrainedConfig, cache_utils

# The name of the models' cache argument and output field.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"


def _crop_takes_absolute_length() -> bool:
    return hasattr(cache_utils.DynamicLayer.crop, "__wrapped__")  # The deprecation wrapper left with that meaning.


CROP_TAKES_ABSOLUTE_LENGTH = _crop_takes_absolute_length()


def layer_types_and_kwargs(model_config: PreTrainedConfig) -> list[tuple[str, dict[str, Any]]]:
    """The kind and the constructor arguments of each layer of the `DynamicCache` that this model would get."""
    kinds, kwargs = cache_utils.get_layer_types_and_kwargs(model_config.get_text_config(decoder=True))
    return list(zip(kinds, [kwargs] * len(kinds) if isinstance(kwargs, dict) else kwargs, strict=False))
