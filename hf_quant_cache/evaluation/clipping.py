"""Count what a cache receives: its bytes, and the values that a static range cuts off."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..formats import Scheme
from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS
from ..storage import PAGE_TOKENS
from .peers import Peer


@dataclass
class _Tally:
    """One layer's keys, or its values."""

    limits: tuple[Tensor, Tensor] | None  # [heads or 1, 1, 1] each. None where nothing can clip.
    clipped: Tensor  # [heads]
    width: int
    bytes_per_head: int
    is_centred: bool = False
    tokens: int = 0


class StateCounts:
    def __init__(self, config: Config | Peer | None) -> None:
        self._config = config
        self.longest = 0  # The most tokens that a sequence has had.
        self._tallies: dict[tuple[int, int], _Tally] = {}  # By side and layer.

    def add(self, layer: int, side: int, states: Tensor) -> None:
        """`states` is `[batch, heads, tokens, dim]`."""
        if (side, layer) not in self._tallies:
            scheme = self._config._schemes(layer)[side] if isinstance(self._config, Config) else self._config
            self._tallies[side, layer] = _new_tally(scheme, states)
        tally = self._tallies[side, layer]
        tally.tokens += states.shape[0] * states.shape[2]
        if tally.limits is not None:
            tally.clipped += ((states < tally.limits[0]) | (states > tally.limits[1])).sum((0, 2, 3))

    def summary(self) -> dict[str, Any]:
        tallies = self._tallies.values()
        if not tallies:
            raise ValueError("The model wrote no keys and values to its cache: there is nothing to measure.")
        layers = range(1 + max(layer for _, layer in self._tallies))
        keys, values = (tuple(_shares(self._tallies.get((side, layer))) for layer in layers) for side in (0, 1))
        size = sum(len(tally.clipped) * tally.bytes_per_head for tally in tallies)
        seen = sum(len(tally.clipped) * tally.width * tally.tokens for tally in tallies)
        extras = sum(len(tally.clipped) * _extra_bytes(tally, self.longest) for tally in tallies) / self.longest
        return {
            "bytes_per_token": round(size + extras),
            "bits_per_value": 8 * (size + extras) / sum(len(tally.clipped) * tally.width for tally in tallies),
            "clipped": sum(int(tally.clipped.sum()) for tally in tallies) / seen,
            "clipped_keys": keys,
            "clipped_values": values,
        }


class CountingCache:
    """Mixed in ahead of a cache class."""

    def __init__(self, counts: StateCounts, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._counts = counts

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        # The cache goes first: it refuses scales that do not fit the heads.
        stored = super().update(key_states, value_states, layer_idx, *args, **kwargs)  # type: ignore[misc]
        for side, states in enumerate((key_states, value_states)):
            self._counts.add(layer_idx, side, states)
        self._counts.longest = max(self._counts.longest, self.get_seq_length(layer_idx))  # type: ignore[attr-defined]
        return stored


def _new_tally(scheme: Scheme | Peer | None, states: Tensor) -> _Tally:
    _, heads, _, width = states.shape
    clipped = torch.zeros(heads, dtype=torch.int64, device=states.device)
    if scheme is None:
        return _Tally(None, clipped, width, width * states.element_size())
    if isinstance(scheme, Peer):
        return _Tally(None, clipped, width, scheme.bytes_per_head(width))
    code_type = scheme.code_type
    if scheme.scales is None:
        return _Tally(None, clipped, width, code_type.token_bytes(width, is_dynamic=True), code_type.is_integer)
    # Up to half a step past the last code, a value is merely rounded.
    step = (
        1 if code_type.is_integer else 2 ** math.floor(math.log2(code_type.highest)) * torch.finfo(code_type.dtype).eps
    )
    scale, zero = (
        torch.tensor(numbers, device=states.device)[:, None, None]
        for numbers in (scheme.scales, scheme.zero_points or (0.0,))
    )
    limits = (code_type.lowest - step / 2 - zero) * scale, (code_type.highest + step / 2 - zero) * scale
    return _Tally(limits, clipped, width, code_type.token_bytes(width, is_dynamic=False))


def _extra_bytes(tally: _Tally, tokens: int) -> int:
    """One head's centres and exact tokens, each with a float32 scale."""
    centres, exact = -(-tokens // PAGE_TOKENS), FIRST_TOKENS + RECENT_TOKENS
    return tally.is_centred * (centres * (tally.width + 4) + exact * (2 * tally.width + 4))


def _shares(tally: _Tally | None) -> tuple[float, ...]:
    return () if tally is None else tuple(count / (tally.tokens * tally.width) for count in tally.clipped.tolist())
