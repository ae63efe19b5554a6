"""MI300's e4m3, on whatever device is here: it must change the bytes' meaning and nothing else."""

import pytest
import torch
from safetensors.torch import load_file

from hf_quant_cache import CompressedTensorsCache, formats, ops
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.formats import E4M3, E4M3_FNUZ, Scheme

from .cases import assert_rows_close
from .test_page_pool import GROUP, Batch
from .test_transfer import hard_values, in_one_page, stored


@pytest.fixture
def become_mi300(monkeypatch):
    monkeypatch.setattr(formats, "uses_fnuz", lambda device: False)
    return lambda: monkeypatch.setattr(formats, "uses_fnuz", lambda device: True)


@pytest.mark.parametrize("scales", [None, (0.0371, 0.25, 3.3)], ids=["dynamic", "static"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_halved_codes_under_doubled_scales_are_the_same_values(backend, become_mi300, scales, dtype):
    states = hard_values(dtype, torch.tensor([0.0371, 0.25, 3.3]), E4M3.highest)
    states = states.nan_to_num().to(backend.device)
    usual, context = in_one_page(Scheme(E4M3, scales), states)
    become_mi300()
    fnuz, _ = in_one_page(Scheme(E4M3, scales), states)
    assert (fnuz.backend, fnuz.layout.keys.code_type) == (backend.name, E4M3_FNUZ)
    assert all(map(torch.equal, ops.read(fnuz, context), ops.read(usual, context)))
    for ours, expected in zip(stored(fnuz, context), stored(usual, context), strict=True):
        assert ours.codes.dtype == torch.float8_e4m3fnuz
        assert torch.equal(ours.codes.cpu().float() * 2, expected.codes.cpu().float())  # So -0 did not become NaN.
    if scales:
        assert torch.equal(fnuz.constants[:, 0], 2 * usual.constants[:, 0])


@pytest.mark.parametrize("scales", ["dynamic", "static"])
def test_paged_attention_takes_the_scales_of_a_checkpoint(backend, become_mi300, scales):
    become_mi300()
    batch = Batch(backend, [33, 5], code="fp8", scales=scales)
    assert batch.pool._store.layout.values.code_type == E4M3_FNUZ
    assert_rows_close(batch.attend(), batch.expected(), backend)
    if scales == "static":
        qk_scale, v_scale = torch.tensor([scheme.scales for scheme in batch.schemes]).repeat_interleave(GROUP, 1)
        assert_rows_close(batch.attend(qk_scale=qk_scale, v_scale=v_scale), batch.expected(), backend)


@pytest.mark.parametrize("config", [Config("fp8"), Config("fp8", [[0.01, 0.02]], [[0.03]])], ids=["dynamic", "static"])
def test_files_never_hold_fnuz(become_mi300, config, tmp_path):
    def saved(name):
        torch.manual_seed(0)
        cache = CompressedTensorsCache(config)
        cache.update(torch.randn(1, 2, 40, 16), torch.randn(1, 2, 40, 16), 0)
        cache.save(tmp_path / name)
        return cache, load_file(tmp_path / name)

    usual, expected = saved("usual")
    become_mi300()
    fnuz, tensors = saved("fnuz")
    assert fnuz._quantized_key_cache[0].dtype == torch.float8_e4m3fnuz
    for name, tensor in tensors.items():
        assert tensor.dtype == expected[name].dtype
        assert torch.equal(tensor.float(), expected[name].float())
    loaded = CompressedTensorsCache.load(tmp_path / "usual")
    assert (loaded.config, loaded._quantized_key_cache[0].dtype) == (config, torch.float8_e4m3fnuz)
    assert torch.equal(loaded.layers[0].keys, usual.layers[0].keys)
