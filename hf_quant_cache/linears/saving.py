"""Writes a model with FP8 linears as a compressed-tensors checkpoint."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..checkpoint.origin import find_scheme
from ..formats import E4M3, E4M3_FNUZ
from ..integration.model_scheme import checkpoint_config, hook_scheme
from .experts import FP8Projections
from .layers import FP8Linear, FP8Weights
from .reference import Rounding
from .stored import has_other_formats

DTYPE_HOLDER = "_holds_dtype"  # An empty parameter, which no checkpoint has.

State = dict[str, Tensor]
_ABSENT = object()
_INPUT_STRATEGIES = {Rounding.PER_TOKEN: "token", Rounding.PER_TENSOR: "tensor"}


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    """Takes the arguments of `PreTrainedModel.save_pretrained`."""
    save = type(model).save_pretrained
    layers = {path: module for path, module in model.named_modules() if isinstance(module, FP8Weights)}
    if not layers or getattr(model, "_hf_peft_config_loaded", False):  # Then only the adapters are saved.
        return save(model, save_directory, *args, **options)
    _check_can_save(model, layers, options)
    state = remove_tied_weights_from_state_dict(model.state_dict(), model)
    with ExitStack() as stack:
        for path, layer in layers.items():
            if isinstance(layer, FP8Projections):  # transformers looks up the shape of the tensor that was here.
                parent, _, name = path.rpartition(".")
                shape = (layer.codes.mT if layer.was_transposed else layer.codes).shape
                stack.enter_context(
                    _replaced(model.get_submodule(parent), name, nn.Parameter(torch.empty(shape, device="meta")))
                )
        state, floats = _as_in_files(model, state)
    section = _declaration(model, next(iter(layers.values())).rounding, state, floats)
    loose_scales = _loose_kv_scales(model)
    # A quantizer would put its own tensors in place of these.
    with _replaced(model.config, "quantization_config", section), _replaced(model, "hf_quantizer", None):
        save(model, save_directory, *args, **options | {"state_dict": state, "save_original_format": False})
    if loose_scales is not None and Path(save_directory).is_dir():
        loose_scales.save_pretrained(save_directory, overwrite=True)
    return None


def _check_can_save(model: Any, layers: dict[str, FP8Weights], options: dict[str, Any]) -> None:
    method = getattr(model, "quantization_method", "compressed-tensors")
    if any(layer.weight_scale.shape[-1] > 1 for layer in layers.values()):
        cause = "their scales are for blocks. Use the checkpoint that they came from"
    elif method not in ("compressed-tensors", "fp8") or has_other_formats(model):
        cause = "other layers are quantized in another format"
    elif len({layer.rounding for layer in layers.values()}) > 1:
        cause = "they differ in their `scaling`"
    elif any(layer.codes.is_meta for layer in layers.values()):
        cause = "some are offloaded"
    elif options.get("state_dict") is not None or not options.get("save_original_format", True):
        cause = "that takes neither a `state_dict` nor `save_original_format=False`"
    elif split := _split_into_floats(model, layers):
        cause = f"transformers could not load it, since it splits {split} into weights that are not FP8 linears"
    else:
        return
    raise ValueError(f"Cannot save these FP8 linears as a checkpoint: {cause}.")


def _split_into_floats(model: Any, layers: dict[str, FP8Weights]) -> str | None:
    """Of a compressed-tensors checkpoint, transformers splits a weight only into layers that take its scales too."""
    weights = "\n".join(f"{path}.weight" for path, layer in layers.items() if isinstance(layer, FP8Linear))
    for each in get_model_conversion_mapping(model):
        sources, targets = each.source_patterns, each.target_patterns
        is_split = len(targets) > 1 and all(source.endswith(".weight") for source in sources)
        if is_split and not re.search(targets[0], weights):
            return sources[0]
    return None


def _as_in_files(model: Any, state: State) -> tuple[State, list[str]]:
    """Under the names of the model's original files, with the paths of the FP8 layers that had to become floats."""
    done: State = {}
    floats, transforms = [], get_model_conversion_mapping(model)
    for path, module in model.named_modules():
        state.pop(f"{path}.{DTYPE_HOLDER}".lstrip("."), None)
        name = f"{path}.weight"
        if isinstance(module, FP8Weights):
            del state[name], state[f"{name}_scale"]
            is_linear = isinstance(module, FP8Linear)
            stored = (
                _linear(model, transforms, name, *_codes_of(module))
                if is_linear
                else _experts(model, path, *_codes_of(module))
            )
            if stored is None or module.was_transposed:
                state[name if is_linear else path], stored = module.dequantized().contiguous(), {}
                floats.append(path)
            done |= stored
        elif (
            isinstance(module, nn.Linear)
            and name in state
            and (stored := _linear(model, transforms, name, state[name]))
        ):
            done |= stored
            del state[name]
    return done | revert_weight_conversion(model, state), floats


