"""One linear layer's product: row-wise `_scaled_mm` beside scaling afterwards, and beside no quantization."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import E4M3, E4M3_FNUZ, uses_fnuz
from ..linears import dequantizing_product, quantize_linears, quantize_rows
from .measuring import per_call

AFTERWARDS = "_scaled_mm, scaled afterwards"


class Product(NamedTuple):
    tokens: int
    inputs: int
    outputs: int


@torch.no_grad()
def time_products(shape: Product, dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """Activations are quantized beforehand, except in the last row. A form that the device lacks is left out."""
    layer = nn.Linear(shape.inputs, shape.outputs, bias=False, dtype=dtype, device=device)
    rows, plain = torch.randn(shape.tokens, shape.inputs, dtype=dtype, device=device), layer.weight.detach()
    quantize_linears(nn.Sequential(layer))
    codes, scale = quantize_rows(rows, E4M3_FNUZ if uses_fnuz(device) else E4M3)
    weight, weight_scale, one = layer.weight, layer.get_buffer("weight_scale"), torch.ones((), device=device)

    def scale_afterwards() -> Tensor:
        unscaled = torch._scaled_mm(codes, weight.T, one, one, out_dtype=torch.float32)
        return (unscaled * scale * weight_scale.T).to(dtype)

    forms: dict[str, Callable[[], Tensor]] = {
        "unquantized": lambda: rows @ plain.T,
        AFTERWARDS: scale_afterwards,
        "_scaled_mm, row-wise": lambda: torch._scaled_mm(codes, weight.T, scale, weight_scale.T, out_dtype=dtype),
        "dequantizing": lambda: dequantizing_product(codes, weight, scale, weight_scale, dtype).to(dtype),
        "whole FP8 linear": lambda: layer(rows),
    }
    repeats = 16 if device.type == "cuda" else 1  # A graph's launch is timed too.
    runs = {}
    for name, form in forms.items():
        with suppress(RuntimeError, ValueError):
            form()
            runs[name] = lambda form=form: [form().shape for _ in range(repeats)]
    timings = per_call(runs, repeats, rounds, device)
    for name, timing in timings.items():
        yield shape._asdict() | {
            "product": name,
            "ms": timing._asdict(),
            "relative_speed": timings["unquantized"].median / timing.median,
            "speed_over_afterwards": timings[AFTERWARDS].median / timing.median if AFTERWARDS in timings else None,
        }
