"""`generate(prompt_store=...)`: each sequence goes on from its longest stored prefix, and leaves its own there."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from .._compat import cache_argument_of
from ..cache import CompressedTensorsCache, stacking
from ..cache.indexed import IndexedLayer
from ..cache.origin import UNKNOWN
from ..config import BACKEND
from ..ops.layout import RECENT_TOKENS
from ..reuse import PromptStore
from ..reuse.parts import Row
from ..storage import SHORT_STEP
from . import budgeting, cutting, origins, prompt_keys, step_inputs
from .long_prompts import BY_POSITION

# Reads what a cache lacks of one whole prompt, and leaves room for so many copies of it.
ReadInto = Callable[[CompressedTensorsCache, int, Tensor, dict[str, Any]], Any]

running: ContextVar["Turn | None"] = ContextVar("hf_quant_cache_turn", default=None)


def take_prompt_store(generate: Callable[..., Any]) -> Callable[..., Any]:
    def run(model: PreTrainedModel, /, *args: Any, prompt_store: PromptStore | None = None, **kwargs: Any) -> Any:
        if prompt_store is None:
            return generate(model, *args, **kwargs)
        if not isinstance(prompt_store, PromptStore):
            raise ValueError(f"`prompt_store` must be a PromptStore, got {type(prompt_store).__name__}.")
        if kwargs.get("cache_implementation") == "paged":
            raise ValueError("Continuous batching shares prefixes by itself. Leave out `prompt_store`.")
        token = running.set(turn := Turn(prompt_store))
        try:
            outputs = generate(model, *args, **kwargs)
        finally:
            running.reset(token)
        turn.keep_answers()
        return outputs

    return run


def ask_for_our_cache(settings: GenerationConfig, is_given_a_cache: bool) -> None:
    """A store implies it."""
    if _is_unclaimed() and not is_given_a_cache and settings.cache_config is None:
        settings.cache_config = {"backend": BACKEND}


def claim(cache: CompressedTensorsCache | None) -> None:
    """For the first cache of a call. Those of draft models come later."""
    if (turn := running.get()) is not None and turn.cache is None:
        if cache is None:
            raise ValueError("`prompt_store` holds quantized pages, but this call asks for another cache.")
        turn.cache, cache._origin.is_kept = cache, True


def turn_of(cache: CompressedTensorsCache) -> "Turn | None":
    """Only for an empty cache: one with a history of its own goes on from that."""
    turn = running.get()
    return turn if turn is not None and turn.cache is cache and not turn.has_begun and not cache._length() else None


def _is_unclaimed() -> bool:
    return (turn := running.get()) is not None and turn.cache is None


class _Prompt(NamedTuple):
    conditions: str
    keys: Tensor  # [tokens, 2]
    may_be_answered: bool  # Whether the keys of the tokens that follow are known.


class Turn:
    """One call of `generate`."""

    cache: CompressedTensorsCache | None = None
    has_begun = False

    def __init__(self, store: PromptStore) -> None:
        self._store, self._prompts = store, list[_Prompt]()

    def read(
        self, model: PreTrainedModel, read: ReadInto, ids: Tensor, settings: GenerationConfig, inputs: dict[str, Any]
    ) -> Any:
        """The prefill's outputs, or None if the store cannot serve this call.

        Sequences are read one by one and without their padding, since each has another prefix, and then stacked.
        """
        cache, self.has_begun = self.cache, True
        assert cache is not None
        embeddings, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
        batch, width = (ids if embeddings is None else embeddings).shape[:2]
        copies = max(settings.num_beams or 1, settings.num_return_sequences or 1)
        paddings = [0] * batch if mask is None else (mask.cumsum(1) == 0).sum(1).clamp(max=width - 1).tolist()
        conditions = prompt_keys.conditions_of(model, cache, inputs)
        if conditions is None or not _can_be_taken_apart(cache, inputs, batch // copies, copies, any(paddings), width):
            return None
        positions = origins.positions_in(inputs, width)
        self._frequencies, self._width, self._copies = cutting.frequencies_for(model, positions), width, copies
        self._keeps_answers, self._ends = (settings.num_beams or 1) == 1, settings._eos_token_tensor
        origins.meet(model, cache._origin, is_empty=True)
        text = json.dumps([conditions, cache._origin.identity, self._frequencies], sort_keys=True)
        is_alone = batch == copies and not any(paddings)
        caches, logits = [], []
        with cutting.as_one_pass(model, positions):
            for row in range(0, batch, copies):
                caches.append(cache if is_alone else cache.fork())
                own = _cut(inputs, row, slice(paddings[row], None)) | {cache_argument_of(model): caches[-1]}
                outputs = self._read_one(model, caches[-1], read, text, ids[row : row + 1, paddings[row] :], own)
                logits.append(outputs["logits"])
        if not is_alone:
            cache._become(stacking.padded(CompressedTensorsCache.stack(caches), min(paddings)))
        if copies > 1:
            cache.batch_repeat_interleave(copies)
        outputs["logits"], outputs[cache_argument_of(model)] = torch.cat(logits).repeat_interleave(copies, 0), cache
        return outputs

    def keep_answers(self) -> None:
        cache = self.cache
        if (
            cache is None
            or not self._prompts
            or not self._keeps_answers
            or cache._origin.frequencies != self._frequencies
        ):
            return
        if (tokens := cache._origin.known(cache._length())) is None or len(tokens) != len(self._prompts) * self._copies:
            return
        for row, history in enumerate(tokens[:, self._width - 1 :].cpu()):
            prompt, answer, positions = self._prompts[row // self._copies], history[1:, 0], history[:, 1]
            follows = (positions.diff() == 1) | (positions[1:] == UNKNOWN)  # Drafting begins inside the prompt.
            is_end = torch.isin(answer, answer[:0] if self._ends is None else self._ends.cpu())
            answer = answer[(is_end.cumsum(0) - is_end.long()) == 0]  # Padding follows the end.
            if prompt.may_be_answered and len(answer) and (answer >= 0).all() and follows.all():
                keys = torch.cat([prompt.keys, torch.stack([answer, torch.zeros_like(answer)], 1)])
                self._keep(cache, row, prompt.conditions, keys, len(prompt.keys), with_states=True)

    def _read_one(
        self,
        model: PreTrainedModel,
        cache: CompressedTensorsCache,
        read: ReadInto,
        conditions: str,
        ids: Tensor,
        inputs: dict[str, Any],
    ) -> Any:
        keys, media = prompt_keys.token_keys(model, ids, inputs), step_inputs.media_of(inputs)
        places = torch.isin(keys[:, 0], keys.new_tensor(step_inputs.placeholder_ids(model))).nonzero()[:, 0].tolist()
        whole, media_span = len(keys), range(places[0] + 1, places[-1] + 1) if media and places else range(0)
        has_states = bool(cache._layers_with_states)
        # Stored pages lack the exact recent tokens, which a step of so many brings back.
        last = whole - (1 if has_states else RECENT_TOKENS)

        def may_end(length: int) -> bool:
            return length <= last and length not in media_span

        def up_to(end: int, has_media: bool) -> dict[str, Any]:
            return {name: each for name, each in _cut(inputs, 0, slice(end)).items() if has_media or name not in media}

        reused = known = 0
        if budgeting.keeps_its_format(model, cache, whole, self._copies):
            prefix = self._store._prefix(conditions, keys.numpy().tobytes())
            reused, known = self._store._restore(cache, model.device, prefix, may_end)
        if reused:
            cache._origin.frequencies = self._frequencies
            origins.record(model, cache, up_to(reused, reused >= media_span.stop) | {"input_ids": ids[:, :reused]}, 0)
        # States cannot be cropped, so they are kept where texts part: where this one left the known ones, and before
        # the prompt's last tokens, which a chat template may drop.
        stops = {min(known, whole - RECENT_TOKENS), whole - RECENT_TOKENS} if has_states else set()
        for stop in (*sorted(stop for stop in stops if stop > reused + SHORT_STEP and may_end(stop)), whole):
            has_media = cache._length() < media_span.stop <= stop or not places
            try:
                cache._is_vouched_for = True  # Its model has just been identified.
                outputs = read(cache, self._copies, ids[:, :stop], up_to(stop, has_media))
            finally:
                cache._is_vouched_for = False
            self._keep(cache, 0, conditions, keys[:stop], reused, with_states=stop < whole or not stops)
            reused = stop
        is_text = inputs.get("inputs_embeds") is None and not keys[-1, 1] and whole - 1 not in places
        self._prompts.append(_Prompt(conditions, keys, is_text))
        return outputs

    def _keep(
        self, cache: CompressedTensorsCache, row: int, conditions: str, keys: Tensor, reused: int, with_states: bool
    ) -> None:
        """Only pages in the configured format, and only a history that is whole."""
        if not ((budget := cache._owners.budget) and budget.bits) and not cache._evicted():
            held = Row(cache, row)
            with_states = with_states and bool(cache._layers_with_states) and held.length == len(keys)
            prefix = self._store._prefix(conditions, keys.numpy().tobytes())
            self._store._keep(prefix, held, reused, held.states() if with_states else None)


def _can_be_taken_apart(
    cache: CompressedTensorsCache, inputs: dict[str, Any], prompts: int, copies: int, is_padded: bool, width: int
) -> bool:
    """Stacking copies pages, which neither a budget nor a fixed size has room for."""
    is_limited = cache._owners.budget is not None or cache._max_cache_len is not None
    has_index = any(isinstance(layer, IndexedLayer) for layer in cache.layers)
    return not (
        any(inputs.get(name) is not None and inputs[name].shape[-1] != width for name in BY_POSITION)
        or (step_inputs.media_of(inputs) and prompts * copies > 1)
        or (is_limited and (prompts > 1 or is_padded))
        or (has_index and (is_padded or cache._max_cache_len is not None))
        or (is_padded and inputs.get("position_ids") is None)  # Such a model may count its padding.
    )


def _cut(inputs: dict[str, Any], row: int, columns: slice) -> dict[str, Any]:
    """One sequence's share. Positions may be given once for all, and in several dimensions."""
    own = {name: each for name in BY_POSITION if (each := inputs.get(name)) is not None}
    own = {name: each.narrow(-2, min(row, each.shape[-2] - 1), 1)[..., columns] for name, each in own.items()}
    if (embeddings := inputs.get("inputs_embeds")) is not None:
        own["inputs_embeds"] = embeddings[row : row + 1, columns]
    return inputs | own
