import os
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

OLDER_BUILDS = ("avx2", "portable")  # Of the C kernels. The backend "cpu" is the fastest one.
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Or Inductor first compiles a trial for each instruction set.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # OpenMP threads of several workers spin against each other.

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],  # Shrinking a failure takes minutes in Triton's interpreter.
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run Triton on every combination of parameters")


def pytest_collection_modifyitems(config, items):
    on_triton = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            on_triton[item.function].append(item)
    if not config.getoption("--every-case"):
        spare = {item for cases in on_triton.values() for item in _spare_cases(cases)}
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]


def _spare_cases(cases):
    """Triton is slow to interpret and to compile, so it gets each value of each parameter, not each combination."""
    values = {case: {(name, repr(value)) for name, value in case.callspec.params.items()} for case in cases}
    unseen, uses = set().union(*values.values()), Counter()
    while unseen:
        best = max(values, key=lambda case: (len(values[case] & unseen), -sum(uses[value] for value in values[case])))
        unseen -= values[best]
        uses.update(values.pop(best))
    return values


@cache
def hasten_the_interpreter():
    """Half its time goes into patching `triton.language` anew for each call within a kernel, and into overflow
    checks whose results it drops."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch, both = interpreter._patch_lang, SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang = lambda function: patch(both)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


class Backend:
    """A backend under test, and the device that its tensors belong on."""

    def __init__(self, name):
        self.name = "cpu" if name in OLDER_BUILDS else name
        self.device = "cuda" if name == "triton" and HAS_GPU else "cpu"
        self.is_interpreted = name == "triton" and not HAS_GPU


def _use_backend(name, monkeypatch):
    backend = Backend(name)
    if name == "triton":
        pytest.importorskip("triton")
    if backend.is_interpreted:
        hasten_the_interpreter()
    if backend.name == "cpu":
        monkeypatch.delenv("HF_QUANT_CACHE_BACKEND", raising=False)  # It must be what the device gets unasked.
    else:  # On a GPU this skips the self-check, which would compile more kernels, and hide the failure of one.
        monkeypatch.setenv("HF_QUANT_CACHE_BACKEND", name)
    if name not in OLDER_BUILDS:
        yield backend
        return
    from hf_quant_cache.ops.cpu import _kernels

    fastest = _kernels.build_name()
    _kernels.use_build(name)
    if _kernels.build_name() == fastest:
        pytest.skip(f"the build in use is {fastest} anyway")
    yield backend
    _kernels.use_build(None)


@pytest.fixture(params=["reference", "cpu", *OLDER_BUILDS, "triton"])
def backend(request, monkeypatch):
    """Every backend; Triton in its interpreter where there is no GPU."""
    yield from _use_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def native(request, monkeypatch):
    """The backends that users run."""
    yield from _use_backend(request.param, monkeypatch)
