"""What the interpreter cannot show of the Triton kernels."""

import pytest
import torch

from hf_quant_cache.linears import reference
from hf_quant_cache.ops import first_use

from ..ops.compiling import printed_by
from ..shared import shared_path
from .cases import Case, assert_right

triton = pytest.importorskip("hf_quant_cache.linears.triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.offline_compile
def test_an_a100s_compiled_code_is_right():
    options = {"path": [shared_path("ptx_emulator")], "DISABLE_PTXAS_OPT": "1", "HF_QUANT_CACHE_BACKEND": "triton"}
    launches = printed_by("tests.linears.compiled", "sm_80", "emulate", "few", "experts", **options)
    assert launches == [["round_kernel", "product_kernel"]] * 2


@pytest.mark.offline_compile
def test_many_rows_fit_the_registers_of_an_rtx_30():
    [figures] = printed_by("tests.linears.compiled", "sm_86", "measure", "blocks", HF_QUANT_CACHE_BACKEND="triton")
    assert not figures["spills"]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_kernel_is_checked_once_and_a_wrong_one_gives_way(monkeypatch, recwarn, is_wrong):
    monkeypatch.delenv(first_use.BACKEND_VARIABLE, raising=False)
    for name in ("_verdicts", "_failed", "_warned"):
        monkeypatch.setattr(first_use, name, type(getattr(first_use, name))())
    counts, launch = [], triton._launch

    def counted(launchers, rows, *rest):
        counts.append(len(rows))
        return launch(launchers, rows, *rest) * (1.02 if is_wrong else 1)

    monkeypatch.setattr(triton, "_launch", counted)
    arguments = Case(2, 64, 16, rounding=reference.Rounding.PER_TENSOR).arguments(DEVICE)
    for _ in range(2):
        assert_right(triton.multiply(*arguments), *arguments, precision=1e-5)
    assert counts == ([3] if is_wrong else [3, 2, 2])
    assert sum("FP8 linears failed" in str(each.message) for each in recwarn) == is_wrong
