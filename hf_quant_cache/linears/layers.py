"""Modules that hold FP8 weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import formats
from ..formats import E4M3, E4M3_FNUZ, MODEL_DTYPES, SMALLEST_DYNAMIC_SCALE
from ..integration.weights import offloaded_weights
from . import product
from .reference import Rounding


class FP8Weights(nn.Module):
    """`weight` is float8 `[..., out, in]`, and `weight_scale` float32 `[..., out, groups]`. For inference only."""

    weight_scale: Tensor
    rounding: Rounding
    was_transposed: bool
    is_from_checkpoint: bool
    _like: Tensor  # Empty, and in the model's dtype.

    def set_up(self, like: Tensor, rounding: Rounding, was_transposed: bool, is_from_checkpoint: bool) -> None:
        self.rounding, self.was_transposed, self.is_from_checkpoint = rounding, was_transposed, is_from_checkpoint
        self.register_buffer("_like", like.new_empty(0), persistent=False)

    @property
    def codes(self) -> Any:
        return self._parameters["weight"]

    def dequantized(self) -> Tensor:
        """In the shape and dtype that the weight had."""
        weight = product.widen(self.codes, self.weight_scale, self._like.dtype)
        return weight.mT if self.was_transposed else weight

    def store(self, weight: Tensor) -> None:
        """Takes floats in the shape that the weight had."""
        weight = weight.mT if self.was_transposed else weight
        self.hold(*quantize_weight(weight, self.rounding == Rounding.PER_TENSOR))

    def hold(self, codes: Tensor, scales: Tensor) -> None:
        """Takes `E4M3` codes."""
        if formats.uses_fnuz(codes.device):  # It has no -0, and its codes mean half as much.
            bits = codes.view(torch.uint8)
            codes, scales = bits.masked_fill(bits == 0x80, 0).view(E4M3_FNUZ.dtype), scales.float() * 2
        self._parameters["weight"] = nn.Parameter(codes.contiguous(), requires_grad=False)
        self._buffers["weight_scale"] = scales.float().contiguous()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` and its kin cast floats only, so the codes and their scales pass as integers."""

        def apply(tensor: Tensor) -> Tensor:
            if tensor is not self.codes and tensor is not self.weight_scale:
                return fn(tensor)
            return fn(tensor.view(torch.uint8)).view(tensor.dtype)

        super()._apply(apply, recurse)
        if self.codes.dtype == E4M3.dtype and formats.uses_fnuz(self.codes.device):
            self.hold(self.codes, self.weight_scale)
        return self


class FP8Linear(FP8Weights, nn.Linear):
    loans: "WeightLoans"

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        # accelerate moves an offloaded weight through this attribute.
        return self.loans.lend(self) if self.loans.running and not offloaded_weights(self) else self.codes

    def hold(self, codes: Tensor, scales: Tensor) -> None:
        self.out_features, self.in_features = codes.shape
        super().hold(codes, scales)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype not in MODEL_DTYPES:
            raise ValueError(
                f"An FP8 linear got {input.dtype}: the model casts to its weight's dtype. Ignore the layer."
            )
        if input.shape[-1] != self.in_features:
            raise ValueError(f"An FP8 linear of width {self.in_features} got an input of shape {list(input.shape)}.")
        self.loans.settle()
        return product.multiply(input, self.codes, self.weight_scale, self.bias, self.rounding)


class OutputHead(nn.Linear):
    """It keeps its floats, which in a decode step on a CPU our kernel reads faster than torch does."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if torch.compiler.is_compiling() or not (input.is_cpu and weight.is_cpu) or self.bias is not None:
            return super().forward(input)
        kernels = product.kernels_for(input.device)
        is_few = 0 < input.numel() <= getattr(kernels, "MOST_PLAIN_ROWS", 0) * weight.shape[1]
        is_plain = (type(input), type(weight)) == (Tensor, nn.Parameter) and weight.is_contiguous()
        needs_torch = torch.is_autocast_enabled("cpu") or (
            torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        )
        if is_few and is_plain and input.dtype == weight.dtype in MODEL_DTYPES and not needs_torch:
            return kernels.multiply_plain(input, weight)
        return super().forward(input)


class WeightLoans:
    """Some models compute with a layer's `.weight` and never call the layer. While they run, they are lent floats."""

    def __init__(self) -> None:
        self.running: list[None] = []  # An entry for each call of the model that is under way.
        self._latest: tuple[FP8Linear, Tensor, int] | None = None  # The layer, its floats, and their version.

    def enter(self, *_: object) -> None:
        self.running.append(None)

    def exit(self, *_: object) -> None:
        del self.running[-1:]
        self.settle()

    def lend(self, layer: FP8Linear) -> Tensor:
        if torch.compiler.is_compiling():
            return layer.dequantized()
        if (loan := self._latest) is None or loan[0] is not layer:
            self.settle()
            with torch.inference_mode(False):  # Else the floats have no version.
                weight = layer.dequantized()
            self._latest = loan = layer, weight, weight._version
        return loan[1]

    def settle(self) -> None:
        """Keeps what the model has written into the floats, as RWKV does."""
        if (loan := self._latest) is not None:
            (layer, weight, version), self._latest = loan, None
            if weight._version != version:
                layer.store(weight)


def replace_forward(module: nn.Module, forward: Callable[..., Tensor] | None) -> None:
    """With None, its class's. accelerate's hook, under `device_map`, stays around it."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = forward or type(module).forward.__get__(module)
    elif forward is None:
        vars(module).pop("forward", None)
    else:
        module.forward = forward


def quantize_weight(weight: Tensor, per_tensor: bool) -> tuple[Tensor, Tensor]:
    """`E4M3` codes `[..., out, in]` and their scales `[..., out, 1]`."""
    largest = torch.maximum(weight.amax(-1, keepdim=True), -weight.amin(-1, keepdim=True)).float()
    if per_tensor:
        largest = largest.amax(-2, keepdim=True).expand_as(largest)
    scales = (largest / E4M3.highest).clamp(min=SMALLEST_DYNAMIC_SCALE)
    return product.encode(weight, scales), scales
