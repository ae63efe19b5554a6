"""Compares a backend with the reference on a small case, on the device that it is about to serve."""

from collections.abc import Iterable
from functools import partial
from math import log2
from typing import Any

import torch
from torch import Tensor

from ..formats import CodeType, Scheme
from . import reference
from .arguments import Context, Exact, Memo, Pair, Scoring, Store, empty_exact, empty_pages
from .first_use import checking, error_of, in_one_line
from .layout import TILE, Layout, SideFormat, layout_of
from .loading import kernels

_HOST = torch.device("cpu")
# Tokens. Attention's are enough for so many splits that their merge has two levels.
HISTORY, DECODE_HISTORY, LONG_STEP_HISTORY = 270, 1100, 2100
_LONG_STEP = 40
_SHIFT = 3


def find_fault(backend: str, device: torch.device, layout: Layout) -> str | None:
    """What went wrong, in one line, if anything did: a wrong result, or an error in compiling or launching."""
    error = error_of(partial(check, backend, device, layout))
    return None if error is None else in_one_line(error)


def check(backend: str, device: torch.device, layout: Layout) -> None:
    """The usual variant of each kernel. Raises `ArithmeticError` at the first wrong result."""
    trial = Trial(backend, device, layout)
    for operation in (trial.write, trial.decode, trial.prefill, trial.read):
        operation()
    if layout.centre_dtype is None:
        trial.scatter()


