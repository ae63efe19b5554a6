"""The builds that this processor lacks: Arm's in an emulator, and AVX-512's in software."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hf_quant_cache.linears import cpu, reference

from ..ops.test_other_processors import ARM_COMPILER, EMULATOR, as_bytes
from .cases import CASES, assert_right, rounded

pytestmark = pytest.mark.slow

KERNELS, TESTS = Path(cpu.__file__).parent, Path(__file__).parent


def build_that_answers(folder, compiler, emulator=(), cases=CASES):
    program = folder / "run_product"
    flags = ["-static", "-ffp-contract=off", "-Wno-psabi", f"-I{KERNELS}", "-lm", "-pthread", "-o", program]
    subprocess.run([*compiler, TESTS / "run_product.c", *flags], check=True)
    for case in cases:
        rows, codes, scales, _, rounding = arguments = replace(case, dtype=torch.float32, has_bias=False).arguments()
        command = [*emulator, program, *map(str, (*rows.shape, *scales.shape, int(rounding)))]
        result = subprocess.run(command, input=as_bytes(rows, codes, scales), capture_output=True, check=True)
        sizes = case.rows * case.channels, rows.numel(), codes.numel(), case.channels
        assert result.stdout.endswith(as_bytes(codes))
        output, values, weight, plain = torch.frombuffer(
            bytearray(result.stdout[: -codes.numel()]), dtype=torch.float32
        ).split(sizes)
        assert_right(output.view(case.rows, -1), *arguments)
        assert_right(plain, values[: case.width], codes, scales, None, reference.Rounding.UNROUNDED)
        assert torch.equal(values, rounded(rows, rounding).float().flatten())
        assert torch.equal(weight, reference.widen(codes, scales).flatten())
    return result.stderr.decode()


@pytest.mark.skipif(not all(map(shutil.which, (ARM_COMPILER, EMULATOR))), reason="needs Arm's compiler and qemu")
def test_neon(tmp_path):
    compiler = ARM_COMPILER, "-O1", KERNELS / "builds.c"
    assert build_that_answers(tmp_path, compiler, (EMULATOR, "-cpu", "cortex-a72")) == "neon"


@pytest.mark.skipif(
    cpu.instruction_set() not in ("avx2", "avx512") or not Path("/usr/include/simde").exists(),
    reason="needs AVX2 and SIMDe, and is needless where every build runs",
)
@pytest.mark.parametrize("products", ["-DHQC_FLOAT_PRODUCTS", "-DHQC_BFLOAT16_PRODUCTS"])
def test_avx512_in_software(tmp_path, products):
    source = TESTS.parent / "ops/avx512_in_software.c"
    compiler = "gcc", "-mavx2", "-mfma", "-mf16c", "-DBUILD=avx512_linear", products, source
    cases = [case for case in CASES if case.rounding != reference.Rounding.UNROUNDED and case.channels < 200]
    assert build_that_answers(tmp_path, compiler, cases=cases) == "avx512"
