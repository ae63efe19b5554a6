"""Sequences over pages: block tables, sharing, windows and crops. Nothing here rounds, or knows of transformers."""

from .fixed import FixedSequences
from .sequences import CROP_ROOM, PAGE_TOKENS, SHORT_STEP, Sequences, window_start

__all__ = ["CROP_ROOM", "PAGE_TOKENS", "SHORT_STEP", "FixedSequences", "Sequences", "window_start"]
