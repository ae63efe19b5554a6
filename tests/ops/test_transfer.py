import pytest
import torch
from hypothesis import given, settings

from hf_quant_cache import ops
from hf_quant_cache.formats import CODE_TYPES, MODEL_DTYPES, Scheme
from hf_quant_cache.ops import reference

from .cases import CODES, Case, cases, examples_for


def stored(store, span):
    return reference.read_tokens(store, reference.locate(store, span))


def on_reference(store, span):
    """A CPU copy that the plain torch code serves."""
    table = None if span.table is None else span.table.cpu()
    return store.map_tensors(lambda tensor: tensor.cpu().clone())._replace(backend="reference"), span._replace(
        table=table
    )


def assert_same_memory(store, expected):
    for ours, theirs in zip(store.tensors(), expected.tensors(), strict=True):
        assert torch.equal(ours.cpu(), theirs)


def test_matches_the_reference_bit_for_bit(backend):
    @settings(max_examples=examples_for(backend))
    @given(cases)
    def run(case):
        states = case.states()
        store, span, _ = case.filled(backend, states)
        expected, expected_span = on_reference(store, span)
        for tensor in expected.paged_tensors():
            tensor.view(torch.uint8).fill_(0xFF)
        if expected.overlay is not None:
            expected.overlay.rows[:, :, :-1] = expected.overlay.marks[..., 1] = 0
        history = ops.dequantize(expected, expected_span, states)
        assert_same_memory(store, expected)  # Also: nothing else was written.

        # The fused step: the newest tokens are quantized, stored and read back by one kernel.
        newest = tuple(side[:, :, -3:].to(backend.device) for side in states)
        ops.append(store, span, *(torch.zeros_like(side) for side in newest))
        for ours, theirs in zip(ops.dequantize(store, span, newest), history, strict=True):
            assert ours.dtype == case.dtype
            assert torch.equal(ours.cpu(), theirs)
        assert_same_memory(store, expected)

    run()


