"""Replacing a function of another library, reversibly. `patches.py` lists all that we replace."""

import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from .._releases import naming_the_release, unsupported


class When(Enum):
    IMPORT = auto()
    FIRST_CACHE = auto()  # So that programs which build no cache pay nothing.
    # For each class of model that generates on our cache, in whichever base it takes the method from. The wrapper is
    # then outside the model's own overrides.
    GENERATE = auto()
    LATENT = auto()  # For each class of module that has the method, once there is a cache.


def resolve(name: str) -> Any:
    """Something of another library's, as `pkgutil.resolve_name` takes it."""
    with naming_the_release():
        return pkgutil.resolve_name(name)


@dataclass
class Patch:
    when: When
    owner: str  # A class or a dict, as `resolve` takes it.
    name: str
    parameters: str  # Those that the wrapper relies on: the first ones in order, then after `*` those it takes by name.
    wrap: Callable[[Any], Any]
    _placed: list[tuple[Any, Any]] = field(default_factory=list)  # Each owner, and the wrapper that it got.

    @property
    def library(self) -> str:
        return self.owner.partition(":")[0].partition(".")[0]

    def install(self, model_class: type | None = None) -> None:
        if model_class is None:
            owner = resolve(self.owner)
        elif (owner := next((base for base in model_class.__mro__ if self.name in vars(base)), None)) is None:
            # Most models lack Whisper's methods, but none should lack those of `GenerationMixin`.
            return self.check() if self.owner.endswith(":GenerationMixin") else None
        current = reached = self._get(owner)
        while reached is not None and not any(reached is wrapper for _, wrapper in self._placed):
            reached = getattr(reached, "__wrapped__", None)
        if reached is None:
            self.check()
            wrapper = functools.wraps(current)(self.wrap(current))
            self._put(owner, wrapper)
            self._placed.append((owner, wrapper))

    def remove(self) -> None:
        """Undo the patch, except where another library has since put its own on top."""
        for owner, wrapper in list(self._placed):
            if self._get(owner) is wrapper:
                self._put(owner, wrapper.__wrapped__)
                self._placed.remove((owner, wrapper))

    def check(self) -> None:
        """Raises unless the function is there, and takes what the wrapper relies on."""
        function = self._get(resolve(self.owner))
        leading, _, by_name = (part.split() for part in self.parameters.partition("*"))
        parameters = inspect.signature(function).parameters if callable(function) else None
        if parameters is not None:
            names, kinds = list(parameters), {each.kind for each in parameters.values()}
            # Another library's wrapper may take anything.
            if inspect.Parameter.VAR_POSITIONAL in kinds or (
                names[: len(leading)] == leading and {*by_name} <= {*names}
            ):
                return
        raise unsupported(
            self.library, f"`{self.name}` in {self.owner} is missing or no longer takes ({self.parameters})"
        )

    def _get(self, owner: Any) -> Any:
        return owner.get(self.name) if isinstance(owner, MutableMapping) else getattr(owner, self.name, None)

    def _put(self, owner: Any, function: Any) -> None:
        if isinstance(owner, MutableMapping):
            owner[self.name] = function
        else:
            is_static = isinstance(inspect.getattr_static(owner, self.name), staticmethod)
            setattr(owner, self.name, staticmethod(function) if is_static else function)


active: list[Patch] = []
_lock = threading.RLock()


def install(when: When, model_class: type | None = None) -> None:
    with _lock:
        for patch in active:
            if patch.when is when:
                patch.install(model_class)
