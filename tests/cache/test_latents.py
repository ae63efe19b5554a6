"""Latents that no kernel takes as one head: Dots 3's are 1,024 wide, and GLM-5 Next's have no rotary part."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config


@pytest.mark.parametrize("config", [Config.dynamic(), Config("int8", [[0.04]], [[0.04]])], ids=["dynamic", "static"])
@pytest.mark.parametrize("widths", [(1024, 64), (1025, 1), (512, 0)])
def test_latents_come_back_in_their_own_shape(native, widths, config, tmp_path):
    torch.manual_seed(0)
    cache, states = CompressedTensorsCache(config), [torch.randn(2, 1, 97, width).to(native.device) for width in widths]
    cache.update(*(side[:, :, :96] for side in states), 0)
    returned = cache.update(*(side[:, :, 96:] for side in states), 0)
    torch.testing.assert_close(list(returned), states, rtol=0, atol=0.04)
    assert cache.stats().used_bytes < sum(side.nbytes for side in states) / 2

    cache.save(tmp_path / "cache")
    layer = CompressedTensorsCache.load(tmp_path / "cache", native.device).layers[0]
    torch.testing.assert_close((layer.keys, layer.values), returned)
    layer.keys, layer.values = (side[:, :, :50] for side in states)
    torch.testing.assert_close(layer.keys, states[0][:, :, :50], rtol=0, atol=0.04)
