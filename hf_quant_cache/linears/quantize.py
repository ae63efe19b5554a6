"""Chooses a model's layers, and converts them."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..formats import E4M3, MODEL_DTYPES
from ..integration.fp8_loading import projections_of
from . import experts, saving
from .layers import FP8Linear, FP8Weights, OutputHead, WeightLoans, replace_forward
from .product import encode
from .reference import Rounding
from .stored import Stored, end_needless_decompression, end_needless_offloading, forget, stored_in

SCALINGS = {"ptpc": Rounding.PER_TOKEN, "tensor": Rounding.PER_TENSOR}

Model = TypeVar("Model", bound=nn.Module)


class Layer(NamedTuple):
    """A linear layer, or experts."""

    path: str
    module: Any
    tensors: dict[str, Stored | None]  # By name. None for one that is yet to be quantized.

    @property
    def is_stored(self) -> bool:
        return any(self.tensors.values())


def quantize_linears(model: Model, ignore: str | Iterable[str] = (), *, scaling: str = "ptpc") -> Model:
    """Turn the linear layers and experts of a model into FP8 ones, in place, and return the model.

    The output head is left as it is, and so are layers that share their weight or that the model keeps in float32.
    A model from an FP8 checkpoint keeps that checkpoint's codes and scales, and its choice of linear layers.

    Args:
        ignore: more layers to leave. Each entry is a part of a module's dotted name (`"down_proj"`, `"layers.0"`),
            which may hold `*`, or `"re:"` and a regular expression for the start of the name.
        scaling: `"ptpc"`, or `"tensor"` for one scale per weight and one per batch of activations.
    """
    if scaling not in SCALINGS:
        raise ValueError(f"Unknown `scaling` {scaling!r}. Choose one of: {', '.join(SCALINGS)}.")
    convert(model, _chosen_layers(model, [ignore] if isinstance(ignore, str) else list(ignore)), SCALINGS[scaling])
    return model


def layers_of(model: nn.Module) -> list[Layer]:
    layers = []
    for path, module in model.named_modules():
        # Exact types: a subclass may compute something else.
        is_linear = type(module) in (nn.Linear, Conv1D) or (
            isinstance(module, nn.Linear) and stored_in(module, "weight")
        )
        names = ("gate_up_proj", "down_proj") if experts.is_llama4(module) else projections_of(module)
        if names := ("weight",) if is_linear else names:
            layers.append(Layer(path, module, {name: stored_in(module, name) for name in names}))
    return layers


def convert(model: Any, layers: list[Layer], rounding: Rounding) -> None:
    """All or none. Empties `layers` as it goes, so that each weight is freed before the next is quantized."""
    if not layers:
        return
    if is_from_checkpoint := any(layer.is_stored for layer in layers):
        end_needless_offloading(model)
    for layer in layers:
        _check_convertible(layer)
    if any(stored and not stored.rounds_tokens for layer in layers for stored in layer.tensors.values()):
        rounding = Rounding.UNROUNDED
    loans, like = WeightLoans(), _floats_of(model)
    while layers:
        path, module, tensors = layers.pop()
        if experts.is_llama4(module):
            model.set_submodule(path, sequence := experts.as_linears(module, model.config.get_text_config()))
            layers += layers_of(sequence)
        elif "weight" in tensors:
            _convert_linear(module, tensors["weight"], like, rounding, loans)
        else:
            _convert_experts(module, tensors, like, rounding)
    if type(head := _head_of(model)) is nn.Linear:
        head.__class__ = OutputHead
    if is_from_checkpoint:
        end_needless_decompression(model)
    else:
        _release_files(model)
    for module in model.modules():
        if module is model or isinstance(module, PreTrainedModel):  # An encoder, say, is also called alone.
            module.register_forward_pre_hook(loans.enter)
            module.register_forward_hook(loans.exit, always_call=True)
        if isinstance(module, PreTrainedModel):
            module.save_pretrained = partial(saving.save_pretrained, module)
            if module.dtype.itemsize == 1:  # That of its first parameter, to which some models cast their inputs.
                module.register_parameter(saving.DTYPE_HOLDER, nn.Parameter(like.to(module.device), False))


def _chosen_layers(model: Any, ignore: list[str]) -> list[Layer]:
    layers = layers_of(model)
    converted = [path for path, module in model.named_modules() if isinstance(module, FP8Weights | OutputHead)]
    paths = [layer.path for layer in layers] + converted
    if unused := [pattern for pattern in ignore if not any(_matches(path, pattern) for path in paths)]:
        raise ValueError(f"`ignore` names no linear layer with {unused}. Their names are like {paths[:3]}.")
    kept = [name for kind in ("", "_strict") for name in getattr(model, f"_keep_in_fp32_modules{kind}", None) or ()]
    head = _head_of(model)
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    is_from_checkpoint = any(layer.is_stored for layer in layers) or any(
        isinstance(module, FP8Weights) and module.is_from_checkpoint for module in model.modules()
    )

    def is_wanted(layer: Layer) -> bool:
        is_shared = any(owners[id(getattr(layer.module, name, None))] > 1 for name in layer.tensors)
        is_named = any(_matches(layer.path, pattern) for pattern in ("lm_head", *kept, *ignore))
        is_left_by_checkpoint = is_from_checkpoint and "weight" in layer.tensors
        return not (layer.module is head or is_shared or is_named or is_left_by_checkpoint)

    chosen = [layer for layer in layers if layer.is_stored or is_wanted(layer)]
    if not chosen and not converted:
        raise ValueError(f"{type(model).__name__} has no plain linear layer left to quantize.")
    return chosen


def _head_of(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _matches(name: str, pattern: object) -> bool:
    if not isinstance(pattern, str):
        raise ValueError(f"`ignore` must hold strings, got {pattern!r}.")
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} in `ignore` is no regular expression: {error}.") from error


def _check_convertible(layer: Layer) -> None:
    for name, stored in layer.tensors.items():
        if cause := _obstacle(layer.module, getattr(layer.module, name, None), stored):
            raise ValueError(f"Cannot make {layer.path} an FP8 linear: {cause}.")


def _obstacle(module: Any, weight: Any, stored: Stored | None) -> str | None:
    if not stored and (getattr(module, "quantization_scheme", None) is not None or weight.dtype not in MODEL_DTYPES):
        return "it is quantized already, in another format"
    if weight.is_meta or type(module._parameters) is not dict:
        return "its weight is offloaded, or not loaded"
    is_own = getattr(module.forward, "__func__", None) is type(module).forward
    is_wrapped = not (stored or is_own or "_old_forward" in vars(module))
    if type(weight) is not nn.Parameter or is_wrapped:
        return "it is sharded across ranks, or another library has replaced its weight or its `forward`"
    if stored:
        return stored.fault()
    return None if all(end.isfinite() for end in weight.detach().aminmax()) else "its weight is not finite"


def _release_files(model: nn.Module) -> None:
    """A file stays mapped, with the floats that were just replaced, as long as any tensor lies in it."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()


