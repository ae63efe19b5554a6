"""Each request's own generation settings, applied by the logits processors that `generate` uses.

transformers' continuous batching has one set for all requests, and drops those that read a request's earlier tokens.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from ..integration.batching import PENALTIES, checked_settings

ROWS_AT_ONCE = 128  # Top-p sorts the vocabulary, in several times the memory of the scores.
_FORK = "__child#"
_SETTINGS_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)
# Those that need more than one row of scores and its tokens, with the value at which each does nothing.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    "stop_strings": [],
    **dict.fromkeys(("max_time", "dola_layers", "constraints", "force_words_ids")),
}


class AnswerPenalties(LogitsProcessor):
    """OpenAI's: a token loses `presence` once it is in the answer, and `frequency` for each time that it is."""

    def __init__(self, prompt_length: int, presence: float, frequency: float) -> None:
        self._prompt_length, self._presence, self._frequency = prompt_length, presence, frequency

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self._prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, scores.new_ones(answer.shape))
        return scores - self._presence * counts.clamp(max=1) - self._frequency * counts


def penalties_of(settings: Mapping[str, Any], prompt_length: int) -> LogitsProcessorList:
    amounts = [float(settings.get(name) or 0) for name in PENALTIES]
    return LogitsProcessorList([AnswerPenalties(prompt_length, *amounts)] if any(amounts) else [])


class Likelihoods(NamedTuple):
    """Log-probabilities at one step."""

    chosen: Tensor  # [rows]
    top: Tensor  # [rows, top]
    top_ids: Tensor


class LogprobProbe(LogitsProcessor):
    """Changes nothing. As a custom processor it sees the scores after biases and penalties, and before temperature."""

    def __init__(self, top: int) -> None:
        self._top, self._waiting = top, deque[Tensor]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._waiting.append(scores.log_softmax(1))
        return scores

    def of(self, tokens: Tensor) -> Likelihoods:
        """For the oldest scores that it has seen, from which these tokens `[rows]` were chosen."""
        logprobs = self._waiting.popleft()
        chosen = logprobs.gather(1, tokens.to(logprobs.device, torch.int64)[:, None])[:, 0]
        return Likelihoods(chosen, *logprobs.topk(min(self._top, logprobs.shape[1])))


class Processors(NamedTuple):
    """In the order in which they run."""

    own: list[LogitsProcessor]  # They read the request's tokens.
    shared: list[LogitsProcessor]  # They read only scores, so requests with equal ones run together.
    group: tuple[bool, str]  # Whether to sample, and what `shared` does.


