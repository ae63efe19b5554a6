"""A model's own attention function may compute anything. This finds out, on a small case, whether the kernel agrees."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..ops.reference import float_attention
from . import conventions

_TENSORS = conventions.SPARSE_INDICES | {"position_bias", "sinks", "s_aux"}
_KEYS = 160
# Of each query's scores. A cap on scores shows only in large ones.
_GAINS = (1.0, 1.0, 4.0, 16.0, 64.0)
_TOLERANCE = 4e-3  # Values have unit size, and a GPU may round its products to TF32.


class _Case(NamedTuple):
    """What a function's result may depend on, besides its module and the numbers in its tensors."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    device: torch.device
    mask_dtype: torch.dtype | None
    is_training: bool
    keywords: tuple[tuple[str, Any], ...]  # A tensor's value is `...`.


_verdicts: WeakKeyDictionary[nn.Module, dict[tuple[Callable[..., Any], _Case], bool]] = WeakKeyDictionary()


def agrees_with_kernel(
    function: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    values: Tensor,
    mask: Tensor | None,
    keywords: conventions.Keywords,
) -> bool:
    """Whether `function` computes what `conventions.eager` reads into such a call. Checked once for each module."""
    given = tuple(
        (name, ... if isinstance(value, Tensor) else value)
        for name, value in keywords.items()
        if isinstance(value, int | float) or (value is not None and name in _TENSORS)
    )
    mask_dtype = None if mask is None else mask.dtype
    shapes = query.shape[1], values.shape[1], query.shape[3], values.shape[3]
    return _verdict(function, module, keywords.get("s_aux"), *shapes, query.device, mask_dtype, module.training, given)


@torch.compiler.assume_constant_result
def _verdict(function: Callable[..., Any], module: nn.Module, head_sinks: Tensor | None, *description: Any) -> bool:
    case, known = _Case(*description), _verdicts.setdefault(module, {})
    if (function, case) not in known:
        with torch.no_grad(), torch.autocast(case.device.type, enabled=False):
            known[function, case] = _try(function, module, head_sinks, case)
    return known[function, case]


def _try(function: Callable[..., Any], module: nn.Module, head_sinks: Tensor | None, case: _Case) -> bool:
    generator, steps = torch.Generator().manual_seed(0), len(_GAINS)

    def random(*shape: int) -> Tensor:
        """Quarters, which no float format rounds."""
        return (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * 4).round().to(
            case.device
        ) / 4

    keywords = dict(case.keywords)
    stand_ins = {
        "position_bias": random(1, case.heads, steps, _KEYS),
        "sinks": random(1, case.heads, steps, 1),
        "s_aux": head_sinks,  # The real ones, since functions often read them from their module.
        "sliding_window": 8,  # The kernel leaves the window to the mask, and so must the function.
        **dict.fromkeys(conventions.SPARSE_INDICES, object()),  # Likewise: a function that reads these fails.
    }
    keywords |= {name: value for name, value in stand_ins.items() if name in keywords}
    query = random(1, case.heads, steps, case.key_width)
    query *= query.new_tensor(_GAINS)[:, None]
    keys, values = (random(1, case.kv_heads, _KEYS, width) for width in (case.key_width, case.value_width))
    scale = keywords.get("scaling", case.key_width**-0.5)
    # A sink shows only beside low scores, so the first query gets those.
    keys[..., 0], query[:, :, 0, 0] = 4.0, -round(2 / scale)
    mask = None if case.mask_dtype is None else random(1, 1, steps, _KEYS) > 0
    if mask is not None and case.mask_dtype != torch.bool:
        mask = random(1, 1, steps, _KEYS).where(mask, torch.finfo(torch.float32).min)

    scoring = conventions.scoring(query, _KEYS, mask, keywords)
    assert not isinstance(scoring, str)
    expected = float_attention(query, keys, values, scoring.mask, scale, scoring.softcap, scoring.sinks)
    try:
        output, _ = function(module, query, keys, values, mask, **keywords)
        return output.shape == expected.shape and torch.allclose(output, expected, rtol=0, atol=_TOLERANCE)
    except Exception:  # It needs something that this case lacks, and so does more than the kernel.
        return False
