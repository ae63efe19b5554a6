"""The C code's own checks, past those in Python, and which build it runs."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hf_quant_cache import ops
from hf_quant_cache.formats import CODE_TYPES, INT8, Scheme
from hf_quant_cache.ops import Scoring, cpu
from hf_quant_cache.ops.arguments import Memo

from ..conftest import Backend
from .cases import Case
from .test_attend import check, make_query


@pytest.fixture
def filled():
    return Case(scales="balanced", padding=0).filled(Backend("cpu"))[:2]


def with_keys(store, **changes):
    return store._replace(layout=replace(store.layout, keys=replace(store.layout.keys, **changes)))


def with_exact(context, **changes):
    return context._replace(exact=context.exact._replace(**changes))


BAD_STORES = {
    "a head must be": lambda store: with_keys(store, width=4096),
    "no kernel for codes of 7 bits": lambda store: with_keys(store, code_type=replace(INT8, bits=7)),
    "keys do not fit their page": lambda store: with_keys(store, codes_at=store.layout.page_bytes - 64),
    "a rotation must divide": lambda store: with_keys(store, rotation=128),
    "pages has the wrong dtype": lambda store: store._replace(pages=store.pages.char()),
    "axis 2 of pages": lambda store: store._replace(pages=store.pages[:, :, :-64]),
    "pages must be contiguous": lambda store: store._replace(pages=store.pages.mT.contiguous().mT),
    "axis 1 of constants": lambda store: store._replace(constants=store.constants[:, 1:]),
    "constants must be a": lambda store: store._replace(constants=None),
}
BAD_CONTEXTS = {
    "table has the wrong dtype": lambda context: context._replace(block_table=context.block_table.long()),
    "at least one entry": lambda context: context._replace(block_table=context.block_table[:, :0]),
    "axis 0 of length": lambda context: context._replace(length=torch.tensor([5])),
    "an origin and columns": lambda context: context._replace(origin=-1),
    "axis 0 of shifts": lambda context: context._replace(shifts=torch.zeros(3).int()),
    "need exact tokens": lambda context: context._replace(exact=None),
    "firsts must not be empty": lambda context: with_exact(context, firsts=context.exact.firsts[:0]),
    "axis 2 of recents": lambda context: with_exact(context, recents=context.exact.firsts),
    "axis 0 of marks": lambda context: with_exact(context, marks=context.exact.marks[:1]),
}


@pytest.mark.parametrize("message", [*BAD_STORES, *BAD_CONTEXTS])
def test_a_bad_store_or_context_is_refused_before_any_write(filled, message):
    store, context = filled
    memory, states = (store.pages, *context.exact), torch.ones(2, 2, 1, 64)
    before = [tensor.clone() for tensor in memory]
    bad = (BAD_STORES[message](store), context) if message in BAD_STORES else (store, BAD_CONTEXTS[message](context))
    with pytest.raises(ValueError, match=message):
        cpu.write(*bad, states, states)
    assert all(map(torch.equal, before, memory))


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
        cpu.write(*filled, torch.ones(2, 2, 1, 64), values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(2, 3, 1, 64)}, "multiple of the stored heads"),
        ({"query": torch.ones(2, 4, 1, 48)}, "axis 3 of query"),
        ({"mask": torch.ones(2, 1, 1, 149)}, "axis 3 of mask"),
        ({"mask": torch.ones(2, 2, 1, 150)}, "axis 1 of mask"),
        ({"mask": torch.ones(2, 1, 1, 150).long()}, "mask has the wrong dtype"),
        ({"sinks": torch.ones(2)}, "axis 0 of sinks"),
        ({"causal_window": -1}, "a causal window"),
        ({"qk_scale": torch.ones(4)}, "need static scales"),
        ({"own": (torch.ones(2, 2, 3, 64),) * 2}, "axis 2 of keys"),
    ],
)
def test_bad_attention_arguments_are_refused(filled, changes, message):
    options = dict(changes)
    query, own = options.pop("query", torch.ones(2, 4, 1, 64)), options.pop("own", None)
    with pytest.raises(ValueError, match=message):
        cpu.attend(*filled, filled[1].exact, query, Scoring(1.0, **options), None, own, False, Memo(cpu, {}))


@pytest.fixture(params=["avx512", "avx2"])
def x86_build(request):
    cpu._kernels.use_build(request.param)
    if cpu._kernels.build_name() != request.param:
        pytest.skip(f"this processor cannot run the {request.param} build")
    yield Backend("cpu")
    cpu._kernels.use_build(None)


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(code, torch.float32) for code in ("int8", "int5", "int4", "int3", "int2", "int1", "fp8", "fp8_e5m2")]
    + [("fp8", torch.bfloat16)],
)
def test_the_products_of_a_long_context_for_each_count_of_rows(x86_build, code, dtype):
    for group, key_width, value_width in ((1, 64, 192), (2, 96, 128), (7, 192, 64), (9, 128, 80)):
        case = Case(
            code, dtype=dtype, padding=0, batch=1, heads=1, tokens=1030, key_width=key_width, value_width=value_width
        )
        check(x86_build, *case.filled(x86_build), make_query(case, group))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("code", ["fp8", "fp8_e5m2"])
def test_every_finite_fp8_code_is_multiplied_exactly(x86_build, code, dtype):
    """The mask leaves one token, whose weight of 1 no rounding changes."""
    numbers = torch.arange(256, dtype=torch.uint8).view(CODE_TYPES[code].dtype).float().nan_to_num(0.0, 0.0, 0.0)
    numbers = numbers.to(dtype)
    states = numbers.expand(1, 1, 1024, -1)
    store = ops.allocate((Scheme(CODE_TYPES[code], (1.0,)),) * 2, states, states, 16, 64)
    context = ops.Context(torch.arange(16, dtype=torch.int32)[None], 1024, 1024, 0, 1024)
    ops.write(store, context, states, states)
    scoring = Scoring(1.0, mask=(torch.arange(1024) == 70).view(1, 1, 1, -1))
    assert torch.equal(ops.attend(store, context, torch.zeros(1, 1, 1, 256, dtype=dtype), scoring).flatten(), numbers)


@pytest.mark.parametrize("heads", [4, 6, 7, 16])
def test_neighbouring_heads_share_a_task_and_keep_their_own_masks_and_scales(x86_build, heads):
    case = Case(
        "int8", "static", batch=1, heads=heads, tokens=8200 if heads == 4 else 200, key_width=32, value_width=32
    )
    torch.manual_seed(0)
    spread = 1 + torch.arange(heads).view(-1, 1, 1) / heads
    store, context, states = case.filled(x86_build, tuple(torch.randn(2, 1, heads, case.tokens, 32) * spread))
    mask = torch.rand(1, 3 * heads, 2, case.tokens) < 0.7
    query, sinks = torch.randn(1, 3 * heads, 2, 32), torch.randn(3 * heads)
    check(x86_build, store, context, states, query, mask, splits=heads == 4, sinks=sinks)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_fastest_build_that_the_processor_can_run_is_chosen():
    flags = Path("/proc/cpuinfo").read_text().split()
    builds = {"avx512_vnni": "avx512", "avx2": "avx2", "asimddp": "dotprod"}
    assert cpu.instruction_set() == next((builds[flag] for flag in builds if flag in flags), "portable")


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
def test_it_does_not_link_libtorch():
    libraries = subprocess.check_output(["ldd", cpu._kernels.__file__], text=True)
    assert "libc." in libraries
    assert "libtorch" not in libraries and "libc10" not in libraries
