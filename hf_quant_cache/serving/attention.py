"""One layer's attention over the pages. States are `[1, heads, tokens, dim]`, with all requests' tokens in a row."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.generation.continuous_batching.input_outputs import PagedAttentionArgs

from .. import ops
from ..integration import attention, conventions, projection
from ..ops import Exact, Scoring, Store
from ..ops.arguments import Pair, output_width
from ..storage.step import round_trip
from .steps import Batch, Requests

ATTENTION_NAME = "hf_quant_cache_pages"
BATCH_KEYWORDS = frozenset({*PagedAttentionArgs.__annotations__, "quantized_update"})
_REPLACEABLE = ("eager", "paged|eager", "sdpa", "flex_attention", attention.NAME)


class Layer(NamedTuple):
    store: Store
    firsts: Tensor | None
    recents: Tensor | None

    def exact(self, requests: Requests) -> Exact | None:
        return None if self.firsts is None or self.recents is None else Exact(self.firsts, self.recents, requests.marks)


@dataclass
class Tally:
    """Of one forward pass."""

    unread_updates: int = 0
    calls: int = 0  # That read codes.


@dataclass  # A compiler would look inside a tuple, and recompile for each new plan.
class Update:
    """A layer's new keys and values, and where they belong. Only their reader knows when they may be written."""

    layer: Layer
    batch: Batch
    given: Pair  # As the model has them.
    rounds: bool  # Whether a long chunk sees its own tokens quantized, as compressed-tensors' hook would show them.
    is_lent: bool  # Whether later layers attend to these states too.
    tally: Tally

    def __post_init__(self) -> None:
        self.keys, self.values = map(self.at_the_pages, self.given)

    def at_the_pages(self, states: Tensor) -> Tensor:
        """Under a `device_map`, the layer may be on another device."""
        return states.to(self.layer.store.pages.device, self.layer.store.layout.dtype)

    def attend(self, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
        """The result is `[1, tokens, heads, dim]`. With `writes`, the kernel first stores all but the long chunks."""
        window, decoding, chunks = self.batch
        self.tally.unread_updates -= writes
        device, query = query.device, self.at_the_pages(query)
        if decoding is not None and decoding.tokens is None:
            return self._decode(decoding, query, scoring, writes).to(device)
        width = output_width(self.layer.store.layout, scoring.is_latent)
        output = query.new_zeros(1, query.shape[2], query.shape[1], width)
        for chunk in chunks:
            rows = query[:, :, chunk.tokens]
            output[:, chunk.tokens] = self._prefill(chunk, rows, scoring._replace(causal_window=window), writes)
        if decoding is not None:
            output[:, decoding.tokens] = self._decode(decoding, query[:, :, decoding.tokens], scoring, writes)
        return output.to(device)

    def dequantized(self) -> Pair:
        """Stores the states, and returns the requests' whole histories in a row. All of them must be chunks."""
        histories = []
        for chunk in self.batch.chunks:
            if not chunk.step.is_long:
                self._write(chunk)
            history = ops.read(self.layer.store, chunk.step.read._replace(exact=self.layer.exact(chunk)))
            for side, own in zip(history, self._own(chunk), strict=True) if chunk.step.is_long else ():
                side[:, :, -chunk.step.tokens :] = own
            histories.append(history)
        self.write_long_chunks()
        self.tally.unread_updates -= 1
        self.tally.calls += len(histories)
        keys, values = (torch.cat(parts, 2).to(like) for like, *parts in zip(self.given, *histories, strict=True))
        return keys, values

    def write_long_chunks(self) -> None:
        """Only after their last reader: this overwrites recent tokens, and may lap a ring."""
        for chunk in self.batch.chunks:
            if chunk.step.is_long:
                self._write(chunk)

    def _write(self, chunk: Requests) -> None:
        ops.write(self.layer.store, chunk.step.written._replace(exact=self.layer.exact(chunk)), *self._states(chunk))

    def _states(self, requests: Requests) -> Pair:
        tokens = requests.tokens
        return (self.keys, self.values) if tokens is None else (self.keys[:, :, tokens], self.values[:, :, tokens])

    def _own(self, chunk: Requests) -> Pair:
        return round_trip(self.layer.store, *self._states(chunk)) if self.rounds else self._states(chunk)

    def _decode(self, requests: Requests, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
        keys, values = self._states(requests)
        new = (keys.transpose(0, 2), values.transpose(0, 2)) if writes else None
        return self._fused(requests, query.transpose(0, 2), scoring, new=new).transpose(0, 1)

    def _prefill(self, chunk: Requests, query: Tensor, scoring: Scoring, writes: bool) -> Tensor:
        step = chunk.step
        if not step.is_long:
            return self._fused(chunk, query, scoring, new=self._states(chunk) if writes else None)
        own = self._own(chunk)
        is_plain = not step.read.length and step.tokens <= scoring.causal_window
        is_plain = is_plain and not (scoring.softcap or scoring.is_latent)
        if is_plain and scoring.sinks is None and (query.is_cpu or query.dtype != torch.float32):  # torch has a kernel.
            output = scaled_dot_product_attention(query, *own, is_causal=True, scale=scoring.scale, enable_gqa=True)
            return output.transpose(1, 2)
        return self._fused(chunk, query, scoring, own=own)

    def _fused(self, requests: Requests, query: Tensor, scoring: Scoring, **tokens: Any) -> Tensor:
        step = requests.step
        assert step.launches is not None
        # As in `generate`, the first chunk of a prompt does not count: it reads no codes.
        self.tally.calls += isinstance(step.read.length, Tensor) or step.read.length > 0
        output = step.launches.attend(self.layer.store, self.layer.exact(requests), query, scoring, **tokens)
        if isinstance(output, str):
            raise ValueError(f"This model's attention cannot be paged. {output}")
        return output


@torch.compiler.disable
def _paged_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    is_own, name = "quantized_update" in kwargs, type(module).__name__
    if not is_own and "write_index" not in kwargs:  # The history was dequantized, or this is a call during a pause.
        return attention.attention_with_softcap_and_sinks(module, query, key, value, attention_mask, **kwargs)
    update = kwargs["quantized_update"] if is_own else getattr(key, "lent_update", None)
    is_tiled = name == "JetMoeAttention"  # It repeats all its KV heads for each expert, which has a query for each.
    expand = None if update is None else _expansion_that_gave(key, value, update)
    if update is None or not (is_tiled or expand or (key is update.given[0] and value is update.given[1])):
        raise ValueError(f"{name} changes or moves its keys or values after caching them, so it cannot be paged.")
    keywords = {each: kwargs[each] for each in kwargs.keys() - BATCH_KEYWORDS} | {"is_causal": False}  # The plan's job.
    scoring = conventions.named(_paged_attention, module, query, key.shape[2], attention_mask, keywords)
    if isinstance(scoring, str) or scoring.mask is not None:
        cause = scoring if isinstance(scoring, str) else "It adds a bias to its scores."
        raise ValueError(f"{name} cannot be paged. {cause}")
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=scoring.sinks.to(update.keys.device))
    if expand:
        output = _attend_to_latents(update, expand, module, query, scoring, is_own)
    elif is_tiled:
        heads = update.keys.shape[1]
        output = _regrouped(update.attend(_regrouped(query, 1, (-1, heads)), scoring, is_own), 2, (heads, -1))
    else:
        output = update.attend(query, scoring, writes=is_own)
    if not update.is_lent:
        update.write_long_chunks()
    return output, None


def _expansion_that_gave(key: Tensor, value: Tensor, update: Update) -> projection.Expand | None:
    expansions, update.given[0].expansions = update.given[0].expansions, []  # type: ignore[attr-defined]
    for expand, latents, expanded in expansions:
        if all(map(operator.is_, (*latents, *expanded), (*update.given, key, value))):
            return expand
    return None


def _attend_to_latents(
    update: Update, expand: projection.Expand, module: nn.Module, query: Tensor, scoring: Scoring, writes: bool
) -> Tensor:
    latent, rotary_width = update.given[0], update.given[1].shape[3]
    found = projection.from_weight(expand, module, rotary_width)
    found = found or projection.from_unit_vectors(expand, module, latent, rotary_width)
    if found is None:
        raise ValueError(
            f"{type(module).__name__} cannot be paged: its `expand_kv` is not a linear map of its latent, or it has "
            "hooks and runs in a CUDA graph."
        )
    return found.unfold(update.attend(found.fold(query, rotary_width), scoring._replace(is_latent=True), writes))


def _regrouped(states: Tensor, axis: int, grid: tuple[int, int]) -> Tensor:
    return states.unflatten(axis, grid).transpose(axis, axis + 1).flatten(axis, axis + 1)


@contextmanager
def paged_attention_on(model: PreTrainedModel) -> Iterator[None]:
    """Only the text's: a vision tower or an audio encoder may have a setting of its own."""
    owner, setting = model.config.get_text_config(), "_attn_implementation_internal"
    original = getattr(owner, setting)
    is_replaceable = original in _REPLACEABLE or "flash" in original
    if original == "ct_hooked_attention":  # It quantizes the queries, then calls the function that it replaced.
        from compressed_tensors.modeling.attention import QuantizedAttentionImpl

        owner, setting, original = QuantizedAttentionImpl, "_original_impl", QuantizedAttentionImpl._original_impl
        is_replaceable = original == "sdpa"  # All models share that setting, and for theirs our function is SDPA.
    if not is_replaceable:  # An unknown function may do more than attention.
        cause = "another manager is running" if original == ATTENTION_NAME else f"its attention is {original!r}"
        raise ValueError(f"This model cannot be switched to quantized pages: {cause}.")
    setattr(owner, setting, ATTENTION_NAME)
    try:
        yield
    finally:
        setattr(owner, setting, original)


AttentionInterface.register(ATTENTION_NAME, _paged_attention)
AttentionMaskInterface.register(ATTENTION_NAME, attention.explicit_mask)
