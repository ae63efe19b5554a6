"""The forward call that is running on our cache, for the attention functions inside it."""

from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass
class Call:
    cache: object  # As the model was given it.
    wants_weights: bool  # Older models do not pass `output_attentions` on to their attention function.
    why_dequantized: str | None = None
    was_warned_of: bool = False


running: ContextVar[Call | None] = ContextVar("hf_quant_cache_call", default=None)


def current() -> Call | None:
    """None in compiled code, which cannot read a context variable."""
    return None if torch.compiler.is_compiling() else running.get()


def note_dequantizing(reason: str | None) -> None:
    if (call := current()) is not None:
        call.why_dequantized = reason
