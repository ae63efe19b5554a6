"""Writes a model with FP8 linears as a compressed-tensors checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..checkpoint.origin import find_scheme
from ..formats import E4M3, E4M3_FNUZ
from ..integration.model_scheme import checkpoint_config, hook_scheme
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
    state = {name: tensor for name, tensor in state.items() if not name.endswith(DTYPE_HOLDER)}
    weights: State = {}
    floats = []
    for path, layer in layers.items():
        del state[f"{path}.weight"], state[f"{path}.weight_scale"]
        name = f"{path}.weight" if isinstance(layer, FP8Linear) else path
        if (stored := _as_stored(model, name, layer)) is None:
            state[name] = layer.dequantized().contiguous()
            floats.append(path)
        weights |= stored or {}
    state = revert_weight_conversion(model, state)
    section = _declaration(model, next(iter(layers.values())).rounding, state, floats)
    loose_scales = _loose_kv_scales(model)
    # A quantizer would put its own tensors in place of these.
    with _replaced(model.config, "quantization_config", section), _replaced(model, "hf_quantizer", None):
        save(model, save_directory, *args, **options | {"state_dict": state | weights, "save_original_format": False})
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
    else:
        return
    raise ValueError(f"Cannot save these FP8 linears as a checkpoint: {cause}.")


def _as_stored(model: Any, name: str, layer: FP8Weights) -> State | None:
    """Under the names of the model's original files. None where those hold no plain matrix `[out, in]`, since
    transformers then reads no scales."""
    if layer.was_transposed:
        return None
    codes, scales = layer.codes.detach(), layer.weight_scale
    if codes.dtype == E4M3_FNUZ.dtype:
        codes, scales = codes.view(E4M3.dtype), scales / 2
    # Scales go through the same splits under their weight's name.
    try:
        all_codes, all_scales = (revert_weight_conversion(model, {name: tensor}) for tensor in (codes, scales))
    except ValueError:  # The files join it with another layer's weight.
        return None
    if isinstance(layer, FP8Linear) and not all(matrix is codes for matrix in all_codes.values()):
        return None  # Not every operation that loading does on the weight also works on its scales.
    for key, matrix in all_codes.items():
        if (
            not key.endswith(".weight")
            or matrix.ndim != 2
            or not len(matrix) == len(all_scales[key]) == all_scales[key].numel()
        ):
            return None
    return all_codes | {f"{key}_scale": scale.reshape(-1, 1) for key, scale in all_scales.items()}


def _declaration(model: Any, rounding: Rounding, unquantized: State, floats: list[str]) -> dict[str, Any]:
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
        key.removesuffix(".weight") for key, each in unquantized.items() if each.ndim == 2 and key.endswith(".weight")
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
