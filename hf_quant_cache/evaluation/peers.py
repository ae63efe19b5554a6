"""Other projects' KV formats, as plain simulations: states are rounded, and kept as floats."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ..formats import hadamard, rotation_size

_BLOCK = 32


class Peer(NamedTuple):
    round_trip: Callable[[Tensor], Tensor]  # Of float32 `[..., dim]`.
    bytes_per_head: Callable[[int], int]  # Of one token, given `dim`.


def _over(x: Tensor, scale: Tensor) -> Tensor:
    return x / scale.where(scale != 0, 1.0)


def _symmetric(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return _over(x, scale).round() * scale


def _min_max(levels: int, x: Tensor) -> Tensor:
    low, high = x.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / (levels - 1)
    return _over(x - low, scale).round() * scale + low


def _q8_0(blocks: Tensor) -> Tensor:
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    return _over(blocks, scale).round() * scale.half()


def _q4_0(blocks: Tensor) -> Tensor:
    """The value of greatest magnitude becomes code -8, whichever its sign."""
    scale = blocks.take_along_dim(blocks.abs().argmax(-1, keepdim=True), -1) / -8
    return _over(blocks, scale).round().clamp(max=7) * scale.half()


def _in_rotated_blocks(round_trip: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    width = x.shape[-1]
    size = rotation_size(width)
    rotated = torch.nn.functional.pad(hadamard(x, size) * size**-0.5, (0, -width % _BLOCK))
    rounded = round_trip(rotated.unflatten(-1, (-1, _BLOCK))).flatten(-2)[..., :width]
    return hadamard(rounded, size) * size**-0.5


PEERS = {
    "per-token-int8": Peer(_symmetric, lambda dim: dim + 4),  # As in vLLM.
    "min-max-int8": Peer(partial(_min_max, 256), lambda dim: dim + 4),  # These two as in LMDeploy.
    "min-max-int4": Peer(partial(_min_max, 16), lambda dim: dim // 2 + 4),
    "rotated-q8_0": Peer(partial(_in_rotated_blocks, _q8_0), lambda dim: -(-dim // _BLOCK) * 34),  # As in llama.cpp.
    "rotated-q4_0": Peer(partial(_in_rotated_blocks, _q4_0), lambda dim: -(-dim // _BLOCK) * 18),
}


class SimulatedCache(DynamicCache):
    def __init__(self, peer: Peer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._peer = peer

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        is_prompt = self.get_seq_length(layer_idx) == 0
        keys, values = (self._peer.round_trip(side.float()).to(side.dtype) for side in (key_states, value_states))
        history = super().update(keys, values, layer_idx, *args, **kwargs)
        return (key_states, value_states) if is_prompt else history  # A prompt sees exact states, as on our cache.
