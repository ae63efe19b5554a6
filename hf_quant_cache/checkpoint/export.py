"""Express a cache config as compressed-tensors does: a scheme in config.json, and tensors in the state dict."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from ..formats import CODE_TYPES
from .files import MODEL_CONFIG, CheckpointFiles
from .geometry import read_geometry, text_section
from .producers import LLM_COMPRESSOR, OWN_SIGNATURE, attention_group, key_rotation
from .tensor_names import attention_modules

_SCALES_ALONE = "Save the scales alone instead."
_NUMBER_TYPES = {"int8": "int", "int4": "int", "fp8": "float"}
# compressed-tensors hooks only the attention modules that have one of the first projections.
_HOOKED_WEIGHTS = r"(?:k_proj|qkv_proj|kv_b_proj)\.weight\w*"
_OTHER_WEIGHTS = r"(?:c_attn|query_key_value|Wqkv|k|key|wk)\.weight\w*"
_OLD_SCALE = re.compile(r"\.[kv]_(?:scale|zero_point)$")


def check_exportable(dtype: str) -> None:
    if dtype not in _NUMBER_TYPES:
        raise ValueError(f"A compressed-tensors checkpoint cannot declare a cache of {dtype}. {_SCALES_ALONE}")


class Export:
    """A checkpoint that is to get new scales. Building one refuses a checkpoint that cannot take them."""

    def __init__(self, source: CheckpointFiles) -> None:
        if (config := source.json(MODEL_CONFIG)) is None:
            raise ValueError(f"Cannot find {MODEL_CONFIG} in {source.source}.")
        self._config = config
        self._quantization = _existing_quantization(config, source)
        self._shapes = read_geometry(source, config).shapes
        hooked = attention_modules(source.weight_map, _HOOKED_WEIGHTS)
        self._modules = hooked or attention_modules(source.weight_map, _OTHER_WEIGHTS)
        if any(shape and layer not in self._modules for layer, shape in enumerate(self._shapes)):
            raise ValueError(f"Cannot find each layer's attention module in {source.source}. {_SCALES_ALONE}")
        self.old_scales = set(filter(_OLD_SCALE.search, source.weight_map))
        self.warning = (
            None
            if hooked
            else "compressed-tensors does not know this model's attention modules. Plain transformers loads the "
            "checkpoint, but reports the scales as unused: only hf_quant_cache applies them."
        )

    def config_and_tensors(self, fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        check_exportable(fields["dtype"])
        if fields["key_scales"] is None:
            raise ValueError("A dynamic config has no scales to put in a checkpoint. It works with the model as it is.")
        if misfit := fields.get("scales_misfit"):
            raise ValueError(f"These scales would clip in a checkpoint of this layout: {misfit}. Calibrate the model.")
        layers = [layer for layer, shape in enumerate(self._shapes) if shape]
        if [layer for layer, row in enumerate(fields["key_scales"]) if row] != layers:
            raise ValueError(f"These scales were made for another model: this one has {len(layers)} attention layers.")
        per_head = any(len(row) > 1 for side in ("key", "value") for row in fields[f"{side}_scales"])
        symmetric = fields["key_zero_points"] is None and fields["value_zero_points"] is None
        heads = self._heads(fields) if per_head else 1
        tensors = {}
        for layer in layers:
            for side in ("key", "value"):
                name = f"{self._modules[layer]}.{side[0]}"
                tensors[f"{name}_scale"] = _shaped(fields[f"{side}_scales"][layer], heads, torch.float32, name)
                if not symmetric:
                    zeros = fields[f"{side}_zero_points"][layer] if fields[f"{side}_zero_points"] else [0.0]
                    tensors[f"{name}_zero_point"] = _shaped(zeros, heads, CODE_TYPES[fields["dtype"]].dtype, name)
        return self._declaring(fields["dtype"], per_head, symmetric), tensors

    def _heads(self, fields: dict[str, Any]) -> int:
        counts = {shape.heads for shape in self._shapes if shape}
        if len(counts) > 1:
            raise ValueError(
                "compressed-tensors expects the same number of KV heads in every layer, which this model lacks. "
                "Calibrate with the strategy 'tensor', or save the scales alone."
            )
        rows = {len(row) for side in ("key", "value") for row in fields[f"{side}_scales"]}
        if rows - {0, 1} != counts:
            raise ValueError(f"These scales were made for another model: this one has {counts.pop()} KV heads.")
        return counts.pop()

    def _declaring(self, dtype: str, per_head: bool, symmetric: bool) -> dict[str, Any]:
        # Slow to import.
        from compressed_tensors import __version__
        from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig

        strategy, bits = "attn_head" if per_head else "tensor", CODE_TYPES[dtype].bits
        scheme = QuantizationArgs(num_bits=bits, type=_NUMBER_TYPES[dtype], strategy=strategy, symmetric=symmetric)
        section = QuantizationConfig(
            config_groups={}, kv_cache_scheme=scheme, format="dense", quantization_status="compressed"
        ).model_dump(mode="json") | {"version": __version__}
        if self._quantization:  # Quantized weights stay as they are declared.
            section = self._quantization | {"kv_cache_scheme": section["kv_cache_scheme"]}
        config = copy.deepcopy(self._config)
        text_section(config).pop("quantization_config", None)
        # compressed-tensors fails to load a model whose config leaves this out, as OPT's does.
        if self.warning is None:
            text_section(config).setdefault("num_key_value_heads", next(filter(None, self._shapes)).heads)
        return config | {"quantization_config": section | OWN_SIGNATURE}


def _existing_quantization(config: dict[str, Any], files: CheckpointFiles) -> dict[str, Any]:
    section = config.get("quantization_config") or text_section(config).get("quantization_config") or {}
    if section:
        is_foreign = not isinstance(section, dict) or section.get("quant_method") != LLM_COMPRESSOR.quant_method
    else:  # ModelOpt may declare its weights in a file of its own.
        is_foreign = any(name.endswith(".weight_scale") for name in files.weight_map)
    source = files.source
    if is_foreign or config.get("compression_config"):
        raise ValueError(f"{source} is quantized in a format that cannot declare these scales. {_SCALES_ALONE}")
    if attention_group(section) or key_rotation(section):
        raise ValueError(
            f"{source} quantizes or rotates attention as a whole, which overrides a cache's scheme. {_SCALES_ALONE}"
        )
    return section


def _shaped(numbers: list[float], heads: int, dtype: torch.dtype, name: str) -> Tensor:
    tensor = torch.tensor(numbers).expand(heads)
    if not torch.equal(tensor.to(dtype).float(), tensor):
        raise ValueError(f"`{name}_zero_point` is stored as {dtype}, which cannot hold {numbers}. {_SCALES_ALONE}")
    return tensor.to(dtype).reshape((heads, 1, 1) if heads > 1 else (1,)).clone()
