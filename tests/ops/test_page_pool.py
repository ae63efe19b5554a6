import itertools

import pytest
import torch

from hf_quant_cache import ops
from hf_quant_cache.ops import PagePool

from .cases import CODES, Case, assert_rows_close, exact_attention, round_trip

GROUP = 3


class Batch:
    """Ragged sequences in shuffled pages of a pool whose other bytes read as NaN."""

    def __init__(self, backend, lengths, page_tokens=16, width=64, code="int8", scales="dynamic", dtype=torch.float32):
        case = Case(code, scales, dtype, len(lengths), 2, max(lengths), width, width)
        self.backend, self.states = backend, case.states()
        self.schemes = tuple(case.scheme(side) for side in self.states)
        columns = -(-max(lengths) // page_tokens)
        self.pages = len(lengths) * columns + 2
        self.pool = PagePool(
            *(self.pages, page_tokens, case.heads, width, code),
            dtype=dtype,
            device=backend.device,
            key_scales=self.schemes[0].scales,
            value_scales=self.schemes[1].scales,
        )
        assert self.pool.backend == backend.name
        self.pool._store.pages.fill_(0xFF)
        table = torch.randperm(self.pages, dtype=torch.int32)[2:].view(len(lengths), columns)
        positions = torch.arange(max(lengths))
        self.seen = positions < torch.tensor(lengths)[:, None]
        slots = table[:, positions // page_tokens] * page_tokens + positions % page_tokens
        self.table, self.lengths = table.to(backend.device), torch.tensor(lengths, device=backend.device).int()
        tokens = (side.transpose(1, 2)[self.seen].to(backend.device) for side in self.states)
        self.pool.append(*tokens, slots[self.seen].to(backend.device))
        self.exact = [round_trip(*pair, torch.float64) for pair in zip(self.states, self.schemes, strict=True)]
        spread = 4.0 ** torch.arange(case.heads).repeat_interleave(GROUP)[:, None]
        self.query = (1.5 * torch.randn(len(lengths), case.heads * GROUP, width) / spread).to(dtype)

    def attend(self, **options):
        options = {name: x.to(self.backend.device) if torch.is_tensor(x) else x for name, x in options.items()}
        return self.pool.attend(self.query.to(self.backend.device), self.table, self.lengths, **options)[:, None]

    def expected(self, seen=None, **options):
        seen = self.seen if seen is None else seen
        return exact_attention(self.query[:, :, None], *self.exact, seen[:, None, None], **options)

    def memory(self):
        return self.pool._store.pages.flatten(1).cpu().clone()


def assert_matches_contiguous_storage(batch):
    device, tokens = batch.backend.device, batch.seen.shape[1]
    states = [side.to(device) for side in batch.states]
    store = ops.allocate(batch.schemes, *states, len(batch.seen), 128 * -(-tokens // 128))
    context = ops.Context(torch.arange(len(batch.seen), device=device).int()[:, None], tokens, tokens, 0, tokens)
    ops.write(store, context, *states)
    context, scoring = context._replace(length=batch.lengths.long()), ops.Scoring(batch.query.shape[2] ** -0.5)
    contiguous_output = ops.attend(store, context, batch.query[:, :, None].to(device), scoring)
    assert_rows_close(batch.attend(), contiguous_output.cpu().double(), batch.backend)
    paged = batch.pool.dequantize(batch.table, batch.lengths)
    for ours, contiguous in zip(paged, ops.read(store, context), strict=True):
        assert torch.equal(ours[:, :, :tokens], contiguous)
        assert not ours[:, :, tokens:].any()


FORMATS = list(itertools.product(CODES, ["dynamic", "static"]))
SHAPES = list(itertools.product([16, 32, 256], [64, 128, 256]))


@pytest.mark.parametrize(("page_tokens", "width"), SHAPES)
def test_every_page_and_head_size_around_page_edges(backend, page_tokens, width):
    lengths = [1, page_tokens - 1, page_tokens, page_tokens + 1, 0, 2 * page_tokens + 5]
    # The C kernels take every format. The others are slow or compile each one, so every shape gets another.
    formats = FORMATS if backend.name == "cpu" else [FORMATS[SHAPES.index((page_tokens, width)) % len(FORMATS)]]
    for code, scales in formats:
        chosen = lengths[3:4] if backend.is_interpreted else lengths
        batch = Batch(backend, chosen, page_tokens, width, code, scales, torch.bfloat16)
        assert_rows_close(batch.attend(), batch.expected(), backend)
        if not backend.is_interpreted:
            assert_matches_contiguous_storage(batch)


@pytest.mark.parametrize("code", CODES)
def test_each_query_head_takes_its_own_scales(backend, code):
    batch = Batch(backend, [40, 7 if backend.is_interpreted else 1500], code=code, scales="static")
    factors = 0.25 + 2 * torch.rand(2, 2 * GROUP)
    qk_scale, v_scale = factors * torch.tensor([scheme.scales for scheme in batch.schemes]).repeat_interleave(GROUP, 1)
    output = batch.attend(qk_scale=qk_scale, v_scale=v_scale, softcap=30.0)
    batch.query = batch.query * factors[0, :, None]
    assert_rows_close(output, batch.expected(softcap=30.0) * factors[1, :, None], backend)


def test_window_and_sinks(backend):
    batch, sinks = Batch(backend, [50, 9]), torch.randn(2 * GROUP)
    seen = batch.seen & (torch.arange(50) >= torch.tensor([[30], [0]]))
    output = batch.attend(window=20, sinks=sinks, scale=0.2)
    assert_rows_close(output, batch.expected(seen, sinks=sinks, scale=0.2), backend)


def test_slots_outside_the_pool_are_dropped(backend):
    batch = Batch(backend, [5])
    before, size = batch.memory(), batch.pages * 16
    slots = torch.tensor([-1, -17, size, size + 15, 2**32, 2**36 + 3, 2**62, -(2**63)], device=backend.device)
    states = torch.ones(len(slots), 2, 64, device=backend.device)
    batch.pool.append(states, states, slots)
    batch.pool.append(states[:0], states[:0], slots[:0])
    assert torch.equal(batch.memory(), before)
    batch.pool.append(states[:1], states[:1], slots[2:3] - 1)
    assert (batch.memory() != before).any(1).nonzero().flatten().tolist() == [batch.pages - 1]


def test_entries_and_lengths_out_of_range_see_nothing_outside_the_pool(backend):
    batch = Batch(backend, [64, 64, 64])
    batch.table[0, 1], batch.table[0, 2], batch.table[0, 3] = -1, batch.pages, 2**31 - 1
    batch.lengths[1], batch.lengths[2] = 10**6, -3
    batch.seen[0, 16:] = batch.seen[2] = False
    assert_rows_close(batch.attend(), batch.expected(), backend)


def test_a_copied_page_brings_its_scales(native):
    batch = Batch(native, [16, 16])
    sources, targets = batch.table[:, 0].long().cpu().split(1)
    batch.pool.copy_pages(sources, targets)
    for side in batch.pool.dequantize(batch.table, batch.lengths):
        assert torch.equal(side[0], side[1])


def test_a_pool_holds_a_byte_per_element_and_four_per_dynamic_scale():
    assert PagePool(10, 16, 2, 64, key_scales=0.1, value_scales=[0.1, 0.2]).nbytes == 10 * 16 * 2 * 2 * 64
    assert PagePool(10, 16, 2, 64).nbytes == 10 * 16 * 2 * 2 * 68


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph():
    pool = PagePool(4, 16, 2, 64, device="cuda")
    table, slots = torch.tensor([[3, 1]], device="cuda").int(), torch.tensor([48], device="cuda")
    lengths, states = torch.ones_like(slots), torch.ones(1, 2, 64, dtype=torch.bfloat16, device="cuda")

    def step():
        pool.append(states * 0, states, slots)
        return pool.attend(states, table, lengths)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    slots += 1
    lengths += 1
    states *= 3
    graph.replay()
    torch.testing.assert_close(output, torch.full_like(output, 2.0), rtol=0.02, atol=0)


TABLE, LENGTHS, STATES = torch.zeros(1, 2, dtype=torch.int32), torch.tensor([3]), torch.zeros(1, 2, 64).bfloat16()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda pool: PagePool(4, 24, 2, 64), "multiple of 16"),
        (lambda pool: PagePool(0, 16, 2, 64), "`pages` must be a positive"),
        (lambda pool: PagePool(4, 16, 2, 64, "int7"), "Unknown cache dtype"),
        (lambda pool: PagePool(4, 16, 2, 64, key_scales=[1.0, 0.0]), "positive, finite"),
        (lambda pool: PagePool(4, 16, 2, 64, value_scales=[1.0] * 3), "1 or 2"),
        (lambda pool: pool.append(STATES, STATES, LENGTHS.int()), "slots must be int64"),
        (lambda pool: pool.append(STATES, STATES[..., :32], LENGTHS), r"values must be \[1, 2, 64\]"),
        (lambda pool: pool.append(STATES.float(), STATES, LENGTHS), "keys must be"),
        (lambda pool: pool.attend(STATES, TABLE.long(), LENGTHS), "block table must be int32"),
        (lambda pool: pool.attend(STATES, TABLE, LENGTHS.repeat(2)), "lengths must be"),
        (lambda pool: pool.attend(STATES[:, :1], TABLE, LENGTHS), "does not fit"),
        (lambda pool: pool.attend(STATES, TABLE, LENGTHS, window=0), "`window`"),
        (lambda pool: pool.attend(STATES, TABLE, LENGTHS, qk_scale=torch.ones(3)), "each of the 2 query heads"),
        (lambda pool: pool.attend(STATES, TABLE, LENGTHS, v_scale=torch.ones(2)), "one for each token"),
        (lambda pool: pool.copy_pages(LENGTHS, LENGTHS + 1), "each below 4"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(PagePool(4, 16, 2, 64, key_scales=1.0))
