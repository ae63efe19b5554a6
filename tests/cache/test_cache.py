import copy
import pickle

import pytest
import torch
from transformers import AttentionInterface, LlamaConfig, QuantizedCache

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CROP_TAKES_ABSOLUTE_LENGTH

EXACT_BYTES = 2 * 2 * 3 * 24 * (64 * 2 + 4)
SLIDING = Config("int8", layers=[["sliding_attention", 300, 1]])


def states(tokens, batch=2, heads=3, width=64, device="cpu"):
    return torch.randn(2, batch, heads, tokens, width, device=device).unbind()


def filled(tokens=10, config=None, device="cpu", **options):
    torch.manual_seed(0)
    cache = CompressedTensorsCache(config or Config.dynamic(), **options)
    cache.update(*states(tokens, device=device), 0)
    return cache


def test_an_empty_cache():
    cache = CompressedTensorsCache(Config.dynamic())
    assert isinstance(cache, QuantizedCache)
    assert (cache.get_seq_length(), cache.stats().allocated_bytes, cache.stats().backend) == (0, 0, None)
    keys, values = states(5)
    returned = cache.update(keys, values, 0)
    assert returned[0] is keys and returned[1] is values


@pytest.mark.parametrize("prompt", [1, 4000, 4096, 4097, 9000])
def test_memory_is_at_most_six_tenths_of_16_bits_from_4096_tokens(prompt):
    cache, step, addresses = filled(prompt), states(16), []
    for length in range(prompt + 16, 12_000, 16):
        cache.update(*step, 0)
        stats, plain_bytes = cache.stats(), 2 * 2 * 3 * length * 64 * 2
        centres = 2 * 2 * 3 * -(-length // 64) * (64 + 4)
        assert stats.used_bytes == plain_bytes * 68 // 128 + centres + EXACT_BYTES <= stats.allocated_bytes
        assert length < 4096 or stats.allocated_bytes <= 0.6 * plain_bytes
        address = cache.layers[0].sequences.pool.stores[0].pages.data_ptr()
        addresses += [address] * (addresses[-1:] != [address])
    assert len(addresses) < 65  # Appends are in place, except when it grows.


@pytest.mark.parametrize("max_cache_len", [None, 100_000])
def test_a_sliding_layer_stays_bounded(max_cache_len):
    cache = filled(5000, SLIDING, max_cache_len=max_cache_len)
    for tokens in [16] * 60 + [3000, 1, 1]:
        cache.update(*states(tokens), 0)
        pages = len(cache.layers[0].sequences.pool.stores[0].pages)
        assert pages <= (34 if tokens == 3000 else 19)  # A long step sees the old window beside the new one.
    assert cache.layers[0].keys.shape[2] == 299


@pytest.mark.gpu
def test_offloading_leaves_nothing_on_the_device():
    before = torch.cuda.memory_allocated()
    cache = filled(5000, device="cuda", offloading=True)
    cache.update(*states(1, device="cuda"), 0)
    cache.batch_repeat_interleave(2)
    assert torch.cuda.memory_allocated() == before
    assert cache.layers[0].keys.is_cuda


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 12}])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda cache: cache.update(*states(1, batch=3), 0), r"holds keys of shape \[2, 3, tokens, 64\]"),
        (lambda cache: cache.update(*states(1, width=32), 0), "holds keys"),
        (lambda cache: cache.update(states(1)[0], states(2)[0], 0), "holds values"),
        (lambda cache: cache.update(*(side.half() for side in states(1)), 0), "float16"),
        (lambda cache: cache.update(*(side[0] for side in states(1)), 0), "holds keys"),
        (lambda cache: cache.batch_select_indices(torch.tensor([2])), "batch of 2"),
        (lambda cache: cache.reorder_cache(torch.tensor([0, 5])), "batch of 2"),
    ],
)
def test_a_failed_call_loses_nothing(options, action, message):
    cache = filled(**options)
    before = cache.layers[0].keys
    with pytest.raises(ValueError, match=message):
        action(cache)
    assert cache.get_seq_length() == 10
    assert torch.equal(cache.layers[0].keys, before)


def test_a_full_cache_raises_and_stays_usable():
    cache = filled(max_cache_len=12)
    with pytest.raises(ValueError, match="13 tokens do not fit max_cache_len=12"):
        cache.update(*states(3), 0)
    cache.update(*states(2), 0)
    assert cache.get_seq_length() == 12


@pytest.mark.parametrize(
    ("new", "config", "message"),
    [
        (states(1, width=520), Config.dynamic(), "1 to 512 wide"),
        ([side.double() for side in states(1)], Config.dynamic(), "float64"),
        ((states(1)[0], states(1, heads=2)[0]), Config.dynamic(), "differ only in dim"),
        ([side.half() for side in states(1)], Config("fp8", [[1e-9]], [[1.0]]), "do not fit torch.float16"),
    ],
)
def test_states_that_cannot_be_stored(new, config, message):
    with pytest.raises(ValueError, match=message):
        CompressedTensorsCache(config).update(*new, 0)


def test_a_model_config_is_not_a_cache_config():
    with pytest.raises(ValueError, match="Got LlamaConfig"):
        CompressedTensorsCache(LlamaConfig())
    with pytest.raises(ValueError, match="another model"):
        filled(config=SLIDING).update(*states(1), 1)


def test_a_positive_crop_means_what_it_means_to_transformers():
    cache = filled()
    if CROP_TAKES_ABSOLUTE_LENGTH:
        cache.crop(4)
        assert cache.get_seq_length() == 4
    else:
        with pytest.raises(ValueError, match="negative"):
            cache.crop(4)


