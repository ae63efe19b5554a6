"""FP8 linears made on the fly: weights scaled per output channel, activations per token (PTPC)."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from . import formats
from .formats import E4M3, E4M3_FNUZ, MODEL_DTYPES, SMALLEST_DYNAMIC_SCALE, CodeType
from .integration.weights import offloaded_weights

SCALINGS = ("ptpc", "tensor")
_CPU_BLOCK = 1 << 20  # Weights that are dequantized at once, so that they stay in the processor's cache.

Model = TypeVar("Model", bound=nn.Module)


def quantize_linears(model: Model, ignore: str | Iterable[str] = (), *, scaling: str = "ptpc") -> Model:
    """Turn the linear layers of a float32, bfloat16 or float16 model into FP8 ones, in place, and return the model.

    The output head is left as it is, and so are layers that share their weight or that the model keeps in float32.

    Args:
        ignore: more layers to leave. Each entry is a part of a module's dotted name (`"down_proj"`, `"layers.0"`),
            which may hold `*`, or `"re:"` and a regular expression for the start of the name.
        scaling: `"ptpc"`, or `"tensor"` for one scale per weight and one per batch of activations.
    """
    if scaling not in SCALINGS:
        raise ValueError(f"Unknown `scaling` {scaling!r}. Choose one of: {', '.join(SCALINGS)}.")
    chosen = _chosen_linears(model, [ignore] if isinstance(ignore, str) else list(ignore))
    for name, linear in chosen.items():  # All or none.
        _check_convertible(name, linear)
    loans = _WeightLoans()
    for linear in chosen.values():
        _convert(linear, scaling == "tensor", loans)
    for module in model.modules() if chosen else ():
        if module is model or isinstance(module, PreTrainedModel):  # An encoder, say, is also called alone.
            module.register_forward_pre_hook(loans.enter)
            module.register_forward_hook(loans.exit, always_call=True)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = _refuse_saving  # type: ignore[assignment]
    return model


class _WeightLoans:
    """Some models compute with a layer's `.weight` and never call the layer. While they run, they are lent floats."""

    def __init__(self) -> None:
        self.running: list[None] = []  # An entry for each call of the model that is under way.
        self._latest: tuple[FP8Linear, Tensor, int] | None = None  # The layer, its floats, and their version.

    def enter(self, *_: object) -> None:
        self.running.append(None)

    def exit(self, *_: object) -> None:
        del self.running[-1:]
        self.settle()

    def lend(self, layer: "FP8Linear") -> Tensor:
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


