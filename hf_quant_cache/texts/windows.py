"""Cut texts into windows of tokens. A window is never padded, and never holds two texts."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel

from ..layer_specs import context_length
from .reading import Chat

_CHARACTERS_PER_TOKEN = 8  # A generous first guess.
_SHORTEST_CUT = 4096


def check_positive(**numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and (type(number) is not int or number < 1):
            raise ValueError(f"`{name}` must be a positive integer, got {number!r}.")


def window_length(model: PreTrainedModel, max_length: int) -> int:
    if max_length < 2:
        raise ValueError(f"`max_length` must be at least 2, got {max_length}.")
    return min(max_length, context_length(model.config) or max_length)


def token_windows(texts: Iterable[str | Chat], tokenizer: Any, length: int, max_tokens: int | None) -> Iterator[Tensor]:
    """Windows `[tokens]` of up to `length` tokens, and up to `max_tokens` in all."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A multimodal processor wraps one.
    count = 0
    for text in texts:
        ids = _token_ids(text, tokenizer, max_tokens and max_tokens - count)
        # Models that expect a BOS token fall apart without it, so each window gets its own.
        prefix = ids[:1] if len(ids) > 1 and ids[0] == tokenizer.bos_token_id else []
        for start in range(len(prefix), len(ids), length - len(prefix)):
            window = (prefix + ids[start : start + length - len(prefix)])[: max_tokens and max_tokens - count]
            count += len(window)
            yield torch.tensor(window)
            if count == max_tokens:
                return
    if not count:
        raise ValueError("There is no text to read: the input is empty, or all of it is blank.")


def in_batches(windows: Iterable[Tensor], max_count: int) -> Iterator[Tensor]:
    """Batches `[windows, tokens]` of neighbours that have the same length, and so need no padding."""
    for _, alike in groupby(windows, key=len):
        while batch := list(islice(alike, max_count)):
            yield torch.stack(batch)


def _token_ids(text: str | Chat, tokenizer: Any, needed: int | None) -> list[int]:
    """All of the text's tokens, or a list that starts with its first `needed`.

    A cut changes the tokens next to it, so a beginning counts only if twice as much text starts with the same tokens.
    """
    is_plain = isinstance(text, str)
    characters = text if isinstance(text, str) else _rendered(text, tokenizer)
    cut = len(characters) if needed is None else max(_SHORTEST_CUT, needed * _CHARACTERS_PER_TOKEN)
    earlier: list[int] = []
    while True:
        ids = tokenizer(characters[:cut], add_special_tokens=is_plain, verbose=False)["input_ids"]
        if (
            needed is None
            or cut >= len(characters)
            or (needed < len(earlier) < len(ids) and earlier[:needed] == ids[:needed])
        ):
            return ids
        earlier, cut = ids, 2 * cut


def _rendered(text: Chat, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise ValueError("The texts hold chat messages, but this tokenizer has no chat template. Pass plain texts.")
    try:
        return tokenizer.apply_chat_template(text, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"The model's chat template refuses the chat {str(text)[:100]}: {error}") from error