@dataclass(eq=False)
class Sampling:
    """What a request carries through transformers' scheduler, to its forks and to the other ranks."""

    config: GenerationConfig
    prompt_length: int
    probe: LogprobProbe | None = None
    # What the probe has found, by request and place in the answer.
    likelihoods: dict[tuple[str, int], Likelihoods] = field(default_factory=dict)

    @classmethod
    def of(cls, defaults: GenerationConfig, settings: Mapping[str, Any], prompt_length: int) -> Self:
        config = copy(defaults)
        vars(config).update(checked_settings(settings))
        fixed = _UNSUPPORTED | {"num_return_sequences": defaults.num_return_sequences or 1}
        if refused := [name for name, neutral in fixed.items() if getattr(config, name) not in (None, neutral)]:
            raise ValueError(f"Continuous batching cannot honour {', '.join(refused)}.")
        if config.max_new_tokens is None and config.max_length is not None:
            config.max_new_tokens = max(config.max_length - prompt_length, 1)
        for name, lowest in (("max_new_tokens", 1), ("seed", -(2**63))):
            if (value := getattr(config, name, None)) is not None and not (
                isinstance(value, int | np.integer) and value >= lowest
            ):
                raise ValueError(f"`{name}` must be a whole number of at least {lowest}, got {value!r}.")
        ends = [] if config.eos_token_id is None else config.eos_token_id
        if not all(isinstance(end, int) for end in (ends if isinstance(ends, list | tuple) else [ends])):
            raise ValueError(f"`eos_token_id` must be a token id or a list of them, got {ends!r:.100}.")
        return cls(config, prompt_length)

    def try_out(self, model: PreTrainedModel) -> None:
        """An error in the generation thread would end every request."""
        ids = torch.zeros((1, self.prompt_length), dtype=torch.int64)
        scores = torch.zeros(1, model.config.get_text_config().vocab_size)
        try:
            processors = self.processors(model, scores.device)
            for processor in (*processors.own, *processors.shared):
                scores = processor(ids, scores)
        except _SETTINGS_ERRORS as error:
            raise ValueError(f"Bad generation settings: {error}") from error

    @property
    def seed(self) -> int | None:
        return getattr(self.config, "seed", None)

    def processors(self, model: PreTrainedModel, device: torch.device) -> Processors:
        config = copy(self.config)
        if config.max_new_tokens is not None:
            config.max_length = self.prompt_length + config.max_new_tokens
        ends = torch.tensor([] if config.eos_token_id is None else config.eos_token_id, dtype=torch.int64).view(-1)
        config._eos_token_tensor = ends[ends >= 0].to(device) if (ends >= 0).any() else None
        penalties = penalties_of(vars(config), self.prompt_length)
        penalties += [] if self.probe is None else [self.probe]
        own = list(model._get_logits_processor(config, self.prompt_length, logits_processor=penalties, device=device))
        shared: list[LogitsProcessor] = []
        while own and type(own[-1]).__name__.endswith("LogitsWarper"):
            shared.insert(0, own.pop())
        return Processors(own, shared, (bool(config.do_sample), repr([(type(each), vars(each)) for each in shared])))

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Sampler:
    """Chooses the tokens of a step. It reads nothing back from the device, so the host can prepare the next step."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device)
        self._processors: WeakKeyDictionary[Sampling, Processors] = WeakKeyDictionary()
        self.failed: list[Any] = []  # The requests that are to end after this step.

    def __call__(
        self, model: PreTrainedModel, requests: Sequence[Any], scores: Tensor, newest: Tensor, output: Tensor
    ) -> None:
        """
        Args:
            requests: transformers' `RequestState` for each row.
            scores: float32 `[rows, vocabulary]`, which are overwritten.
            newest: `[rows]`, each request's last token. With asynchronous batching the host does not know it yet.
            output: int32 `[1 or 2, rows]`, for the tokens, and for the bits of their log-probabilities.
        """
        groups: dict[tuple[bool, str], list[int]] = defaultdict(list)
        processors = [self._processors_of(model, request) for request in requests]
        for row, (request, (own, _, group)) in enumerate(zip(requests, processors, strict=True)):
            groups[group].append(row)
            if own:
                known = (request.initial_tokens + request.generated_tokens)[: request.position_offset - 1]
                history = torch.cat([self._on_device(known), newest[row, None]])[None]
                try:
                    for processor in own:
                        scores[row, None] = processor(history, scores[row, None])
                except _SETTINGS_ERRORS as error:  # Some act only at a later token than that of the trial.
                    request.error = f"Bad generation settings: {error}"
                    self.failed.append(request)
        for (samples, _), members in groups.items():
            for start in range(0, len(members), ROWS_AT_ONCE):
                rows = members[start : start + ROWS_AT_ONCE]
                index = slice(rows[0], rows[-1] + 1) if len(groups) == 1 else self._on_device(rows)
                warped = scores[index]
                for warper in processors[rows[0]].shared:
                    warped = warper(None, warped)
                tokens = self._draw(warped, [requests[row] for row in rows]) if samples else warped.argmax(1)
                output[0, index] = tokens.int()
                if len(output) > 1:
                    output[1, index] = warped.log_softmax(1).gather(1, tokens[:, None])[:, 0].view(torch.int32)
        for row, request in enumerate(requests):
            if (sampling := _sampling_of(request)).probe is not None:
                place = request.position_offset - sampling.prompt_length
                sampling.likelihoods[request.request_id, place] = sampling.probe.of(output[0, row, None])

    def _draw(self, scores: Tensor, requests: Sequence[Any]) -> Tensor:
        """A seeded request's noise depends on its position alone: not on its neighbours, nor on an eviction."""
        noise = torch.empty_like(scores).exponential_()
        for row, request in enumerate(requests):
            if (seed := _sampling_of(request).seed) is not None:
                key = seed % 2**32, seed >> 32, split_id(request.request_id)[1], request.position_offset
                noise[row].exponential_(generator=self._generator.manual_seed(hash(key)))
        return (scores.softmax(1) / noise.clamp_(min=torch.finfo(noise.dtype).tiny)).argmax(1)

    def _processors_of(self, model: PreTrainedModel, request: Any) -> Processors:
        if (sampling := _sampling_of(request)) not in self._processors:
            self._processors[sampling] = sampling.processors(model, self._device)
        return self._processors[sampling]

    def _on_device(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64).to(self._device, non_blocking=True)


def fork_ids(request_id: str, choices: int) -> list[str]:
    """As transformers names them. The first is the request itself."""
    return [request_id, *(f"{request_id}{_FORK}{number}" for number in range(choices - 1))]


def split_id(request_id: str) -> tuple[str, int]:
    """The request that it is a fork of, and its place in `fork_ids`."""
    parent, is_fork, number = request_id.rpartition(_FORK)
    return (parent, int(number) + 1) if is_fork else (request_id, 0)


_GREEDY = Sampling(GenerationConfig(), 1)  # For the made-up requests of a warmup.


def _sampling_of(request: Any) -> Sampling:
    return request.logit_processor_kwargs.get("sampling", _GREEDY)
