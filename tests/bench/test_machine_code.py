"""The Triton kernels, compiled for GPUs that need not be present."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.offline_compile


def compiled(target, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "hf_quant_cache.bench.machine_code", target, *arguments]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert {kernel["kernel"] for kernel in kernels} == {"append", "scatter", "dequantize", "attend"}
    return kernels


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "gfx942"])
def test_every_kernel_compiles_to_lean_code(target):
    # The two kinds of scales share their conversions, which are all that differs between NVIDIA's targets.
    scales = ["dynamic", "static"] if target in ("sm_90", "gfx942") else ["dynamic" if target == "sm_80" else "static"]
    for kernel in compiled(target, "--dtypes", "int8", "fp8", "int4", "--scales", *scales):
        assert kernel["spills"] == 0, kernel
        # Dequantizing is bound by its writes, and gives each thread only 8 bytes of int4.
        if kernel["kernel"] == "attend" or (kernel["kernel"] == "dequantize" and kernel["dtype"] != "int4"):
            assert kernel["wide_loads"] > 0, kernel
        if (target, kernel["kernel"]) == ("sm_90", "attend"):
            assert kernel["slow_conversions"] == 0
            assert kernel["instructions"] <= (500 if kernel["dtype"] == "fp8" else 700)


def test_mi300s_own_fp8_compiles_for_it():
    kernels = compiled("gfx942", "--dtypes", "fp8_fnuz", "--scales", "static")
    assert all(kernel["spills"] == 0 for kernel in kernels)


@pytest.mark.parametrize(("target", "shared_kib"), [("sm_89", 99), ("gfx942", 64)])
def test_the_widest_heads_with_every_option_fit_the_smallest_shared_memory(target, shared_kib):
    for kernel in compiled(target, "--dtypes", "fp8_e5m2", "--scales", "dynamic", "--width", "256", "--extras"):
        assert kernel["shared_bytes"] <= shared_kib << 10, kernel
