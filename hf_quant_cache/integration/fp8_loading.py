"""Has `from_pretrained` leave the weights of FP8 linears as narrow as they are stored.

transformers would widen the experts of a compressed-tensors checkpoint, all of a checkpoint with scales for blocks
unless the GPU has FP8 arithmetic, and 16 bits to float32. Only `linears/loading.py` makes this `request`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from ..formats import E4M3, GROUP_WIDTH


class Request(NamedTuple):
    will_quantize: bool


request: ContextVar[Request | None] = ContextVar("request", default=None)

_EXPERT_WEIGHT = re.compile(r".*?\.(\d+)\..*experts\.\d+\.\w+\.weight")
_IS_NARROW = "_hf_quant_cache_is_narrow"
_SCALE = re.compile(r"(?:\.weight|_proj)_scale(?:_inv)?$")
_LAYER = re.compile(r"\.(\d+)\.")


def is_fp8(scheme: Any) -> bool:
    """Whether the FP8 kernels compute what a scheme of compressed-tensors asks for."""
    weights, inputs = getattr(scheme, "weights", None), getattr(scheme, "input_activations", None)
    if weights is None or scheme.output_activations is not None:
        return False
    width = weights.block_structure[1] if weights.block_structure else weights.group_size
    is_e4m3 = all(each.type == "float" and each.num_bits == 8 and each.symmetric for each in (weights, inputs) if each)
    return is_e4m3 and (weights.strategy in ("tensor", "channel") or width == GROUP_WIDTH)


def projections_of(module: Any) -> tuple[str, ...]:
    """The names of the tensors, if these are experts with transformers' common interface."""
    names = "gate_up_proj" if getattr(module, "has_gate", False) else "up_proj", "down_proj"
    has_tensors = all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in names)
    return names if hasattr(module, "has_gate") and has_tensors else ()


def keep_codes(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    def preprocess_model(quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        config = quantizer.quantization_config
        if (
            request.get() is None
            or not quantizer.pre_quantized
            or config.quant_method not in ("fp8", "compressed-tensors")
        ):
            return preprocess(quantizer, model, *args, **kwargs)
        dtypes = _stored_dtypes(kwargs.get("checkpoint_files"))
        if config.quant_method == "fp8" and _has_plain_blocks(config, model, dtypes):
            config.dequantize = False
        result = preprocess(quantizer, model, *args, **kwargs)
        if config.quant_method == "compressed-tensors" and config.is_quantization_compressed and not config.dequantize:
            _make_room(quantizer, model, dtypes)
        return result

    return preprocess_model


def keep_16_bits(model: nn.Module, paths: Any) -> None:
    """In float32, weights that are about to be quantized would take four times the memory of their codes."""
    if (asked := request.get()) is None or not asked.will_quantize:
        return
    stored = {dtype for name, dtype in _stored_dtypes(paths).items() if name.endswith(("weight", "_proj"))}
    if (dtype := {"BF16": torch.bfloat16, "F16": torch.float16}.get(" ".join(stored))) is None:
        return
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        is_linear = type(module) is nn.Linear and module is not model.get_output_embeddings()  # type: ignore[operator]
        for name in ("weight",) if is_linear else projections_of(module):
            weight = module._parameters.get(name)
            if type(weight) is nn.Parameter and weight.dtype == torch.float32 and owners[id(weight)] == 1:
                setattr(module, name, _waiting(weight.shape, dtype))
                vars(module)[_IS_NARROW] = True


def check_scales(missing: Iterable[str]) -> None:
    """transformers would only warn, and leave them as whatever the memory held."""
    if request.get() is not None and (names := sorted(filter(_SCALE.search, missing))):
        raise ValueError(f"This checkpoint lacks the scales of its quantized weights, such as `{names[0]}`.")


def widen_the_rest(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(_IS_NARROW, False):
            module.float()


def _stored_dtypes(paths: Any) -> dict[str, str]:
    dtypes: dict[str, str] = {}
    for path in (path for path in map(str, paths or ()) if path.endswith(".safetensors")):
        with safe_open(path, "pt") as file:
            dtypes |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118  No mapping.
    return dtypes


def _has_plain_blocks(config: Any, model: Any, dtypes: dict[str, str]) -> bool:
    """Whether every FP8 module that transformers would build is one that our layers can replace."""
    scales = {dtype for name, dtype in dtypes.items() if name.endswith("scale_inv")}
    has_others = getattr(config, "modules_to_convert", None) or "I8" in dtypes.values()  # Embeddings, or FP4.
    has_subclasses = any(isinstance(each, nn.Linear) and type(each) is not nn.Linear for each in model.modules())
    width = (config.weight_block_size or (1, GROUP_WIDTH))[1]
    return (
        bool(scales)
        and scales <= {"F32", "BF16", "F16"}
        and width == GROUP_WIDTH
        and not has_others
        and not has_subclasses
    )


def _make_room(quantizer: Any, model: Any, dtypes: dict[str, str]) -> None:
    """transformers loads each tensor in the dtype and the shape of the one that waits for it."""
    for module in model.modules():
        if type(module) is nn.Linear and is_fp8(getattr(module, "quantization_scheme", None)):
            module.weight_scale = _waiting(module.weight_scale.shape, torch.float32)
    groups = quantizer.quantization_config.quantization_config.config_groups.values()
    # Older releases merge the experts' scales only into their weights.
    if not all(map(is_fp8, groups)) or not hasattr(quantizer, "serialized_names"):
        return
    from transformers.integrations.compressed_tensors import get_experts_scheme

    scheme = get_experts_scheme(quantizer.quantization_config.quantization_config)
    stored = {(match[1], dtype) for name, dtype in dtypes.items() if (match := _EXPERT_WEIGHT.fullmatch(name))}
    layers = {layer for layer, _ in stored} - {layer for layer, dtype in stored if dtype != "F8_E4M3"}
    for path, module in model.named_modules():
        if (layer := _LAYER.search(path)) and layer[1] in layers and not getattr(module, "is_transposed", False):
            for name in projections_of(module):
                module.fp8_scheme = scheme
                setattr(module, name, _waiting(getattr(module, name).shape, E4M3.dtype))
                setattr(module, f"{name}_scale", _waiting((), torch.float32))
    # That lets the scales come in whatever shape they have.
    quantizer.param_needs_quantization = _is_experts_scale


def _is_experts_scale(model: Any, name: str, **_: Any) -> bool:
    return name.endswith("_proj_scale")


def _waiting(shape: Any, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
