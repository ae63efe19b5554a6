"""Registers `attn_implementation="hf_quant_cache"`, for the models that can run under a name which they do not know."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from . import patch
from .attention import NAME, attention_with_softcap_and_sinks, explicit_mask

# A comparison with the name, or a look-up by it in a table of the model's own.
_BRANCH_ON_NAME = re.compile(r"_attn_implementation(\s*[=!]=|\s+(not\s+)?in\b|\])")


def _takes_any_attention(model_class: type[PreTrainedModel]) -> bool:
    """Inline attention would add our boolean mask to its scores, and a branch on the name would go astray."""
    if not model_class._can_set_attn_implementation():
        return False
    if not (model_class._supports_sdpa or model_class._supports_attention_backend):
        return False
    models = [base for base in model_class.__mro__ if base.__module__.startswith("transformers.models.")]
    return not any(_BRANCH_ON_NAME.search(_source_of(base)) for base in (model_class, *models))


def _source_of(model_class: type) -> str:
    return inspect.getsource(inspect.getmodule(model_class) or model_class)


def choose(stock: Callable[..., str]) -> Callable[..., str]:
    def choose_attention(model: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            patch.install(patch.When.FIRST_CACHE)
            if not _takes_any_attention(type(model)):
                requested_attention = None  # Their default attention is fused wherever ours could be.
        return stock(model, requested_attention, *args, **kwargs)

    return choose_attention


def register() -> None:
    AttentionInterface.register(NAME, attention_with_softcap_and_sinks)
    AttentionMaskInterface.register(NAME, explicit_mask)  # Without one, padded batches get no mask at all.


def unregister() -> None:
    for interface in (AttentionInterface, AttentionMaskInterface):
        interface._global_mapping.pop(NAME, None)
