"""From users' texts to a model's forward passes: what calibration and evaluation share."""

from .feeding import Feed, measuring
from .reading import Texts, read_texts
from .windows import check_positive, in_batches, token_windows, window_length

__all__ = [
    "Feed",
    "Texts",
    "check_positive",
    "in_batches",
    "measuring",
    "read_texts",
    "token_windows",
    "window_length",
]