def test_a_crop_that_one_layer_cannot_do_changes_none():
    cache = filled(2000, Config("int8", layers=[["full_attention", None, 1], *SLIDING.layers]))
    cache.update(*states(2000), 1)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1000)
    assert [layer.get_seq_length() for layer in cache.layers] == [2000, 2000]


def test_linear_states_follow_their_sequences():
    cache = CompressedTensorsCache(Config("int8", layers=[["linear_attention", None, 1], ["hybrid", None, 1]]))
    conv, recurrent = torch.randn(2, 6, 4), torch.randn(2, 3, 5)
    for layer in range(2):
        cache.update_conv_state(conv, layer)
        cache.update_recurrent_state(recurrent, layer)
    cache.update(*states(4), 1)
    keys = cache.layers[1].keys
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    for layer in cache.layers:
        assert torch.equal(layer.conv_states[0], conv[[1, 0, 1]])
        assert torch.equal(layer.recurrent_states[0], recurrent[[1, 0, 1]])
    assert torch.equal(cache.layers[1].keys, keys[[1, 0, 1]])


@pytest.mark.parametrize("code", ["int8", "fp8", "fp8_e5m2", "int4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_one_sequence_cannot_spoil_another_nor_its_own_future(native, code, bad):
    def attend_after(poison):
        cache = filled(40, Config.dynamic(code), native.device)
        query, (keys, values) = states(1, device=native.device)[0], states(2, device=native.device)
        keys[0], values[0] = poison, poison
        during, _ = AttentionInterface()["sdpa"](None, query, *cache.update(keys, values, 0), None)
        cache.crop(-2)  # The second poisoned token stays in memory, past the end.
        after, _ = AttentionInterface()["sdpa"](None, query, *cache.update(query, query, 0), None)
        assert (cache.stats().fused_calls, cache.stats().backend) == (2, native.name)
        return during[1], after

    assert all(map(torch.equal, attend_after(bad), attend_after(0.0)))


def test_a_warm_up_of_zeros_and_one_large_token_spoil_nothing():
    cache, (keys, values) = CompressedTensorsCache(Config.dynamic()), states(20)
    keys[:, :, 5] *= 10
    cache.update(keys * 0, values * 0, 0)
    for _ in range(2):
        cache.update(keys, values, 0)
    assert not cache.layers[0].keys[:, :, :20].any()
    assert ((cache.layers[0].keys[:, :, 20:40] - keys).norm(dim=-1) <= keys.norm(dim=-1) / 100).all()


class TestLazyView:
    def test_reads_as_the_history_and_dequantizes_once(self):
        cache = filled()
        keys, values = cache.update(*states(1), 0)
        assert (keys.shape, keys.dtype, cache.stats().dequantized_calls) == ((2, 3, 11, 64), torch.float32, 0)
        expected = cache.layers[0].keys
        copies = [keys + 0, copy.deepcopy(keys), pickle.loads(pickle.dumps(keys)), torch.tensor(keys.tolist())]
        for read in (*copies, torch.from_numpy(keys.numpy()), torch.cat([keys[:1], keys[1:]])):
            assert torch.equal(read, expected)
        assert repr(values) == repr(cache.layers[0].values)
        assert cache.stats().dequantized_calls == 1

    @pytest.mark.parametrize(
        "write",
        [
            lambda keys: keys.mul_(2),
            lambda keys: keys.__setitem__(0, 1.0),
            lambda keys: torch.add(torch.zeros(keys.shape), 1, out=keys),
        ],
    )
    def test_refuses_writes(self, write):
        with pytest.raises(ValueError, match="read-only"):
            write(filled().update(*states(1), 0)[0])

    @pytest.mark.parametrize("max_cache_len", [None, 3000])
    @pytest.mark.parametrize(("config", "crop"), [(None, 0), (None, -2), (None, -399), (SLIDING, 0)])
    def test_stays_right_whatever_the_cache_does_next(self, config, crop, max_cache_len):
        cache, new = filled(400, config, max_cache_len=max_cache_len), states(1)
        expected = torch.cat([cache.layers[0].keys, new[0]], 2)
        keys, _ = cache.update(*new, 0)
        cache.crop(crop)
        for tokens in (1, *[16] * 40, 1000):
            cache.update(*states(tokens), 0)
        cache.reorder_cache(torch.tensor([1, 1]))
        seen = keys[:, :, 401 - expected.shape[2] : 401] if max_cache_len else keys + 0
        torch.testing.assert_close(seen, expected, rtol=0, atol=0.03)  # Its exact tokens are rounded by now.

    @torch.no_grad()
    def test_leaves_the_callers_states_free_to_change(self):
        """Only inside a model's step may the write wait for the kernel."""
        cache, (keys, values) = filled(100), states(1)
        for _ in range(2):
            AttentionInterface()["sdpa"](None, keys, *cache.update(keys, values, 0), None)
        _views = cache.update(keys, values, 0)
        expected, _ = keys.clone(), keys.zero_()
        torch.testing.assert_close(cache.layers[0].keys[:, :, -1:], expected, rtol=0, atol=1e-3)

    def test_can_feed_another_cache(self):
        source, target = filled(), CompressedTensorsCache(Config.dynamic())
        target.update(*source.update(*states(1), 0), 0)
        torch.testing.assert_close(target.layers[0].keys, source.layers[0].keys, rtol=0, atol=0.03)

    def test_keys_of_one_layer_with_values_of_another_are_not_fused(self):
        caches, query = (filled(), filled()), states(1)[0]
        (keys, _), (_, values) = (cache.update(*states(1), 0) for cache in caches)
        output, _ = AttentionInterface()["sdpa"](None, query, keys, values, None)
        expected = torch.nn.functional.scaled_dot_product_attention(
            query, caches[0].layers[0].keys, caches[1].layers[0].values
        )
        assert torch.equal(output, expected.transpose(1, 2))
