"""A GPU's kernels are checked on first use. Here the CPU plays the GPU, and the reference its kernels."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache, ops
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.formats import E4M3, INT2, INT4, INT8
from hf_quant_cache.ops import backends, reference
from hf_quant_cache.ops.self_check import find_fault, sample_layout

triton_kernels = pytest.importorskip("hf_quant_cache.ops.triton", exc_type=ImportError)
HOST = torch.device("cpu")


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.delenv(backends.BACKEND_VARIABLE, raising=False)
    monkeypatch.setattr(backends, "_best_backend", lambda device_type: "triton")
    monkeypatch.setattr(backends, "_verdicts", {})
    for name in triton_kernels.__all__:
        monkeypatch.setattr(triton_kernels, name, getattr(reference, name))
    return triton_kernels


def backend_of_a_new_cache(dtype="int8"):
    cache, states = CompressedTensorsCache(Config.dynamic(dtype)), torch.randn(1, 1, 70, 32)
    for layer in range(2):
        cache.update(states, states, layer)
    assert torch.allclose(cache.layers[1].keys, states, atol=0.5)
    return cache.stats().backend


@pytest.mark.parametrize(("code_type", "is_dynamic"), [(INT4, True), (E4M3, False)])
def test_right_kernels_pass(native, code_type, is_dynamic):
    layout = sample_layout(code_type, is_dynamic, 2, 64)
    assert find_fault(native.name, torch.empty(0, device=native.device).device, layout) is None


def one_token_short(store, context, *rest):
    return reference.attend(store, context._replace(window=context.length - 1), *rest)


def forgets_its_own_tokens(store, context, exact, query, scoring, new, own, *rest):
    return reference.attend(store, context, exact, query, scoring, new, own and (own[0], own[1] * 0), *rest)


def swaps_the_new_key_and_value(store, context, exact, query, scoring, new, *rest):
    return reference.attend(store, context, exact, query, scoring, new and (new[1], new[0]), *rest)


@pytest.mark.parametrize(
    ("name", "faulty", "complaint"),
    [
        ("write", lambda store, context, keys, values: None, "a prompt stores other"),
        ("attend", one_token_short, "a decode step differs"),
        ("attend", swaps_the_new_key_and_value, "a decode step stores other"),
        ("attend", forgets_its_own_tokens, "a long step differs"),
        ("read", lambda *arguments: [side * 1.03 for side in reference.read(*arguments)], "reading differs"),
        ("scatter", lambda store, slots, *pair: reference.scatter(store, slots.flip(0), *pair), "scattering stores"),
    ],
)
@pytest.mark.parametrize("code_type", [INT8, INT2])
def test_a_fault_in_any_kernel_is_found(kernels, monkeypatch, name, faulty, complaint, code_type):
    monkeypatch.setattr(kernels, name, faulty)
    assert complaint in find_fault("triton", HOST, sample_layout(code_type, True, 1, 32, is_centred=name != "scatter"))


def test_each_format_is_checked_once_whatever_mode_the_caller_is_in(kernels, monkeypatch, recwarn):
    checked = []
    monkeypatch.setattr(kernels, "read", lambda *arguments: checked.append(1) or reference.read(*arguments))
    layouts, state = [sample_layout(code, True, 1, 32) for code in (INT8, INT4, INT8)], torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert [backends.choose_backend(HOST, layout) for layout in layouts] == ["triton"] * 3
    assert len(checked) == 2 and not recwarn and torch.equal(torch.get_rng_state(), state)


def test_a_format_that_fails_gets_one_warning_and_the_reference(kernels, monkeypatch):
    def attend(store, *rest):
        return (one_token_short if store.layout.keys.code_type == INT4 else reference.attend)(store, *rest)

    monkeypatch.setattr(kernels, "attend", attend)
    with pytest.warns(UserWarning, match="a decode step differs.*hf-quant-cache doctor") as caught:
        assert [backend_of_a_new_cache(dtype) for dtype in ("int4", "int8", "int4")] == [
            "reference",
            "triton",
            "reference",
        ]
    assert len(caught) == 1


def test_without_a_c_compiler_the_reference_serves(kernels, monkeypatch, tmp_path):
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setattr(kernels, "write", lambda *_: compile_module_from_src(f"// {tmp_path}", "launcher"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.warns(UserWarning, match="C compiler"):
        assert backend_of_a_new_cache() == "reference"


def test_a_store_that_moves_to_a_device_is_checked_there(kernels, monkeypatch):
    layout = sample_layout(INT8, True, 1, 32)
    store = ops.Store(layout, ops.allocation.empty_pages(layout, 1, HOST), None, "cpu")
    monkeypatch.setattr(kernels, "attend", one_token_short)
    with pytest.warns(UserWarning, match="failed their check"):
        assert ops.allocation.moved(store, HOST).backend == "reference"
