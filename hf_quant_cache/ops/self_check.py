"""Compares a backend with the reference on a small case, on the device that it is about to serve."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import log2

import torch
from torch import Tensor

from ..formats import CodeType, Scheme
from . import reference
from .arguments import Context, Exact, Pair, Scoring, Store, empty_exact, empty_pages
from .layout import Layout, SideFormat, layout_of
from .loading import kernels
from .plan import attend_or_raise

_HOST = torch.device("cpu")


def find_fault(backend: str, device: torch.device, layout: Layout) -> str | None:
    """What went wrong, in one line, if anything did: a wrong result, or an error in compiling or launching."""
    # A new thread has none of the caller's state: no autocast, inference mode, default device or tracing.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(check, backend, device, layout).exception()
    if error is None:
        return None
    while error.__cause__ is not None:  # Triton's outer errors only quote the source.
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


def check(backend: str, device: torch.device, layout: Layout) -> None:
    """Raises `ArithmeticError` at the first wrong result."""
    trial = Trial(backend, device, layout)
    for operation in (trial.write, trial.decode, trial.prefill, trial.read):
        operation()
    if layout.centre_dtype is None:
        trial.scatter()


class Trial:
    """One sequence, and a check for each kernel. Each starts from what the reference stored, so none needs another."""

    def __init__(
        self, backend: str, device: torch.device, layout: Layout, history: int = 270, long_step: int = 40
    ) -> None:
        self._backend, self._kernels, self._device, self._layout = backend, kernels(backend), device, layout
        self._history, self._long_step = history, long_step
        self._generator = torch.Generator().manual_seed(0)
        self._states = self._tokens(history)
        self._expected = self._stored(history, _HOST)
        self._rounding = torch.finfo(layout.dtype).eps

    def write(self) -> None:
        store, context = self._stored(0, self._device)
        self._kernels.write(store, context, *self._sent(self._states))
        self._compare_tokens("a prompt", store, context)

    def decode(self) -> None:
        store, context = self._stored(self._history - 1, self._device)
        self._attend("a decode step", store, context, 1, self._sent(side[:, :, -1:] for side in self._states), None)
        self._compare_tokens("a decode step", store, context)

    def prefill(self) -> None:
        own = self._tokens(self._long_step)
        self._attend("a long step", *_moved(*self._expected, self._device), self._long_step, None, own)

    def read(self) -> None:
        ours = self._kernels.read(*_moved(*self._expected, self._device), (True, True))
        for side, theirs in zip(ours, reference.read(*self._expected, (True, True)), strict=True):
            assert theirs is not None
            _compare("reading", side, theirs, 1e-5 + self._rounding)

    def scatter(self) -> None:
        store, context = self._stored(0, self._device)
        positions, size = torch.arange(self._history, device=self._device), self._layout.page_tokens
        slots = context.block_table[0, positions // size].long() * size + positions % size
        self._kernels.scatter(store, slots, *self._sent(side[0].transpose(0, 1) for side in self._states))
        self._compare_tokens("scattering", store, context)

    def _attend(
        self, what: str, store: Store, context: Context, steps: int, new: Pair | None, own: Pair | None
    ) -> None:
        query, scale = (
            self._random(2 * self._layout.heads, steps, self._layout.keys.width),
            self._layout.keys.width**-0.5,
        )
        # One query head favours the oldest token and one the newest, which are the likeliest to be missed.
        query += 4 * scale * self._states[0][:, :, [0, -1]].flatten(1, 2)[:, :, None]
        scoring = Scoring(scale, causal_window=context.columns)
        tested, sent = store._replace(backend=self._backend), own and self._sent(own)
        output = attend_or_raise(tested, context, query.to(self._device), scoring, new, sent, False)
        expected = attend_or_raise(*_moved(store, context, _HOST), query, scoring, None, own, False)
        _compare(what, output, expected, 6e-3 + self._rounding)

    def _compare_tokens(self, what: str, store: Store, context: Context) -> None:
        """By their errors: a centre's last bit depends on the order of a sum, and may tip a page's codes."""
        reads = (reference.read(*each, (True, True)) for each in (_moved(store, context, _HOST), self._expected))
        for given, *sides in zip(self._states, *reads, strict=True):
            ours, theirs = ((side[:, :, : self._history].float() - given).norm(dim=-1) for side in sides)
            if not (ours.amax() <= 1.5 * theirs.amax() and ours.mean() <= 1.05 * theirs.mean()):
                raise ArithmeticError(f"{what} stores other tokens than the reference")

    def _stored(self, count: int, device: torch.device) -> tuple[Store, Context]:
        """A store that holds the first `count` tokens, and the context of them all."""
        store, context = empty_sequences(self._layout, "reference", _HOST, self._history + self._long_step)
        if count:
            reference.write(store, context._replace(length=count), *(side[:, :, :count] for side in self._states))
        return _moved(store, context._replace(length=self._history), device)

    def _tokens(self, count: int) -> Pair:
        keys, values = (self._random(self._layout.heads, count, side.width) for side in self._layout.sides)
        return keys, values

    def _random(self, heads: int, tokens: int, width: int) -> Tensor:
        """With an offset in each channel, so that centres are used."""
        numbers = partial(torch.randn, generator=self._generator, dtype=torch.float32, device=_HOST)
        return (numbers(1, heads, tokens, width) + numbers(width) / 2).to(self._layout.dtype)

    def _sent(self, sides: Iterable[Tensor]) -> Pair:
        keys, values = (side.to(self._device) for side in sides)
        return keys, values


def sample_layout(
    code_type: CodeType,
    is_dynamic: bool,
    heads: int,
    width: int,
    is_centred: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    value_width: int | None = None,
) -> Layout:
    """A cache's layout for one format, without a model."""
    scheme = Scheme(code_type, None if is_dynamic else (1.0,))
    keys, values = (
        SideFormat(code_type, each, scheme.rotation(each), is_dynamic) for each in (width, value_width or width)
    )
    return layout_of(keys, values, heads, 64, dtype, torch.int8 if is_centred and scheme.is_dynamic_integer else None)


