"""Which kernels serve which device."""

import os
import warnings
from functools import cache

import torch

from .layout import Layout
from .loading import kernels
from .self_check import find_fault

BACKEND_VARIABLE = "HF_QUANT_CACHE_BACKEND"
_BACKEND_OF_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_BACKENDS = ("cpu", "triton", "reference")
_verdicts: dict[tuple[torch.device, Layout], bool] = {}


@torch.compiler.assume_constant_result
def choose_backend(device: torch.device, layout: Layout | None = None) -> str:
    """A GPU's kernels serve a layout only once they have agreed with the reference there, unless they are forced.

    Without a layout, the answer is the reference if any layout has failed on the device.
    """
    backend = unchecked_backend(device)
    if backend != "triton" or os.environ.get(BACKEND_VARIABLE):
        return backend
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if layout is None:
        return backend if all(works for (place, _), works in _verdicts.items() if place == device) else "reference"
    if (device, layout) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return backend  # Neither the check nor the reference can run in a capture.
        _verdicts[device, layout] = _works(backend, device, layout)
    return backend if _verdicts[device, layout] else "reference"


def unchecked_backend(device: torch.device) -> str:
    forced = os.environ.get(BACKEND_VARIABLE)
    if not forced:
        return _best_backend(device.type)
    if forced not in _BACKENDS:
        raise ValueError(f"{BACKEND_VARIABLE} is {forced!r}. Choose one of: {', '.join(_BACKENDS)}.")
    return forced


def _works(backend: str, device: torch.device, layout: Layout) -> bool:
    if fault := find_fault(backend, device, layout):
        warnings.warn(
            f"hf_quant_cache runs on {device} in plain torch, which saves memory but is slow: its kernels failed "
            f"their check ({fault}). Please report this with the output of `hf-quant-cache doctor`.",
            stacklevel=2,
        )
    return not fault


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
