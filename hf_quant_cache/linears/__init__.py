"""FP8 linears: weights scaled per output channel, activations per token (PTPC)."""

from .layers import FP8Linear
from .loading import load_fp8
from .quantize import SCALINGS, quantize_linears

__all__ = ["SCALINGS", "FP8Linear", "load_fp8", "quantize_linears"]
