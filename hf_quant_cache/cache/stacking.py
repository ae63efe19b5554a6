"""What `CompressedTensorsCache.stack` checks, and how it joins what is not in pages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .hybrid import StatesLayer
from .indexed import INDEX_STATES, IndexedLayer
from .layer import QuantizedLayer
from .origin import PADDING, UNKNOWN, Origin, differences


def why_not_stacked(first: Any, other: Any) -> str | None:
    """Both are caches with tokens."""
    ours, theirs = first._origin, other._origin
    if first.config != other.config:
        is_one_model = first.config.layers == other.config.layers
        return "they have different formats or scales" if is_one_model else "they are from models with other layers"
    if ours.identity and theirs.identity and (changes := differences(ours.identity, theirs.identity)):
        return f"they are from models with other {', '.join(changes[:4])}"
    if ours.frequencies != theirs.frequencies:
        return "their keys have other rotary frequencies"
    if first._max_cache_len != other._max_cache_len:
        return "they differ in `max_cache_len`"
    if _layouts(first) != _layouts(other) or ours.model_states.keys() != theirs.model_states.keys():
        return "their layers differ in format, shape, dtype or device, so they are from different models"
    if (first._evicted() or other._evicted()) and (first._evicted(), first._length()) != (
        other._evicted(),
        other._length(),
    ):
        return "they have evicted tokens, and so must be of one length"
    if any(isinstance(layer, IndexedLayer) for layer in first.layers) and first._length() != other._length():
        return "a sparse-attention index cannot be shifted, so they must be of one length"
    return None


def join_states(target: Any, layers: Sequence[Any]) -> None:
    """Into a copy of the first of `layers`."""
    names = ["conv_states", "recurrent_states"] * isinstance(target, StatesLayer)
    for name in (*names, *INDEX_STATES * isinstance(target, IndexedLayer)):
        for key, states in getattr(target, name).items():
            if states is not None:
                parts = [getattr(layer, name)[key] for layer in layers]
                if name == "conv_states":  # A recording layer holds more inputs, or at first fewer.
                    parts = [pad(part, (target.conv_kernel_size[key] - part.shape[-1], 0)) for part in parts]
                getattr(target, name)[key] = torch.cat(parts)
    if isinstance(target, StatesLayer):
        target.forget_recording()
        if hasattr(target, "cumulative_length_linear"):
            target.cumulative_length_linear.fill_(max(int(layer.cumulative_length_linear) for layer in layers))
    if isinstance(target, IndexedLayer):
        target.compression_history.clear()


def padded(stack: Any, count: int) -> Any:
    """With so many more positions of padding on the left."""
    length = stack._length() + count
    with torch.inference_mode(False):
        stack._origin.tokens, stack._origin.length = _padded_tokens(stack, length), length
    for sequences in stack._owners.all():
        sequences.length, sequences.oldest = length, sequences.oldest and sequences.oldest + count
        sequences.shift([shift + count for shift in sequences.shifts])
    for layer in stack._layers_with_states:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)
    return stack


def joined_origin(caches: Sequence[Any]) -> Origin:
    origins, length = [cache._origin for cache in caches], max(cache._length() for cache in caches)
    known = next((origin for origin in origins if origin.identity), origins[0])
    origin = Origin(known.identity, known.fingerprint, length=length, frequencies=known.frequencies)
    origin.is_from_file = any(each.is_from_file for each in origins)
    origin.media = [digest for each in origins for digest in each.media]
    origin.model_states = {key: torch.cat([each.model_states[key] for each in origins]) for key in known.model_states}
    with torch.inference_mode(False):
        origin.tokens = torch.cat([_padded_tokens(cache, length) for cache in caches])
    return origin


def _padded_tokens(cache: Any, length: int) -> Tensor:
    own, batch = cache._length(), cache._batch()
    tokens = torch.tensor([0, PADDING], device="cpu").repeat(batch, length, 1)
    known = cache._origin.known(own)
    tokens[:, length - own :] = UNKNOWN if known is None or len(known) != batch else known.cpu()
    return tokens


def _layouts(cache: Any) -> list[Any]:
    layers = [layer for layer in cache.layers if isinstance(layer, QuantizedLayer) and layer.is_initialized]
    return [
        (layer.index, each.pool.stores[layer.index].layout, each.device)
        for layer in layers
        if (each := layer.sequences)
    ]
