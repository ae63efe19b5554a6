"""Replacing a function of another library, reversibly."""

import functools
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()

Wrap = Callable[[Any], Any]


class Patch:
    """Puts `wrap(original)` in the place of a function that `get` reads and `put` writes."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], None], wrap: Wrap) -> None:
        self._get, self._put, self._wrap = get, put, wrap
        self.replacement: Any = None

    @classmethod
    def of_method(cls, owner: Callable[[], type], name: str, wrap: Wrap) -> "Patch":
        """`owner` is called only when the patch is applied, so it may import."""
        return cls(lambda: getattr(owner(), name), lambda function: setattr(owner(), name, function), wrap)

    def install(self) -> None:
        with _lock:
            current = self._get()
            if not self._is_reached_from(current):
                self.replacement = functools.wraps(current)(self._wrap(current))
                self._put(self.replacement)

    def remove(self) -> None:
        """Undo the patch, unless another library has since put its own on top."""
        with _lock:
            if self.replacement is not None and self._get() is self.replacement:
                self._put(self.replacement.__wrapped__)
                self.replacement = None

    def _is_reached_from(self, function: Any) -> bool:
        while function is not None and function is not self.replacement:
            function = getattr(function, "__wrapped__", None)
        return function is not None


class OverridePatch:
    """Wraps a method in whichever class a model takes it from, so that the wrapper is outside the model's overrides."""

    def __init__(self, name: str, wrap: Wrap) -> None:
        self._name, self._wrap = name, wrap
        self._patches: dict[type, Patch] = {}

    def install(self, model_class: type) -> None:
        owner = next((base for base in model_class.__mro__ if self._name in vars(base)), None)
        if owner is not None:
            self._patches.setdefault(owner, Patch.of_method(lambda: owner, self._name, self._wrap)).install()

    def remove(self) -> None:
        for patch in self._patches.values():
            patch.remove()
