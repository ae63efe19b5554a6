"""FP8 linears: weights scaled per output channel, activations per token (PTPC)."""

from .layers import FP8Linear
from .quantize import SCALINGS, quantize_linears

__all__ = ["SCALINGS", "FP8Linear", "quantize_linears"]
