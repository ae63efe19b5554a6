"""Latent attention without an expanded history.

Such a model caches one latent for each token, and its `expand_kv` makes every head's keys and values from that.
Here the key projection goes into the query, the kernel attends to the latent, and the value projection follows it.
"""

import torch
from torch import Tensor, nn

from ..cache.history import History, LazyStates, shared_history, stand_ins
from ..ops import Scoring
from ..ops.arguments import Pair
from ..storage import SHORT_STEP
from . import patch, projection, steps
from .projection import Expand, Projection

# A CPU multiplies codes so much faster than floats that no step gains from expanding.
_ALWAYS_FOLDING = {"cpu"}
# Expanding a history also writes and reads it, which takes as long as this many more queries would.
_QUERIES_FOR_TRAFFIC = 64
_LARGEST_EXPANSION = 2**31  # In bytes. Past it, a long step that fits is worth more than a faster one.


def watch_latent_modules() -> None:
    """Classes, not models, so that a lone attention layer is found too."""
    for each in nn.Module.__subclasses__():
        if "expand_kv" in vars(each):
            patch.install(patch.When.LATENT, each)


def defer_expansion(expand: Expand) -> Expand:
    def expand_later(module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Pair:
        history = shared_history(*args) if len(args) == 2 and not kwargs else None
        if not isinstance(history, History) or args[0].shape[1] != 1:
            expanded = expand(module, *args, **kwargs)
            if args and (noted := getattr(args[0], "expansions", None)) is not None:  # Continuous batching asks.
                noted.append((expand, args, expanded))
            return expanded
        latent, rotary = args
        columns, width = latent.shape[2:]
        found, reason = projection.from_weight(expand, module, rotary.shape[3]), None
        if found is None and columns > width:  # Until then, expanding costs less than finding the projection.
            found = projection.from_unit_vectors(expand, module, latent, rotary.shape[3])
            reason = f"The `expand_kv` of {type(module).__name__} is not a linear map of its latent."
        if found is None:
            steps.note_dequantizing(reason)
            return expand(module, latent, rotary)
        return Expansion(history, expand, module, (latent, rotary), found).views()

    return expand_later


class Expansion:
    """The keys and values that a history of latents stands for. Attention takes it as it takes a `History`."""

    states: Pair | None = None  # Once expanded.

    def __init__(self, history: History, expand: Expand, module: nn.Module, latents: Pair, found: Projection) -> None:
        self.history, self.expand, self.module, self.latents, self.projection = history, expand, module, latents, found
        self.step, device = history.step, latents[0].device.type
        self._autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        self._dtype = self._autocast or found.to_values.dtype

    def views(self) -> Pair:
        (latent, rotary), (to_keys, to_values) = self.latents, self.projection
        if type(latent) is not LazyStates:  # A compiler drops this call when attention takes the codes instead.
            keys, values = (side.detach() for side in self.expand(self.module, latent, rotary))
            keys.quantized_source, values.quantized_source = (self, 0), (self, 1)  # type: ignore[attr-defined]
            return keys, values
        shape = (latent.shape[0], to_keys.shape[1], latent.shape[2])
        shapes = (*shape, to_keys.shape[2] + rotary.shape[3]), (*shape, to_values.shape[2])
        keys, values = stand_ins(self, *shapes, self._dtype, latent.device)
        return self.history.guarded(keys, to_keys), self.history.guarded(values, to_values)

    def dequantized(self) -> Pair:
        if self.states is None:
            latent, rotary = self.history.dequantized()
            # This runs inside an operation, where autocast is off.
            with torch.autocast(latent.device.type, self._autocast, enabled=self._autocast is not None):
                keys, values = self.expand(self.module, latent, rotary[..., : self.latents[1].shape[3]])
            self.states = keys.to(self._dtype).contiguous(), values.to(self._dtype).contiguous()
        return self.states

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor | str:
        _, heads, width, _ = self.projection.to_keys.shape
        rotary_width = self.latents[1].shape[3]
        if query.ndim != 4 or (query.shape[1], query.shape[3]) != (heads, width + rotary_width):
            return f"The query {tuple(query.shape)} does not fit the expanded keys."
        may_expand = query.shape[2] > SHORT_STEP and query.device.type not in _ALWAYS_FOLDING
        if may_expand and self._is_expanding_faster(query, scoring):
            return "A step of this many tokens is faster on expanded keys and values."
        # A latent without a rotary part is stored with one zero.
        folded = self.projection.fold(query, max(rotary_width, 1))
        output = self.history.attend(folded, scoring._replace(is_latent=True))
        return output if isinstance(output, str) else self.projection.unfold(output)

    def _is_expanding_faster(self, query: Tensor, scoring: Scoring) -> bool:
        """By the multiplications for one head."""
        (batch, heads, queries, key_width), (_, _, columns, latent_width) = query.shape, self.latents[0].shape
        widths, rotary_width = key_width + self.projection.to_values.shape[2], self.latents[1].shape[3]
        seen = columns if scoring.chosen is None else scoring.chosen.shape[3]
        projecting = latent_width * (widths - rotary_width)
        folded = queries * (projecting + seen * (2 * latent_width + rotary_width))
        expanded = columns * (projecting + (queries + _QUERIES_FOR_TRAFFIC) * widths)
        return expanded < folded and batch * heads * columns * widths * query.dtype.itemsize < _LARGEST_EXPANSION
