"""Keeps what prompts have written, so that none is read twice."""

from .prefix import Prefix
from .store import PromptStore

__all__ = ["Prefix", "PromptStore"]
