"""Random steps, crops, forks and assignments, on our caches and on `DynamicCache`s that are fed the same states."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from transformers import AttentionInterface, DynamicCache

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..ops.cases import assert_rows_close, exact_attention

LIMIT = 900
# The most that a token of these states errs by, as a share of its length. Another token in its place errs by about 1.
ROUNDING = {"int8": 0.012, "int8/int4": 0.17, "int4": 0.17, "fp8": 0.07, "static": 0.05}


@dataclass
class Holder:
    """The plain cache keeps every token, so it can tell what any window should hold."""

    ours: CompressedTensorsCache
    plain: DynamicCache
    batch: int = 2
    length: int = 0
    recorded_from: int | None = None
    was_full: bool = False
    last_read: list | None = None


class BothCaches(RuleBasedStateMachine):
    """Rules act on the first holder. The others are its forks or its parents, and must not notice."""

    def __init__(self, backend, options):
        super().__init__()
        self.backend, self.options = backend, options

    @initialize(code=st.sampled_from(["int8", *ROUNDING]), window=st.sampled_from([2, 20, 112, 130]))
    def start(self, code, window):
        torch.manual_seed(0)
        code = code if self.backend.name == "cpu" else "int8"  # Few kernels to compile.
        self.windows, self.rounding = [None, window], ROUNDING[code]
        scales = [[0.05, 0.06]] * 2 if code == "static" else None
        code, _, value_code = code.replace("static", "int8").partition("/")
        layers = [["full_attention", None, 1], ["sliding_attention", window, 1]]
        config = Config(code, scales, scales, layers=layers, value_dtype=value_code or None)
        self.holders = [Holder(CompressedTensorsCache(config, **self.options), DynamicCache())]

    @property
    def now(self):
        return self.holders[0]

    def assert_rounded(self, ours, theirs):
        assert ours.shape == theirs.shape
        assert ((ours.cpu() - theirs).norm(dim=-1) <= self.rounding * theirs.norm(dim=-1)).all()

    def new_states(self, tokens):
        return torch.randn(self.now.batch, 2, tokens, 32) + 0.5, torch.randn(self.now.batch, 2, tokens, 24) - 0.5

    @rule(
        tokens=st.sampled_from([1, 1, 3, 16, 17, 111, 300]), attends=st.booleans(), repeats=st.sampled_from([1, 1, 3])
    )
    def append(self, tokens, attends, repeats):
        for _ in range(min(repeats, (LIMIT - self.now.length) // tokens)):
            for index, window in enumerate(self.windows):
                self.step(index, window, tokens, attends)
            self.now.length += tokens

    def step(self, index, window, tokens, attends):
        now, states = self.now, self.new_states(tokens)
        columns, origin = now.ours.get_mask_sizes(tokens, index)
        returned = now.ours.update(*(side.to(self.backend.device) for side in states), index)
        first = max(now.length - window + 1, 0) if window else 0
        expected = [side[:, :, first:] for side in now.plain.update(*states, index)]
        if attends and now.length:
            query, before = torch.randn(now.batch, 2, tokens, 32), now.ours.layers[index].ledger.fused_calls
            output, _ = AttentionInterface()["sdpa"](
                None, query.to(self.backend.device), *returned, None, is_causal=False
            )
            assert now.ours.layers[index].ledger.fused_calls == before + 1
        seen = [side[:, :, first - origin : now.length + tokens - origin].cpu() for side in returned]
        for ours, whole, theirs, new in zip(seen, returned, expected, states, strict=True):
            assert whole.shape[2] == columns
            self.assert_rounded(ours, theirs)
            assert torch.equal(ours[:, :, -tokens:], new) == (tokens > 16 or not now.length)
        if attends and now.length:
            assert_rows_close(output, exact_attention(query, *(side.double() for side in seen)), self.backend)

    @precondition(lambda self: self.now.length and self.now.recorded_from is None)
    @rule()
    def record(self):
        self.now.ours.activate_past_recording()
        self.now.recorded_from = self.now.length

    @precondition(lambda self: self.now.length)
    @rule(tokens=st.sampled_from([0, 1, 5, 60, 200, 10_000]))
    def crop(self, tokens):
        now, tokens = self.now, min(tokens, self.now.length)
        try:
            now.ours.crop(-tokens)
        except ValueError:  # Allowed only for tokens that nobody asked it to keep.
            is_recorded = now.recorded_from is not None and now.length - tokens >= now.recorded_from
            assert not is_recorded or ("max_cache_len" in self.options and tokens > 96)
            assert now.was_full
            return
        now.plain.crop(-tokens)
        now.length -= tokens
        if now.recorded_from is not None:
            now.recorded_from = now.length
        if now.length == 0:
            now.plain = DynamicCache()

    @precondition(lambda self: self.now.length)
    @rule(data=st.data(), operation=st.sampled_from(["reorder_cache", "batch_select_indices"]))
    def select(self, data, operation):
        rows = torch.tensor(data.draw(st.lists(st.integers(0, self.now.batch - 1), min_size=1, max_size=3)))
        getattr(self.now.ours, operation)(rows.to(self.backend.device))
        getattr(self.now.plain, operation)(rows)
        self.now.batch = len(rows)

    @precondition(lambda self: self.now.length and self.now.batch < 3)
    @rule()
    def repeat(self):
        for cache in (self.now.ours, self.now.plain):
            cache.batch_repeat_interleave(2)
        self.now.batch *= 2

    @precondition(lambda self: self.now.length > 300)
    @rule(batch=st.integers(1, 2))
    def reset(self, batch):
        now = self.now
        now.ours.reset()
        now.plain, now.batch, now.length = DynamicCache(), batch, 0
        if now.recorded_from is not None:
            now.recorded_from = 0

    @precondition(lambda self: self.now.length)
    @rule(index=st.integers(0, 1), sides=st.sampled_from([["keys"], ["values"], ["values", "keys"]]))
    def assign(self, index, sides):
        ours, plain = self.now.ours.layers[index], self.now.plain.layers[index]
        held = ours.keys.shape[2]
        for name, states in zip(("keys", "values"), self.new_states(held), strict=True):
            if name in sides:
                setattr(ours, name, states.to(self.backend.device))
                getattr(plain, name)[:, :, self.now.length - held :] = states
        self.now.ours.stats()  # One side alone waits for the other until the cache is used.
        if index and self.now.recorded_from is not None:
            self.now.recorded_from = self.now.length

    @precondition(lambda self: self.now.length and len(self.holders) < 4)
    @rule(how=st.sampled_from([CompressedTensorsCache.fork, CompressedTensorsCache.fork, copy.deepcopy]))
    def fork(self, how):
        self.holders.append(copy.deepcopy(self.now, {id(self.now.ours): how(self.now.ours)}))

    @precondition(lambda self: len(self.holders) > 1)
    @rule(drops=st.booleans())
    def turn_to_another(self, drops):
        self.holders = self.holders[1:] + ([] if drops else self.holders[:1])

    @precondition(lambda self: self.now.length)
    @rule()
    def save_and_load(self):
        before = self.read(self.now)
        with tempfile.TemporaryDirectory() as folder:
            self.now.ours.save(Path(folder) / "cache")
            self.now.ours = CompressedTensorsCache.load(Path(folder) / "cache", self.backend.device)
        self.now.recorded_from = None
        assert all(
            torch.equal(new, old[:, :, -new.shape[2] :]) for new, old in zip(self.read(self.now), before, strict=True)
        )

    def read(self, holder):
        return [side for layer in holder.ours.layers for side in (layer.keys, layer.values)] if holder.length else []

    @invariant()
    def both_hold_the_same(self):
        now = self.now
        now.was_full |= now.length >= self.windows[1]
        now.last_read = self.read(now)
        assert [now.ours.get_seq_length(index) for index in range(2)] == [now.length] * 2
        plain = [side for layer in now.plain.layers for side in (layer.keys, layer.values)]
        for ours, theirs, window in zip(now.last_read, plain, np.repeat(self.windows, 2), strict=False):
            assert ours.shape[2] >= min(now.length, window - 1) if window else ours.shape[2] == now.length
            self.assert_rounded(ours, theirs[:, :, now.length - ours.shape[2] :])

    @invariant()
    def the_others_are_untouched(self):
        for holder in self.holders[1:]:
            assert all(map(torch.equal, self.read(holder), holder.last_read))

    @invariant()
    def no_page_leaks_or_has_two_places(self):
        held = [layer.sequences for holder in self.holders for layer in holder.ours.layers if layer.sequences]
        for pool in {sequences.pool for sequences in held if sequences.counter is None}:
            tables = [sequences.table for sequences in held if sequences.pool is pool]
            assert {table for table in pool.tables if (table.entries >= 0).any()} <= set(tables)
            assert pool.holders == len(tables)
            places = {
                (page, table.first + column)
                for table in tables
                for (_, column), page in np.ndenumerate(table.entries)
                if page >= 0
            }
            assert len(places) == len({page for page, _ in places})
            assert all(page < len(pool.store.pages) for page, _ in places)


@pytest.mark.parametrize("options", [{}, {"offloading": True}, {"max_cache_len": LIMIT}], ids=str)
@torch.no_grad()  # As in `generate`, where repeated steps skip their checks.
def test_any_sequence_of_operations(native, options):
    examples = 15 if options.get("offloading") or native.name == "triton" else 70
    run_state_machine_as_test(
        lambda: BothCaches(native, options), settings=settings(max_examples=examples, stateful_step_count=30)
    )
