"""Which kernels serve which device."""

import os
import warnings
from functools import cache

import torch

from .arguments import Store
from .first_use import BACKEND_VARIABLE, has_failed
from .loading import kernels

_BACKEND_OF_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_BACKENDS = ("cpu", "triton", "reference")


@torch.compiler.assume_constant_result
def choose_backend(device: torch.device) -> str:
    forced = os.environ.get(BACKEND_VARIABLE)
    if not forced:
        return _best_backend(device.type)
    if forced not in _BACKENDS:
        raise ValueError(f"{BACKEND_VARIABLE} is {forced!r}. Choose one of: {', '.join(_BACKENDS)}.")
    return forced


def backend_in_use(store: Store) -> str:
    """For reports: the reference once any kernel for this layout has given way to it. See `first_use.py`."""
    return "reference" if has_failed(store.pages.device, store.layout) else store.backend


@cache  # One warning per kind of device.
def _best_backend(device_type: str) -> str:
    if device_type not in _BACKEND_OF_DEVICE:
        cause = "there are no kernels for it"
    else:
        try:
            kernels(_BACKEND_OF_DEVICE[device_type])
            return _BACKEND_OF_DEVICE[device_type]
        except ImportError as error:
            remedy = "Reinstall with GCC or Clang present" if device_type == "cpu" else "Install Triton"
            cause = f"its kernels did not load ({error}). {remedy} to get them"
    warnings.warn(
        f"hf_quant_cache runs on {device_type} in plain torch, which saves memory but is slow: {cause}.", stacklevel=2
    )
    return "reference"
