"""The check finds a fault in any kernel. Here the reference plays the kernels."""

import pytest
import torch

from hf_quant_cache.formats import E4M3, INT2, INT4, INT8
from hf_quant_cache.ops import cpu, reference
from hf_quant_cache.ops.self_check import find_fault, sample_layout

HOST = torch.device("cpu")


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
def test_a_fault_in_any_kernel_is_found(monkeypatch, name, faulty, complaint, code_type):
    monkeypatch.setattr(cpu, name, faulty)
    assert complaint in find_fault("cpu", HOST, sample_layout(code_type, True, 1, 32, is_centred=name != "scatter"))
