"""Random steps, interrupts, crops, forks, stacks and assignments, on our caches and on plain lists of tensors."""

import copy
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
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
from torch.nn.functional import pad
from transformers import AttentionInterface

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..ops.cases import assert_rows_close, exact_attention

LIMIT = 900
# The most that a token of these states errs by, as a share of its length. Another token in its place errs by about 1.
ROUNDING = {"int8": 0.012, "int8/int4": 0.17, "int4": 0.17, "fp8": 0.07, "static": 0.05}
LAYERS = 4  # Two that grow and two that slide.


@dataclass
class Holder:
    ours: CompressedTensorsCache
    # The keys, then the values, of each layer in turn: every token, and zeros for a stack's padding.
    plain: list = field(default_factory=list)
    batch: int = 2
    length: int = 0
    recorded_from: int | None = None
    was_full: bool = False
    last_read: list | None = None


class BothCaches(RuleBasedStateMachine):
    """Rules act on the first holder. The others are its forks or its parents, and must not notice."""

    def __init__(self, backend, options):
        super().__init__()
        self.backend, self.options, self.holders, self.pools = backend, options, [], set()

    @initialize(code=st.sampled_from(["int8", *ROUNDING]), window=st.sampled_from([2, 20, 112, 130]))
    def start(self, code, window):
        torch.manual_seed(0)
        code = code if self.backend.name == "cpu" else "int8"  # Few kernels to compile.
        self.windows, self.rounding = [None, window] * 2, ROUNDING[code]
        scales = [[0.05, 0.06]] * LAYERS if code == "static" else None
        code, _, value_code = code.replace("static", "int8").partition("/")
        layers = [["full_attention", None, 1], ["sliding_attention", window, 1]] * 2
        config = Config(code, scales, scales, layers=layers, value_dtype=value_code or None)
        self.holders = [Holder(CompressedTensorsCache(config, **self.options))]

    @property
    def now(self):
        return self.holders[0]

    def assert_rounded(self, ours, theirs):
        assert ours.shape == theirs.shape
        assert ((ours.cpu() - theirs).norm(dim=-1) <= self.rounding * theirs.norm(dim=-1)).all()

    def new_states(self, tokens):
        return torch.randn(self.now.batch, 2, tokens, 32) + 0.5, torch.randn(self.now.batch, 2, tokens, 24) - 0.5

    @rule(
        tokens=st.sampled_from([1, 1, 3, 16, 17, 111, 300]),
        attends=st.booleans(),
        is_a_call=st.booleans(),
        repeats=st.sampled_from([1, 1, 3]),
        order=st.permutations(range(LAYERS)),
    )
    def append(self, tokens, attends, is_a_call, repeats, order):
        now = self.now
        for _ in range(min(repeats, (LIMIT - now.length) // tokens)):
            with now.ours._one_call() if is_a_call else nullcontext():
                grown = {index: self.step(index, tokens, attends) for index in order}
            now.plain, now.length = [side for index in range(LAYERS) for side in grown[index]], now.length + tokens

    @rule(tokens=st.sampled_from([1, 16, 111, 300]), attends=st.booleans(), layers=st.integers(1, LAYERS))
    def interrupt(self, tokens, attends, layers):
        before = self.read(self.now)
        if self.now.length + tokens <= LIMIT:
            with pytest.raises(KeyboardInterrupt), self.now.ours._one_call():
                for index in range(layers):
                    self.step(index, tokens, attends)
                raise KeyboardInterrupt
        assert all(map(torch.equal, self.read(self.now), before))

    def step(self, index, tokens, attends):
        now, states, window = self.now, self.new_states(tokens), self.windows[index]
        columns, origin = now.ours.get_mask_sizes(tokens, index)
        returned = now.ours.update(*(side.to(self.backend.device) for side in states), index)
        first = max(now.length - window + 1, 0) if window else 0
        past = now.plain[2 * index : 2 * index + 2] if now.length else [side[:, :, :0] for side in states]
        grown = [torch.cat(pair, 2) for pair in zip(past, states, strict=True)]
        if attends and now.length:
            query, before = torch.randn(now.batch, 2, tokens, 32), now.ours.layers[index].routes.fused
            output, _ = AttentionInterface()["sdpa"](
                None, query.to(self.backend.device), *returned, None, is_causal=False
            )
            assert now.ours.layers[index].routes.fused == before + 1
        seen = [side[:, :, first - origin : now.length + tokens - origin].cpu() for side in returned]
        now.ours.layers[index].routes.is_fused = True  # As if the kernel alone had read them.
        for ours, whole, theirs, new in zip(seen, returned, grown, states, strict=True):
            assert whole.shape[2] == columns
            self.assert_rounded(ours, theirs[:, :, first:])
            assert torch.equal(ours[:, :, -tokens:], new) == (tokens > 16 or not now.length)
        for row in range(now.batch) if attends and now.length else ():
            real = [side[row : row + 1, :, seen[0][row, 0].any(1)].double() for side in seen]
            assert_rows_close(output[row : row + 1], exact_attention(query[row : row + 1], *real), self.backend)
        return grown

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
        now.length -= tokens
        now.plain = [side[:, :, : now.length] for side in now.plain]
        if now.recorded_from is not None:
            now.recorded_from = now.length

    @precondition(lambda self: self.now.length)
    @rule(data=st.data(), operation=st.sampled_from(["reorder_cache", "batch_select_indices"]), by_layer=st.booleans())
    def select(self, data, operation, by_layer):
        now = self.now
        rows = torch.tensor(data.draw(st.lists(st.integers(0, now.batch - 1), min_size=1, max_size=3)))
        for target in now.ours.layers if by_layer and len(rows) == 1 else [now.ours]:
            getattr(target, operation)(rows.to(self.backend.device))
        now.plain, now.batch = [side[rows] for side in now.plain], len(rows)

    @precondition(lambda self: self.now.length and self.now.batch < 3)
    @rule()
    def repeat(self):
        self.now.ours.batch_repeat_interleave(2)
        self.now.plain, self.now.batch = [side.repeat_interleave(2, 0) for side in self.now.plain], 2 * self.now.batch

    @precondition(lambda self: self.now.length > 300)
    @rule(batch=st.integers(1, 2))
    def reset(self, batch):
        now = self.now
        now.ours.reset()
        now.plain, now.batch, now.length = [], batch, 0
        if now.recorded_from is not None:
            now.recorded_from = 0

    @precondition(lambda self: self.now.length)
    @rule(index=st.integers(0, 1), sides=st.sampled_from([["keys"], ["values"], ["values", "keys"]]))
    def assign(self, index, sides):
        now, ours = self.now, self.now.ours.layers[index]
        held = ours.keys.shape[2]
        for place, (name, states) in enumerate(zip(("keys", "values"), self.new_states(held), strict=True), 2 * index):
            if name in sides:
                kept, old = now.plain[place].split([now.length - held, held], 2)
                states *= old.any(3, keepdim=True)
                setattr(ours, name, states.to(self.backend.device))
                now.plain[place] = torch.cat([kept, states], 2)
        now.ours.stats()  # One side alone waits for the other until the cache is used.
        if index and now.recorded_from is not None:
            now.recorded_from = now.length

    @precondition(lambda self: self.now.length and len(self.holders) < 4)
    @rule(how=st.sampled_from([CompressedTensorsCache.fork, CompressedTensorsCache.fork, copy.deepcopy]))
    def fork(self, how):
        self.holders.append(copy.deepcopy(self.now, {id(self.now.ours): how(self.now.ours)}))

    @precondition(
        lambda self: all(each.length for each in self.holders) and sum(each.batch for each in self.holders) < 7
    )
    @rule()
    def stack(self):
        parts, length = self.holders, max(each.length for each in self.holders)
        sides = zip(
            *([pad(side, (0, 0, length - each.length, 0)) for side in each.plain] for each in parts), strict=True
        )
        stack = Holder(CompressedTensorsCache.stack([each.ours for each in parts]), list(map(torch.cat, sides)))
        stack.batch, stack.length, stack.was_full = len(stack.plain[0]), length, any(each.was_full for each in parts)
        self.holders = [stack, *parts[:3]]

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
        for new, old in zip(self.read(self.now), before, strict=True):
            assert torch.equal(new, old[:, :, -new.shape[2] :])

    def read(self, holder):
        sides = ((layer.keys, layer.values) for layer in holder.ours.layers if holder.length)
        return [side.clone() for pair in sides for side in pair]

    @invariant()
    def both_hold_the_same(self):
        now = self.now
        now.was_full |= now.length >= self.windows[1]
        now.last_read = self.read(now)
        assert [now.ours.get_seq_length(index) for index in range(LAYERS)] == [now.length] * LAYERS
        for ours, theirs, window in zip(now.last_read, now.plain, np.repeat(self.windows, 2), strict=False):
            assert ours.shape[2] >= min(now.length, window - 1) if window else ours.shape[2] == now.length
            self.assert_rounded(ours, theirs[:, :, now.length - ours.shape[2] :])

    @invariant()
    def the_others_are_untouched(self):
        for holder in self.holders[1:]:
            assert all(map(torch.equal, self.read(holder), holder.last_read))

    @invariant()
    def no_page_leaks_or_has_two_places(self):
        held = [each for holder in self.holders for each in holder.ours._owners.all() if each.table.first is not None]
        self.pools |= {sequences.pool for sequences in held}
        for pool in self.pools:
            tables = [sequences.table for sequences in held if sequences.pool is pool]
            if not tables and not any(pool.tables):
                assert not pool.references.any()
            elif tables:
                assert pool.tables == set(tables)
                entries = [table.between(table.first, table.first + table.entries.shape[1]) for table in tables]
                pages = np.concatenate([each[each >= 0] for each in entries])
                assert np.array_equal(np.bincount(pages, minlength=pool.capacity), pool.references)
                places = {
                    (page, table.first + column)
                    for table, rows in zip(tables, entries, strict=True)
                    for (_, column), page in np.ndenumerate(rows)
                    if page >= 0
                }
                assert len(places) == len({page for page, _ in places})

    def teardown(self):
        pools = {sequences.pool for holder in self.holders for sequences in holder.ours._owners.all()}
        for holder in self.holders:
            holder.ours.reset()
        assert "max_cache_len" in self.options or not any(pool.references.any() for pool in pools)


@pytest.mark.parametrize("options", [{}, {"offloading": True}, {"max_cache_len": LIMIT}], ids=str)
@torch.no_grad()  # As in `generate`, where steps take the short way.
def test_any_sequence_of_operations(native, options):
    examples = 15 if options.get("offloading") or native.name == "triton" else 30
    run_state_machine_as_test(
        lambda: BothCaches(native, options), settings=settings(max_examples=examples, stateful_step_count=30)
    )