def _floats_of(model: nn.Module) -> Tensor:
    """Empty, and in the model's dtype."""
    floats = (each for name, each in model.named_parameters() if each.dtype in MODEL_DTYPES and "scale" not in name)
    return next(floats, Tensor()).new_empty(0)


def _fill(
    target: FP8Weights, weight: Tensor, stored: Stored | None, like: Tensor, rounding: Rounding, is_transposed: bool
) -> None:
    target.set_up(weight.new_empty(0, dtype=like.dtype) if stored else weight, rounding, is_transposed, bool(stored))
    if not stored:
        return target.store(weight)
    scales = stored.spread_scales()
    return target.hold(weight if weight.dtype == E4M3.dtype else encode(weight, scales), scales)


def _convert_linear(linear: Any, stored: Stored | None, like: Tensor, rounding: Rounding, loans: WeightLoans) -> None:
    """The module stays the same object, so hooks on it and references to it stay good."""
    weight, is_transposed = linear.weight.detach(), isinstance(linear, Conv1D)
    forget(linear, "weight")
    linear.__class__, linear.loans = FP8Linear, loans
    _fill(linear, weight, stored, like, rounding, is_transposed)
    replace_forward(linear, None)


def _convert_experts(module: Any, tensors: dict[str, Stored | None], like: Tensor, rounding: Rounding) -> None:
    projections = {name: experts.FP8Projections() for name in tensors}
    for name, stored in tensors.items():
        is_transposed = not stored and module.is_transposed
        _fill(projections[name], getattr(module, name).detach(), stored, like, rounding, is_transposed)
        forget(module, name)
    experts.install(module, projections)