class FP8Linear(nn.Linear):
    """`weight` is float8 `[out, in]`, and `weight_scale` float32 `[out, 1]`. For inference only."""

    weight_scale: Tensor
    per_tensor: bool
    _was_transposed: bool
    _like: Tensor  # Empty, and in the model's dtype.
    _loans: _WeightLoans

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        # accelerate moves an offloaded weight through this attribute.
        return self._loans.lend(self) if self._loans.running and not offloaded_weights(self) else self._codes

    @property
    def _codes(self) -> Any:
        return self._parameters["weight"]

    def dequantized(self) -> Tensor:
        """In the shape and dtype that the weight had."""
        weight = (self._codes.float() * self.weight_scale).to(self._like.dtype)
        return weight.T if self._was_transposed else weight

    def store(self, weight: Tensor) -> None:
        code_type = E4M3_FNUZ if formats.uses_fnuz(weight.device) else E4M3
        codes, scale = quantize_rows(weight.T if self._was_transposed else weight, code_type, self.per_tensor)
        self.out_features, self.in_features = codes.shape
        self._parameters["weight"] = nn.Parameter(codes, requires_grad=False)
        self.register_buffer("weight_scale", scale)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype not in MODEL_DTYPES:
            raise ValueError(
                f"An FP8 linear got {input.dtype}: the model casts to its weight's dtype. Ignore the layer."
            )
        self._loans.settle()
        weight = self._codes
        code_type = E4M3_FNUZ if weight.dtype == E4M3_FNUZ.dtype else E4M3
        codes, scale = quantize_rows(input.detach().reshape(-1, self.in_features), code_type, self.per_tensor)
        is_aligned = len(codes) > 0 and self.in_features % 16 == 0 and self.out_features % 16 == 0
        if is_aligned and (dtype := scaled_mm_dtype(input.device, code_type.dtype, input.dtype)):
            output = torch._scaled_mm(codes, weight.T, scale, self.weight_scale.T, out_dtype=dtype)
        else:
            output = dequantizing_product(codes, weight, scale, self.weight_scale, input.dtype)
        if self.bias is not None:
            output = output + self.bias
        return output.to(input.dtype).view(*input.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` and its kin cast floats only, so the codes and their scales pass as integers."""

        def apply(tensor: Tensor) -> Tensor:
            if tensor is not self._codes and tensor is not self.weight_scale:
                return fn(tensor)
            return fn(tensor.view(torch.uint8)).view(tensor.dtype)

        return super()._apply(apply, recurse)


def quantize_rows(rows: Tensor, code_type: CodeType, per_tensor: bool = False) -> tuple[Tensor, Tensor]:
    """float8 codes `[rows, width]`, and float32 scales `[rows, 1]`."""
    largest = rows.abs().amax(1, keepdim=True).float()
    if per_tensor and len(rows):
        largest = largest.amax().expand_as(largest)
    scale = (largest / code_type.highest).clamp(min=SMALLEST_DYNAMIC_SCALE)
    # No clamp: a quotient is at most a rounding error above the highest code, to which it then rounds.
    return (rows / scale).to(code_type.dtype, memory_format=torch.contiguous_format), scale.contiguous()


def dequantizing_product(
    codes: Tensor, weight: Tensor, scale: Tensor, weight_scale: Tensor, like: torch.dtype
) -> Tensor:
    """What row-wise `_scaled_mm` computes, for a device or a shape that it does not take."""
    dtype = torch.bfloat16 if like == torch.float16 else like  # Sums of codes overflow float16.
    unit = 128.0 if weight.dtype == E4M3_FNUZ.dtype else 256.0
    rows, products = codes.to(dtype), []
    for block in weight.view(torch.int8).split(max(_CPU_BLOCK // weight.shape[1], 1) if weight.is_cpu else len(weight)):
        # An e4m3 code is the top of a float16, `unit` times too small. On a CPU, torch's own cast takes far longer.
        halves = block.to(torch.int16).mul_(128).bitwise_and_(-0x4080).view(torch.float16)
        products.append(rows @ halves.to(dtype).T)
    return torch.cat(products, 1) * (scale * unit) * weight_scale.T


@torch.compiler.assume_constant_result
def scaled_mm_dtype(device: torch.device, codes: torch.dtype, wanted: torch.dtype) -> torch.dtype | None:
    """The output dtype nearest to `wanted` in which the device runs row-wise `_scaled_mm`, if it does at all."""
    # Where a CPU has it, it is no faster than dequantizing.
    options = () if device.type == "cpu" else (wanted, torch.bfloat16)
    return next((dtype for dtype in options if _runs_scaled_mm(device, codes, dtype)), None)


@cache
def _runs_scaled_mm(device: torch.device, codes: torch.dtype, output: torch.dtype) -> bool:
    """By trial: it depends on the device, on torch's release and on how that was built."""
    try:
        matrix, scale = torch.zeros(16, 16, dtype=codes, device=device), torch.ones(16, 1, device=device)
        torch._scaled_mm(matrix, matrix.T, scale, scale.T, out_dtype=output)
    except (RuntimeError, ValueError, TypeError):
        return False
    return True


def _chosen_linears(model: Any, ignore: list[str]) -> dict[str, nn.Module]:
    # Exact types: a subclass may compute something else.
    linears = {name: module for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D, FP8Linear)}
    if unused := [pattern for pattern in ignore if not any(_matches(name, pattern) for name in linears)]:
        raise ValueError(f"`ignore` names no linear layer with {unused}. Their names are like {list(linears)[:3]}.")
    kept = [name for kind in ("", "_strict") for name in getattr(model, f"_keep_in_fp32_modules{kind}", None) or ()]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    chosen = {
        name: linear
        for name, linear in linears.items()
        if linear is not head
        and owners[id(linear.weight)] <= 1
        and not any(_matches(name, pattern) for pattern in ("lm_head", *kept, *ignore))
    }
    if not chosen:
        raise ValueError(f"{type(model).__name__} has no plain linear layer left to quantize.")
    return {name: linear for name, linear in chosen.items() if type(linear) is not FP8Linear}


def _matches(name: str, pattern: object) -> bool:
    if not isinstance(pattern, str):
        raise ValueError(f"`ignore` must hold strings, got {pattern!r}.")
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} in `ignore` is no regular expression: {error}.") from error


def _check_convertible(name: str, linear: Any) -> None:
    weight = linear.weight
    if getattr(linear, "quantization_scheme", None) is not None or weight.dtype not in MODEL_DTYPES:
        cause = "it is quantized already"
    elif weight.is_meta:
        cause = "its weight is offloaded, or not loaded"
    elif type(weight) is not nn.Parameter or ("forward" in vars(linear) and "_old_forward" not in vars(linear)):
        cause = "it is sharded across ranks, or another library has replaced its weight or its `forward`"
    elif not weight.isfinite().all():
        cause = "its weight is not finite"
    else:
        return
    raise ValueError(f"Cannot make {name} an FP8 linear: {cause}.")


def _convert(linear: Any, per_tensor: bool, loans: _WeightLoans) -> None:
    """The module stays the same object, so hooks on it and references to it stay good."""
    weight, linear._was_transposed = linear.weight.detach(), isinstance(linear, Conv1D)
    linear.__class__, linear.per_tensor, linear._loans = FP8Linear, per_tensor, loans
    linear.register_buffer("_like", weight.new_empty(0), persistent=False)
    linear.store(weight)
    if "_old_forward" in vars(linear):  # accelerate's hook, under `device_map`, holds the former method.
        linear._old_forward = FP8Linear.forward.__get__(linear)


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("FP8 linears would load without their scales. Save the original, and quantize it after loading.")