def _codes_of(layer: FP8Weights) -> tuple[Tensor, Tensor]:
    codes, scales = layer.codes.detach(), layer.weight_scale
    return (codes.view(E4M3.dtype), scales / 2) if codes.dtype == E4M3_FNUZ.dtype else (codes, scales)


def _linear(model: Any, transforms: list[Any], name: str, weight: Tensor, scales: Tensor | None = None) -> State | None:
    """A weight that loading only renames gets its old name back. One that it splits off another keeps its new name,
    under which it loads as it is. None for one that it would reshape, which not every scale survives."""
    if any(isinstance(each, WeightConverter) and each.rename_source_key(name)[1] for each in transforms):
        return None
    tensors = {name: weight} if scales is None else {name: weight, f"{name}_scale": scales}
    try:
        [reverted] = revert_weight_conversion(model, {name: weight}).values()
    except (ValueError, RuntimeError):  # It lacks the rest of what was split.
        return tensors
    if reverted is not weight:
        return tensors
    tensors = revert_weight_conversion(model, tensors)
    names = {reduce(lambda text, each: each.rename_source_key(text)[0], transforms, key) for key in tensors}
    return tensors if scales is None or f"{min(names)}_scale" in names else None  # Else the scales would get lost.


def _experts(model: Any, name: str, codes: Tensor, scales: Tensor) -> State | None:
    """transformers reads their scales only where the files have a matrix `[out, in]` for each expert."""
    try:  # Scales go through the same splits under their weight's name.
        all_codes, all_scales = (revert_weight_conversion(model, {name: tensor}) for tensor in (codes, scales))
    except (ValueError, RuntimeError):
        return None
    for key, matrix in all_codes.items():
        if (
            not key.endswith(".weight")
            or matrix.ndim != 2
            or not len(matrix) == len(all_scales[key]) == all_scales[key].numel()
        ):
            return None
    return all_codes | {f"{key}_scale": scale.reshape(-1, 1) for key, scale in all_scales.items()}


def _declaration(model: Any, rounding: Rounding, state: State, floats: list[str]) -> dict[str, Any]:
    # Slow to import.
    from compressed_tensors import __version__
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    fp8, strategy = {"num_bits": 8, "type": "float"}, _INPUT_STRATEGIES.get(rounding)
    scheme = QuantizationScheme(
        targets=["Linear"],
        weights=QuantizationArgs(**fp8, strategy="channel"),
        input_activations=strategy and QuantizationArgs(**fp8, strategy=strategy, dynamic=True),
        format="float-quantized",
    )
    # transformers goes by its modules' names. Other engines go by those in the files, and to them a router is linear.
    left = {
        path for path, each in model.named_modules() if isinstance(each, nn.Linear) and not isinstance(each, FP8Linear)
    }
    left |= {
        key.removesuffix(".weight")
        for key, each in state.items()
        if each.ndim == 2 and each.itemsize > 1 and key.endswith(".weight")
    }
    section = QuantizationConfig(
        config_groups={"group_0": scheme},
        format="float-quantized",
        quantization_status="compressed",
        ignore=sorted({*left, *floats}),
    ).model_dump(mode="json")
    loaded = getattr(getattr(model.config, "quantization_config", None), "quantization_config", None)
    groups = {} if loaded is None else loaded.config_groups
    # Those without weights quantize attention as a whole.
    section["config_groups"] |= {
        f"earlier_{name}": group.model_dump(mode="json") for name, group in groups.items() if not group.weights
    }
    if (hooked := _hooked_scheme(model)) and (loaded is None or loaded.kv_cache_scheme):
        section["kv_cache_scheme"] = hooked.model_dump(mode="json")
    return section | {"version": __version__}


def _hooked_scheme(model: nn.Module) -> Any:
    return next((hook_scheme(module) for module in model.modules() if "kv_cache" in module._modules), None)


def _loose_kv_scales(model: Any) -> Any:
    """Those that came with the weights, but that are no tensors of the model."""
    finding = find_scheme(model)
    is_held = _hooked_scheme(model) is not None
    return (
        checkpoint_config(model)
        if finding and "fields" in finding and not (is_held and finding["is_declared"])
        else None
    )


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner)[name] = before
        if before is _ABSENT:
            del vars(owner)[name]
