import pytest
import torch
from hypothesis import given, settings

from hf_quant_cache import formats, ops
from hf_quant_cache.formats import CODE_TYPES, MODEL_DTYPES, STORED_TYPES, Scheme
from hf_quant_cache.ops.allocation import empty_pages
from hf_quant_cache.ops.layout import layout_of
from hf_quant_cache.ops.tokens import centres_of, live_slots, read_tokens

from .cases import CODES, NARROW_CODES, Case, cases, examples_for, expected_states


def stored(store, context):
    return [read_tokens(store, side, live_slots(store, context)) for side in store.layout.sides]


def memory_of(store, context):
    return [tensor.cpu().clone() for tensor in (store.pages, *(context.exact or ()))]


def on_reference(store, context):
    """A CPU copy that the plain torch code serves."""
    constants = None if store.constants is None else store.constants.cpu()
    exact = context.exact and ops.Exact(*memory_of(store, context)[1:])
    copy = ops.Store(store.layout, store.pages.cpu().clone(), constants, "reference")
    return copy, context._replace(block_table=context.block_table.cpu(), exact=exact)


def in_one_page(scheme, states):
    """A store that holds `states` as its keys and as its values, and their context."""
    store, tokens = ops.allocate((scheme, scheme), states, states, 1, 128), states.shape[2]
    context = ops.Context(torch.zeros(1, 1, dtype=torch.int32, device=states.device), tokens, tokens, 0, tokens)
    ops.write(store, context, states, states)
    return store, context


def test_matches_the_reference_bit_for_bit(backend):
    @settings(max_examples=examples_for(backend))
    @given(cases)
    def run(case):
        states = case.states()
        store, context, exact = case.filled(backend, states)
        history = ops.read(store, context)
        for ours, theirs, ideal in zip(history, ops.read(*on_reference(store, context)), exact, strict=True):
            assert ours.dtype == case.dtype
            assert torch.equal(ours.cpu(), theirs)
            assert ((theirs - ideal).norm(dim=-1) <= 4 * torch.finfo(case.dtype).eps * ideal.norm(dim=-1) + 1e-5).all()
        assert ops.read(store, context, (False, True))[0] is None
        assert torch.equal(ops.read(store, context, (True, False))[0], history[0])

        expected, expected_context = on_reference(*case.empty(backend, states)[:2])
        ops.write(expected, expected_context, *states)
        ours, theirs = memory_of(store, context), memory_of(expected, expected_context)
        if context.exact is None:
            assert torch.equal(ours[0], theirs[0])  # Also: nothing else was written.
        else:  # The centres, and so the codes, may differ in their last bit.
            assert all(map(torch.equal, ours[1:], theirs[1:]))
            assert torch.equal((ours[0] == 0xFF).all(2), (theirs[0] == 0xFF).all(2))

    run()


def write_in_steps(backend, case, states, stops, recent_from=None):
    """`recent_from` holds from the last step on, as after a crop."""
    store, context, schemes = case.empty(backend, states)
    for start, stop in zip([0, *stops], stops, strict=False):
        if recent_from and stop == stops[-1]:
            context.exact.marks[:, 1] = recent_from
        ops.write(store, context._replace(length=stop), *(side[:, :, start:stop].to(backend.device) for side in states))
    return store, context, schemes


@pytest.mark.parametrize(
    ("stops", "recent_from", "fitted_to"),
    [
        ([150], None, [(9, 64), (64, 128), (128, 150)]),
        ([1, 150], None, [(9, 64), (64, 128), (128, 150)]),
        ([3, 28, 29, 84, 147, 148, 149, 150], None, [(9, 29), (64, 84), (128, 148)]),
        ([30, 140, 150], 135, [(9, 30), (64, 128), (128, 140)]),
    ],
)
def test_a_centre_is_the_mean_of_what_came_while_its_page_was_exact(backend, stops, recent_from, fitted_to):
    case = Case("int4", padding=5, value_width=40).lean(backend)
    states = case.states()
    for side in states:
        side[:, :, :9], side[:, :, 70], side[:, :, 71, 0] = 1000.0, 0.0, torch.inf  # None of these counts.
    store, context, schemes = write_in_steps(backend, case, states, stops, recent_from)
    for side, tokens in zip(store.layout.sides, states, strict=True):
        codes, scales = (part[context.block_table].cpu() for part in centres_of(store, side))
        for page, (start, stop) in enumerate(fitted_to):
            counted = [position for position in range(start, stop) if position not in (70, 71)]
            mean = formats.rotate(tokens[:, :, counted], side.rotation).mean(2)
            assert ((codes[:, page, :, : side.width] * scales[:, page] - mean).abs() < 0.52 * scales[:, page]).all()
    for ours, expected in zip(ops.read(store, context), expected_states(store, context, states, schemes), strict=True):
        # A token that was quantized anew from its 16 bits may have tipped a code.
        assert ((ours.cpu() - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1)).float().mean() > 0.97


