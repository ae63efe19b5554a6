"""Stores filled with known states, and attention over them in float64."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from hf_quant_cache import formats, ops
from hf_quant_cache.formats import CODE_TYPES, MODEL_DTYPES, Scheme
from hf_quant_cache.ops.overlay import fit_to_prompt, with_overlay
from hf_quant_cache.ops.store import FIRST_TOKENS, RECENT_TOKENS, round_up

CODES = list(CODE_TYPES)


@dataclass
class Case:
    code: str = "int8"
    scales: str = "dynamic"  # or "static", or "asymmetric"
    dtype: torch.dtype = torch.float32
    batch: int = 2
    heads: int = 2
    tokens: int = 150
    key_width: int = 64
    value_width: int = 64
    window: int | None = None
    page_tokens: int | None = None
    seed: int = 0
    padding: int | None = None  # With it, a contiguous store has an overlay, fitted to the tokens after these.
    value_code: str | None = None

    def states(self):
        """Keys and values with very different heads, so that a swapped head shows."""
        torch.manual_seed(self.seed)
        spread = 4.0 ** torch.arange(self.heads).view(-1, 1, 1)
        per_token = 0.5 + torch.rand(self.batch, self.heads, self.tokens, 1)
        keys = (torch.randn(self.batch, self.heads, self.tokens, self.key_width) + 0.4) * spread * per_token
        values = (torch.randn(self.batch, self.heads, self.tokens, self.value_width) - 0.4) / spread * per_token
        return keys.to(self.dtype), values.to(self.dtype)

    def scheme(self, states, code=None):
        code_type = CODE_TYPES[code or self.code]
        if self.scales == "dynamic":
            return Scheme(code_type)
        # A little too small: saturation is routine with static scales.
        scales = (0.8 * states.float().abs().amax((0, 2, 3)) / code_type.highest).clamp(min=1e-7)
        zeros = (
            tuple((7.0 - 9 * head) // (16 if code_type.bits == 4 else 1) for head in range(self.heads))
            if self.scales == "asymmetric"
            else None
        )
        return Scheme(code_type, tuple(scales.tolist()), zeros)

    def filled(self, backend, states=None):
        """A store, its span, and the float64 values of its codes. Slots without a token read as NaN."""
        keys, values = states or self.states()
        schemes = self.scheme(keys), self.scheme(values, self.value_code)
        reach = min(self.window or self.tokens, self.tokens)
        table, pages, page_tokens = None, self.batch, round_up(reach + 16, 128)
        if self.page_tokens:
            page_tokens, per_sequence = self.page_tokens, -(-self.tokens // self.page_tokens)
            pages = self.batch * per_sequence + 3
            table = torch.randperm(pages)[:-3].view(self.batch, -1).to(backend.device, torch.int32)
        on_device = keys.to(backend.device), values.to(backend.device)
        store = ops.allocate(schemes, *on_device, pages, page_tokens)
        assert store.backend == backend.name
        for tensor in store.paged_tensors():
            tensor.view(torch.uint8).fill_(0xFF)
        span = ops.Span(self.tokens, reach, self.tokens - reach, reach, table)
        centres, is_exact, positions = (None, None), None, torch.arange(self.tokens)
        if self.padding is not None and table is None and (store := with_overlay(store)).overlay is not None:
            first = min(self.padding, self.tokens - 1)
            fit_to_prompt(store, *on_device, (positions >= first).expand(self.batch, -1).to(backend.device))
            centres = [rows[:, :, -1:].cpu() for rows in ops.overlay.sides(store)]
            is_exact = (positions >= self.tokens - RECENT_TOKENS) | ((positions - first) // FIRST_TOKENS == 0)
        ops.append(store, span, *on_device)
        exact = [
            round_trip(side, scheme, torch.float64, centre, is_exact)[:, :, -reach:]
            for side, scheme, centre in zip((keys, values), schemes, centres, strict=True)
        ]
        return store, span, exact


def round_trip(states, scheme, dtype, centre=None, is_exact=None):
    """Quantize by the rule in `formats`, and dequantize in `dtype`. `is_exact` marks tokens that are not rounded."""
    rotation, offset = scheme.rotation(states.shape[-1]), 0.0
    if scheme.scales is None:
        states = formats.rotate(states.float(), rotation)
        if centre is not None:
            offset = centre.float() * formats.is_narrower(states - centre, states)
            states = states - offset
        codes, scale, zero = formats.quantize_tokens(states, scheme.code_type)
    else:
        scale, zero = (
            torch.tensor(numbers).to(states.dtype).view(-1, 1, 1)
            for numbers in (scheme.scales, scheme.zero_points or (0.0,))
        )
        codes = formats.encode(states, scale, zero, scheme.code_type)
    codes = codes.to(dtype)
    if is_exact is not None:
        codes = (states / scale + zero).half().to(dtype).where(is_exact[:, None], codes)
    return formats.unrotate(formats.decode(codes, scale.to(dtype), zero.to(dtype)) + offset, rotation)


def exact_attention(query, keys, values, mask=None, scale=None, softcap=None, sinks=None):
    query = query.cpu().double()
    keys, values = (side.repeat_interleave(query.shape[1] // side.shape[1], 1) for side in (keys, values))
    scores = query @ keys.mT * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.double()
    if sinks is not None:
        scores = torch.cat([scores, sinks.double().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].nan_to_num(0.0)
    return (weights @ values).transpose(1, 2)


def assert_rows_close(actual, expected, backend):
    """Each output row by itself, so that a head with small values cannot hide behind one with large ones."""
    # Triton multiplies in float16, the C kernels in int16; then the output is rounded to its dtype.
    tolerance = {"reference": 1e-4, "cpu": 1e-3, "triton": 6e-3}[backend.name] + torch.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected).norm(dim=-1)
    floor = 0.1 * expected.norm(dim=-1).amax(dim=(0, 1), keepdim=True)  # A row may cancel to nearly nothing.
    allowed = tolerance * torch.maximum(expected.norm(dim=-1), floor) + 1e-6 * (actual.dtype == torch.float16)
    assert (error <= allowed).all(), (error / allowed).max()


WIDTHS = st.sampled_from([8, 20, 32, 64, 80, 96, 128, 256])

cases = st.builds(
    Case,
    code=st.sampled_from(CODES),
    scales=st.sampled_from(["dynamic", "dynamic", "static", "asymmetric"]),
    dtype=st.sampled_from(MODEL_DTYPES),
    batch=st.integers(1, 2),
    heads=st.integers(1, 3),
    tokens=st.sampled_from([1, 15, 17, 63, 128, 131, 257, 530]),
    key_width=WIDTHS,
    value_width=WIDTHS,
    window=st.sampled_from([None, None, 5, 100]),
    page_tokens=st.sampled_from([None, None, 16, 32, 256]),
    seed=st.integers(0, 1000),
    padding=st.sampled_from([0, 14, 120, None]),
)


def examples_for(backend):
    """The interpreter is slow, and on a GPU each example compiles kernels."""
    return 12 if backend.name == "triton" else 120
