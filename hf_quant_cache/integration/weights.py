"""A model's tensors, wherever they are kept, and a digest of tensors that is the same on every device."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..sums import row_sums

_ROW_WORDS = 1024
_SAMPLES = 16  # Of each tensor.


def own_tensors(module: nn.Module, hooks: Iterable[tuple[Any, str]]) -> Iterator[Tensor]:
    """What the module adds to a state dict. `hooks` are accelerate's, each with the module's path below it."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is None or name in module._non_persistent_buffers_set:
            continue
        if tensor.is_meta:
            tensor = next((held[path + name] for held, path in hooks if path + name in held), tensor)
        yield from _plain(tensor)


def offloaded_weights(module: nn.Module) -> list[Any]:
    """The mappings in which accelerate keeps the weights that it has taken from this module."""
    hook = vars(module).get("_hf_hook")
    return [each.weights_map for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def _plain(tensor: Tensor) -> Iterator[Tensor]:
    """Sharded and quantized tensors wrap others."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor.detach()
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from _plain(inner)


def digest(tensors: Iterable[Tensor]) -> str:
    """Of every byte. Each 4 KiB is first summed where it lies, so a GPU sends the host a 512th of its weights."""
    result = hashlib.sha256()
    for tensor in tensors:
        result.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel() and not tensor.is_meta:
            # A CPU's products stay in its cache, and a GPU gets few launches.
            pieces = _bytes_of(tensor).split(4 * _ROW_WORDS * (64 if tensor.is_cpu else 4096))
            result.update(torch.cat([row_sums(_as_rows(piece)) for piece in pieces]).cpu().numpy().data)
    return result.hexdigest()[:32]


def samples(tensors: Iterable[Tensor]) -> int:
    """A hash of a few elements of each."""
    groups = defaultdict(list)
    for tensor in tensors:
        if not tensor.is_meta:
            stride = tensor.numel() // _SAMPLES | 1  # Odd, so that it does not stay in one column.
            flat = tensor.view(-1) if tensor.is_contiguous() else tensor[..., 0].flatten()
            groups[tensor.device, tensor.dtype].append(flat[::stride])
    return hash(tuple(_bytes_of(torch.cat(group)).cpu().numpy().tobytes() for group in groups.values()))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _as_rows(piece: Tensor) -> Tensor:
    """int32 `[rows, _ROW_WORDS]`."""
    if len(piece) % (4 * _ROW_WORDS) or piece.storage_offset() % 4 or piece.data_ptr() % 4:
        piece = pad(piece, (0, -len(piece) % (4 * _ROW_WORDS))).clone()
    return piece.view(torch.int32).view(-1, _ROW_WORDS)
