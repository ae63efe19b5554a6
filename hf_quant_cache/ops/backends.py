"""Which kernels serve which device."""

import importlib
import os
import warnings
from functools import cache
from types import ModuleType

import torch

from .layout import Layout

BACKEND_VARIABLE = "HF_QUANT_CACHE_BACKEND"
_BACKEND_OF_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_BACKENDS = ("cpu", "triton", "reference")


@cache
def kernels(backend: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{backend}")


@torch.compiler.assume_constant_result
def choose_backend(device: torch.device, layout: Layout | None = None) -> str:
    forced = os.environ.get(BACKEND_VARIABLE)
    if not forced:
        return _best_backend(device.type)
    if forced not in _BACKENDS:
        raise ValueError(f"{BACKEND_VARIABLE} is {forced!r}. Choose one of: {', '.join(_BACKENDS)}.")
    return forced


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
