"""Run transformers' OpenAI-compatible server on the quantized cache."""

import argparse
import os
import socket
from importlib.util import find_spec

from transformers.utils import import_utils

from .._compat import HAS_CONTINUOUS_BATCHING
from .._releases import naming_the_release
from ..named_formats import cache_settings
from .cache_arguments import budget_options
from .fp8_linears import linear_options

KEYS_VARIABLE = "HF_QUANT_CACHE_API_KEY"


def require_server() -> None:
    if not HAS_CONTINUOUS_BATCHING or not import_utils.is_serve_available() or not find_spec("prometheus_client"):
        raise ImportError("serve needs transformers 5.27 or newer with its server: pip install 'hf-quant-cache[serve]'")


def run(arguments: argparse.Namespace) -> None:
    require_server()
    settings, budget = cache_settings(arguments.dtype, arguments.cache_config), budget_options(arguments)
    keys = _api_keys(arguments.api_key)
    _check_address(arguments.host, arguments.port)
    with naming_the_release():
        from .server import serve
        from .server.protocol import ApiOptions, CacheOptions

    prompts = arguments.prompt_memory, arguments.prompt_folder, arguments.prompt_disk
    cache = CacheOptions(settings, budget, *prompts, linear_options(arguments))
    api = ApiOptions(arguments.served_model_name, arguments.max_request_size, keys)
    theirs = [f"--dtype={arguments.model_dtype}", f"--host={arguments.host}", f"--port={arguments.port}"]
    serve(cache, api, [*theirs, *arguments.passed_on])


def _api_keys(given: list[str]) -> tuple[str, ...]:
    """An empty one is mostly a shell's unset variable, and must not leave the server open."""
    if not given and KEYS_VARIABLE in os.environ:
        given = os.environ[KEYS_VARIABLE].split(",")
    if not all(keys := tuple(key.strip() for key in given)):
        raise ValueError(f"An API key is empty. Check --api-key and {KEYS_VARIABLE}.")
    return keys


def _check_address(host: str, port: int) -> None:
    """The server itself would find out only after it has loaded the model."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise OSError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from error