class Trial:
    """A check for each kernel. Each starts from what the reference stored, so none needs another.

    Where a check is given a real call's arguments, it imitates all of them that a kernel may be compiled for: which
    options there are, dtypes, and the alignment of addresses and strides. It never reads their contents.
    """

    def __init__(
        self, backend: str, device: torch.device, layout: Layout, history: int = HISTORY, model: Context | None = None
    ) -> None:
        self._kernels, self._device, self._layout, self._history = kernels(backend), device, layout, history
        self._model, self._generator = model, torch.Generator().manual_seed(0)
        self._shift = 0 if model is None or model.shifts is None else _SHIFT
        self._batch = 1 if model is None else min(len(model.block_table), 2)
        self._states = self._tokens(history)
        for side in self._states:
            side[:, :, : self._shift] = 0  # These have no slot.
        self._rounding = torch.finfo(layout.dtype).eps

    @classmethod
    def like(cls, store: Store, context: Context | None = None, query: Tensor | None = None) -> "Trial":
        history = HISTORY if query is None else DECODE_HISTORY if query.shape[2] == 1 else LONG_STEP_HISTORY
        return cls(store.backend, store.pages.device, store.layout, history, context)

    @checking()
    def write(self, models: Pair | None = None) -> None:
        ours, theirs = self._sent_pages(0), self._stored(0)
        for start, stop in ((0, self._history - 3), (self._history - 3, self._history)):
            keys, values = (side[:, :, start:stop] for side in self._states)
            self._kernels.write(ours[0], _ending_at(ours[1], stop), *self._sent((keys, values), models))
            reference.write(theirs[0], _ending_at(theirs[1], stop), keys, values)
        self._compare_tokens("a prompt", ours, theirs)

    def decode(self, is_latent: bool = False) -> None:
        self._usual_step(1, is_latent)

    def prefill(self, is_latent: bool = False) -> None:
        self._usual_step(min(_LONG_STEP, self._history // 2), is_latent)

    @checking()
    def read(self, wanted: tuple[bool, bool] = (True, True)) -> None:
        stored = self._stored(self._history)
        ours = self._kernels.read(*self._like_the_model(*stored), wanted)
        for side, theirs in zip(ours, reference.read(*stored, wanted), strict=True):
            if theirs is not None:
                _compare("reading", side, theirs, 1e-5 + self._rounding)

    @checking()
    def scatter(self, models: tuple[Tensor, Tensor, Tensor] | None = None) -> None:
        (store, context), size = self._sent_pages(0), self._layout.page_tokens
        positions = torch.arange(self._history, device=self._device)
        slots = context.block_table[0, positions // size].long() * size + positions % size
        states = self._sent((side[0].transpose(0, 1) for side in self._states), models and models[1:])
        self._kernels.scatter(store, self._placed(slots, models and models[0]), *states)
        self._compare_tokens("scattering", (store, context), self._stored(self._history))

    @checking()
    def attend(self, query: Tensor, scoring: Scoring, new: Pair | None, own: Pair | None, return_lse: bool) -> None:
        """`new` is one token."""
        heads, group = query.shape[1], query.shape[1] // self._layout.heads
        # More than 64 rows all have one tiling.
        steps = min(query.shape[2], max(64 // group + 1, min(_LONG_STEP, 512 // group), 2))
        what, stored = "a long step" if own else "a decode step", self._stored(self._history - (new is not None))
        store, context = self._like_the_model(*stored)
        rows, tokens = self._query(heads, steps, scoring.is_latent).to(query.dtype), own and self._tokens(steps)
        options, newest = self._scoring(scoring, rows), [side[:, :, -1:] for side in self._states]
        sent = Scoring(*(self._placed(*pair) for pair in zip(options, scoring, strict=True)))
        given = new and self._sent(newest, new), tokens and self._sent(tokens, own), return_lse, Memo(self._kernels, {})
        ours = self._kernels.attend(store, context, context.exact, self._placed(rows, query), sent, *given)

        after = _moved(store, context, _HOST)
        theirs: Any = reference.attend(*after, after[1].exact, rows, options, None, tokens, True, Memo(reference, {}))
        tolerance = 6e-3 + max(self._rounding, torch.finfo(query.dtype).eps)
        _compare(what, ours[0] if return_lse else ours, theirs[0], tolerance)
        if return_lse:
            _compare(what, ours[1], theirs[1], tolerance)
        if new is not None:
            reference.write(*stored, *newest)
            self._compare_tokens(what, after, stored, 4 * TILE)

    def _usual_step(self, steps: int, is_latent: bool) -> None:
        query, pair = self._query(4 * self._layout.heads, steps, is_latent).to(self._layout.dtype), self._tokens(steps)
        scoring = Scoring(1.0, causal_window=1 << 30, is_latent=is_latent)
        self.attend(query, scoring, pair if steps == 1 else None, None if steps == 1 else pair, False)

    def _query(self, heads: int, steps: int, is_latent: bool) -> Tensor:
        """Its heads favour in turn the oldest token and the newest, which are the likeliest to be missed."""
        keys = (torch.cat(self._states, 3) if is_latent else self._states[0]).float()
        index, width = torch.arange(heads), keys.shape[3]
        favoured = keys[:, index // (heads // self._layout.heads), torch.tensor([self._shift, -1])[index % 2], None]
        return self._random(heads, steps, width) + 4 * width**-0.5 * favoured

    def _scoring(self, model: Scoring, query: Tensor) -> Scoring:
        batch, heads, steps, width = query.shape
        uniform, columns = partial(torch.rand, generator=self._generator, dtype=torch.float32), self._history + 65
        _, softcap, sinks, mask, window, is_latent, chosen, *stand_ins = model
        if window:
            window = columns if self._model is None or window >= self._model.columns else self._history - TILE
        if mask is not None:
            varies = [size > 1 and stride > 0 for size, stride in zip(mask.shape, mask.stride(), strict=True)]
            noise = uniform(batch, heads if varies[1] else 1, steps if varies[2] else 1, columns)
            mask = noise > 0.1 if mask.dtype == torch.bool else noise.where(noise > 0.1, -torch.inf).to(mask.dtype)
        if chosen is not None:
            chosen = uniform(batch, chosen.shape[1], steps, self._history + 2).argsort()[..., :-TILE].int() - 2
        stand_ins = [
            None if given is None else (0.5 + uniform(heads)) * _static_scale(side.code_type)
            for given, side in zip(stand_ins, self._layout.sides, strict=True)
        ]
        sinks = None if sinks is None else (5 + uniform(heads)).to(sinks.dtype)
        return Scoring(width**-0.5, softcap and 5.0, sinks, mask, window, is_latent, chosen, *stand_ins)

    def _compare_tokens(
        self, what: str, ours: tuple[Store, Context], theirs: tuple[Store, Context], newest: int | None = None
    ) -> None:
        """By their errors: a centre's last bit depends on the order of a sum, and may tip a page's codes."""
        origin = max(self._history - (newest or self._history), 0)
        reads = (
            reference.read(store, context._replace(origin=origin, columns=self._history - origin), (True, True))
            for store, context in (_moved(*ours, _HOST), theirs)
        )
        for given, *sides in zip(self._states, *reads, strict=True):
            errors, expected = ((side.float() - given[:, :, origin:]).norm(dim=-1) for side in sides)
            if not (errors.amax() <= 1.5 * expected.amax() and errors.mean() <= 1.05 * expected.mean()):
                raise ArithmeticError(f"{what} stores other tokens than the reference")

    def _stored(self, count: int) -> tuple[Store, Context]:
        """A store on the host that holds the first `count` tokens, and the context of them all."""
        store, context = empty_sequences(self._layout, "reference", _HOST, self._history + 65, self._batch)
        if self._shift:
            context = context._replace(shifts=torch.full((self._batch,), self._shift, dtype=torch.int32))
        reference.write(store, context._replace(length=count), *(side[:, :, :count] for side in self._states))
        return store, context._replace(length=self._history)

    def _sent_pages(self, count: int) -> tuple[Store, Context]:
        return self._like_the_model(*self._stored(count))

    def _like_the_model(self, store: Store, context: Context) -> tuple[Store, Context]:
        """A copy on the device."""
        store, context = _moved(store, context, self._device)
        if (model := self._model) is None:
            return store, context
        length: Any = context.length
        if isinstance(model.length, Tensor):
            length = self._placed(torch.full((self._batch,) * model.length.ndim, length), model.length)
        table, shifts = self._placed(context.block_table, model.block_table), self._placed(context.shifts, model.shifts)
        exact = (
            context.exact
            and model.exact
            and context.exact._replace(marks=self._placed(context.exact.marks, model.exact.marks))
        )
        return store, context._replace(block_table=table, length=length, shifts=shifts, exact=exact)

    def _tokens(self, count: int) -> Pair:
        keys, values = (self._random(self._layout.heads, count, side.width) for side in self._layout.sides)
        return keys.to(self._layout.dtype), values.to(self._layout.dtype)

    def _random(self, heads: int, tokens: int, width: int) -> Tensor:
        """With an offset in each channel, so that centres are used."""
        numbers = partial(torch.randn, generator=self._generator, dtype=torch.float32, device=_HOST)
        return numbers(self._batch, heads, tokens, width) + numbers(width) / 2

    def _sent(self, sides: Iterable[Tensor], models: Pair | None) -> Pair:
        keys, values = map(self._placed, sides, models or (None, None))
        return keys, values

    def _placed(self, data: Any, model: Any) -> Any:
        """A copy on the device, whose address and, for states, strides equal those of `model` modulo 16."""
        if not isinstance(data, Tensor):
            return data
        if model is None:
            return data.to(self._device)
        strides: list[int] = []
        size = 1
        for axis in reversed(range(data.ndim)):
            if data.is_floating_point() and strides:
                size += (model.stride(axis) * (model.shape[axis] > 1) - size) % 16
            strides.insert(0, size)
            size *= data.shape[axis]
        start = model.data_ptr() % 16 // data.itemsize
        memory = torch.empty(start + size, dtype=data.dtype, device=self._device)
        return memory.as_strided(data.shape, strides, start).copy_(data)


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
            constants += [_static_scale(side.code_type), 0.0]
    rows = torch.tensor([constants] * layout.heads, dtype=torch.float32, device=device) if constants else None
    count = batch * -(-tokens // layout.page_tokens)
    store = Store(layout, empty_pages(layout, count, device).fill_(0xFF), rows, backend)
    table = torch.arange(count, dtype=torch.int32, device=device).flip(0).view(batch, -1)
    exact = empty_exact(layout, table.new_tensor([[0, 0, row, row] for row in range(batch)]))
    return store, Context(table, tokens, tokens, 0, tokens, exact)


def _static_scale(code_type: CodeType) -> float:
    return 2.0 ** round(log2(4 / code_type.highest))


def _ending_at(context: Context, length: int) -> Context:
    return context._replace(length=context.length.fill_(length) if isinstance(context.length, Tensor) else length)


def _moved(store: Store, context: Context, device: torch.device) -> tuple[Store, Context]:
    """A copy."""

    def moved(part: Any) -> Any:
        return part.to(device, copy=True) if isinstance(part, Tensor) else part

    exact = context.exact and Exact(*map(moved, context.exact))
    return Store(*map(moved, store)), Context(*map(moved, context))._replace(exact=exact)


def _compare(what: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    """Row by row, against the largest: a row may cancel to nearly nothing."""
    error = (ours.cpu().float() - theirs.float()).norm(dim=-1).max() / theirs.float().norm(dim=-1).max()
    if not error <= tolerance:
        raise ArithmeticError(f"{what} differs from the reference by {error:.2g}, where {tolerance:.2g} is allowed")
