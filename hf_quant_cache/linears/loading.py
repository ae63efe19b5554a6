"""Loads a model with FP8 linears, without ever holding its weights wider than its files do."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from ..integration import fp8_loading
from .quantize import SCALINGS, convert, layers_of, quantize_linears


def load_fp8(
    name: str | os.PathLike[str],
    model_class: Any = AutoModelForCausalLM,
    *,
    ignore: str | Iterable[str] = (),
    scaling: str = "ptpc",
    **arguments: Any,
) -> PreTrainedModel:
    """`model_class.from_pretrained(name, **arguments)` and then `quantize_linears`, with no weight widened between."""
    with loading_in_fp8(ignore, scaling) as loaded:
        loaded.append(model_class.from_pretrained(name, **arguments))
    return loaded[0]


@contextmanager
def loading_in_fp8(ignore: str | Iterable[str] = (), scaling: str | None = None) -> Iterator[list[Any]]:
    """Add each model that loads in this block to the list. It is converted, and can run, when the block ends.

    Without a `scaling`, nothing is quantized: only what came as FP8 goes on the kernels.
    """
    models: list[Any] = []
    token = fp8_loading.request.set(fp8_loading.Request(will_quantize=scaling is not None))
    try:
        yield models
    finally:
        fp8_loading.request.reset(token)
    for model in models:
        if scaling is None:
            convert(model, [layer for layer in layers_of(model) if layer.is_stored], SCALINGS["ptpc"])
        else:
            quantize_linears(model, ignore, scaling=scaling)
        fp8_loading.widen_the_rest(model)
