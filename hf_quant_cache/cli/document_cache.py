"""A document's cache: read once, saved, and used again as far as it is still right."""

import json
import os
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..cache import CompressedTensorsCache
from ..cache.cache_file import FORMAT
from ..checkpoint.staging import check_writable
from ..integration import budgeting, cutting, long_prompts, origins
from ..integration.fit import check_takes_our_cache
from ..named_formats import describe_format
from ..texts import Feed
from .prompts import common_length


class _Stale(ValueError):
    """Says why nothing of a saved cache can be used."""


def check_replaceable(file: Path) -> None:
    """Only a document's cache is ours to replace, since it can be made again."""
    if not os.path.lexists(file):
        return check_writable(file, overwrite=True)
    is_ours = False
    if file.is_file():
        try:
            with safe_open(file, framework="pt") as tensors:
                metadata = tensors.metadata() or {}
                # Up to version 3, only a document's cache had its tokens.
                origin = json.loads(metadata["cache"]).get(
                    "origin", {"is_document": "token_ids" in set(tensors.keys())}
                )
                is_ours = metadata["format"] == FORMAT and origin["is_document"]
        except (SafetensorError, ValueError, LookupError, TypeError, AttributeError):
            pass
    if not is_ours:
        raise ValueError(
            f"{file} is not a whole cache that this command wrote, so it is left as it is. "
            "Delete it, or choose another --cache-file."
        )


@torch.no_grad()
def document_cache(
    model: PreTrainedModel, empty: CompressedTensorsCache, tokens: list[int], whole: int, file: Path
) -> CompressedTensorsCache:
    """A cache like `empty` of just these tokens, which begin a prompt of `whole`. `file` then holds them too."""
    check_takes_our_cache(model)
    if reason := cutting.why_not_cut(model):
        raise ValueError(f"{reason} So no part of it can be kept: leave out --cache-file.")
    cache, reused = empty, 0
    if file.exists():
        try:
            cache, reused = _still_right(file, model, empty, tokens, whole)
        except ValueError as cause:
            print(f"{cause} Reading the document again.", file=sys.stderr)
        print(f"Reused {reused} tokens", file=sys.stderr)
    if reused == len(tokens):
        return cache
    check_writable(file.resolve(), overwrite=True)
    _read(model, cache, tokens, reused, whole)
    check_replaceable(file)  # Reading may have taken minutes.
    cache._origin.is_document = True
    cache.save(file.resolve())
    return cache


def _read(model: PreTrainedModel, cache: CompressedTensorsCache, tokens: list[int], start: int, whole: int) -> None:
    feed, is_cuttable = Feed(model, torch.tensor([tokens]), whole), long_prompts.may_be_cut(model, {})
    step = long_prompts.STEP_TOKENS if is_cuttable and len(tokens) - start > long_prompts.EXACT_TOKENS else len(tokens)
    if not budgeting.expect(model, cache, 1, whole - start, is_cut=is_cuttable):
        step = min(long_prompts.STEP_TOKENS, budgeting.tokens_per_step(model, cache, 1))
    with tqdm(desc="Reading the document", total=len(tokens), initial=start, unit=" tokens") as bar:
        for at in range(start, len(tokens), step):
            feed.logits(cache, slice(at, at + step), last_only=True)
            bar.update(min(step, len(tokens) - at))


def _limits(cache: CompressedTensorsCache) -> object:
    return (budget := cache._owners.budget) and (budget.limit, budget.floor, budget.evicts)


def _still_right(
    file: Path, model: PreTrainedModel, empty: CompressedTensorsCache, tokens: list[int], whole: int
) -> tuple[CompressedTensorsCache, int]:
    """The saved cache, cut back to the tokens that have not changed, and their number."""
    cache, config = CompressedTensorsCache.load(file, model.device), empty.config
    origin, history = cache._origin, cache._origin.known(cache._length())
    if origin.identity is None or history is None:
        raise _Stale(f"{file} is from an earlier release, which did not say enough of its model.")
    if cache.config.layers != config.layers:
        raise _Stale(f"The model has changed: {file} is from one with other layers.")
    if cache.config != config:
        before, now = describe_format(cache.config), describe_format(config)
        raise _Stale(f"The format has changed: {file} holds {before}{' with other settings' * (before == now)}.")
    if _limits(cache) != _limits(empty):
        raise _Stale(f"The memory has changed: {file} was made under another --max-cache-memory.")
    if changes := origins.changes_since(model, origin):
        raise _Stale(f"The model has changed: {file} is from one with other {', '.join(changes)}.")
    origin.is_from_file = False
    if origin.frequencies != cutting.frequencies_for(model, whole):
        raise _Stale("This model chooses its rotary frequencies by the prompt's length, and that has changed.")
    if (saved := history[0, :, 0].tolist()) == tokens:
        return cache, len(saved)
    # At least one token is read again, so that a saved cache always ends in an exact one.
    kept = min(common_length(saved, tokens), len(tokens) - 1)
    change = f"The document has changed after its first {kept} tokens"
    if not kept:
        raise _Stale("The document has changed.")
    if not cache._can_crop(len(saved) - kept):
        raise _Stale(f"{change}, and this model's cache cannot be cut back to them.")
    cache.crop(kept - len(saved))
    print(f"{change}.", file=sys.stderr)
    return cache, kept
