"""The Triton kernels, compiled for GPUs that need not be present. A compilation takes seconds, so each case differs."""

from functools import partial

import pytest

from ..ops.compiling import printed_by

pytest.importorskip("triton")
pytestmark = pytest.mark.offline_compile
compiled = partial(printed_by, "hf_quant_cache.bench.machine_code")


def test_every_kernel_compiles_to_lean_code():
    kernels = compiled("sm_90", "int8:write,read,decode+mask,prefill+mask", "fp8/static:scatter,decode+compiled")
    assert len({kernel["kernel"] for kernel in kernels}) == 4
    for kernel in kernels:
        assert kernel["spills"] == 0, kernel
        assert kernel["wide_loads"] > 0, kernel
        if kernel["operation"].startswith("decode"):
            assert kernel["instructions"] <= 600 and kernel["buffers"] == 2, kernel


def test_a_latent_fits_the_smallest_shared_memory_at_full_depth():
    [kernel] = compiled("sm_89", "fp8/dynamic/512+64:decode")
    assert (kernel["spills"], kernel["buffers"]) == (0, 2) and kernel["instructions"]


def test_attention_compiles_for_amd():
    [kernel] = compiled("gfx942", "fp8_fnuz:decode")
    assert (kernel["kernel"], kernel["spills"]) == ("attention_kernel", 0)


@pytest.mark.slow
def test_attention_fits_a_gpu_whose_products_use_no_tensor_cores():
    [kernel] = compiled("sm_75", "int8/static:decode")
    assert not kernel["spills"] and kernel["instructions"] is None
