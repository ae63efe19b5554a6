"""The linear maps by which a latent-attention module expands its latents, as its `expand_kv` applies them right now."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..cache.layer import is_in_graph
from ..ops.arguments import Pair
from ..ops.first_use import is_capturing

Expand = Callable[[nn.Module, Tensor, Tensor], Pair]

# Signs of one size pass unchanged through a layer that rounds its input to dynamic scales, which folding may skip: the
# cache has rounded it already. The size is no power of two, so a static scale shows, as does any curve.
_PROBES, _PROBE_SIZE = 2, 3.0

_follows_its_weight: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Projection(NamedTuple):
    """A key is `to_keys @ latent` and then the rotary part. A value is `to_values @ latent`."""

    to_keys: Tensor  # [batch | 1, heads, key width less the rotary part, latent width]
    to_values: Tensor  # [batch | 1, heads, value width, latent width]

    def fold(self, query: Tensor, rotary_width: int) -> Tensor:
        """`[batch, heads, steps, latent width + rotary_width]`, which scores latents as `query` scores their keys."""
        width = self.to_keys.shape[2]
        folded = _product(query[..., :width], self.to_keys)
        return torch.cat([folded, pad(query[..., width:], (0, rotary_width + width - query.shape[3]))], 3)

    def unfold(self, output: Tensor) -> Tensor:
        """A weighted sum of latents `[batch, steps, heads, latent width]` as that of their values."""
        return _product(output.transpose(1, 2), self.to_values.mT).transpose(1, 2).contiguous()


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    """`matmul` would copy shared matrices for each sequence."""
    if matrices.shape[0] > 1:
        return (rows.to(matrices.dtype) @ matrices).to(rows.dtype)
    product = torch.bmm(rows.to(matrices.dtype).transpose(0, 1).flatten(1, 2), matrices[0])
    return product.unflatten(1, (rows.shape[0], -1)).transpose(0, 1).to(rows.dtype)


def from_weight(expand: Expand, module: nn.Module, rotary_width: int) -> Projection | None:
    """Views of the weight, so never stale. Only for a plain or FP8 linear layer that nothing has wrapped or hooked."""
    linear: Any = getattr(module, "kv_b_proj", None)
    hooks = nn.modules.module
    is_plain = type(linear) is nn.Linear and type(linear.weight) is nn.Parameter
    if not (is_plain or _is_fp8(linear)) or linear.bias is not None:
        return None
    if linear._forward_hooks or linear._forward_pre_hooks or "forward" in linear.__dict__:
        return None
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return None
    return _views(module) if _expands_by_weight(expand, module, rotary_width) else None


def _is_fp8(linear: Any) -> bool:
    return hasattr(type(linear), "dequantized")


def _weight_of(linear: Any) -> Tensor:
    return linear.dequantized() if _is_fp8(linear) else linear.weight


def _views(module: Any) -> Projection:
    weight, widths = _weight_of(module.kv_b_proj), [module.qk_nope_head_dim, module.v_head_dim]
    to_keys, to_values = weight.reshape(1, -1, sum(widths), weight.shape[1]).split(widths, 2)
    return Projection(to_keys, to_values)


@torch.compiler.assume_constant_result
def _expands_by_weight(expand: Expand, module: Any, rotary_width: int) -> bool:
    if module not in _follows_its_weight:
        weight = _weight_of(module.kv_b_proj)
        if is_capturing(weight.device):
            return False
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            probes = _probes(weight.new_empty(1, 1, 0, weight.shape[1]), rotary_width)
            is_usual = hasattr(module, "qk_nope_head_dim") and hasattr(module, "v_head_dim")
            _follows_its_weight[module] = is_usual and _agrees(_views(module), probes, expand(module, *probes))
    return _follows_its_weight[module]


def from_unit_vectors(expand: Expand, module: nn.Module, latent: Tensor, rotary_width: int) -> Projection | None:
    """What the module makes of each channel, whether it is quantized, adapted, offloaded or split. None if that is not
    linear. It costs as much as expanding that many tokens, and waits for the device."""
    if is_in_graph(latent.device):
        return None
    (batch, _, _, width), probes = latent.shape, _probes(latent, rotary_width)
    units = torch.eye(width, dtype=latent.dtype, device=latent.device).expand(batch, 1, -1, -1)
    keys, values = expand(module, torch.cat([units, probes[0]], 2), pad(probes[1], (0, 0, width, 0)))
    projection = Projection(keys[:, :, :width, : keys.shape[3] - rotary_width].mT, values[:, :, :width].mT)
    return projection if _agrees(projection, probes, (keys[:, :, width:], values[:, :, width:])) else None


def _probes(like: Tensor, rotary_width: int) -> Pair:
    """Latents and rotary parts `[batch, 1, _PROBES, width]`."""
    widths = [like.shape[3], rotary_width]
    signs = torch.randn(_PROBES, sum(widths), generator=torch.Generator().manual_seed(0), device="cpu").sign()
    latent, rotary = (signs * _PROBE_SIZE).to(like.device, like.dtype).expand(len(like), 1, -1, -1).split(widths, 3)
    return latent.contiguous(), rotary.contiguous()


@torch.no_grad()
def _agrees(projection: Projection, probes: Pair, expanded: Pair) -> bool:
    keys, values = (probes[0].float() @ matrices.float().mT for matrices in projection)
    keys = torch.cat([keys, probes[1].expand(-1, keys.shape[1], -1, -1)], 3)
    # A GPU may round the products of float32 to TF32.
    tolerance = max(2 * torch.finfo(expanded[1].dtype).eps, 1e-5 if keys.is_cpu else 2e-3)
    return all(
        ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * ours.norm())
        for ours, theirs in zip((keys, values), expanded, strict=True)
    )
