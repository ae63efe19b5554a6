"""A backend is a module with `write`, `scatter`, `read` and `attend`, which check nothing that `checks.py` does."""

import importlib
from functools import cache
from types import ModuleType


@cache
def kernels(backend: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{backend}")
