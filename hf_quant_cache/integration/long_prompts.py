"""Reads a long prompt in steps, so that its activations stay small beside the cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel

from ..cache import CompressedTensorsCache
from ..ops.backends import choose_backend
from . import cutting, step_inputs

EXACT_TOKENS = 4096  # A prompt of up to so many is read at once.
STEP_TOKENS = 1024

Read = Callable[[Tensor, dict[str, Any]], Any]

BY_POSITION = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_shows_progress = ContextVar("hf_quant_cache_progress", default=False)


@contextmanager
def showing_progress() -> Iterator[None]:
    token = _shows_progress.set(True)
    try:
        yield
    finally:
        _shows_progress.reset(token)


def may_be_cut(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """Whether steps give all that the caller wants of one pass, and in about its time."""
    wants_every_token = (
        inputs.get("output_attentions") or inputs.get("output_hidden_states") or inputs.get("logits_to_keep", 1) != 1
    )
    tensors = {name for name, value in inputs.items() if isinstance(value, Tensor)} - {"inputs_embeds", *BY_POSITION}
    are_placed = (
        step_inputs.placeholder_ids(model)
        and "cross_attention_mask" not in inputs
        and inputs.get("inputs_embeds") is None
    )
    return not (
        wants_every_token
        or model.config.is_encoder_decoder
        or ((tensors or step_inputs.media_of(inputs)) and not are_placed)
        or cutting.takes_one_token_at_a_time(model)
        or cutting.why_not_cut(model, inputs)
    )


def cuts_unasked(device: torch.device, tokens: int) -> bool:
    """Elsewhere that is unmeasured or slower, so a prompt is cut only after it has run out of memory."""
    return tokens > EXACT_TOKENS and device.type == "cpu" and choose_backend(device) == "cpu"


def read_in_steps(
    model: PreTrainedModel,
    cache: CompressedTensorsCache,
    read: Read,
    ids: Tensor,
    settings: GenerationConfig,
    inputs: dict[str, Any],
    end: int,
    step: int,
) -> Any:
    """Up to the position `end`, which the ids or embeddings reach. Each step is a prompt that the cache has begun."""
    start, embeddings = cache._length(), inputs.get("inputs_embeds")
    given_from = end - (ids if embeddings is None else embeddings).shape[1]  # Not 0 if only new tokens were given.
    media = step_inputs.media_of(inputs)
    is_placeholder = torch.isin(ids, ids.new_tensor(step_inputs.placeholder_ids(model))).any(0)
    after_media = given_from + int(is_placeholder.nonzero().max()) + 1 if media and is_placeholder.any() else 0
    stops = [stop for stop in range(start + step, end, step) if stop >= after_media]
    with tqdm(
        desc="Reading the prompt", total=end, initial=start, unit=" tokens", disable=not _shows_progress.get()
    ) as bar:
        for stop in (*stops, end):
            part = {name: value for name, value in inputs.items() if name not in media or cache._length() == start}
            part |= {
                name: inputs[name][..., : stop - end or None] for name in BY_POSITION if inputs.get(name) is not None
            }
            first = cache._length() - given_from if given_from else 0
            if embeddings is not None:
                part["inputs_embeds"] = embeddings[:, :stop]
            settings._mask_length = stop
            cache._is_vouched_for |= cache._length() > start
            outputs = read(ids if embeddings is not None else ids[:, first : stop - given_from], part)
            bar.update(stop - bar.n)
    return outputs
