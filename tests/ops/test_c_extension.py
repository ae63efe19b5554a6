"""The C code's own checks, past those in Python, and its builds for other processors."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from hf_quant_cache.ops import cpu

from ..conftest import Backend
from .cases import Case


@pytest.fixture
def filled():
    store, span, _ = Case().filled(Backend("cpu"))
    return store, span


def with_keys(store, **changes):
    return store._replace(keys=store.keys._replace(**changes))


BAD_PLACES = {
    "axis 3 of codes": lambda store, span: (with_keys(store, width=128), span),
    "a head must be": lambda store, span: (with_keys(store, width=4096), span),
    "codes has the wrong dtype": lambda store, span: (with_keys(store, codes=store.keys.codes.char()), span),
    "codes must be contiguous": lambda store, span: (with_keys(store, codes=store.keys.codes[:, :, ::2]), span),
    "axis 0 of scales": lambda store, span: (with_keys(store, scales=store.keys.scales[:1]), span),
    "scales must have 2 axes": lambda store, span: (with_keys(store, scales=store.keys.scales.float()), span),
    "table has the wrong dtype": lambda store, span: (store, span._replace(table=torch.zeros(2, 4).long())),
    "axis 0 of end": lambda store, span: (store, span._replace(end=torch.tensor([5]))),
    "reach, origin and columns": lambda store, span: (store, span._replace(origin=-1)),
}


@pytest.mark.parametrize("message", BAD_PLACES)
def test_a_bad_store_or_span_is_refused_before_any_write(filled, message):
    before = [tensor.clone() for tensor in filled[0].tensors()]
    states = torch.ones(2, 2, 1, 64)
    with pytest.raises(ValueError, match=message):
        cpu.append(*BAD_PLACES[message](*filled), states, states)
    assert all(map(torch.equal, before, filled[0].tensors()))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.ones(3, 2, 1, 64), "axis 0 of values"),
        (torch.ones(2, 2, 2, 64), "axis 2 of values"),
        (torch.ones(2, 2, 1, 32), "axis 3 of values"),
        (torch.ones(2, 2, 64), "must have 4 axes"),
        (torch.ones(2, 2, 1, 64).double(), "wrong dtype"),
    ],
)
def test_bad_states_are_refused(filled, values, message):
    with pytest.raises(ValueError, match=message):
        cpu.append(*filled, torch.ones(2, 2, 1, 64), values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(2, 3, 1, 64)}, "multiple of the stored heads"),
        ({"query": torch.ones(2, 4, 1, 48)}, "axis 3 of query"),
        ({"mask": torch.ones(2, 1, 1, 149)}, "axis 3 of mask"),
        ({"mask": torch.ones(2, 2, 1, 150)}, "axis 1 of mask"),
        ({"mask": torch.ones(2, 1, 1, 150).long()}, "mask has the wrong dtype"),
        ({"sinks": torch.ones(2)}, "axis 0 of sinks"),
    ],
)
def test_bad_attention_arguments_are_refused(filled, changes, message):
    arguments = {"query": torch.ones(2, 4, 1, 64), "mask": None, "scale": 1.0, "softcap": 0.0, "sinks": None}
    with pytest.raises(ValueError, match=message):
        cpu.attend(*filled, **arguments | changes)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_fastest_build_that_the_processor_can_run_is_chosen():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert cpu._kernels.build_name() == (
        "avx512" if "avx512_vnni" in flags else "avx2" if "avx2" in flags else "portable"
    )


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
def test_it_does_not_link_libtorch():
    libraries = subprocess.check_output(["ldd", cpu._kernels.__file__], text=True)
    assert "libc." in libraries
    assert "torch" not in libraries and "c10" not in libraries


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs a compiler for 64-bit Arm")
def test_the_portable_code_builds_for_neon():
    command = ["aarch64-linux-gnu-gcc", "-O2", "-S", "-o-", Path(cpu.__file__).with_name("build_portable.c")]
    assert re.search(r"fmul\sv\d+\.4s", subprocess.check_output(command, text=True))
