"""Empty stores, and stores on another device."""

from typing import Any

import torch
from torch import Tensor

from .. import formats
from ..formats import E4M3, E4M3_FNUZ, MODEL_DTYPES, STORED_TYPES, Scheme
from .arguments import Store, empty_pages
from .arguments import empty_exact as empty_exact
from .backends import choose_backend
from .layout import Layout, SideFormat, layout_of


def allocate(
    schemes: tuple[Scheme, Scheme], keys: Tensor, values: Tensor, pages: int, page_tokens: int, centred: bool = False
) -> Store:
    """An empty store for states like `keys` and `values` `[batch, heads, tokens, width]`.

    With `centred`, dynamic integers get centres, and every context must then bring exact tokens.
    """
    if keys.ndim != 4 or values.ndim != 4 or keys.shape[:3] != values.shape[:3]:
        raise ValueError(
            "Keys and values must be [batch, heads, tokens, dim] and differ only in dim, "
            f"got {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    if values.dtype not in MODEL_DTYPES or keys.dtype != values.dtype:
        raise ValueError(
            f"Keys and values must both be float32, bfloat16 or float16, got {keys.dtype} and {values.dtype}."
        )
    heads, dtype, device = keys.shape[1], keys.dtype, keys.device
    sides, constants = [], []
    for scheme, width in zip(schemes, (keys.shape[3], values.shape[3]), strict=True):
        becomes_fnuz = scheme.code_type == E4M3 and formats.uses_fnuz(device)
        code_type, is_balanced = E4M3_FNUZ if becomes_fnuz else scheme.code_type, scheme.balance is not None
        if device.type == "mps" and not code_type.is_integer:
            raise ValueError(f"Apple's GPUs have no 8-bit floats, so they cannot hold {code_type.name}. Use int8.")
        sides.append((code_type.name, width, scheme.rotation(width), scheme.scales is None, is_balanced))
        if scheme.scales is not None:
            pairs = _static_scales(scheme, heads, dtype)
            constants.append(pairs * pairs.new_tensor([2.0, 0.5]) if becomes_fnuz else pairs)
        elif is_balanced:
            constants.append(_balance(scheme, heads, width))
    centre_dtype = torch.int8 if centred and all(scheme.is_dynamic_integer for scheme in schemes) else None
    layout, backend = _layout_and_backend(sides[0], sides[1], device, heads, page_tokens, dtype, centre_dtype)
    memory = empty_pages(layout, pages, device)
    return Store(layout, memory, torch.cat(constants, 1).to(device) if constants else None, backend)


@torch.compiler.assume_constant_result  # Which takes only plain arguments.
def _layout_and_backend(keys: tuple, values: tuple, device: torch.device, *others: Any) -> tuple[Layout, str]:
    layout = layout_of(*(SideFormat(STORED_TYPES[name], *rest) for name, *rest in (keys, values)), *others)
    return layout, choose_backend(device)


def moved(store: Store, device: torch.device, keep_backend: bool = False) -> Store:
    """A copy on `device`, served by that device's kernels unless it only waits there."""
    constants = None if store.constants is None else store.constants.to(device)
    pages = store.pages.to(device, non_blocking=True)  # Only an asynchronous copy gets pinned memory.
    if device.type == "cpu" and not store.pages.is_cpu:
        torch.accelerator.synchronize(store.pages.device)
    return Store(store.layout, pages, constants, store.backend if keep_backend else choose_backend(device))


def _static_scales(scheme: Scheme, heads: int, dtype: torch.dtype) -> Tensor:
    """float32 `[heads, 2]`, rounded to the model's dtype as compressed-tensors holds them."""
    scales = scheme.scales or ()
    if len(scales) not in (1, heads):
        raise ValueError(
            f"The cache config has {len(scales)} scales for a layer with {heads} KV heads: "
            "it was made for another model."
        )
    limits = torch.finfo(dtype)
    if min(scales) < limits.smallest_normal * limits.eps or max(scales) > limits.max:
        raise ValueError(f"The scales {scales} do not fit {dtype}. Load the model in a dtype with a wider range.")
    # Adding -0.0 changes nothing, not even the sign of an fp8 zero.
    zeros = scheme.zero_points or (-0.0,) * len(scales)
    pairs = torch.tensor(list(zip(scales, zeros, strict=True)), dtype=torch.float32, device="cpu")
    return pairs.to(dtype).float().expand(heads, 2)


def _balance(scheme: Scheme, heads: int, width: int) -> Tensor:
    balance = torch.tensor(scheme.balance, dtype=torch.float32, device="cpu")
    if balance.shape != (heads, width):
        raise ValueError(
            f"The cache config balances {list(balance.shape)} heads and channels, but the layer has {[heads, width]}: "
            "it was made for another model."
        )
    return balance
