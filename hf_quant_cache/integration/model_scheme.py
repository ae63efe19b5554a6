"""The KV scheme of a loaded model: as its files have it, or as compressed-tensors' hook holds it."""

import math
import warnings
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint.origin import Finding, find_scheme, origin_of
from ..checkpoint.producers import declared_dtype
from ..checkpoint.reading import loaded_declaration, refuse_unsupported
from ..checkpoint.tensor_names import attention_modules
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..layer_specs import layer_specs

_MEMBERS = {
    "key_scales": "k_scale",
    "value_scales": "v_scale",
    "key_zero_points": "k_zero_point",
    "value_zero_points": "v_zero_point",
}
_ROUNDING = {"rel_tol": 0.005, "abs_tol": 1e-7}  # What loading in bfloat16 or float16 does to a scale.

_unseen: WeakKeyDictionary[nn.Module, Finding | None] = WeakKeyDictionary()  # Those take a look at every weight.
_configs: WeakKeyDictionary[nn.Module, Config] = WeakKeyDictionary()


def has_kv_scheme(model: PreTrainedModel) -> bool:
    """Be it one that we can honour or not."""
    return bool(loaded_declaration(model.config) or _hooked_layers(model) or _finding(model))


def checkpoint_config(model: PreTrainedModel, dtype: str | None = None) -> Config | None:
    """None if the model has no scheme, or has one for another `dtype`, whose scales then need not be usable."""
    finding, declaration = _finding(model), loaded_declaration(model.config)
    known = (finding and finding["dtype"]) or (declaration and declaration.dtype)
    if dtype is not None and known not in (None, dtype):
        return None
    try:
        config = _config(model, finding)
        if config is None and declaration is not None:
            raise ValueError("They are not in the files that its weights came from, or those are out of reach.")
    except ValueError as error:
        raise ValueError(
            f"The KV-cache scales cannot be used from {model.config.name_or_path!r}: {error} If they are elsewhere, "
            'pass `cache_config=CompressedTensorsQuantizedCacheConfig.from_pretrained(...)`. `cache_config="int8"` '
            "needs none."
        ) from error
    return config if config is not None and dtype in (None, config._format) else None


def has_format_of_hook(config: Config, attention: nn.Module) -> bool:
    """Whether both are static, with codes of one type. It reads no tensor."""
    scheme = hook_scheme(attention)
    return scheme is not None and not config.is_dynamic and not scheme.dynamic and config.dtype == _dtype_of(scheme)


def has_scales_of_hook(config: Config, attention: nn.Module, layer: int) -> bool:
    for field, held in _held_rows(attention).items():
        rows = getattr(config, field)
        own = list(rows[layer]) if rows and layer < len(rows) else [0.0]
        own, held = (row * (len(other) if len(row) == 1 else 1) for row, other in ((own, held), (held, own)))
        if len(own) != len(held) or not all(math.isclose(*pair, **_ROUNDING) for pair in zip(own, held, strict=True)):
            return False
    return True


def hook_scheme(attention: nn.Module) -> Any:
    return getattr(getattr(attention, "quantization_scheme", None), "input_activations", None)


def _finding(model: PreTrainedModel) -> Finding | None:
    if origin_of(model) is not None:
        return find_scheme(model)
    if model in _unseen:
        return _unseen[model]
    finding = find_scheme(model)
    if finding is None or "fields" in finding:
        _unseen[model] = finding
    return finding


def _config(model: PreTrainedModel, finding: Finding | None) -> Config | None:
    """The files come first, since loading can round scales or drop them. But the hook's may have been replaced."""
    hooked = _hooked_layers(model)
    if finding is None:
        return _held_config(model, hooked) if hooked else None
    if "fields" not in finding:
        if hooked and finding.get("is_of_other_weights"):
            return _held_config(model, hooked)
        raise ValueError(finding["error"])
    if model not in _configs:
        _configs[model] = Config.from_dict(finding["fields"])
        if warning := finding["warning"]:
            warnings.warn(warning, stacklevel=2)
    config = _configs[model]
    if not finding["is_declared"] or config.scales_misfit or config.key_scales is None:
        return config
    scaled = [(layer, hooked[layer]) for layer, row in enumerate(config.key_scales) if row and layer in hooked]
    if all(has_format_of_hook(config, module) and has_scales_of_hook(config, module, i) for i, module in scaled):
        return config
    return _held_config(model, hooked)


def _hooked_layers(model: nn.Module) -> dict[int, nn.Module]:
    """The attention modules that have compressed-tensors' hook."""
    hooked = {
        name: module for name, module in model.named_modules() if hook_scheme(module) and "kv_cache" in module._modules
    }
    with suppress(ValueError):  # Which of them are the language model's is unclear.
        paths = attention_modules((f"{name}.kv_cache" for name in hooked), "kv_cache")
        return {layer: hooked[path] for layer, path in paths.items()}
    return {}


def _held_config(model: PreTrainedModel, hooked: dict[int, nn.Module]) -> Config:
    if declaration := loaded_declaration(model.config):
        refuse_unsupported(declaration, "this model")
    scheme = hook_scheme(next(iter(hooked.values())))
    if scheme.dynamic:
        return Config.dynamic(_dtype_of(scheme))
    specs = enumerate(layer_specs(model.config))
    held = [_held_rows(hooked[layer]) if spec.has_attention and layer in hooked else {} for layer, spec in specs]
    names = list(_MEMBERS)[: 2 if scheme.symmetric else 4]
    return Config.from_dict(
        {"dtype": _dtype_of(scheme)} | {name: [rows.get(name, ()) for rows in held] for name in names}
    )


def _held_rows(attention: nn.Module) -> dict[str, list[float]]:
    """By the config's field. Tensors that are offloaded or sharded are left out."""
    rows = {}
    for field, member in _MEMBERS.items():
        if "zero" in field and hook_scheme(attention).symmetric:
            rows[field] = [0.0]
        elif type(tensor := getattr(getattr(attention, member, None), "data", None)) is Tensor and not tensor.is_meta:
            rows[field] = tensor.float().flatten().tolist()
    return rows


def _dtype_of(scheme: Any) -> str:
    return declared_dtype(getattr(scheme.type, "value", scheme.type), scheme.num_bits)
