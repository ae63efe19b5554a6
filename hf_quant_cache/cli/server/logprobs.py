"""Log-probabilities in the two shapes that OpenAI has for them."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .answer import Scored

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def for_chat(tokenizer: Tokenizer, scored: Sequence[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = _bytes_of(tokenizer, token)
        return {"token": _text_of(data), "logprob": logprob, "bytes": list(data)}

    lists = [[entry(*pair) for pair in each.logprobs] for each in scored]
    return {"content": [own | {"top_logprobs": top} for own, *top in lists], "refusal": None}


def for_completion(tokenizer: Tokenizer, scored: Sequence[Scored], prompt: str) -> dict[str, Any]:
    lists = [[(_text_of(_bytes_of(tokenizer, token)), logprob) for token, logprob in each.logprobs] for each in scored]
    return {
        "tokens": [own[0] for own, *_ in lists],
        "token_logprobs": [own[1] for own, *_ in lists],
        "top_logprobs": [dict([*top, own]) for own, *top in lists],
        "text_offset": [len(prompt) + each.offset for each in scored],
    }


def _bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    """As it reads inside a text: alone it may lose its space. A token may also be a part of a character."""
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    piece = tokenizer.id_to_token(token) or ""
    if "\ufffd" in once and re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    if "\ufffd" in once and _BYTE_OF.keys() >= set(piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return twice[len(once) :].encode()


def _text_of(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
