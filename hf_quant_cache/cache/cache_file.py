"""A saved cache: one safetensors file in the logical layout, so that kernels are free to change theirs."""

import hashlib
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint.staging import staged
from ..config import CompressedTensorsQuantizedCacheConfig
from ..ops.arguments import NO_WINDOW
from . import latents, saved_layer, saved_states
from .layer import QuantizedLayer
from .origin import Origin

FORMAT = "hf-quant-cache"
VERSION = 4
MAX_LAYERS = 10_000


def write(
    file: str | os.PathLike[str],
    config: CompressedTensorsQuantizedCacheConfig,
    options: dict[str, Any],
    layers: Sequence[Any],
    origin: tuple[dict[str, Any], dict[str, Tensor]],
) -> None:
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in origin[1].items()}
    descriptions = []
    for index, layer in enumerate(layers):
        description, own = saved_states.describe(layer)
        if isinstance(layer, QuantizedLayer) and layer.length():
            description, own = map(operator.or_, saved_layer.describe(layer), (description, own))
            description |= {"latent_widths": layer.latent_widths} if layer.latent_widths else {}
        for name, tensor in own.items():  # Copies, since safetensors refuses views of one another.
            tensors[f"layers.{index}.{name}"] = tensor.to("cpu", copy=True).contiguous()
        descriptions.append(description)
    contents = {"config": config.to_dict(), "options": options, "layers": descriptions, "origin": origin[0]}
    metadata = {"format": FORMAT, "version": str(VERSION), "cache": json.dumps(contents)}
    metadata["sha256"] = _checksum(metadata, sorted(tensors.items()))

    if Path(file).is_dir():
        raise IsADirectoryError(f"Cannot write {file}: it is a folder.")
    with staged(Path(file), overwrite=True) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from error
        with draft.open("rb+") as stream:
            os.fsync(stream.fileno())


def _checksum(metadata: dict[str, str], tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Of the version, the description and the tensors, which come in the order of their names."""
    digest = hashlib.sha256(json.dumps([metadata["version"], metadata["cache"]]).encode())
    for name, tensor in tensors:
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class SavedCache:
    """An open file whose header has been checked."""

    def __init__(self, tensors: Any) -> None:
        metadata = tensors.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError("it is a safetensors file, but not one that `CompressedTensorsCache.save` wrote")
        self._version = int(metadata["version"])
        if not 1 <= self._version <= VERSION:
            raise ValueError(
                f"it has format version {metadata['version']}, and this release reads up to {VERSION}. "
                "Upgrade hf-quant-cache to read newer files"
            )
        if self._version >= 3 or "sha256" in metadata:
            stored = ((name, tensors.get_tensor(name)) for name in sorted(tensors.keys()))
            if _checksum(metadata, stored) != metadata.get("sha256"):
                raise ValueError("it is damaged: its contents do not match their checksum")
        contents = json.loads(metadata["cache"])
        self._origin = contents["origin"] if self._version >= 4 else {"fingerprint": contents.get("model")}
        self.config = CompressedTensorsQuantizedCacheConfig.from_dict(contents["config"])
        self.options: dict[str, Any] = contents["options"]
        self._tensors, self._layers = tensors, contents["layers"]
        self.layer_count = len(self._layers)
        specs = self.config.layers or ()
        if max(self.layer_count, len(specs), sum(spec.states for spec in specs) // 10) > MAX_LAYERS:
            raise ValueError(f"it describes more than {MAX_LAYERS} layers")
        if any(spec.window is not None and not 0 < spec.window < NO_WINDOW for spec in specs):
            raise ValueError("it describes a window that is not a positive number of tokens")
        described = {str(index) for index, description in enumerate(self._layers) if description}
        if {name.split(".")[1] for name in set(tensors.keys()) if name.startswith("layers.")} - described:
            raise ValueError("it holds tensors of layers that it does not describe")

    def origin(self, batch: int, length: int, device: torch.device) -> Origin:
        names = [name for name in set(self._tensors.keys()) if not name.startswith("layers.")]
        tensors = {name: self._tensors.get_tensor(name).to(device) for name in names}
        if (
            self._version < 4 and "token_ids" in tensors
        ):  # A document's, which a crop or a later step left as they were.
            tensors = tensors if tensors["token_ids"].shape == (batch, length) else {}
        return Origin.from_file(self._origin, tensors, batch, length)

    def restore(self, layers: Sequence[Any], device: torch.device) -> None:
        states: dict[str, dict[str, Tensor]] = {}
        for name in set(self._tensors.keys()):
            if found := re.fullmatch(r"layers\.(\d+)\.((?!keys\.|values\.)\w+\..+)", name):
                states.setdefault(found[1], {})[found[2]] = self._tensors.get_tensor(name)
        for index, (layer, description) in enumerate(zip(layers, self._layers, strict=True)):
            if "length" in description:
                saved_layer.restore(layer, description, partial(self._read, index, device), self._version)
            if "latent_widths" in description:
                layer.latent_widths = tuple(map(operator.index, description["latent_widths"]))
                if not latents.needs_folding(layer.latent_widths):
                    raise ValueError(f"layer {index} has latent widths that are never folded")
            # transformers releases that do not count a linear layer's tokens saved a zero.
            length = description.get("linear", {}).get("length") or max(each.get("length", 0) for each in self._layers)
            saved_states.restore(layer, description, states.get(str(index), {}), device, length)

    def _read(self, layer: int, device: torch.device, name: str) -> Tensor:
        return self._tensors.get_tensor(f"layers.{layer}.{name}").to(device)


@contextmanager
def opened(file: str | os.PathLike[str]) -> Iterator[SavedCache]:
    """Open a saved cache. Whatever is wrong with it, here or while it is read, becomes one error with its name."""
    try:
        with safe_open(file, framework="pt") as tensors:
            yield SavedCache(tensors)
    except SafetensorError as error:
        raise ValueError(
            f"Cannot load {file}: it is truncated, damaged or not a safetensors file ({error})."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {file}: {str(error).rstrip('.')}.") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load {file}: its description is damaged ({error!r}).") from error
