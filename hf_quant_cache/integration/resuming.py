"""`generate` on a cache that holds a history: keep what the prompt begins with, and read only the rest."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache
from ..cache.origin import PADDING, UNKNOWN, UNMATCHED
from . import cutting, origins, step_inputs
from .pairs import our_half
from .step_inputs import Inputs
from .virtual_tokens import prompt_learner_of


def resume(model: PreTrainedModel, ids: Tensor, settings: GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """Cut the cache in `kwargs` back to a proper prefix of the prompt, with a sequence for each of its rows.

    Returns whether the prompt is the whole text, and not only what follows the history.
    """
    given: Any = kwargs.get(cache_argument_of(model))
    if (cache := our_half(given)) is None or settings.is_assistant or not (length := cache._length()):
        return True
    origin, whole = cache._origin, _prompt_length(model, ids, settings, kwargs)
    if whole is None:  # The caller vouches for the history, and gives only what follows it.
        _check_mask(model, ids, settings, kwargs, length)
        _take_rows(cache, [row * cache._batch() // len(ids) for row in range(len(ids))])
        _shift_positions(model, cache, ids, kwargs, has_media=bool(step_inputs.media_of(kwargs)))
        return False
    if prompt_learner_of(model) is not None:  # Its virtual tokens are in no prompt.
        given.reset()
        return True
    changes = origins.changes_since(model, origin)
    if changes and origin.is_from_file:
        raise origins.refusal(model, origin, changes)
    inputs = _as_first_step(model, ids, kwargs)
    prompt = step_inputs.tokens_of(model, inputs, 0, is_fixed=False)
    history = origin.known(length)
    if history is None or len(history) != cache._batch():
        history = torch.full((cache._batch(), length, 2), UNKNOWN, device=ids.device)
    if whole < length and (history[..., 0] == UNKNOWN).all() and not cutting.why_not_cut(model):
        raise ValueError(
            f"The prompt has {whole} tokens and the cache {length}, and the cache does not know which. Pass the whole "
            "text, or `crop` the cache to the tokens that the prompt begins with."
        )
    rows, common = _common_start(model, history, prompt, whole)
    kept, media = min(common, whole - 1), step_inputs.media_of(inputs)
    has_other_frequencies = cutting.frequencies_for(model, origins.positions_in(inputs, whole)) != origin.frequencies
    if changes or has_other_frequencies or (whole != length + 1 and cutting.why_not_cut(model, _after(inputs, kept))):
        kept = 0
    is_placeholder = torch.isin(history[..., 0], history.new_tensor(step_inputs.placeholder_ids(model))).any(0)
    kept, has_used_media = _with_media(model, cache, is_placeholder, ids, kept, media)
    if kept and not cache._can_crop(length - kept):
        kept, has_used_media = 0, False
    loses_media = bool(origin.media) and (not kept or bool(is_placeholder[kept:].any()))
    if loses_media and not media and _needs_media(model, ids[:, kept:]):
        raise ValueError(
            "The cache cannot serve the start of this prompt, so that has to be read again, with its images or sounds. "
            "Pass those too."
        )

    if not kept:
        given.reset()
        return True
    _take_rows(cache, rows)
    if kept < length:
        cache.crop(kept - length)
    origin.is_from_file = False
    if loses_media:
        origin.media, origin.model_states = [], {}
    if has_used_media and not model.config.is_encoder_decoder and bool(is_placeholder.any()):
        for name in media:
            kwargs.pop(name, None)
    _shift_positions(model, cache, ids, kwargs, has_media=bool(media))
    return True


def _prompt_length(model: PreTrainedModel, ids: Tensor, settings: GenerationConfig, kwargs: Inputs) -> int | None:
    """None if the mask covers more than the ids, which then are only the new tokens."""
    if kwargs.get("inputs_embeds") is not None and not model.config.is_encoder_decoder:
        return kwargs["inputs_embeds"].shape[1]
    return ids.shape[1] if _mask_length(model, ids, settings, kwargs) == ids.shape[1] else None


def _mask_length(model: PreTrainedModel, ids: Tensor, settings: GenerationConfig, kwargs: Inputs) -> int:
    mask = step_inputs.own(model, kwargs, "attention_mask")
    return getattr(settings, "_mask_length", ids.shape[1]) if mask is None else mask.shape[1]


def _check_mask(model: PreTrainedModel, ids: Tensor, settings: GenerationConfig, kwargs: Inputs, cached: int) -> None:
    if (covered := _mask_length(model, ids, settings, kwargs)) != cached + ids.shape[1]:
        raise ValueError(
            f"The attention mask covers {covered} tokens, but the cache holds {cached} and {ids.shape[1]} are new. "
            "Pass the whole text, or a mask for both."
        )


def _as_first_step(model: PreTrainedModel, ids: Tensor, kwargs: dict[str, Any]) -> Inputs:
    """What the model would be given if nothing were cached."""
    others = {name: value for name, value in kwargs.items() if name != cache_argument_of(model)}
    return model.prepare_inputs_for_generation(ids, is_first_iteration=True, **others)


def _after(inputs: Inputs, start: int) -> Inputs:
    return {name: value[..., start:] for name, value in inputs.items() if name.endswith("_ids") and value is not None}


def _common_start(model: PreTrainedModel, history: Tensor, prompt: Tensor | None, whole: int) -> tuple[list[int], int]:
    """For each row of the prompt, the cached sequence that suits it best, and how many tokens all rows share."""
    if prompt is None or prompt.shape[1] != whole:
        return [], 0
    count = min(history.shape[1], whole)
    history, prompt = history[:, :count].to(prompt.device), prompt[:, :count]
    is_embedding = history[..., 0] < UNMATCHED
    is_by_id = bool((prompt[..., 0] >= 0).all())
    if not is_by_id or is_embedding.any():
        history, prompt = (_as_embeddings(model, tokens) for tokens in (history, prompt))
    rows, common = list[int](), count
    for index, row in enumerate(prompt):
        is_padding = (history[..., 1] == PADDING) | (row[:, 1] == PADDING)
        is_placed = (history[..., 1] == row[:, 1]) | (
            ((history[..., 1] == UNKNOWN) | (row[:, 1] == UNKNOWN)) & ~is_padding
        )
        is_same = (history[..., 0] == row[:, 0]) & (row[:, 0] != UNMATCHED)
        if is_by_id:  # Its placeholders stand for whatever was embedded there.
            is_same |= is_embedding & (row[:, 0] == UNKNOWN)
        lengths = ((is_same & is_placed) | (history[..., 0] == UNKNOWN)).cumprod(1).sum(1).tolist()
        best = max((index * len(history) // len(prompt), *range(len(history))), key=lengths.__getitem__)
        if is_by_id and lengths[best] < count and is_embedding[best, lengths[best]]:
            raise ValueError(
                f"Token {lengths[best]} of the cache came as an embedding, which is not that of the prompt's token. "
                "Pass the prompt as `inputs_embeds` too, or only its new tokens with a mask that covers all."
            )
        rows, common = [*rows, best], min(common, lengths[best])
    return rows, common


def _as_embeddings(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """With hashes in place of ids, and UNKNOWN in place of placeholders."""
    ids, table = tokens[..., 0], model.get_input_embeddings()
    is_placeholder = torch.isin(ids, ids.new_tensor(step_inputs.placeholder_ids(model)))
    is_word = (ids >= 0) & ~is_placeholder & (tokens[..., 1] != PADDING)
    hashes = step_inputs.hashes_of(table(ids.where(is_word, 0))).to(ids.device)
    return torch.stack([hashes.where(is_word, ids.masked_fill(is_placeholder, UNKNOWN)), tokens[..., 1]], 2)


def _with_media(
    model: PreTrainedModel, cache: CompressedTensorsCache, is_placeholder: Tensor, ids: Tensor, kept: int, media: Inputs
) -> tuple[int, bool]:
    """How many tokens may stay, given the images or sounds of the call, and whether the history has those already."""
    if not cache._origin.media and not is_placeholder.any():
        return (kept if not media or step_inputs.placeholder_ids(model) else 0), False
    if is_placeholder[kept:].any():  # An image stays whole or not at all.
        return min(kept, int(is_placeholder.int().argmax())), False
    if not media:
        return kept, False
    if is_placeholder.any() and (count := _placeholders_in(model, ids[:, kept:])):
        encoded = [each.pooler_output for each in (media.get("mm_encoder_outputs") or {}).values() if each is not None]
        features = sum(part.numel() // part.shape[-1] for part in step_inputs.tensors_in({"": encoded}))
        return (kept if features == count else min(kept, int(is_placeholder.int().argmax()))), False
    is_same = cache._origin.media == [step_inputs.digest_of(step_inputs.tensors_in(media))]
    return (kept, True) if is_same else (min(kept, int(is_placeholder.int().argmax())), False)


def _placeholders_in(model: PreTrainedModel, ids: Tensor) -> int:
    return int(torch.isin(ids, ids.new_tensor(step_inputs.placeholder_ids(model))).sum())


def _needs_media(model: PreTrainedModel, ids: Tensor) -> bool:
    return not step_inputs.placeholder_ids(model) or _placeholders_in(model, ids) > 0


def _take_rows(cache: CompressedTensorsCache, rows: list[int]) -> None:
    if rows != list(range(cache._batch())):
        cache.batch_select_indices(torch.tensor(rows, device="cpu"))


def _shift_positions(
    model: PreTrainedModel, cache: CompressedTensorsCache, ids: Tensor, kwargs: dict[str, Any], has_media: bool
) -> None:
    """`forget_position_shift` made the model count from the call's own images. Without any, the history's count."""
    origin = cache._origin
    shifts = {key: place for key, place in origins.holders_of(model).items() if place[1] == origins.POSITION_SHIFT}
    for key, (module, name) in shifts.items():
        if getattr(module, name) is None:  # The caller gave the positions.
            return
        if has_media or key not in origin.model_states:
            if not has_media and origin.identity is None and _placeholders_in(model, ids[:, : cache._length()]):
                raise ValueError("This cache does not know the positions of its images. Pass the images too.")
            origin.model_states.pop(key, None)
            return
        setattr(module, name, origin.model_states[key].to(ids.device))
        whole = (len(ids), kwargs["position_ids"].shape[-1])
        mask = {"attention_mask": ids.new_ones(whole)} if kwargs.get("attention_mask") is None else {}
        kwargs["position_ids"] = model._prepare_position_ids_for_generation(ids, kwargs | mask)


def forget_position_shift(model: PreTrainedModel) -> None:
    """Before `generate` makes its positions. What the model holds may be another cache's."""
    for module, name in origins.holders_of(model).values():
        if name == origins.POSITION_SHIFT:
            setattr(module, name, None)
