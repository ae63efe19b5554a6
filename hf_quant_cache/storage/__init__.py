"""Sequences over pages: block tables, sharing, windows and crops. Nothing here rounds, or knows of transformers.

Three things count a sequence's tokens. A token's *position* is its place in the batch's text, padding included. Its
*slot* is its place in its sequence's pages: the position less the sequence's shift, which is 0 unless shorter histories
were stacked. A *column* is a place in a step's mask, whose width and first position the `Policy` gives.
"""

from .fixed import FixedSequences
from .owners import Owners
from .policy import CROP_ROOM, PAGE_TOKENS, Policy
from .sequences import Sequences
from .step import SHORT_STEP, Step, plan_step

__all__ = [
    "CROP_ROOM",
    "PAGE_TOKENS",
    "SHORT_STEP",
    "FixedSequences",
    "Owners",
    "Policy",
    "Sequences",
    "Step",
    "plan_step",
]