def empty_sequences(
    layout: Layout, backend: str, device: torch.device, tokens: int, batch: int = 1
) -> tuple[Store, Context]:
    """Room for `tokens` of magnitude near 1 in each sequence, in pages that are out of order and read as NaN."""
    constants: list[float] = []
    for side in layout.sides:
        if side.is_balanced:
            constants += [1 + channel % 3 / 4 for channel in range(side.width)]
        elif not side.is_dynamic:
            constants += [2.0 ** round(log2(4 / side.code_type.highest)), 0.0]
    rows = torch.tensor([constants] * layout.heads, dtype=torch.float32, device=device) if constants else None
    count = batch * -(-tokens // layout.page_tokens)
    store = Store(layout, empty_pages(layout, count, device).fill_(0xFF), rows, backend)
    table = torch.arange(count, dtype=torch.int32, device=device).flip(0).view(batch, -1)
    exact = empty_exact(layout, table.new_tensor([[0, 0, row, row] for row in range(batch)]))
    return store, Context(table, tokens, tokens, 0, tokens, exact)


def _moved(store: Store, context: Context, device: torch.device) -> tuple[Store, Context]:
    constants = None if store.constants is None else store.constants.to(device)
    exact = None if context.exact is None else Exact(*(tensor.to(device) for tensor in context.exact))
    store = store._replace(pages=store.pages.to(device), constants=constants)
    return store, context._replace(block_table=context.block_table.to(device), exact=exact)


def _compare(what: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    """Row by row, against the largest: a row may cancel to nearly nothing."""
    error = (ours.cpu().float() - theirs.float()).norm(dim=-1).max() / theirs.float().norm(dim=-1).max()
    if not error <= tolerance:
        raise ArithmeticError(f"{what} differs from the reference by {error:.2g}, where {tolerance:.2g} is allowed")
