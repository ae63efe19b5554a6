"""The PTX that Triton compiles, run by an emulator: inline assembly, tensor cores, shared memory and barriers.

A compilation takes seconds, so the formats are spread over the kernels.
"""

import pytest

from ..shared import shared_path
from .compiling import printed_by

pytest.importorskip("triton")
pytestmark = pytest.mark.offline_compile


def emulated(target, *cases):
    """The program compares each operation with the reference, and says what ran."""
    path = [shared_path("ptx_emulator")]
    variables = {"HF_QUANT_CACHE_BACKEND": "triton", "DISABLE_PTXAS_OPT": "1"}  # It runs only the PTX.
    return printed_by("tests.ops.emulated", target, *cases, path=path, **variables)


def test_a_decode_step_is_one_launch_that_writes_and_merges_its_splits():
    *steps, odd, plan = emulated("sm_90", "int4/dynamic/64:decode", "fp8/static/64:decode,odd", "fp8/static/32:plan")
    for step in steps:
        [(kernel, grid)] = step["launches"]
        assert [kernel] == step["compiled"] == ["attention_kernel"] and grid[1] > 1
    assert odd["compiled"] == ["scatter_kernel"] * 2
    assert plan["compiled"] == ["attention_kernel"] and len(plan["launches"]) == 3


def test_a_mask_at_an_odd_address_and_a_latents_chosen_tokens():
    masked, chosen = emulated("sm_80", "fp8/static/32:masked", "fp8/dynamic/256+32:chosen")
    assert masked["compiled"] == chosen["compiled"] == ["attention_kernel"]


@pytest.mark.slow
def test_prompts_long_steps_and_reading():
    operations = emulated("sm_80", "int3/dynamic/64:write,read", "int8/dynamic/64:prefill", "int2/dynamic/32:read")
    kernels = [[kernel for kernel, _ in operation["launches"]] for operation in operations]
    assert kernels == [["write_kernel"] * 2, ["read_kernel"], ["attention_kernel"], ["read_kernel"]]
