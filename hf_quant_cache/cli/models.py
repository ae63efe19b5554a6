"""The arguments and the loading that the commands which run a model share."""

import argparse
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from ..checkpoint import CheckpointFiles

MODEL_DTYPES = ("auto", "float32", "bfloat16", "float16")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def device(text: str) -> torch.device:
    try:
        probe = torch.ones(1, device=text)
        (probe + probe).item()  # Some devices hold no data, or have no kernels in this build of torch.
    except Exception as error:  # Each backend has its own way to be absent.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {cause}") from error
    return probe.device


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=device, default=default, help="default: %(default)s")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a local folder")
    parser.add_argument("--revision", help="a hub branch, tag or commit")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's own Python code")
    parser.add_argument(
        "--model-dtype", choices=MODEL_DTYPES, help="default: the checkpoint's on a GPU, float32 on a CPU"
    )
    add_device_argument(parser)


def load_model_and_tokenizer(arguments: argparse.Namespace) -> tuple[PreTrainedModel, Any]:
    return load_model(arguments), AutoTokenizer.from_pretrained(arguments.model, **_hub_arguments(arguments))


def load_model(arguments: argparse.Namespace) -> PreTrainedModel:
    CheckpointFiles(arguments.model).check_local_weights()
    # Most processors have no 16-bit matrix instructions.
    dtype = arguments.model_dtype or ("float32" if arguments.device.type == "cpu" else "auto")
    hub = _hub_arguments(arguments)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, use_safetensors=True, **hub)
    return model.to(arguments.device)


def load_tokenizer_and_context_length(arguments: argparse.Namespace) -> tuple[Any, int | None]:
    """Enough to refuse a prompt before the weights are fetched."""
    CheckpointFiles(arguments.model).check_local_weights()
    hub = _hub_arguments(arguments)
    config = AutoConfig.from_pretrained(arguments.model, **hub).get_text_config()
    return AutoTokenizer.from_pretrained(arguments.model, **hub), getattr(config, "max_position_embeddings", None)


def _hub_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"revision": arguments.revision, "trust_remote_code": arguments.trust_remote_code}
