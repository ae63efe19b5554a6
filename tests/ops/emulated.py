"""Runs the self-check on the PTX that Triton compiles. It is a program, since the tests' own process interprets.

python -m tests.ops.emulated sm_80 int4/dynamic/64:write,decode fp8/static/64:scatter,odd
"""

import json
import sys

import torch
import triton
from ptx_emulator import emulated_gpu, operations

from hf_quant_cache import ops
from hf_quant_cache.formats import STORED_TYPES
from hf_quant_cache.ops.self_check import Trial, empty_sequences, sample_layout
from hf_quant_cache.ops.triton.device import describe
from hf_quant_cache.ops.triton.scratch import scratch_of

HOST = torch.device("cpu")


@operations._rule(r"add\.[su]16x2")
def add_pairs():
    """An instruction of sm_90 that the emulator lacks: each half of a register adds by itself, with no carry."""
    return operations.Operation(lambda a, b: (a + b) & 0xFFFF | ((a >> 16) + (b >> 16)) << 16, "b32", ["b32"] * 2)


def check_odd_arguments(layout):
    """Aligned states come first. The others must not run on code that relies on that: the emulator would raise."""
    for spare in (0, 3):
        (store, _), (expected, _) = (empty_sequences(layout, name, HOST, 3) for name in ("triton", "reference"))
        states = torch.randn(3, 1, layout.keys.width + spare).to(layout.dtype)[..., spare:]
        for each in (store, expected):
            ops.scatter(each, torch.arange(3), states, states)
        assert torch.equal(store.pages, expected.pages)


def main(target, *cases):
    compiled = []  # By a profiler's hook, for which Triton writes the constexprs as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    with emulated_gpu(target) as gpu:
        properties = gpu.get_device_properties(0) | {"multiprocessor_count": 2}
        gpu.get_device_properties = lambda device: properties
        for case in cases:
            layer, names = case.split(":")
            code, scales, width = layer.split("/")
            layout = sample_layout(STORED_TYPES[code], scales == "dynamic", 1, int(width))
            for name in names.split(","):
                gpu.launches.clear()
                compiled.clear()
                if name == "odd":
                    check_odd_arguments(layout)
                else:
                    getattr(Trial("triton", HOST, layout, history=266, long_step=9), name)()
                assert not scratch_of(describe(HOST)).take(0, 1, 1)[1].any()
                launches = [(launch.kernel, launch.grid) for launch in gpu.launches]
                print(json.dumps({"operation": name, "launches": launches, "compiled": compiled}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
