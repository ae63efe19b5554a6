"""Random appends and cache operations, on our cache and on a `DynamicCache` that is fed the same rounded states."""

import copy
import tempfile
from pathlib import Path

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
from hf_quant_cache.ops import overlay

from ..ops.cases import CODES, assert_rows_close, exact_attention, round_trip

LIMIT = 900


class BothCaches(RuleBasedStateMachine):
    """The plain cache keeps every token, so it can tell what any window should hold."""

    def __init__(self, backend, options):
        super().__init__()
        self.backend, self.options = backend, options

    @initialize(
        code=st.sampled_from(["int8", *CODES, "int8/int4"]),
        static=st.booleans(),
        window=st.sampled_from([2, 20, 112, 130]),
    )
    def start(self, code, static, window):
        torch.manual_seed(0)
        code, static = (code, static) if self.backend.name == "cpu" else ("int8", False)  # Few kernels to compile.
        code, _, value_code = code.partition("/")
        scales = [[0.02, 0.05]] * 2 if static and not value_code else None
        self.windows = [None, window]
        layers = [["full_attention", None, 1], ["sliding_attention", window, 1]]
        self.ours = CompressedTensorsCache(
            Config(code, scales, scales, layers=layers, value_dtype=value_code or None), **self.options
        )
        self.plain = DynamicCache()
        self.batch, self.length, self.recorded_from = 2, 0, None
        self.first, self.recent_from = 0, 0  # How many first tokens are exact, and where the recent ones start.

    def expected(self, index):
        """The plain cache holds each token rounded, and beside that as it reads while it is exact."""
        positions = torch.arange(self.plain.get_seq_length(index))[:, None]
        is_exact = ((positions < self.first) | (positions >= self.recent_from)) & self.ours.config._has_overlay
        sides = (side.chunk(2, -1) for side in (self.plain.layers[index].keys, self.plain.layers[index].values))
        return [exact.where(is_exact, rounded) for rounded, exact in sides]

    def rounded_and_exact(self, states, index):
        store = self.ours.layers[index].resident_store()
        centres = [rows[:, :, -1:].cpu() for rows in overlay.sides(store)] if store.overlay else [None] * 2
        for side, scheme, centre in zip(states, self.ours.config._schemes(index), centres, strict=True):
            kinds = None, torch.ones(side.shape[2], dtype=torch.bool)
            yield torch.cat([round_trip(side, scheme, torch.float32, centre, is_exact) for is_exact in kinds], -1)

    @rule(tokens=st.sampled_from([1, 1, 3, 16, 17, 111, 300]), attends=st.booleans())
    def append(self, tokens, attends):
        if self.length + tokens > LIMIT:
            return
        self.first = self.first if self.length else 4 * attends
        self.recent_from = max(min(self.recent_from, self.length), self.length + tokens - 20)
        for index, window in enumerate(self.windows):
            states = torch.randn(self.batch, 2, tokens, 24) + 1, torch.randn(self.batch, 2, tokens, 8) - 1
            columns, origin = self.ours.get_mask_sizes(tokens, index)
            returned = self.ours.update(*(side.to(self.backend.device) for side in states), index)
            if attends and self.length == 0:
                AttentionInterface()["sdpa"](None, returned[0][:, :, :1], *returned, None)
            self.plain.update(*self.rounded_and_exact(states, index), index)
            first = max(self.length - window + 1, 0) if window else 0
            expected = states if self.length == 0 else [side[:, :, first:] for side in self.expected(index)]
            if self.length and tokens <= 16:
                self.check_attention(returned, expected)
            for ours, theirs in zip(returned, expected, strict=True):
                assert ours.shape[2] == columns
                assert torch.equal(ours[:, :, first - origin : self.length + tokens - origin].cpu(), theirs)
        self.length += tokens

    def check_attention(self, returned, expected):
        query, before = torch.randn(self.batch, 2, 1, 24), self.ours.stats().fused_calls
        output, _ = AttentionInterface()["sdpa"](None, query.to(self.backend.device), *returned, None)
        assert self.ours.stats().fused_calls == before + 1
        assert_rows_close(output, exact_attention(query, *(side.double() for side in expected)), self.backend)

    @precondition(lambda self: self.length and self.recorded_from is None)
    @rule()
    def record(self):
        self.ours.activate_past_recording()
        self.recorded_from = self.length

    @precondition(lambda self: self.length)
    @rule(tokens=st.sampled_from([0, 1, 5, 60, 200, 10_000]))
    def crop(self, tokens):
        tokens = min(tokens, self.length)
        try:
            self.ours.crop(-tokens)
        except ValueError:  # Allowed only for tokens that nobody asked it to keep.
            is_recorded = self.recorded_from is not None and self.length - tokens >= self.recorded_from
            assert not is_recorded or ("max_cache_len" in self.options and tokens > 96)
            assert self.length >= self.windows[1] or self.was_full
            return
        self.plain.crop(-tokens)
        self.length -= tokens
        if self.recorded_from is not None:
            self.recorded_from = self.length
        if self.length == 0:
            self.plain = DynamicCache()

    @precondition(lambda self: self.length)
    @rule(data=st.data(), operation=st.sampled_from(["reorder_cache", "batch_select_indices"]))
    def select(self, data, operation):
        rows = torch.tensor(data.draw(st.lists(st.integers(0, self.batch - 1), min_size=1, max_size=3)))
        getattr(self.ours, operation)(rows.to(self.backend.device))
        getattr(self.plain, operation)(rows)
        self.batch = len(rows)

    @precondition(lambda self: self.length and self.batch < 3)
    @rule()
    def repeat(self):
        for cache in (self.ours, self.plain):
            cache.batch_repeat_interleave(2)
        self.batch *= 2

    @precondition(lambda self: self.length > 300)
    @rule(batch=st.integers(1, 2))
    def reset(self, batch):
        self.ours.reset()
        self.plain, self.batch, self.length = DynamicCache(), batch, 0
        if self.recorded_from is not None:
            self.recorded_from = 0

    @precondition(lambda self: self.length)
    @rule()
    def deep_copy(self):
        original, self.ours = self.ours, copy.deepcopy(self.ours)
        original.reset()

    @precondition(lambda self: self.length)
    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.ours.save(Path(folder) / "cache")
            self.ours = CompressedTensorsCache.load(Path(folder) / "cache", self.backend.device)
        self.recorded_from = None

    @invariant()
    def both_hold_the_same(self):
        self.was_full = getattr(self, "was_full", False) or self.length >= self.windows[1]
        for index, window in enumerate(self.windows):
            assert self.ours.get_seq_length(index) == self.length
            if self.length:
                ours, (keys, values) = self.ours.layers[index], self.expected(index)
                held = ours.keys.shape[2]
                assert held >= min(self.length, window - 1) if window else held == self.length
                assert torch.equal(ours.keys.cpu(), keys[:, :, self.length - held :])
                assert torch.equal(ours.values.cpu(), values[:, :, self.length - held :])


@pytest.mark.parametrize("options", [{}, {"offloading": True}, {"max_cache_len": LIMIT}], ids=str)
def test_any_sequence_of_operations(native, options):
    examples = 15 if options.get("offloading") or native.name == "triton" else 80
    run_state_machine_as_test(
        lambda: BothCaches(native, options), settings=settings(max_examples=examples, stateful_step_count=30)
    )
