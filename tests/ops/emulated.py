"""Runs the self-check on the PTX that Triton compiles. It is a program, since the tests' own process interprets.

python -m tests.ops.emulated sm_80 int4/dynamic/64:write,decode fp8/static/64:scatter,odd
"""

import json
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton
from ptx_emulator import emulated_gpu, operations

from hf_quant_cache import ops
from hf_quant_cache.formats import STORED_TYPES
from hf_quant_cache.ops.self_check import Trial, empty_sequences, sample_layout
from hf_quant_cache.ops.triton.device import describe
from hf_quant_cache.ops.triton.launch import Launcher
from hf_quant_cache.ops.triton.scratch import scratch_of

from .cases import calls_of, offset

HOST = torch.device("cpu")


@operations._rule(r"add\.[su]16x2")
def add_pairs():
    """An instruction of sm_90 that the emulator lacks: each half of a register adds by itself, with no carry."""
    return operations.Operation(lambda a, b: (a + b) & 0xFFFF | ((a >> 16) + (b >> 16)) << 16, "b32", ["b32"] * 2)


@operations._rule(r"(max|min)\.relu\.s32")
def bound_at_zero(name):
    """Another one."""
    bound = np.maximum if name == "max" else np.minimum
    return operations.Operation(lambda a, b: np.maximum(bound(a, b), 0), "s32", ["s32"] * 2)


def check_odd_arguments(layout):
    """Aligned states come first. The others must not run on code that relies on that: the emulator would raise."""
    for spare in (0, 3):
        (store, _), (expected, _) = (empty_sequences(layout, name, HOST, 3) for name in ("triton", "reference"))
        states = torch.randn(3, 1, layout.keys.width + spare).to(layout.dtype)[..., spare:]
        for each in (store, expected):
            ops.scatter(each, torch.arange(3), states, states)
        assert torch.equal(store.pages, expected.pages)


def check_plan(layout):
    """A second layer, and the next step, reuse the first one's kernel. A query that is not aligned must not."""
    torch.manual_seed(0)
    query, keys, values = torch.randn(3, 2, 1, 1, layout.keys.width).to(layout.dtype)
    store, context = empty_sequences(layout, "triton", HOST, 2, batch=2)
    context = context._replace(shifts=torch.tensor([0, 1]).int())
    ops.write(store._replace(backend="reference"), context._replace(length=1), values, keys)
    mask = torch.ones(1, 1, 1, 4, dtype=torch.bool)[..., :2]  # It is read in whole words.
    plan, scoring = ops.Plan(context), ops.Scoring(0.1, mask=mask)

    def step(plan, query, is_repeated=False):
        ours, theirs = (store._replace(pages=store.pages.clone(), backend=name) for name in ("triton", "reference"))
        results = []

        def run():
            results.extend(plan.attend(ours, None, query, scoring, (keys, values), return_lse=True))

        if is_repeated:
            assert [file.name for file in calls_of(run)] == ["plan.py", "attending.py"]
        else:
            run()
        expected = ops.attend(theirs, context, query, scoring, (keys, values), return_lse=True)
        torch.testing.assert_close(results, list(expected), rtol=0.01, atol=0.01)

    step(plan, query)
    with patch.object(Launcher, "compiled_for", side_effect=LookupError):
        step(plan, -query, is_repeated=True)
        step(ops.Plan(context), 2 * query)
        for each in (plan, ops.Plan(context)):
            with pytest.raises(LookupError):
                step(each, offset(query))


def check_options(layout, name, is_latent):
    """Only the forms of these tensors count. The mask's address is odd."""
    steps = {"masked": 3, "prefill": 17}.get(name, 1)
    query, pair = torch.empty(1, 5, steps, 16, dtype=layout.dtype), (torch.empty(1, 1, steps, 16),) * 2
    mask = offset(torch.empty(1, 1, steps, 7, dtype=torch.bool)) if name == "masked" else None
    chosen = torch.empty(1, 1, 1, 9, dtype=torch.int32) if name == "chosen" else None
    scoring = ops.Scoring(1.0, mask=mask, causal_window=1, is_latent=is_latent, chosen=chosen)
    new, own = pair if name == "decode" else None, pair if name == "prefill" else None
    Trial("triton", HOST, layout, history=260).attend(query, scoring, new, own, False)


def main(target, *cases):
    compiled = []  # By a profiler's hook, for which Triton writes the constexprs as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    with emulated_gpu(target) as gpu:
        properties = gpu.get_device_properties(0) | {"multiprocessor_count": 2}
        gpu.get_device_properties = lambda device: properties
        for case in cases:
            layer, names = case.split(":")
            code, scales, width = layer.split("/")
            width, *rotary = map(int, width.split("+"))
            layout = sample_layout(STORED_TYPES[code], scales == "dynamic", 1, width, value_width=sum(rotary))
            for name in names.split(","):
                gpu.launches.clear()
                compiled.clear()
                if name == "odd":
                    check_odd_arguments(layout)
                elif name == "plan":
                    check_plan(layout)
                elif name in ("masked", "chosen") or rotary:
                    check_options(layout, name, bool(rotary))
                else:
                    getattr(Trial("triton", HOST, layout, history=266 if name == "decode" else 130), name)()
                assert not scratch_of(describe(HOST)).take(0, 1, 1)[1].any()
                launches = [(launch.kernel, launch.grid) for launch in gpu.launches]
                print(json.dumps({"operation": name, "launches": launches, "compiled": compiled}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
