"""One FP8 linear layer beside the unquantized one, and on a GPU beside other ways to use its FP8 arithmetic."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..linears import quantize_linears
from ..linears.product import kernels_for
from ..linears.reference import code_type_of, quantize_rows
from .measuring import per_call

AFTERWARDS = "_scaled_mm, scaled afterwards"
_CODES_IN_TURN = 1 << 27  # More than a processor's caches hold, as a model's layers are.
_MOST_LAYERS = 16


class Product(NamedTuple):
    tokens: int
    inputs: int
    outputs: int


@torch.no_grad()
def time_products(shape: Product, dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """Only the forms of `_scaled_mm` get their activations quantized beforehand. One that a GPU lacks is left out."""
    count = min(_CODES_IN_TURN // (shape.inputs * shape.outputs) or 1, _MOST_LAYERS)
    first = nn.Linear(shape.inputs, shape.outputs, bias=False, dtype=dtype, device=device)
    quantized: Any = quantize_linears(nn.Sequential(copy.deepcopy(first)))[0]
    pairs = [copy.deepcopy((first, quantized)) for _ in range(count)]
    rows = torch.randn(shape.tokens, shape.inputs, dtype=dtype, device=device)
    (codes, scale), one = quantize_rows(rows, code_type_of(quantized.weight)), torch.ones((), device=device)

    def scale_afterwards(_: Any, layer: Any) -> Tensor:
        unscaled = torch._scaled_mm(codes, layer.weight.T, one, one, out_dtype=torch.float32)
        return (unscaled * scale * layer.weight_scale.T).to(dtype)

    def row_wise(_: Any, layer: Any) -> Tensor:
        return torch._scaled_mm(codes, layer.weight.T, scale, layer.weight_scale.T, out_dtype=dtype)

    def on_our_kernel(_: Any, layer: Any) -> Tensor:
        return kernels_for(device).multiply(rows, layer.weight, layer.weight_scale, None, layer.rounding)

    forms: dict[str, Callable[[Any, Any], Tensor]] = {"unquantized": lambda plain, _: plain(rows)}
    if device.type != "cpu":
        forms |= {AFTERWARDS: scale_afterwards, "_scaled_mm, row-wise": row_wise, "our kernel": on_our_kernel}
    forms["whole FP8 linear"] = lambda _, layer: layer(rows)
    runs = {}
    for name, form in forms.items():
        with suppress(RuntimeError, ValueError):
            form(*pairs[0])
            runs[name] = lambda form=form: [form(*pair).shape for pair in pairs]
    timings = per_call(runs, count, rounds, device)
    for name, timing in timings.items():
        yield shape._asdict() | {
            "product": name,
            "ms": timing._asdict(),
            "relative_speed": timings["unquantized"].median / timing.median,
            "speed_over_afterwards": timings[AFTERWARDS].median / timing.median if AFTERWARDS in timings else None,
        }
