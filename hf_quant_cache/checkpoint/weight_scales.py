"""Quantized weights that transformers loads as plain numbers, without their scales. Such a model writes nonsense."""

import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from .origin import origin_of

# What producers call the numbers that turn codes into weights. Those of activations and of the cache may be dropped.
_OF_A_WEIGHT = re.compile(r"weight_\w*(?:scale|zero_point|offset)\w*|pre_quant_scale|scale_weight|scales?|SCB")
_PACKED_WEIGHT = re.compile(r"weight_packed|qweight|compressed|W_q")
_LAYER = re.compile(r".*?\.\d+(?=\.)")
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
_BYTE_DTYPES = ("I8", "F8_E4M3", "F8_E5M2")
_LEAST_TOP_CODE = 7  # int4's.

_inspected: WeakSet[nn.Module] = WeakSet()  # Every step asks.


class UnreadWeights:
    """The tensors that a load found no place for, and that the weights are wrong without."""

    def __init__(
        self, model: PreTrainedModel, paths: list[Path], unexpected: Collection[str], missing: Collection[str]
    ) -> None:
        self._modules, self._paths = dict(model.named_modules()), paths
        names = sorted(name for name in unexpected if self._is_needed(name, missing))
        with ExitStack() as stack:
            files = self._open(stack) if names else {}
            # Some checkpoints keep the scales beside weights that they have been applied to.
            self.names = [name for name in names if _dtype_of_weight(name, files) not in _PLAIN_DTYPES]

    def apply(self) -> None:
        """Multiplies codes of one byte by a scale for each tensor or row, if that is all that is amiss."""
        with ExitStack() as stack:
            files = self._open(stack)
            pairs = [pair for name in self.names if (pair := self._weight_and_scale(name, files))]
        if len(pairs) == len(self.names):
            for weight, scale in pairs:
                weight.copy_(weight.float() * scale.to(weight.device, torch.float32).reshape(-1, 1))
            self.names = []

    def _is_needed(self, name: str, missing: Collection[str]) -> bool:
        path, _, member = name.rpartition(".")
        if _PACKED_WEIGHT.fullmatch(member):
            return f"{path}.weight" in missing
        if path in self._modules:
            return getattr(getattr(self._modules[path], "weight", None), "ndim", 0) > 1 and _scales_a_weight(member)
        # Experts are merged into one module. A layer that the model lacks, such as a draft head, does not matter.
        layer = _LAYER.match(path)
        return layer is not None and layer[0] in self._modules and _scales_a_weight(member)

    def _open(self, stack: ExitStack) -> dict[str, Any]:
        """The file that holds each tensor."""
        files = [stack.enter_context(safe_open(path, "pt")) for path in self._paths if path.suffix == ".safetensors"]
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118  It is no mapping.

    def _weight_and_scale(self, name: str, files: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        path, _, member = name.rpartition(".")
        module = self._modules.get(path)
        if (
            member != "weight_scale"
            or type(module) is not nn.Linear
            or _dtype_of_weight(name, files) not in _BYTE_DTYPES
        ):
            return None
        weight, scale = module.weight.data, files[name].get_tensor(name)
        fits = scale.is_floating_point() and (scale.numel() == 1 or scale.numel() == len(scale) == len(weight))
        return (weight, scale) if fits and _is_plain(weight) else None


def check_weights(model: nn.Module) -> None:
    """Refuses a model whose weights lost their scales."""
    if model in _inspected:
        return
    origin = origin_of(model)
    if unread := _sign_of_unread_weights(model) if origin is None else origin["unread_weights"]:
        raise ValueError(
            f"transformers loaded this model's quantized weights without their scales ({unread}), so its output would "
            "be nonsense. Load the original weights, or a checkpoint from a current llm-compressor. The "
            "hf-quant-cache commands also take 8-bit weights with one scale for each tensor or row."
        )
    _inspected.add(model)


def _scales_a_weight(member: str) -> bool:
    return _OF_A_WEIGHT.fullmatch(member) is not None


def _dtype_of_weight(name: str, files: dict[str, Any]) -> str | None:
    weight = f"{name.rpartition('.')[0]}.weight"
    return files[weight].get_slice(weight).get_dtype() if weight in files else None


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is Tensor and not weight.is_meta and weight.is_floating_point() and weight.element_size() > 1


def _sign_of_unread_weights(model: nn.Module) -> str | None:
    """For a model that loaded before this package was imported. Trained weights are never all codes."""
    compression = getattr(getattr(model, "config", None), "compression_config", None)
    if isinstance(compression, dict) and re.search("pack|marlin", str(compression.get("format"))):
        return f"`compression_config` has the format {compression['format']}"
    for name, module in model.named_modules():
        if type(module) is nn.Linear and not hasattr(module, "weight_scale") and _is_plain(module.weight.data):
            row = module.weight.data[:1].cpu().float()
            as_codes = (row.round(), row.to(torch.float8_e4m3fn).float())
            if (row.abs() >= _LEAST_TOP_CODE).any() and any(map(row.equal, as_codes)):
                return f"`{name}.weight` holds codes"
    return None