def hard_values(dtype, scales, highest):
    """`[1, heads, tokens, 128]`: exact ties, values near them, and values far out of range."""
    torch.manual_seed(0)
    fp8_ties = torch.cat([(2.0**exponent) * (1 + torch.arange(16) / 16) for exponent in range(-12, 10)])
    units = torch.cat([torch.arange(-140, 140) + 0.5, fp8_ties, -fp8_ties, torch.arange(-8, 9) * 2.0**-10])
    units = torch.cat([units, torch.tensor([0.0, -0.0, 1e9, -1e9, torch.inf, -torch.inf])])
    units = torch.cat([units, torch.randn(4096 - len(units)) * highest / 2])
    return (units.view(1, 1, -1, 128) * scales.float().view(1, -1, 1, 1)).to(dtype)


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize(
    ("code", "symmetric"), [("int8", True), ("int8", False), ("fp8", True), ("int4", True), ("int4", False)]
)
@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_static_codes_are_those_of_compressed_tensors(backend, dtype, code, symmetric, strategy):
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize, quantize

    code_type = CODE_TYPES[code]
    arguments = QuantizationArgs(
        num_bits=code_type.bits, type="int" if code_type.is_integer else "float", symmetric=symmetric, strategy=strategy
    )
    scales, zeros = (
        torch.tensor([0.0371, 0.25, 3.3]).to(dtype),
        torch.tensor([-13, 0, 101]).char() >> 8 - code_type.bits,
    )
    states = hard_values(dtype, scales, code_type.highest)
    scales, zeros = (side[:1] if strategy == "tensor" else side.view(-1, 1, 1) for side in (scales, zeros))
    zeros = None if symmetric else zeros
    scheme = Scheme(code_type, tuple(scales.flatten().tolist()), None if symmetric else tuple(zeros.flatten().tolist()))

    new = (states.to(backend.device),) * 2
    store, span = ops.allocate((scheme, scheme), *new, 1, 128), ops.Span(32, 32, 0, 32)
    assert store.backend == backend.name
    history = ops.dequantize(store, span, new)
    codes = quantize(states, scales, zeros, arguments, dtype=code_type.dtype)
    for tokens, dequantized in zip(stored(store, span), history, strict=True):
        assert torch.equal(tokens.codes.cpu().view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(dequantized.cpu(), fake_quantize(states, scales, zeros, arguments))


@pytest.mark.parametrize("code", CODES)
def test_static_scales_saturate(backend, code):
    code_type = CODE_TYPES[code]
    states = torch.tensor([1e30, -1e30, torch.inf, -torch.inf, torch.nan], device=backend.device).view(1, 1, 1, 5)
    store = ops.allocate((Scheme(code_type, (0.5,)),) * 2, states, states, 1, 128)
    for side in ops.dequantize(store, ops.Span(1, 1, 0, 1), (states, states)):
        assert side.flatten().tolist() == [code_type.highest / 2, code_type.lowest / 2] * 2 + [0.0]


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize(("code", "error"), [("int8", 1 / 50), ("int4", 1 / 3), ("fp8", 1 / 16), ("fp8_e5m2", 1 / 8)])
def test_dynamic_scales_fit_each_token(backend, dtype, code, error):
    torch.manual_seed(0)
    largest = torch.finfo(dtype).max / (2 if CODE_TYPES[code].is_integer and dtype != torch.float16 else 1)
    sizes = torch.tensor([0.0, 1e-3, 1.0, 10.0, 1e3, largest]).view(1, 1, -1, 1)
    states = (torch.rand(1, 1, 6, 64) * 2 - 1).index_fill(3, torch.tensor(0), 1.0) * sizes
    states = torch.cat([states, states.abs(), -states.abs()], 2).to(backend.device, dtype)
    store = ops.allocate((Scheme(CODE_TYPES[code]),) * 2, states, states, 1, 128)
    for side in ops.dequantize(store, ops.Span(18, 18, 0, 18), (states, states)):
        allowed = (error + torch.finfo(dtype).eps) * states.double().abs().amax(-1, keepdim=True)
        assert ((side.double() - states.double()).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize("code", CODES)
def test_a_non_finite_token_reads_back_as_nan(backend, code, dtype):
    case = Case(code, dtype=dtype, tokens=5, padding=0)
    keys, values = case.states()
    keys[0, 1, 2, 3], values[1, 0, 4, 0] = torch.nan, -torch.inf
    store, span, _ = case.filled(backend, (keys, values))
    for side, states in zip(ops.dequantize(store, span), (keys, values), strict=True):
        assert torch.equal(side.isnan().cpu(), ~states.isfinite().all(-1, keepdim=True).expand_as(states))
    assert all(tokens.codes.float().isfinite().all() for tokens in stored(store, span))


def test_columns_without_a_token_are_zero(backend):
    store, span, _ = Case(tokens=40).filled(backend)
    history = ops.dequantize(store, span)
    wide = ops.Span(torch.tensor(40, device=backend.device), reach=25, origin=0, columns=100)
    for ours, expected in zip(ops.dequantize(store, wide), history, strict=True):
        assert torch.equal(ours, torch.nn.functional.pad(expected[:, :, 15:], (0, 0, 15, 60)))


@pytest.mark.parametrize("end", [-5, 0, 131, 10**6, 2**40, 2**62])
@pytest.mark.parametrize("paged", [False, True])
def test_nothing_is_written_outside_the_span_or_the_pool(backend, end, paged):
    case = Case(tokens=128, page_tokens=16 if paged else None)
    store, span, _ = case.filled(backend)
    if paged:
        span = span._replace(reach=10**7, columns=10**7)
    before, _ = on_reference(store, span)
    new = (side[:, :, :3].to(backend.device) for side in case.states())
    ops.append(store, span._replace(end=torch.tensor(end, device=backend.device)), *new)
    assert_same_memory(store, before)


def test_states_may_have_any_strides(backend):
    case = Case(tokens=20)
    states = case.states()
    store, span, _ = case.filled(backend, states)
    odd = states[0].transpose(1, 2).contiguous().transpose(1, 2), states[1].mT.contiguous().mT
    assert_same_memory(case.filled(backend, odd)[0], on_reference(store, span)[0])


def test_int4_does_not_shrink_tokens(backend):
    case = Case("int4", batch=1, heads=1, tokens=32)
    states = case.states()
    for side, exact in zip(ops.dequantize(*case.filled(backend, states)[:2]), states, strict=True):
        along = (side.cpu() * exact).sum(-1) / exact.square().sum(-1)
        assert (along - 1).abs().max() < 0.002
