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
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration import cutting, origins
from ..integration.fit import check_takes_our_cache
from ..named_formats import describe_format
from ..texts import Feed
from .prompts import common_length

_CHUNK_TOKENS = 512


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
    model: PreTrainedModel, config: Config, tokens: list[int], whole: int, file: Path | None
) -> CompressedTensorsCache:
    """A cache of just these tokens, which begin a prompt of `whole`. So does `file` hold them afterwards."""
    check_takes_our_cache(model)
    cache, reused = CompressedTensorsCache(config), 0
    if reason := cutting.why_not_cut(model):
        if file is not None:
            raise ValueError(f"{reason} So no part of it can be kept: leave out --cache-file.")
        return cache
    if file is not None and file.exists():
        try:
            cache, reused = _still_right(file, model, config, tokens, whole)
        except ValueError as cause:
            print(f"{cause} Reading the document again.", file=sys.stderr)
        print(f"Reused {reused} tokens", file=sys.stderr)
    if reused == len(tokens):
        return cache
    if file is not None:
        check_writable(file.resolve(), overwrite=True)
    _read(model, cache, tokens, reused, whole)
    if file is not None:
        check_replaceable(file)  # Reading may have taken minutes.
        cache._origin.is_document = True
        cache.save(file.resolve())
    return cache


def _read(model: PreTrainedModel, cache: CompressedTensorsCache, tokens: list[int], start: int, whole: int) -> None:
    feed = Feed(model, torch.tensor([tokens]), whole)
    chunk = len(tokens) if cutting.takes_one_token_at_a_time(model) else _CHUNK_TOKENS
    with tqdm(desc="Reading the document", total=len(tokens), initial=start, unit=" tokens") as bar:
        for at in range(start, len(tokens), chunk):
            feed.logits(cache, slice(at, at + chunk), last_only=True)
            bar.update(min(chunk, len(tokens) - at))


def _still_right(
    file: Path, model: PreTrainedModel, config: Config, tokens: list[int], whole: int
) -> tuple[CompressedTensorsCache, int]:
    """The saved cache, cut back to the tokens that have not changed, and their number."""
    cache = CompressedTensorsCache.load(file, model.device)
    origin, history = cache._origin, cache._origin.known(cache._length())
    if origin.identity is None or history is None:
        raise _Stale(f"{file} is from an earlier release, which did not say enough of its model.")
    if cache.config.layers != config.layers:
        raise _Stale(f"The model has changed: {file} is from one with other layers.")
    if cache.config != config:
        before, now = describe_format(cache.config), describe_format(config)
        raise _Stale(f"The format has changed: {file} holds {before}{' with other settings' * (before == now)}.")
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
