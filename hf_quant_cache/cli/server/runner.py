"""In the model's process: what both ways of running requests share. A `ValueError` becomes a 400."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.cli.serving import utils as stock

from ...bench.model_steps import describe_route
from ...cache import CacheStats
from ...config import CompressedTensorsQuantizedCacheConfig as Config
from ...layer_specs import context_length
from ...named_formats import describe_format
from ...reuse import PromptStore
from ...serving.sampling import Likelihoods
from .protocol import Measures, Order, Refusal, Token, unsupported

DEFAULT_ANSWER_TOKENS = 1024  # For a request that names no limit, unless the model's own is higher.
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for such a token, since JSON has no infinity.
_TRIAL = -1  # The id of the request that the server makes itself.
logger: logging.Logger = stock.logger  # It follows `--log-level`.


class Setup(NamedTuple):
    config: Config
    budget: dict[str, Any]  # Arguments of `CompressedTensorsCache`.
    store: PromptStore | None


class Progress:
    """One request's answers so far. Choices that are not sampled are all the same, so they have one row."""

    cached_tokens = 0

    def __init__(self, order: Order, prompt: int, settings: dict[str, Any], defaults: Any) -> None:
        self.prompt, self.limit, self._choices = prompt, settings["max_new_tokens"], order.choices
        self.rows = order.choices if settings.get("do_sample", defaults.do_sample) else 1
        self.lengths, self.open_rows = [0] * self.rows, set(range(self.rows))
        ends = settings.get("eos_token_id", defaults.eos_token_id)
        self._ends = ends if isinstance(ends, list) else [ends]

    def tokens(self, row: int, token: int, logprobs: list[tuple[int, float]]) -> list[Token]:
        if row not in self.open_rows:  # It is padded until the others end.
            return []
        self.lengths[row] += 1
        reason = "stop" if token in self._ends else "length" if self.lengths[row] == self.limit else None
        if reason is not None:
            self.open_rows.remove(row)
        choices = range(row, self._choices, self.rows)
        return [Token(choice, token, reason, logprobs, self.cached_tokens) for choice in choices]


def logprobs_of(tokens: list[int], likelihoods: Likelihoods | None) -> list[list[tuple[int, float]]]:
    """For each row, as a `Token` has them."""
    if likelihoods is None:
        return [[] for _ in tokens]
    chosen, top = (each.nan_to_num(_IMPOSSIBLE).clamp(min=_IMPOSSIBLE).tolist() for each in likelihoods[:2])
    rows = zip(tokens, chosen, likelihoods.top_ids.tolist(), top, strict=True)
    return [[(token, own), *zip(ids, values, strict=True)] for token, own, ids, values in rows]


class Runner(stock.GenerateRunner):
    send_results: Callable[..., None]
    _start: Callable[[int, Any, Order], None]
    _cache_stats: Callable[[], CacheStats]  # With the calls of all requests so far.

    def __init__(self, setup: Setup, model: PreTrainedModel, *args: Any) -> None:
        self._setup, self._routes, self._counts = setup, set[str](), Counter[str]()
        self._context = context_length(model.config) or math.inf
        super().__init__(model, *args)

    def generate(self, request_id: int, inputs: dict[str, Any], order: Order, stream: bool) -> None:
        """Every answer is streamed to the API process."""
        try:
            self._start(request_id, inputs, order)
        except Refusal as refusal:  # transformers would keep only its message.
            self.send_results([], [], [(request_id, refusal)])

    def measure(self, request_id: int, stream: bool) -> None:
        cache, store = self._cache_stats(), None if self._setup.store is None else self._setup.store.stats()
        stored = (0, 0) if store is None else (store.memory_bytes, store.disk_bytes)
        tokens = (self._counts[name] for name in ("prompt", "reused", "generated"))
        measures = Measures._make((cache.allocated_bytes, *stored, *tokens, cache.fused_calls, cache.dequantized_calls))
        self.send_results([], [], [(request_id, measures)])

    def _try_a_request(self, **inputs: Any) -> None:
        """A model or scales that the cache refuses stop the server now, and not each request later."""
        send, ended = self.send_results, SimpleQueue[Any]()
        self.send_results = lambda ids, tokens, finished: ended.put(finished[0][1]) if finished else None
        self.generate(_TRIAL, inputs, Order({"max_new_tokens": 2, "min_new_tokens": 2}), stream=True)
        if isinstance(result := ended.get(), Exception):
            raise ValueError(str(result))
        self.send_results = send
        self._counts.clear()

    def _store_for(self, order: Order) -> PromptStore | None:
        return None if self._setup.store is None else self._setup.store._apart(order.user)

    def _advance(self, progress: Progress, row: int, token: int, logprobs: list[tuple[int, float]]) -> list[Token]:
        if not any(progress.lengths):
            self._counts.update(prompt=progress.prompt, reused=progress.cached_tokens)
            self.count_tokens(prompt=progress.prompt)
        if tokens := progress.tokens(row, token, logprobs):
            self._counts["generated"] += 1
            self.count_tokens(generated=1)
        return tokens

    def _log_route(self, cache: Any, manner: str = "") -> None:
        """Each one once, after it has run."""
        stats, route = cache.stats(), describe_route(cache)
        if stats.fused_calls + stats.dequantized_calls and route not in self._routes:
            self._routes.add(route)
            logger.info("KV cache: %s; kernel: %s%s", describe_format(self._setup.config), route, manner)

    def _completed(self, settings: dict[str, Any], prompt: int, room: float = math.inf) -> dict[str, Any]:
        """With the server's defaults, and with an answer that ends where the model's context does."""
        defaults, vocabulary = self.model.generation_config, self.model.config.get_text_config().vocab_size
        settings = dict(settings)
        if any(token >= vocabulary for token in settings.get("logit_bias", ())):
            raise unsupported("logit_bias", f"it names a token past the model's {vocabulary}", "invalid_value")
        if bias := settings.pop("logit_bias", None):
            settings["sequence_bias"] = {(token,): amount for token, amount in bias.items()}
        default = min(max(defaults.max_new_tokens or 0, DEFAULT_ANSWER_TOKENS), room - prompt)
        answer = max(min(settings.get("max_new_tokens", default), self._context - prompt), 1)
        if settings.get("do_sample", defaults.do_sample) and defaults.top_k is None:
            settings = {"top_k": 0} | settings  # `generate` would keep only 50 tokens.
        return settings | {"max_new_tokens": answer}
