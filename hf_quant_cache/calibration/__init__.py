"""Static scales, fitted to the keys and values that a model writes to its cache."""

from .calibrate import METHODS, STRATEGIES, calibrate

__all__ = ["METHODS", "STRATEGIES", "calibrate"]
