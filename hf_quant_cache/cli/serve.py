"""Run transformers' OpenAI-compatible server on the quantized cache."""

import argparse
import socket

from transformers.utils import import_utils

from .._compat import HAS_CONTINUOUS_BATCHING
from .._releases import naming_the_release
from ..named_formats import cache_settings


def run(arguments: argparse.Namespace) -> None:
    if not HAS_CONTINUOUS_BATCHING or not import_utils.is_serve_available():
        raise ImportError("serve needs transformers 5.27 or newer with its server: pip install 'hf-quant-cache[serve]'")
    settings = cache_settings(arguments.dtype, arguments.cache_config)
    _check_address(arguments.host, arguments.port)
    with naming_the_release():
        from .server import serve

    theirs = [f"--dtype={arguments.model_dtype}", f"--host={arguments.host}", f"--port={arguments.port}"]
    serve(settings, [*theirs, *arguments.passed_on])


def _check_address(host: str, port: int) -> None:
    """The server itself would find out only after it has loaded the model."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise OSError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from error
