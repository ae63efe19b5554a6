"""What a quantized cache costs in quality, measured through the cache."""

from .evaluate import evaluate
from .report import Report, Result

__all__ = ["Report", "Result", "evaluate"]
