"""The `hf-quant-cache` command. Each subcommand is a module with `run`; its flags are in `hf_quant_cache_flags`."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

import torch
from huggingface_hub.errors import HFValidationError

from hf_quant_cache_flags import parse

from ..integration.loading import mending_weights
from . import bench, calibrate, chat, doctor, evaluate, generate, inspect, lm_eval, plan, serve
from .cache_arguments import memory_size
from .models import device
from .terminal import plain_output, with_flags

COMMANDS: dict[str, ModuleType] = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "plan": plan,
    "inspect": inspect,
    "calibrate": calibrate,
    "evaluate": evaluate,
    "lm-eval": lm_eval,
    "bench": bench,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    with plain_output(), mending_weights():
        arguments = argparse.Namespace()
        try:
            arguments = _parse(argv)
            COMMANDS[arguments.command].run(arguments)
        except (ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError) as error:
            if isinstance(error.__cause__, HFValidationError) and (source := _files_being_loaded(error)):
                return _fail(f"{source} is not a local folder, and is not a valid hub id.")
            return _fail(with_flags(str(error), arguments))
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if source := _files_being_loaded(error):
                return _fail(
                    f"Cannot load {source}. Check its config.json and other files: {type(error).__name__}: {error}"
                )
            traceback.print_exc()  # The interpreter would print it with its escape codes.
            return 1
    return 0


def _fail(message: str) -> int:
    print(f"hf-quant-cache: {' '.join(message.split())}", file=sys.stderr)
    return 1


def _files_being_loaded(error: Exception) -> object:
    """transformers raises whatever a bad file makes it run into, whichever library asked it to load that."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "from_pretrained")
    return next(filter(None, (frame.f_locals.get("pretrained_model_name_or_path") for frame in frames)), None)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return parse(argv, device=device, size=memory_size, cache=bench.cache_name)
