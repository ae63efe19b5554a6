"""The FP8 codes that a checkpoint has put into a module, by compressed-tensors' conventions or by transformers' own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import E4M3, GROUP_WIDTH
from ..integration.fp8_loading import is_fp8

_COMPANIONS = ("_scale", "_scale_inv", "_zero_point", "_activation_scale")
_OF_A_LINEAR = ("input_scale", "input_zero_point", "activation_scale", "quantization_scheme", "quantization_status")


class Stored(NamedTuple):
    weight: Tensor  # Codes, or floats once compressed-tensors has decompressed them.
    scales: Tensor  # As they were loaded.
    block_rows: int  # That share a scale, unless all of a matrix do.
    rounds_tokens: bool  # A scale for each token is coarser than what a checkpoint with blocks asks for.
    parts: int  # Matrices that loading has joined, each with scales of its own.

    def spread_scales(self) -> Tensor:
        """float32 `[..., out, groups]`."""
        *experts, rows, _ = self.weight.shape
        groups = self.scales.shape[-1] if self.scales.ndim == self.weight.ndim else 1
        scales = self.scales.detach().float().reshape(*experts, -1, groups)
        parts = self.parts if scales.shape[-2] % self.parts == 0 else 1
        scales, rows = scales.unflatten(-2, (parts, -1)), rows // parts
        repeats = rows if scales.shape[-2] == 1 else self.block_rows
        return scales.repeat_interleave(repeats, -2)[..., :rows, :].flatten(-3, -2)

    def fault(self) -> str | None:
        *_, rows, width = self.weight.shape
        scales = self.spread_scales()
        if scales.shape[-2] != rows or scales.shape[-1] not in (1, -(-width // GROUP_WIDTH)):
            return f"its scales of shape {list(self.scales.shape)} do not fit it"
        if not scales.isfinite().all():
            return "its scales are not finite"
        if self.weight.dtype == E4M3.dtype and has_nan(self.weight):
            return "its weight is not finite"
        return None


def has_nan(codes: Tensor) -> bool:
    """The kernels would read these two bytes as 480."""
    return bool(codes.view(torch.int8).amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF)


def stored_in(module: Any, name: str) -> Stored | None:
    """None unless the tensor of that name came as codes that the kernels take."""
    weight, parts = module._parameters.get(name), 2 if name == "gate_up_proj" else 1
    scheme = vars(module).get("quantization_scheme") or vars(module).get("fp8_scheme")
    if weight is not None and is_fp8(scheme) and (scales := module._parameters.get(f"{name}_scale")) is not None:
        is_coarse = scheme.weights.strategy in ("tensor", "channel")
        rows = (scheme.weights.block_structure or [1])[0]
        return Stored(weight, scales, rows, is_coarse and scheme.input_activations is not None, parts)
    is_theirs = type(module).__module__.endswith("finegrained_fp8") and type(module).__name__ in (
        "FP8Linear",
        "FP8Experts",
    )
    if is_theirs and weight is not None and weight.dtype == E4M3.dtype:
        (rows, width), scales = module.block_size or (1, GROUP_WIDTH), getattr(module, f"{name}_scale_inv")
        if width == GROUP_WIDTH and scales.is_floating_point():
            return Stored(weight, scales, rows, module.block_size is None, parts)
    return None


def forget(module: Any, name: str) -> None:
    """Removes all that served the stored tensor. Static scales of activations give way to dynamic ones."""
    for member in (*(name + suffix for suffix in _COMPANIONS), *_OF_A_LINEAR):
        if hasattr(module, member):
            delattr(module, member)


def end_needless_offloading(model: nn.Module) -> None:
    """When compressed-tensors decompresses a model, it wraps each module as if it were offloaded to where it is."""
    caches: list[Any] = [each._parameters for each in model.modules() if hasattr(each._parameters, "onload_device")]
    if caches and all(str(cache.offload_device) == str(cache.onload_device) for cache in caches):
        from compressed_tensors.offload.dispatch import remove_dispatch

        remove_dispatch(model)


def end_needless_decompression(model: Any) -> None:
    if hasattr(model, "ct_decompress_hook") and not has_other_formats(model):
        model.ct_decompress_hook.remove()
        del model.ct_decompress_hook


def has_other_formats(model: nn.Module) -> bool:
    """Whether compressed-tensors still has weights to look after."""
    return any(getattr(vars(module).get("quantization_scheme"), "weights", None) for module in model.modules())
