"""Quantized weights whose scales transformers drops."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache, calibrate, evaluate
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.checkpoint.weight_scales import check_weights
from hf_quant_cache.cli import main
from hf_quant_cache.integration.loading import mending_weights

from ..calibration.subjects import saved_model, tiny_model, tiny_tokenizer
from ..cli.running import error_of, output_of
from ..generation import logit_error
from ..integration.test_model_scheme import before_the_import
from ..shared import shared_path
from .builders import KEY_SCALES
from .test_writing import IDS

LAYER = "model.layers.1.mlp.up_proj"
load = AutoModelForCausalLM.from_pretrained


def with_tensors(folder, make):
    """A checkpoint that stores one layer's weight as `make(weight)` has it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(saved_model(folder) / "model.safetensors").items()}
    made = {f"{LAYER}.{member}": tensor for member, tensor in make(tensors.pop(f"{LAYER}.weight")).items()}
    save_file(tensors | made, folder / "model.safetensors", {"format": "pt"})
    return folder


def fp8(weight):
    scale = weight.abs().max() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale, "input_scale": scale + 1}


def int8_by_row(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


@pytest.mark.parametrize("is_seen", [True, False])
@pytest.mark.parametrize("make", [fp8, int8_by_row])
def test_python_refuses_the_model_wherever_it_is_used(tmp_path, make, is_seen):
    with nullcontext() if is_seen else before_the_import():
        model = load(with_tensors(tmp_path / "model", make))
    for use in (
        lambda: model.generate(IDS, max_new_tokens=1, cache_config="int8"),
        lambda: model(IDS, past_key_values=CompressedTensorsCache("int8")),
        lambda: calibrate(model, tiny_tokenizer(), ["w1 w2"]),
        lambda: evaluate(model, tiny_tokenizer(), ["w1 w2"], "rotated-q8_0"),
        lambda: Config("fp8", KEY_SCALES, KEY_SCALES).save_pretrained(tmp_path / "out", model),
    ):
        with pytest.raises(ValueError, match=f"without their scales .*{LAYER}"):
            use()


@pytest.mark.parametrize(("make", "tolerance"), [(fp8, 0.03), (int8_by_row, 0.005)])
def test_the_commands_apply_the_scales(tmp_path, capsys, make, tolerance):
    folder = with_tensors(tmp_path / "model", make)
    with mending_weights():
        assert logit_error(load(folder)(IDS).logits, tiny_model()(IDS).logits) < tolerance
    assert "cache:" in output_of(capsys, "generate", folder, "w1 w2", "--max-new-tokens", 1, "--device", "cpu")
    assert "scales alone" in error_of(capsys, "calibrate", folder, "--output", tmp_path / "out")


@pytest.mark.parametrize(
    "make",
    [
        lambda weight: fp8(weight) | {"pre_quant_scale": torch.ones(64)},
        lambda weight: fp8(weight) | {"weight_scale": torch.ones(64, 2)},
        lambda weight: {"weight": fp8(weight)["weight"], "weight_scale_inv": torch.ones(1, 1)},
        lambda weight: int8_by_row(weight) | {"weight_zero_point": torch.ones(64, 1)},
        lambda weight: {"weight_packed": weight[:, :8].int(), "weight_scale": torch.ones(64, 1)},
    ],
)
def test_the_commands_refuse_what_one_factor_does_not_mend(tmp_path, capsys, make):
    assert main(["generate", str(with_tensors(tmp_path, make)), "w1", "--device", "cpu"]) == 1
    output, errors = capsys.readouterr()
    assert not output and "weights without their scales" in errors.splitlines()[-1]


def test_scales_beside_weights_that_have_them_already_are_left_alone(tmp_path):
    with mending_weights():
        model = load(with_tensors(tmp_path, lambda weight: fp8(weight) | {"weight": weight}))
    assert torch.equal(model(IDS).logits, tiny_model()(IDS).logits)


@pytest.mark.parametrize("name", ["modelopt_fp8", "ct0.5.0_fp8", "ct0.6.0_int8_asym"])
def test_checkpoints_from_the_real_tools(name):
    folder, expected = shared_path("checkpoints", name), load(shared_path("checkpoints", "unquantized"))(IDS).logits
    with pytest.raises(ValueError, match="without their scales"):
        check_weights(load(folder))
    with mending_weights():
        assert logit_error(load(folder)(IDS).logits, expected) < 0.1