@pytest.mark.parametrize("tokens", [129, 147, 148, 149])
def test_writing_one_token_twice_changes_nothing(backend, tokens):
    case = Case(tokens=tokens, padding=0).lean(backend)
    states = case.states()
    store, context, _ = write_in_steps(backend, case, states, [tokens - 1, tokens])
    before = memory_of(store, context)
    ops.write(store, context, *(side[:, :, -1:].to(backend.device) for side in states))
    assert all(map(torch.equal, memory_of(store, context), before))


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

    store, context = in_one_page(scheme, states.to(backend.device))
    assert store.backend == backend.name
    history = ops.read(store, context)
    codes = quantize(states, scales, zeros, arguments, dtype=code_type.dtype)
    for tokens, dequantized in zip(stored(store, context), history, strict=True):
        assert torch.equal(tokens.codes.cpu().view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(dequantized.cpu(), fake_quantize(states, scales, zeros, arguments))


@pytest.mark.parametrize("code", CODES)
def test_static_scales_saturate(backend, code):
    code_type = CODE_TYPES[code]
    states = torch.tensor([1e30, -1e30, torch.inf, -torch.inf, torch.nan], device=backend.device).view(1, 1, 1, 5)
    for side in ops.read(*in_one_page(Scheme(code_type, (0.5,)), states)):
        assert side.flatten().tolist() == [code_type.highest / 2, code_type.lowest / 2] * 2 + [0.0]


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize(("code", "error"), [("int8", 1 / 50), ("int4", 1 / 3), ("fp8", 1 / 16), ("fp8_e5m2", 1 / 8)])
def test_dynamic_scales_fit_each_token(backend, dtype, code, error):
    torch.manual_seed(0)
    largest = torch.finfo(dtype).max / (2 if CODE_TYPES[code].is_integer and dtype != torch.float16 else 1)
    sizes = torch.tensor([0.0, 1e-3, 1.0, 10.0, 1e3, largest]).view(1, 1, -1, 1)
    states = (torch.rand(1, 1, 6, 64) * 2 - 1).index_fill(3, torch.tensor(0), 1.0) * sizes
    states = torch.cat([states, states.abs(), -states.abs()], 2).to(backend.device, dtype)
    for side in ops.read(*in_one_page(Scheme(CODE_TYPES[code]), states)):
        allowed = (error + torch.finfo(dtype).eps) * states.double().abs().amax(-1, keepdim=True)
        assert ((side.double() - states.double()).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize("code", CODES)
def test_a_non_finite_token_reads_back_as_nan(backend, code, dtype):
    case = Case(code, dtype=dtype, tokens=90, padding=0)
    keys, values = case.states()
    keys[0, 1, [2, 30, 80], 3], values[1, 0, [4, 65, 89], 0] = torch.nan, -torch.inf
    store, context, _ = case.filled(backend, (keys, values))
    for side, states in zip(ops.read(store, context), (keys, values), strict=True):
        assert torch.equal(side.isnan().cpu(), ~states.isfinite().all(-1, keepdim=True).expand_as(states))
    assert all(tokens.codes.float().isfinite().all() for tokens in stored(store, context))


def test_columns_without_a_token_are_zero(backend):
    store, context, _ = Case(tokens=40, padding=0).filled(backend)
    history = ops.read(store, context)
    wide = context._replace(length=torch.tensor(40, device=backend.device), window=25, columns=100)
    for ours, expected in zip(ops.read(store, wide), history, strict=True):
        assert torch.equal(ours, torch.nn.functional.pad(expected[:, :, 15:], (0, 0, 15, 60)))


@pytest.mark.parametrize("length", [-5, 0, 129, 10**6, 2**40, 2**62])
def test_nothing_is_written_outside_the_context(backend, length):
    case = Case(tokens=128, padding=0).lean(backend)
    store, context, _ = case.filled(backend)
    before, new = memory_of(store, context), (side[:, :, :3].to(backend.device) for side in case.states())
    ops.write(store, context._replace(length=torch.tensor(length, device=backend.device)), *new)
    assert all(map(torch.equal, memory_of(store, context), before))


def test_a_token_without_a_page_gets_no_codes(backend):
    case = Case(padding=0)
    states = case.states()
    store, context, _ = case.empty(backend, states)
    kept = context.block_table[:, 1].tolist()
    context.block_table[:, 0], context.block_table[:, 2] = -1, len(store.pages)
    ops.write(store, context, *(side.to(backend.device) for side in states))
    assert (store.pages != 0xFF).flatten(1).any(1).nonzero().flatten().tolist() == sorted(kept)
    assert ops.read(store, context)[0].any(3).all(1).all(0).tolist() == [False] * 64 + [True] * 64 + [False] * 22


def test_the_float16_centres_of_an_old_file_serve_as_well(backend):
    case = Case("int4", padding=0).lean(backend)
    states = case.states()
    store, context, _ = case.filled(backend, states)
    layout = layout_of(*store.layout.arguments[:-1], torch.float16)
    wide = store._replace(layout=layout, pages=empty_pages(layout, len(store.pages), store.pages.device))
    ops.write(wide, context, *(side.to(backend.device) for side in states))
    assert all(map(torch.equal, ops.read(wide, context), ops.read(store, context)))
    query, scoring = states[0][:, :, :1].to(backend.device), ops.Scoring(0.02)
    torch.testing.assert_close(
        *(ops.attend(each, context, query, scoring) for each in (wide, store)), rtol=0, atol=2e-3
    )


def test_states_may_have_any_strides(backend):
    case = Case(tokens=90, padding=0)
    states = case.states()
    odd = states[0].transpose(1, 2).contiguous().transpose(1, 2), states[1].mT.contiguous().mT
    assert all(map(torch.equal, *(memory_of(*case.filled(backend, each)[:2]) for each in (states, odd))))


@pytest.mark.parametrize("code", ["int4", *NARROW_CODES])
def test_clipping_does_not_shrink_tokens(backend, code):
    case = Case(code, batch=1, heads=1, tokens=32)
    states = case.states()
    for side, exact in zip(ops.read(*case.filled(backend, states)[:2]), states, strict=True):
        along = (side.cpu() * exact).sum(-1) / exact.square().sum(-1)
        assert (along - 1).abs().max() < 0.002
        assert (side.cpu() - exact).norm() / exact.norm() < 1.7 / 2 ** STORED_TYPES[code].bits
