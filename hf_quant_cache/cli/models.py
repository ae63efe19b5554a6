"""The loading that the commands which run a model share."""

import argparse
import re
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from ..checkpoint import CheckpointFiles
from ..layer_specs import context_length
from .fp8_linears import linear_options

# transformers checks the types of a model's own fields, but reads these whether the model declares them or not.
_UNCHECKED_FIELDS = ("sliding_window", "attention_chunk_size", "max_position_embeddings", "rope_parameters")
_NUMBER_NAME = re.compile(r"window|size|embeddings|factor|theta|beta|scale")


def device(text: str) -> torch.device:
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.ones(1, device=text)
        (probe + probe).item()  # Some devices hold no data, or have no kernels in this build of torch.
    except Exception as error:  # Each backend has its own way to be absent.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {cause}") from error
    return probe.device


def load_model_and_tokenizer(arguments: argparse.Namespace) -> tuple[PreTrainedModel, Any]:
    return load_model(arguments), AutoTokenizer.from_pretrained(arguments.model, **_hub_arguments(arguments))


def load_model(arguments: argparse.Namespace) -> PreTrainedModel:
    _checked_config(arguments)
    # Most processors have no 16-bit matrix instructions.
    dtype = arguments.model_dtype or ("float32" if arguments.device.type == "cpu" else "auto")
    hub = _hub_arguments(arguments)
    with linear_options(arguments).loading() as loaded:
        loaded.append(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, use_safetensors=True, **hub))
    return loaded[0].to(arguments.device)


def load_tokenizer_and_context_length(arguments: argparse.Namespace) -> tuple[Any, int | None]:
    """Enough to refuse a prompt before the weights are fetched."""
    positions = context_length(_checked_config(arguments))
    return AutoTokenizer.from_pretrained(arguments.model, **_hub_arguments(arguments)), positions


def _checked_config(arguments: argparse.Namespace) -> PreTrainedConfig:
    CheckpointFiles(arguments.model).check_local_weights()
    config = AutoConfig.from_pretrained(arguments.model, **_hub_arguments(arguments))
    text_config = config.get_text_config(decoder=True)
    _check_numbers({name: getattr(text_config, name, None) for name in _UNCHECKED_FIELDS})
    return config


def _check_numbers(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _check_numbers(value)
        elif isinstance(value, str) and _NUMBER_NAME.search(name):
            raise ValueError(f"`{name}` in the model's config.json must be a number, not the text {value!r}.")


def _hub_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"revision": arguments.revision, "trust_remote_code": arguments.trust_remote_code}
