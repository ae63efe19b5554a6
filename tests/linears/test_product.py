import pytest
import torch
from torch.utils.dlpack import to_dlpack

from hf_quant_cache.bench.measuring import allocations
from hf_quant_cache.linears import cpu, product, reference
from hf_quant_cache.linears.layers import OutputHead
from hf_quant_cache.linears.reference import Rounding

from .cases import CASES, FP8, Case, assert_right, rounded


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_product_is_that_of_the_rounded_rows(kernels, case, monkeypatch):
    monkeypatch.setattr(cpu, "BLOCK", 1)
    monkeypatch.setattr(cpu, "_HAS_AMX", False)
    arguments = case.arguments(kernels.device)
    is_cut_to_halves = kernels.__name__.endswith("triton") and case.rounding == Rounding.UNROUNDED
    assert_right(kernels.multiply(*arguments), *arguments, precision=2**-11 if is_cut_to_halves else 1e-6)


@pytest.mark.parametrize("ends", [[0, 2, 2, 3], [50, 50, 51, 90]], ids=["few", "many"])
def test_each_expert_takes_its_own_rows(kernels, ends, monkeypatch):
    rows, codes, scales, _, rounding = Case(ends[-1] + 2, 136, 4 * 10, is_grouped=True).arguments(kernels.device)
    arguments = rows, codes.view(4, 10, -1), scales.view(4, 10, -1), torch.tensor(ends).int().to(rows.device), rounding
    output = kernels.multiply_experts(*arguments)
    for expert, part in enumerate(map(slice, [0, *ends], ends)):
        assert_right(output[part], rows[part], arguments[1][expert], arguments[2][expert], None, rounding)
    assert not output[-2:].any()
    monkeypatch.setattr(reference, "is_capturing", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    torch.testing.assert_close(reference.multiply_experts(*arguments), output, rtol=1e-4, atol=1e-3)


def test_every_code_has_its_exact_value(kernels):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127]).byte().view(FP8)
    weight = torch.zeros(254, 64).index_put((torch.arange(254), torch.arange(254) % 64), codes.float()).to(FP8)
    arguments = (tensor.to(kernels.device) for tensor in (torch.full((1, 64), 448.0), weight, torch.ones(254, 1)))
    assert torch.equal(kernels.multiply(*arguments, None, Rounding.PER_TOKEN)[0].cpu(), codes.float() * 448)


