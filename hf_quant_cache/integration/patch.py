"""Replacing a function of another library, reversibly."""

import functools
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()


class Patch:
    """Puts `wrap(original)` in the place of a function that `get` reads and `put` writes."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], None], wrap: Callable[[Any], Any]) -> None:
        self._get, self._put, self._wrap = get, put, wrap
        self._installed: Any = None

    @classmethod
    def of_method(cls, owner: Callable[[], type], name: str, wrap: Callable[[Any], Any]) -> "Patch":
        """`owner` is called only when the patch is applied, so it may import."""
        return cls(lambda: getattr(owner(), name), lambda function: setattr(owner(), name, function), wrap)

    def install(self) -> None:
        with _lock:
            current = self._get()
            if not self._is_reached_from(current):
                self._installed = functools.wraps(current)(self._wrap(current))
                self._put(self._installed)

    def remove(self) -> None:
        """Undo the patch, unless another library has since put its own on top."""
        with _lock:
            if self._installed is not None and self._get() is self._installed:
                self._put(self._installed.__wrapped__)
                self._installed = None

    def _is_reached_from(self, function: Any) -> bool:
        while function is not None and function is not self._installed:
            function = getattr(function, "__wrapped__", None)
        return function is not None
