"""Saved caches of version 3 know their model only by a sample of its weights."""

import hashlib
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

_MATRICES = 256  # At most, evenly spread.
_SAMPLES = 128  # Of each.
_SIZE_TOLERANCE = 0.02  # Rounding to bfloat16 moves the size by about a tenth of this.


def fingerprint(model: PreTrainedModel) -> str | None:
    """A hash of sampled weights' signs, and the logarithm of their size. Neither depends on device or float dtype.

    Only the decoder counts, so a model and the base model inside it agree. None if weights are offloaded or sharded.
    """
    matrices = [weight for weight in model.get_decoder().parameters() if weight.ndim >= 2 and weight.numel()]
    matrices = matrices[:: math.ceil(len(matrices) / _MATRICES) or 1]
    if not matrices or any(weight.is_meta or type(weight.data) is not Tensor for weight in matrices):
        return None
    device = matrices[0].device
    samples = [_sample(weight).to(device, torch.float32) for weight in matrices]
    table = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True).cpu().nan_to_num(0.0, 0.0, 0.0)
    signs = hashlib.sha256(bytes(table.signbit().flatten().tolist())).hexdigest()[:16]
    return f"{signs}:{table.abs().mean(1).clamp(min=1e-4).double().log().sum():.4f}"


def _sample(weight: Tensor) -> Tensor:
    stride = max(weight.numel() // _SAMPLES - 1, 1) | 1  # Odd, so that it does not stay in one column.
    return weight.data.flatten()[::stride][:_SAMPLES]


def fits_fingerprint(model: PreTrainedModel, saved: str) -> bool:
    if (present := fingerprint(model)) is None:
        return True
    (saved_signs, _, saved_size), (signs, _, size) = saved.partition(":"), present.partition(":")
    return saved_signs == signs and abs(float(saved_size) - float(size)) < _SIZE_TOLERANCE
