"""A document's cache: read once, saved, and used again as far as it is still right."""

import inspect
import os
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from ..cache.cache_file import FORMAT
from ..checkpoint.staging import check_writable
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.fingerprint import record_or_check
from ..integration.fit import check_takes_our_cache
from ..named_formats import describe_format
from ..texts import Feed
from .prompts import common_length

_CHUNK_TOKENS = 512
_KEY_TOLERANCE = 0.1  # Of a key's length. Another device moves a 16-bit model's keys by a tenth of this.


class _Stale(ValueError):
    """Says why nothing of a saved cache can be used."""


def check_replaceable(file: Path) -> None:
    """Only a cache with its document's tokens is ours to replace, since it can be made again."""
    if not os.path.lexists(file):
        return check_writable(file, overwrite=True)
    is_ours = False
    if file.is_file():
        try:
            with safe_open(file, framework="pt") as tensors:
                is_ours = (tensors.metadata() or {}).get("format") == FORMAT and "token_ids" in set(tensors.keys())
        except SafetensorError:
            pass
    if not is_ours:
        raise ValueError(
            f"{file} is not a whole cache that this command wrote, so it is left as it is. "
            "Delete it, or choose another --cache-file."
        )


@torch.no_grad()
def document_cache(
    model: PreTrainedModel, config: Config, tokens: list[int], file: Path | None
) -> CompressedTensorsCache:
    """A cache that holds just these tokens. So does `file` afterwards."""
    check_takes_our_cache(model)
    cache, reused = CompressedTensorsCache(config), 0
    if file is not None and file.exists():
        try:
            cache, reused = _still_right(file, model, config, tokens)
        except ValueError as cause:
            print(f"{cause} Reading the document again.", file=sys.stderr)
        print(f"Reused {reused} tokens", file=sys.stderr)
    if reused == len(tokens):
        return cache
    if file is not None:
        check_writable(file.resolve(), overwrite=True)
    _read(model, cache, tokens, reused)
    if file is not None:
        check_replaceable(file)  # Reading may have taken minutes.
        file.parent.mkdir(parents=True, exist_ok=True)
        cache._token_ids = torch.tensor([tokens])
        cache.save(file.resolve())
    return cache


def _read(model: PreTrainedModel, cache: CompressedTensorsCache, tokens: list[int], start: int) -> None:
    feed = Feed(model, torch.tensor([tokens]))
    chunk = len(tokens) if _keys_depend_on_the_length(model) else _CHUNK_TOKENS
    with tqdm(desc="Reading the document", total=len(tokens), initial=start, unit=" tokens") as bar:
        for at in range(start, len(tokens), chunk):
            feed.logits(cache, slice(at, at + chunk), last_only=True)
            bar.update(min(chunk, len(tokens) - at))


def _still_right(
    file: Path, model: PreTrainedModel, config: Config, tokens: list[int]
) -> tuple[CompressedTensorsCache, int]:
    """The saved cache, cut back to the tokens that have not changed, and their number."""
    cache = CompressedTensorsCache.load(file, model.device)
    saved = [] if cache._token_ids is None else cache._token_ids.flatten().tolist()
    if not saved or len(saved) != cache.get_seq_length():
        raise _Stale(f"{file} has gone on past its document.")
    if cache.config.layers != config.layers:
        raise _Stale(f"The model has changed: {file} is from one with other layers.")
    if cache.config != config:
        before, now = describe_format(cache.config), describe_format(config)
        raise _Stale(f"The format has changed: {file} holds {before}{' with other settings' * (before == now)}.")
    _check_model(file, model, cache, saved)
    if saved == tokens:
        return cache, len(saved)
    # At least one token is read again, so that a saved cache always ends in an exact one.
    kept = min(common_length(saved, tokens), len(tokens) - 1)
    change = f"The document has changed after its first {kept} tokens"
    must_start_over = _Stale(f"{change}, and this model's cache cannot be cut back to them.")
    has_states = kept < len(saved) and any(spec.has_other_states for spec in config.layers or ())
    if has_states or _keys_depend_on_the_length(model):
        raise must_start_over
    if not kept:
        raise _Stale("The document has changed.")
    try:
        if kept < len(saved):
            cache.crop(kept - len(saved))
    except ValueError as error:  # They have left a sliding window.
        raise must_start_over from error
    print(f"{change}.", file=sys.stderr)
    return cache, kept


def _check_model(file: Path, model: PreTrainedModel, cache: CompressedTensorsCache, saved: list[int]) -> None:
    try:
        record_or_check(model, cache)
    except ValueError as error:
        raise _Stale(f"The model has changed: {file} is from one with other weights.") from error
    if cache._model_fingerprint is None:
        raise _Stale(f"{file} does not say which model it is from.")
    # The fingerprint covers only weights. A first layer's key depends on just its token, its position and the settings.
    fresh, inputs = CompressedTensorsCache(cache.config), {"input_ids": torch.tensor([saved[-1:]], device=model.device)}
    has_positions = "position_ids" in inspect.signature(model.forward).parameters
    if has_positions:
        inputs["position_ids"] = torch.tensor([[len(saved) - 1]], device=model.device)
    model(**inputs, use_cache=True, **{cache_argument_of(model): fresh})
    for before, now in zip(cache._quantized_layers()[:1], fresh._quantized_layers(), strict=False):
        assert before.keys is not None and now.keys is not None
        old, new = before.keys[:, :, -1], now.keys[:, :, -1]
        if old.dtype != new.dtype:
            raise _Stale(f"The model has changed: {file} is from one in {str(old.dtype).removeprefix('torch.')}.")
        is_comparable = has_positions and before is cache.layers[0]
        if old.shape != new.shape or (is_comparable and not old.dist(new) <= _KEY_TOLERANCE * new.norm()):
            raise _Stale(f"The model has changed: {file} is from one with other settings, such as those of its RoPE.")


def _keys_depend_on_the_length(model: PreTrainedModel) -> bool:
    """LongRoPE picks its frequencies by the last position of a step, so all tokens have to come in one."""
    return "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", None))
