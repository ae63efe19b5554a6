import pytest
import torch

from hf_quant_cache.texts import in_batches, token_windows

from ..calibration.subjects import tiny_tokenizer

CHAT = [{"role": "user", "content": "w0"}, {"role": "assistant", "content": "w1"}]


def windows(texts, length, max_tokens=None, adds_bos=False):
    return [window.tolist() for window in token_windows(texts, tiny_tokenizer(adds_bos), length, max_tokens)]


def test_long_texts_are_split_and_nothing_is_padded():
    assert windows(["w0 w1 w2 w3", "w4"], 3) == [[3, 4, 5], [6], [7]]


def test_each_window_starts_with_the_bos_token():
    assert windows(["w0 w1 w2"], 3, adds_bos=True) == [[0, 3, 4], [0, 5]]


def test_reading_stops_at_max_tokens():
    texts = iter(["w0 w1 w2", "w3 w4 w5", "never read"])
    assert windows(texts, 8, max_tokens=5) == [[3, 4, 5], [6, 7]]
    assert list(texts) == ["never read"]


def test_a_chat_gets_its_template_and_no_second_bos_token():
    assert windows([CHAT], 8, adds_bos=True) == [[0, 3, 1, 0, 4, 1]]


@pytest.mark.parametrize(("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('odd') }}", "odd")])
def test_a_chat_that_cannot_be_rendered(template, cause):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        list(token_windows([CHAT], tokenizer, 8, None))


def test_only_windows_of_one_length_share_a_batch():
    batches = in_batches([torch.zeros(length) for length in (4, 4, 4, 2, 4)], 2)
    assert [tuple(batch.shape) for batch in batches] == [(2, 4), (1, 4), (1, 2), (1, 4)]


class Measured:
    """A tokenizer that notes the longest text that it was given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.longest = tokenizer, 0

    def __call__(self, text, **options):
        self.longest = max(self.longest, len(text))
        return self._tokenizer(text, **options)

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("gap", [1, 36, 200])  # With 36 spaces, the first cut splits the 106th word.
def test_a_long_text_is_tokenized_only_in_part_and_to_the_same_tokens(as_chat, gap):
    text = (" " * gap).join(f"w{10 + index % 7}" for index in range(9000 if gap == 1 else 900))
    texts = [[{"role": "user", "content": text}] if as_chat else text]
    whole = windows(texts, 512, adds_bos=True)[0]
    for max_tokens in (1, 106, 107, 108):
        tokenizer = Measured(tiny_tokenizer(True))
        assert torch.cat(list(token_windows(texts, tokenizer, 512, max_tokens))).tolist() == whole[:max_tokens]
        assert tokenizer.longest < len(text) / 2
