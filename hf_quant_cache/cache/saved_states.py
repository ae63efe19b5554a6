"""What a layer keeps beside its keys and values, as plain data and tensors: linear-attention states, or an index."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .indexed import INDEX_STATES, IndexedLayer

_LINEAR_STATES = ("conv_states", "recurrent_states")


def describe(layer: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The tensors are `[batch, ...]`, and may be the layer's own."""
    description, tensors = dict[str, Any](), dict[str, Tensor]()
    if isinstance(layer, IndexedLayer) and layer.length():
        description["index"] = {kind: list(getattr(layer, kind)) for kind in INDEX_STATES}
        tensors |= {f"{kind}.{name}": each for kind in INDEX_STATES for name, each in getattr(layer, kind).items()}
    if isinstance(layer, LinearAttentionLayer):
        description["linear"] = {
            "length": int(getattr(layer, "cumulative_length_linear", 0)),
            "has_previous_state": list(layer.has_previous_state.values()),
        }
        for kind in _LINEAR_STATES:
            for index, states in getattr(layer, kind).items():
                if states is not None:
                    # A recording layer holds more convolution inputs than the next step needs.
                    newest = states[..., -layer.conv_kernel_size[index] :] if kind == "conv_states" else states
                    tensors[f"{kind}.{index}"] = newest
    return description, {name: tensor.detach() for name, tensor in tensors.items()}


def restore(
    layer: Any, description: dict[str, Any], tensors: Mapping[str, Tensor], device: torch.device, length: int
) -> None:
    """After the layer's keys and values."""
    if isinstance(layer, IndexedLayer) and description:
        for kind in INDEX_STATES:
            for name in description["index"][kind]:
                tensor = tensors[f"{kind}.{name}"]
                if tensor.ndim != 3 or layer.sequences is None or len(tensor) != layer.sequences.batch:
                    raise ValueError(f"the index of layer {layer.index} does not fit its keys")
                getattr(layer, kind)[name] = tensor.to(device, copy=True)  # It is written in place.
    if "linear" in description:
        for index, has_previous_state in enumerate(description["linear"]["has_previous_state"]):
            for kind in _LINEAR_STATES:
                if (states := tensors.get(f"{kind}.{index}")) is not None:
                    layer.lazy_initialization(**{kind: states.to(device)}, state_idx=index)
                    getattr(layer, kind)[index].copy_(states)
            layer.has_previous_state[index] = has_previous_state
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)
