"""Stores filled with known states, what those should read as, and attention over them in float64."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from hypothesis import strategies as st

from hf_quant_cache import formats, ops
from hf_quant_cache.formats import CODE_TYPES, MODEL_DTYPES, STORED_TYPES, Scheme
from hf_quant_cache.ops.layout import CENTRED_PAGE_TOKENS, FIRST_TOKENS, RECENT_TOKENS
from hf_quant_cache.ops.tokens import centres_of

CODES = list(CODE_TYPES)
NARROW_CODES = ["int5", "int3", "int2", "int1"]  # Only with dynamic scales.


@dataclass
class Case:
    code: str = "int8"
    scales: str = "dynamic"  # or "balanced", "static" or "asymmetric"
    dtype: torch.dtype = torch.float32
    batch: int = 2
    heads: int = 2
    tokens: int = 150
    key_width: int = 64
    value_width: int = 64
    window: int | None = None
    page_tokens: int = 64
    seed: int = 0
    padding: int | None = None  # With it, dynamic integers have centres and exact tokens, and this much padding.
    value_code: str | None = None

    def lean(self, backend, batch=1):
        """For a test that is not about heads or sequences: Triton's interpreter takes each one by itself."""
        return replace(self, heads=1, batch=batch) if backend.is_interpreted else self

    def states(self):
        """Keys and values with very different heads, so that a swapped head shows, and a mean that drifts."""
        torch.manual_seed(self.seed)
        spread = 4.0 ** torch.arange(self.heads).view(-1, 1, 1)
        per_token = 0.5 + torch.rand(self.batch, self.heads, self.tokens, 1)
        drift = (torch.arange(self.tokens)[:, None] / 90).cos()
        keys, values = (
            torch.randn(self.batch, self.heads, self.tokens, width) * per_token + drift * torch.randn(width)
            for width in (self.key_width, self.value_width)
        )
        return (keys * spread).to(self.dtype), (values / spread).to(self.dtype)

    def scheme(self, states, code=None):
        code_type = STORED_TYPES[code or self.code]
        if self.scales == "balanced" and code_type.is_integer:
            balance = 0.6 + torch.rand(
                self.heads, states.shape[3], generator=torch.Generator().manual_seed(len(code or ""))
            )
            return Scheme(code_type, balance=tuple(map(tuple, balance.tolist())))
        if self.scales in ("dynamic", "balanced") or code_type.name in NARROW_CODES:
            return Scheme(code_type)
        # A little too small: saturation is routine with static scales.
        scales = (0.8 * states.float().abs().amax((0, 2, 3)) / code_type.highest).clamp(min=1e-7)
        zeros = tuple((7.0 - 9 * head) // (16 if code_type.bits == 4 else 1) for head in range(self.heads))
        return Scheme(code_type, tuple(scales.tolist()), zeros if self.scales == "asymmetric" else None)

    def empty(self, backend, states):
        """A store whose bytes all read as NaN, the context of all the tokens, and the schemes.

        Pages are shuffled and, as in serving, not adjacent. Under a window the table is a ring that wraps.
        """
        keys, values = (side.to(backend.device) for side in states)
        schemes = self.scheme(keys), self.scheme(values, self.value_code)
        window = min(self.window or self.tokens, self.tokens)
        entries = min(-(-self.tokens // self.page_tokens), -(-window // self.page_tokens) + 2)
        pages, centred = self.batch * entries + 3, self.padding is not None and self.page_tokens in CENTRED_PAGE_TOKENS
        store = ops.allocate(schemes, keys, values, 2 * pages, self.page_tokens, centred)
        assert store.backend == backend.name
        store = store._replace(pages=store.pages.fill_(0xFF)[1::2])
        shuffled = torch.randperm(pages, generator=torch.Generator().manual_seed(self.seed))
        table, exact = shuffled[:-3].view(self.batch, -1).to(backend.device, torch.int32), None
        if store.layout.centre_dtype is not None:
            firsts, recents = (
                keys.new_full((count, self.heads, rows, store.layout.exact_width), -1, dtype=torch.int16)
                for count, rows in ((2 * self.batch + 2, FIRST_TOKENS), (self.batch, RECENT_TOKENS))
            )
            marks = [[self.padding, 0, row + 1, self.batch - 1 - row] for row in range(self.batch)]
            exact = ops.Exact(firsts[::2], recents, table.new_tensor(marks))
        return store, ops.Context(table, self.tokens, window, self.tokens - window, window, exact), schemes

    def filled(self, backend, states=None, tests_writing=True):
        """A store, its context, and the float64 keys and values that its columns stand for.

        Writing takes Triton's interpreter longer than attending, so a test may leave it to the reference there.
        """
        states = states or self.states()
        store, context, schemes = self.empty(backend, states)
        writer = store._replace(backend="reference") if backend.is_interpreted and not tests_writing else store
        ops.write(writer, context, *(side.to(backend.device) for side in states))
        return store, context, expected_states(store, context, states, schemes)


def expected_states(store, context, states, schemes):
    """From the rule in `formats`. Only the centres are taken from the store, since their sums have no fixed order."""
    positions = torch.arange(context.origin, context.length)
    expected = []
    for side, all_states, scheme in zip(store.layout.sides, states, schemes, strict=True):
        centres = is_exact = None
        if context.exact is not None:
            first, recent_from = context.exact.marks[:, :2].cpu().T[..., None]
            table = context.block_table.cpu()
            pages = table[:, positions // store.layout.page_tokens % table.shape[1]]
            codes, scales = (part.cpu() for part in centres_of(store, side))
            centres = (codes[..., : side.width] * scales)[pages].transpose(1, 2)
            centres = centres.where((positions >= first + FIRST_TOKENS)[:, None, :, None], 0.0)
            is_exact = (positions >= recent_from.clamp(min=context.length - RECENT_TOKENS)) | (
                (positions - first) // FIRST_TOKENS == 0
            )
        expected.append(round_trip(all_states[:, :, positions], scheme, torch.float64, centres, is_exact))
    return expected


def round_trip(states, scheme, dtype, centres=None, is_exact=None):
    """Quantize by the rule in `formats`, and dequantize in `dtype`. `is_exact` `[batch, tokens]` keeps 16 bits."""
    if scheme.scales is not None:
        scale, zero = (
            torch.tensor(numbers).to(states.dtype).view(-1, 1, 1)
            for numbers in (scheme.scales, scheme.zero_points or (0.0,))
        )
        return formats.decode(formats.encode(states, scale, zero, scheme.code_type), scale.to(dtype), zero.to(dtype))
    rotation, offset = scheme.rotation(states.shape[-1]), torch.tensor(0.0)
    balance = torch.tensor(scheme.balance)[:, None] if scheme.balance else 1.0
    states = formats.rotate(states.float() * balance, rotation)
    if centres is not None:
        offset = centres.where(formats.is_narrower(states - centres, states), 0.0)
    codes, scale, zero = formats.quantize_tokens(states - offset, scheme.code_type)
    rounded = formats.decode(codes, scale.to(dtype), zero.to(dtype)) + offset
    if is_exact is not None:
        codes, scale = formats.quantize_symmetric(states, torch.int16)
        rounded = (codes * scale.to(dtype)).where(is_exact[:, None, :, None], rounded)
    return formats.unrotate(rounded, rotation) / balance


def exact_attention(query, keys, values, *scoring, **options):
    weights = exact_scores(query, keys, *scoring, **options).softmax(-1)[..., : keys.shape[2]].nan_to_num(0.0)
    return _grouped_product(weights, values).transpose(1, 2)


def _grouped_product(rows, matrices):
    """Consecutive heads of `rows` share one of `matrices`."""
    return (rows.unflatten(1, (matrices.shape[1], -1)).flatten(2, 3) @ matrices).view(*rows.shape[:3], -1)


def exact_scores(query, keys, mask=None, scale=None, softcap=None, sinks=None):
    """`[batch, heads, query length, tokens]`, and then the sink."""
    scores = _grouped_product(query.cpu().double(), keys.mT) * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.double()
    if sinks is not None:
        scores = torch.cat([scores, sinks.double().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores


def has_coarse_weights(store, context):
    """Whether the C kernels may round queries or probabilities to one byte."""
    is_narrow = min(side.code_type.bits for side in store.layout.sides) < 8
    return store.backend == "cpu" and is_narrow and context.exact is not None and context.window >= 1024


def assert_rows_close(actual, expected, backend, coarse_weights=False):
    """Each output row by itself, so that a head with small values cannot hide behind one with large ones."""
    # Triton multiplies in float16, the C kernels in int16; then the output is rounded to its dtype.
    tolerance = {"reference": 1e-4, "cpu": 1e-3, "triton": 6e-3}[backend.name] + torch.finfo(actual.dtype).eps
    tolerance += 0.026 * coarse_weights
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected).norm(dim=-1)
    floor = 0.1 * expected.norm(dim=-1).amax(dim=(0, 1), keepdim=True)  # A row may cancel to nearly nothing.
    allowed = tolerance * torch.maximum(expected.norm(dim=-1), floor) + 1e-6 * (actual.dtype == torch.float16)
    assert (error <= allowed).all(), (error / allowed).max()


def calls_of(run):
    """The file of each of our Python calls that `run` makes."""
    files = []
    sys.setprofile(lambda frame, event, _: files.append(Path(frame.f_code.co_filename)) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return [file for file in files if file.is_relative_to(Path(ops.__file__).parent)]


def offset(tensor):
    """The same, at an address that is not aligned."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


WIDTHS = st.sampled_from([8, 20, 32, 64, 64, 80, 96, 128, 256, 512])

cases = st.builds(
    Case,
    code=st.sampled_from(["int8", "int4", *CODES, *NARROW_CODES]),
    scales=st.sampled_from(["dynamic", "dynamic", "balanced", "static", "asymmetric"]),
    dtype=st.sampled_from(MODEL_DTYPES),
    batch=st.integers(1, 2),
    heads=st.integers(1, 3),
    tokens=st.sampled_from([1, 15, 17, 63, 128, 131, 257, 530]),
    key_width=WIDTHS,
    value_width=WIDTHS,
    window=st.sampled_from([None, None, 5, 100]),
    page_tokens=st.sampled_from([64, 64, 64, 16, 32, 256]),
    seed=st.integers(0, 1000),
    padding=st.sampled_from([0, 14, 62, 120, None]),
)


def examples_for(backend):
    """The interpreter is slow, and on a GPU each example compiles kernels."""
    return 12 if backend.name == "triton" else 120
