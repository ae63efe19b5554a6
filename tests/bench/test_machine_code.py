"""The Triton kernels, compiled for GPUs that need not be present. A compilation takes seconds, so each case differs."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.offline_compile


def compiled(target, *cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "hf_quant_cache.bench.machine_code", target, *cases]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]


def test_every_kernel_compiles_to_lean_code():
    kernels = compiled("sm_90", "int8:write,read,decode", "fp8/static:scatter,decode")
    assert len({kernel["kernel"] for kernel in kernels}) == 4
    for kernel in kernels:
        assert kernel["spills"] == 0, kernel
        assert kernel["wide_loads"] > 0, kernel
        if kernel["operation"] == "decode":
            assert kernel["instructions"] <= 600, kernel
