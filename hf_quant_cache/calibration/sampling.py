"""Calibration text that the model writes itself."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange
from transformers import DynamicCache, PreTrainedModel

from .._compat import cache_argument_of

_SEQUENCES_AT_ONCE = 16
# Each sample starts with a random one of these tokens. Tokenizers number the common ones first.
_OPENING_TOKENS = 8192


def sampled_windows(
    model: PreTrainedModel, tokenizer: Any, length: int, total: int, progress: bool
) -> Iterator[Tensor]:
    """Windows `[tokens]` of `total` tokens in all, the same on every run.

    Not `generate`: a checkpoint's own settings there (greedy search, penalties, a cache) would narrow the text.
    """
    if model.config.is_encoder_decoder:
        raise ValueError("An encoder-decoder model needs an input to write about. Pass `texts`.")
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    generator = torch.Generator().manual_seed(0)
    special = set(tokenizer.all_special_ids)
    vocabulary = min(len(tokenizer), model.get_input_embeddings().weight.shape[0], _OPENING_TOKENS)
    openings = torch.tensor([token for token in range(vocabulary) if token not in special])
    prefix = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    while total > 0:
        count = min(_SEQUENCES_AT_ONCE, -(-total // length))
        chosen = openings[torch.randint(len(openings), (count,), generator=generator)]
        starts = torch.tensor([[*prefix, token] for token in chosen.tolist()])
        for window in _continued(model, starts, min(length, total), generator, progress):
            yield window[:total]
            total -= len(window)


def _continued(
    model: PreTrainedModel, tokens: Tensor, length: int, generator: torch.Generator, progress: bool
) -> Tensor:
    cache = {cache_argument_of(model): DynamicCache(config=model.config)}
    latest = tokens
    for _ in trange(length - tokens.shape[1], desc="Sampling", unit=" steps", leave=False, disable=not progress):
        logits = model(input_ids=latest.to(model.device), use_cache=True, **cache).logits[:, -1]
        if not logits.isfinite().any(-1).all():
            raise ValueError("The model's logits are not finite. Load it in bfloat16 or float32.")
        latest = torch.multinomial(logits.float().softmax(-1).cpu(), 1, generator=generator)
        tokens = torch.cat([tokens, latest], dim=1)
    return tokens