def test_activations_round_as_torch_does_at_every_tie(kernels):
    values = torch.arange(127).byte().view(FP8).float()
    ties = (values[1:] + values[:-1]) / 2
    rows = torch.stack([ties, -ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    rows = torch.cat([rows, torch.full((4, 1), 448.0)], 1)
    arguments = (tensor.to(kernels.device) for tensor in (rows, torch.eye(127).to(FP8), torch.ones(127, 1)))
    assert torch.equal(kernels.multiply(*arguments, None, Rounding.PER_TOKEN).cpu(), rounded(rows).float())


@pytest.mark.parametrize(("count", "rounding"), [(5, 0), (40, 0), (5, 1), (5, 2), (40, 2)])
def test_nan_infinity_and_zeros_give_what_the_reference_gives(kernels, count, rounding):
    rows, *rest = Case(count, 70, 9, torch.bfloat16, rounding).arguments(kernels.device)
    rows[0, 69], rows[1, 3], rows[2], rows[3] = torch.nan, -torch.inf, 0, 1e30
    output, expected = kernels.multiply(rows, *rest), reference.multiply(rows, *rest)
    torch.testing.assert_close(output, expected, equal_nan=True)
    assert output[0].isnan().all() and output[2:].isfinite().all() == (rounding != Rounding.PER_TENSOR)


def test_strided_inputs_and_empty_batches(kernels):
    rows, *rest = Case(6, 80, 16, has_bias=True).arguments(kernels.device)
    for view in (rows.T.contiguous().T, rows[::2], rows[:1].expand(2, 3, -1), rows[4]):
        assert_right(kernels.multiply(view, *rest), view, *rest)
    assert kernels.multiply(rows.view(2, 3, 80)[:0], *rest).shape == (0, 3, 16)


@pytest.mark.parametrize("groups", [1, 3])
def test_weights_get_the_codes_of_torchs_cast_and_come_back_as_their_values(kernels, groups):
    torch.manual_seed(0)
    weight, scales = (torch.randn(2, 9, 300) ** 5).bfloat16(), torch.rand(2, 9, groups) / 8
    weight[0, 0], scales[0, 0], scales[0, 1] = 0, 0, 1  # Zeros over zero, and ties.
    spread = reference.for_each_code(scales, 300)
    expected = (weight / spread).nan_to_num().clamp(-448, 448).to(FP8)
    codes = product.encode(weight.mT.contiguous().mT, scales)
    assert torch.equal(codes.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(product.widen(codes, scales, torch.bfloat16), (expected.float() * spread).bfloat16())


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 70), (torch.bfloat16, 256), (torch.float16, 3)])
def test_the_head_runs_on_a_kernel_with_few_rows_and_no_gradient(kernels, dtype, width, monkeypatch):
    torch.manual_seed(0)
    head, rows = OutputHead(width, 301, bias=False, dtype=dtype), torch.randn(5, 1, width, dtype=dtype)
    calls, run = [], cpu.multiply_plain
    monkeypatch.setattr(cpu, "multiply_plain", lambda *given: calls.append(len(given[0])) or run(*given))
    assert head(rows[:1]).requires_grad
    with torch.no_grad():
        for count in (0, 1, 4, 5):
            torch.testing.assert_close(head(rows[:count]), (rows[:count].double() @ head.weight.double().T).to(dtype))
    assert calls == ([1, 4] if kernels is cpu else [])


def test_a_rows_answer_depends_neither_on_its_batch_nor_on_the_threads(monkeypatch):
    rows, *rest = Case(13, 700, 900).arguments()
    alone = torch.stack([cpu.multiply(row, *rest) for row in rows])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(cpu.multiply(rows, *rest), alone)


@pytest.mark.parametrize("has_amx", [False, True])
def test_many_rows_never_widen_a_whole_layer(monkeypatch, has_amx):
    monkeypatch.setattr(cpu, "BLOCK", 1 << 14)
    monkeypatch.setattr(cpu, "_HAS_AMX", has_amx)
    monkeypatch.setattr(cpu, "_beats_torch", lambda *_: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    arguments = Case(40, 512, 2048, torch.bfloat16).arguments()
    assert allocations(lambda: cpu.multiply(*arguments), torch.device("cpu"))[1] < arguments[1].nbytes / 2
    assert_right(cpu.multiply(*arguments), *arguments, precision=0.008 if has_amx else 1e-6)


@pytest.mark.parametrize(
    ("index", "change", "cause"),
    [
        (0, lambda rows: rows[:, 1:].contiguous(), "input must be 300 wide"),
        (0, torch.Tensor.double, "must be float32"),
        (1, lambda codes: codes.T.contiguous().T, "weight must be contiguous"),
        (1, torch.Tensor.float, "weight has the wrong dtype"),
        (2, lambda scales: scales[1:], "scales must be 8 long"),
        (2, lambda scales: scales.repeat(1, 2), "one for each 128"),
        (3, lambda bias: bias[1:], "bias must be 8 wide"),
        (4, lambda output: output[1:], "must have 2 rows"),
    ],
)
def test_the_binding_checks_every_tensor(index, change, cause):
    tensors = [*Case(2, 300, 8, has_bias=True).arguments()[:4], torch.empty(2, 8)]
    tensors[index] = change(tensors[index])
    rows, *rest = map(to_dlpack, tensors)
    with pytest.raises(ValueError, match=cause):
        cpu._kernels.multiply(rows, 0, *rest, 1)
