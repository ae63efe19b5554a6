"""Chooses a model's layers, and converts them."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NoReturn, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..formats import MODEL_DTYPES
from .layers import FP8Linear, WeightLoans
from .reference import Rounding

SCALINGS = {"ptpc": Rounding.PER_TOKEN, "tensor": Rounding.PER_TENSOR}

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
    loans = WeightLoans()
    for linear in chosen.values():
        _convert(linear, SCALINGS[scaling], loans)
    for module in model.modules() if chosen else ():
        if module is model or isinstance(module, PreTrainedModel):  # An encoder, say, is also called alone.
            module.register_forward_pre_hook(loans.enter)
            module.register_forward_hook(loans.exit, always_call=True)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = _refuse_saving  # type: ignore[assignment]
    return model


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


def _convert(linear: Any, rounding: Rounding, loans: WeightLoans) -> None:
    """The module stays the same object, so hooks on it and references to it stay good."""
    weight, is_transposed = linear.weight.detach(), isinstance(linear, Conv1D)
    linear.__class__, linear.loans = FP8Linear, loans
    linear.set_up(weight, rounding, is_transposed)
    linear.store(weight)
    if "_old_forward" in vars(linear):  # accelerate's hook, under `device_map`, holds the former method.
        linear._old_forward = FP8Linear.forward.__get__(linear)


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("FP8 linears would load without their scales. Save the original, and quantize it after loading.")
