"""A model's identity: all that shapes its keys and values, and nothing else.

It has a part for the decoder, and one for the rest, such as a vision tower, if the model has more than a head. So a
model and the base model inside it agree. A part holds digests: of the weights, the active adapters and each setting.
"""

import hashlib
import json
import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..cache.origin import ADAPTERS, RELEASE, WEIGHTS, Identity
from . import weights

# Settings that only say what a call returns, or where the model came from.
_WITHOUT_EFFECT = frozenset(
    {
        *("architectures", "auto_map", "dtype", "name_or_path", "quantization_config", "torch_dtype", RELEASE),
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "use_cache"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"),
    }
)
_PLAIN = (nn.Parameter, Tensor)
_is_module = partial(operator.is_not, None)

_digests: WeakKeyDictionary[PreTrainedModel, dict[tuple[str, str], tuple[int, str]]] = WeakKeyDictionary()


class _Place(NamedTuple):
    part: str
    kind: str  # WEIGHTS or ADAPTERS.
    tensors: Callable[[], Iterator[Tensor]]  # Offloaded ones are read only then.
    state: Any


def stamp_of(model: PreTrainedModel) -> int:
    """Cheap enough for every step. It changes with the identity, unless weights are edited through `.data`."""
    modules = [model]
    for module in modules:
        modules += filter(_is_module, module._modules.values())
    layers = [_adapter_state(module) for module in modules if "_active_adapter" in module.__dict__]
    return hash((_versions(modules), repr(_raw_settings(model.config)), repr(layers)))


def identity_of(model: PreTrainedModel, reread: bool = False) -> Identity:
    """Weights are read once, and again when their versions or a sample of them show a change, or with `reread`."""
    _decompress(model)
    groups: dict[tuple[str, str], list[_Place]] = {}
    for place in _places(model, "rest", WEIGHTS, (), model.get_decoder(), _head_of(model)):
        groups.setdefault((place.part, place.kind), []).append(place)
    known, identity = _digests.setdefault(model, {}), dict[str, dict[str, str]]()
    for (part, kind), places in groups.items():
        sample = weights.samples(chain.from_iterable(place.tensors() for place in places))
        stamp = hash((sample, *(place.state for place in places)))
        if reread or known.get((part, kind), (None,))[0] != stamp:
            known[part, kind] = stamp, weights.digest(chain.from_iterable(place.tensors() for place in places))
        identity.setdefault(part, {})[kind] = known[part, kind][1]
    text_config = model.config.get_text_config(decoder=True)
    identity["decoder"] = identity.get("decoder", {}) | _settings(text_config)
    if "rest" in identity and text_config is not model.config:
        identity["rest"] |= _settings(model.config)
    return identity


def has_adapters_by_row(model: PreTrainedModel) -> bool:
    return any(_row_adapters(module) for module in model.modules() if "_active_adapter" in vars(module))


def _places(
    module: Any, part: str, kind: str, hooks: tuple[tuple[Any, str], ...], decoder: nn.Module, head: Any
) -> Iterator[_Place]:
    """In the order of the modules and without their names, which wrappers change."""
    if module is head:
        return
    part = "decoder" if module is decoder else part
    hooks = (*((held, "") for held in weights.offloaded_weights(module)), *hooks)
    if module._parameters or module._buffers.keys() - module._non_persistent_buffers_set:
        yield _Place(part, kind, partial(weights.own_tensors, module, hooks), _versions([module]))
    has_adapters = "_active_adapter" in vars(module)
    for name, child in module._modules.items():
        if child is None:
            continue
        below = tuple((held, f"{path}{name}.") for held, path in hooks)
        if not (has_adapters and hasattr(child, "keys")):  # PEFT keeps each adapter's weights under its name.
            yield from _places(child, part, kind, below, decoder, head)
            continue
        for slot, adapter in enumerate(_active_adapters(module)):
            if adapter not in child:
                continue
            scaling = float(vars(module).get("scaling", {}).get(adapter, 1))
            label = torch.tensor([slot, scaling, *_row_slots(module, adapter)], dtype=torch.float64, device="cpu")
            own = [label, child[adapter].detach()] if isinstance(child[adapter], Tensor) else [label]
            yield _Place(part, ADAPTERS, own.__iter__, (*label.tolist(), _versions([child])))
            if isinstance(child[adapter], nn.Module):
                inside = tuple((held, f"{path}{adapter}.") for held, path in below)
                yield from _places(child[adapter], part, ADAPTERS, inside, decoder, head)


def _versions(modules: list[Any]) -> tuple[Any, ...]:
    """Offloading makes a new tensor for each call, so those that wait elsewhere do not count."""
    groups = [getattr(module._parameters, "offloaded_values", module._parameters).values() for module in modules]
    groups += [
        [tensor for name, tensor in module._buffers.items() if name not in module._non_persistent_buffers_set]
        for module in modules
        if type(module._buffers) is dict and module._buffers
    ]
    return tuple(
        [
            (tensor.data_ptr() if type(tensor) in _PLAIN else id(tensor), tensor.is_inference() or tensor._version)
            for tensor in chain.from_iterable(groups)
            if tensor is not None and not tensor.is_meta
        ]
    )


def _head_of(model: PreTrainedModel) -> nn.Module | None:
    return getattr(model, "lm_head", None) or model.get_output_embeddings()


def _decompress(model: PreTrainedModel) -> None:
    """compressed-tensors would do so in the first forward call, which then would seem to change the model."""
    if (handle := getattr(model, "ct_decompress_hook", None)) is not None:
        model._forward_pre_hooks[handle.id](model, ())


def _adapter_state(layer: nn.Module) -> tuple[Any, ...]:
    return _active_adapters(layer), vars(layer).get("scaling"), _row_adapters(layer)


def _active_adapters(layer: Any) -> list[str]:
    if by_row := _row_adapters(layer):
        return list(dict.fromkeys(by_row))
    is_in_the_weights = layer.merged_adapters and hasattr(layer, "base_layer")
    return [] if layer.disable_adapters or is_in_the_weights else layer.active_adapters


def _row_adapters(layer: nn.Module) -> list[str]:
    """PEFT's `adapter_names` reach a layer through a hook."""
    hooks = layer._forward_pre_hooks.values()
    return [name for hook in hooks for name in getattr(hook, "keywords", {}).get("adapter_names", ())]


def _row_slots(layer: nn.Module, adapter: str) -> list[bool]:
    """Which rows it serves, unless that is all."""
    rows = [name == adapter for name in _row_adapters(layer)]
    return [] if all(rows) else rows


def _raw_settings(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        name: _raw_settings(value) if isinstance(value, PreTrainedConfig) else value
        for name, value in vars(config).items()
        if name not in _WITHOUT_EFFECT and name[0] != "_"
    }


def _settings(config: PreTrainedConfig) -> dict[str, str]:
    """Digests, since a setting may name a private path."""
    digests = {RELEASE: transformers.__version__}
    sections = [("", config.to_dict())]
    for prefix, section in sections:
        for name, value in section.items():
            if isinstance(value, dict) and "model_type" in value:
                sections.append((f"{prefix}{name}.", value))
            elif value is not None and name not in _WITHOUT_EFFECT and name[0] != "_":
                # Through JSON and back, as in a config that was saved, and with 1 equal to 1.0.
                text = json.dumps(json.loads(json.dumps(value, default=str), parse_int=float), sort_keys=True)
                digests[f"`{prefix}{name}`"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return digests
