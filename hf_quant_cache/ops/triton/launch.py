"""Launching a kernel in less time than Triton's own route takes, which is longer than a short kernel runs.

A kernel's parameters are of three kinds, in this order. First come tensors and strides, mostly in tuples, on whose
types, alignment and sizes Triton specialises. Numbers are annotated with their type, and never specialised on. `Facts`
are constexprs.
"""

import inspect
import logging
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import native_specialize_impl

from .device import Device

Grid = tuple[int, int, int]
RUNTIME = triton.knobs.runtime


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a function that is launched."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[one.name for one in parameters if type(one.annotation) is tl.dtype])


class Facts(str):
    """Named constants as one constexpr. As a string it hashes fast, and Triton's JIT hooks can write it as JSON."""

    def __new__(cls, text: str = "", /, **facts: Any) -> "Facts":
        self = super().__new__(cls, text or " ".join(f"{name}=({value})" for name, value in facts.items()))
        vars(self).update(facts)
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # Defined so that type checkers allow any name.

    def for_the_compiler(self) -> "Facts":
        """Triton 3.6 takes a plain number where it expects a constexpr only in some places."""
        facts = {name: one.for_the_compiler() if isinstance(one, Facts) else one for name, one in vars(self).items()}
        return Facts(self, **{name: tl.constexpr(one) for name, one in facts.items()})


class Launcher:
    """One kernel with its constexprs, on one device."""

    def __init__(self, function: Any, device: Device, warps: int, *facts: Facts) -> None:
        self.function, self.device, self.facts = function, device, facts
        # A multiplication fused with the addition after it would change a token's codes. Loops ask for `tl.fma`.
        self._options = {"num_warps": warps, "enable_fp_fusion": False}
        self._compiled: dict[Any, Any] = {}

    def compiled_for(self, tuples: tuple[Any, ...], numbers: tuple[Any, ...]) -> Any:
        """The loaded kernel for such arguments. Raises `OutOfResources` if it does not fit the device."""
        key = specialisation(self.device, tuples)
        if (compiled := self._compiled.get(key)) is None:
            start, facts = time.monotonic(), map(Facts.for_the_compiler, self.facts)
            with torch.cuda.device(self.device.index):
                compiled = self.function.warmup(*tuples, *numbers, *facts, grid=(1,), **self._options)
                compiled[1, 1, 1]  # Loads it.
            self._compiled[key] = compiled
            if self.device.place.type == "cuda" and time.monotonic() - start > 2:  # It was not in Triton's cache.
                _explain_the_wait()
        return compiled

    def __call__(self, grid: Grid, stream: int, tuples: tuple[Any, ...], numbers: tuple[Any, ...]) -> None:
        if self.device.is_interpreted:
            return self.function[grid](*tuples, *numbers, *self.facts)
        if (index := self.device.index) >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(grid, stream, tuples, numbers)
        compiled, hook = self.compiled_for(tuples, numbers), RUNTIME.launch_enter_hook
        is_profiled = getattr(hook, "calls", hook)
        run = partial(compiled[grid], stream=stream) if is_profiled else bound(compiled, grid, stream)
        run(*tuples, *numbers, *self.facts)


def specialisation(device: Device, tuples: tuple[Any, ...]) -> Any:
    """What Triton compiles into a kernel of its arguments. It differs by vendor: AMD's asks for a storage's size."""
    return native_specialize_impl(device.compiler or BaseBackend, tuples, False, True, True)


def bound(compiled: Any, grid: Grid, stream: int) -> Callable[..., None]:
    """The driver's own launch, which checks nothing and calls no hooks. It takes all the kernel's parameters."""
    return partial(compiled.run, *grid, stream, compiled.function, compiled.packed_metadata, None, None, None)


@cache  # Once.
def _explain_the_wait() -> None:
    logging.getLogger(__name__).warning(
        "hf_quant_cache is compiling GPU kernels for this model, which can take a minute. Triton keeps them on disk."
    )
