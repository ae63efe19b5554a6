"""Whole forward passes on each cache."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, PreTrainedModel

from .._compat import CACHE_ARGUMENT
from ..cache import CompressedTensorsCache
from .contenders import contender_named
from .measuring import allocations, beside_first, interleaved

# A step's "context cost" is its time, less that of DynamicCache with this many tokens.
SHORT_CONTEXT = 128
WARM_UP_STEPS = 3  # A compiled step is traced, then run, then captured.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Case(NamedTuple):
    batch: int
    context: int
    step: int = 1  # Tokens per step.
    padding: int = 0  # So many of the first sequence's tokens are masked.


class Decoder:
    """A model and a cache filled with random states, since a real prefill would take most of the time."""

    def __init__(self, model: PreTrainedModel, name: str, case: Case, rounds: int) -> None:
        contender = contender_named(name)
        capacity = case.context + case.step * (rounds + WARM_UP_STEPS + 1)
        self.cache, self._contender, self._length = contender.build(model.config, capacity), contender, case.context
        self._mask = None
        if case.padding:
            self._mask = torch.ones(case.batch, capacity, dtype=torch.long, device=model.device)
            self._mask[0, : case.padding] = 0
        self._tokens = torch.randint(model.config.get_text_config().vocab_size, (case.batch, case.step))
        self._tokens = self._tokens.to(model.device)
        self._forward = model.forward
        if contender.is_compiled:
            mode = "reduce-overhead" if model.device.type == "cuda" else None
            self._forward = torch.compile(model.forward, fullgraph=True, dynamic=False, mode=mode)
        shapes = _state_shapes(model)
        self.cache_bytes, _ = allocations(lambda: self._fill(shapes, case, model), model.device)
        # A CUDA graph's memory is set aside once, where this gauge does not see it.
        self.peak_bytes = None if contender.is_compiled else self.cache_bytes + allocations(self, model.device)[1]
        for _ in range(WARM_UP_STEPS):
            self()

    def __call__(self) -> None:
        self._length += self._tokens.shape[1]
        mask = self._mask if self._mask is None or self._contender.is_compiled else self._mask[:, : self._length]
        with nullcontext() if self._contender.uses_cudnn else sdpa_kernel(_WITHOUT_CUDNN):
            self._forward(self._tokens, attention_mask=mask, **{CACHE_ARGUMENT: self.cache})

    def _fill(self, shapes: list[tuple[torch.Size, torch.Size]], case: Case, model: PreTrainedModel) -> None:
        like = {"dtype": model.dtype, "device": model.device}
        for layer, pair in enumerate(shapes):
            states = (torch.randn(case.batch, heads, case.context, width, **like) for _, heads, _, width in pair)
            self.cache.update(*states, layer)


@torch.no_grad()
def time_decode(
    model: PreTrainedModel, names: Sequence[str], case: Case, rounds: int, in_pairs: bool
) -> Iterator[dict[str, Any]]:
    """A row for each cache. `in_pairs` times the first beside one other at a time, for when they do not all fit."""
    first = Decoder(model, names[0], case, rounds * len(names) if in_pairs else rounds)
    for group in [[name] for name in names[1:]] if in_pairs and names[1:] else [names[1:]]:
        decoders = {names[0]: first} | {name: Decoder(model, name, case, rounds) for name in group}
        short = Decoder(model, "dynamic", case._replace(context=SHORT_CONTEXT), rounds)
        timings = interleaved(decoders | {"short": short}, rounds, model.device)
        for name, decoder in decoders.items():
            # Only DynamicCache in eager mode has the same Python to pay as the short step.
            is_comparable = not contender_named(name).is_compiled
            yield case._asdict() | {
                "cache": name,
                **beside_first(timings)[name],
                "context_ms": timings[name].median - timings["short"].median if is_comparable else None,
                "cache_bytes": decoder.cache_bytes,
                "peak_bytes": decoder.peak_bytes,
                "route": describe_route(decoder.cache) if isinstance(decoder.cache, CompressedTensorsCache) else None,
            }
        del decoders, decoder, short
        gc.collect()


@torch.no_grad()
def time_prefill(model: PreTrainedModel, names: Sequence[str], tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """Prefill is never compiled, so compiled contenders are left out."""
    prompt = torch.randint(model.config.get_text_config().vocab_size, (1, tokens)).to(model.device)
    contenders = {name: contender_named(name) for name in names}

    def prefill(name: str) -> None:
        model(prompt, logits_to_keep=1, **{CACHE_ARGUMENT: contenders[name].build(model.config, tokens)})

    runs = {name: lambda name=name: prefill(name) for name in names if not contenders[name].is_compiled}
    peaks = {name: allocations(run, model.device)[1] for name, run in runs.items()}
    for name, columns in beside_first(interleaved(runs, rounds, model.device)).items():
        yield {"tokens": tokens, "cache": name} | columns | {"peak_bytes": peaks[name]}


def _state_shapes(model: PreTrainedModel) -> list[tuple[torch.Size, torch.Size]]:
    """Of each layer's keys and values for one token."""
    cache = DynamicCache(config=model.config)
    model(torch.zeros(1, 1, dtype=torch.long, device=model.device), **{CACHE_ARGUMENT: cache})
    if any(cache.is_linear):
        raise ValueError("The benchmark fills caches through `update()`, so it needs a model of attention layers only.")
    return [(layer.keys.shape, layer.values.shape) for layer in cache.layers if layer.keys is not None]


def describe_route(cache: CompressedTensorsCache) -> str:
    stats = cache.stats()
    routes = [name for name, calls in (("fused", stats.fused_calls), ("dequantized", stats.dequantized_calls)) if calls]
    return f"{stats.backend}, {' and '.join(routes) or 'prefill only'}"
