"""Each variant of a GPU kernel is checked on the device before its first use. One that fails gives way to torch."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch

BACKEND_VARIABLE = "HF_QUANT_CACHE_BACKEND"
Result = TypeVar("Result")


class Variant(NamedTuple):
    """One compiled kernel."""

    device: torch.device
    name: str  # What it does, for the warning.
    subject: Hashable  # What `has_failed` asks about, such as a layout.
    form: Hashable  # All else that it is compiled for.


_verdicts: dict[Variant, bool] = {}
_failed: set[tuple[torch.device, Hashable]] = set()
_warned: set[tuple[torch.device, str, str]] = set()
is_checking = ContextVar("is_checking", default=False)


def guarded(
    variant: Variant, check: Callable[[], None], run: Callable[[], Result], fallback: Callable[[], Result]
) -> Result:
    """`run()` if the variant has passed `check` and raises nothing, and otherwise `fallback()`.

    `check` runs the same variant on a small case of its own, and raises if that is wrong. It is called once. `fallback`
    must not wait for the device, since it may be captured in a CUDA graph. A forced backend just runs.
    """
    if is_checking.get() or os.environ.get(BACKEND_VARIABLE):
        return run()
    if variant not in _verdicts:
        _judge(variant, check)
    if _verdicts.get(variant):
        try:
            return run()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _reject(variant, error)
    return fallback()


def has_failed(device: torch.device, subject: Hashable) -> bool:
    return (device, subject) in _failed


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def checking() -> Iterator[None]:
    """Within it, `guarded` hides no failure."""
    token = is_checking.set(True)
    try:
        yield
    finally:
        is_checking.reset(token)


def error_of(check: Callable[[], None]) -> BaseException | None:
    """A new thread has none of the caller's state: no autocast, inference mode, default device, stream or tracing."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(checking()(check)).exception()


def in_one_line(error: BaseException) -> str:
    while error.__cause__ is not None:  # Triton's outer errors only quote the source.
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


def _judge(variant: Variant, check: Callable[[], None]) -> None:
    """What says nothing about the kernel leaves no verdict."""
    if is_capturing(variant.device):
        _warn(variant, "cannot be checked while a CUDA graph is captured", "Run the call once before capturing it.")
    elif (error := error_of(check)) is None:
        _verdicts[variant] = True
    elif isinstance(error, torch.OutOfMemoryError | MemoryError):
        _warn(variant, "could not be checked for lack of memory", "A later call tries again.")
    else:
        _reject(variant, error)


def _reject(variant: Variant, error: BaseException) -> None:
    _verdicts[variant] = False
    _failed.add((variant.device, variant.subject))
    _warn(variant, "failed", f"Please report this with the output of `hf-quant-cache doctor`. {in_one_line(error)}")


def _warn(variant: Variant, event: str, advice: str) -> None:
    device, name = variant.device, variant.name
    if (device, name, event) not in _warned:
        _warned.add((device, name, event))
        warnings.warn(
            f"hf_quant_cache's kernel for {name} {event} on {device}, so plain torch takes its place, "
            f"which is right but slow. {advice}",
            stacklevel=2,
        )
