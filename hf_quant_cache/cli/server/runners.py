"""In the model's process: running requests one at a time or in continuous batches, and logging what ran.

A `ValueError` becomes a 400.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cli.serving import utils as stock
from transformers.generation.continuous_batching.utils import logger as batching_logger

from ..._compat import cache_argument_of
from ...bench.model_steps import describe_route
from ...cache import CompressedTensorsCache
from ...config import CompressedTensorsQuantizedCacheConfig as Config
from ...integration.batching import PENALTIES
from ...layer_specs import context_length
from ...named_formats import describe_format
from ...serving.sampling import penalties_of

DEFAULT_ANSWER_TOKENS = 1024  # For a request that names no limit, unless the model's own is higher.
SMALLEST_FIXED_CACHE = 2048  # Sizes double from there, so that few of them are compiled.
_TRIAL = -1  # The id of the request that the server makes itself.
_logger: logging.Logger = stock.logger  # It follows `--log-level`.


class _Runner(stock.GenerateRunner):
    send_results: Callable[..., None]

    def __init__(self, config: Config, model: PreTrainedModel, *args: Any) -> None:
        self._config, self._routes = config, set[str]()
        self._context = context_length(model.config) or math.inf
        super().__init__(model, *args)

    def _try_a_request(self, **inputs: Any) -> None:
        """A model or scales that the cache refuses stop the server now, and not each request later."""
        send, ended = self.send_results, SimpleQueue[Any]()
        self.send_results = lambda ids, tokens, finished: ended.put(finished[0][1]) if finished else None
        self.generate(_TRIAL, inputs, {"max_new_tokens": 2, "min_new_tokens": 2}, stream=False)
        if isinstance(result := ended.get(), Exception):
            raise ValueError(str(result))
        self.send_results = send

    def _log_route(self, cache: Any, manner: str = "") -> None:
        """Each one once, after it has run."""
        stats, route = cache.stats(), describe_route(cache)
        if stats.fused_calls + stats.dequantized_calls and route not in self._routes:
            self._routes.add(route)
            _logger.info("KV cache: %s; kernel: %s%s", describe_format(self._config), route, manner)

    def _completed(self, settings: dict[str, Any], prompt: int, room: float = math.inf) -> dict[str, Any]:
        """With the server's defaults, and with an answer that ends where the model's context does."""
        defaults, vocabulary = self.model.generation_config, self.model.config.get_text_config().vocab_size
        if any(token >= vocabulary for token in settings.get("logit_bias", ())):
            raise ValueError(f"`logit_bias` names a token past the model's {vocabulary}.")
        if bias := settings.pop("logit_bias", None):
            settings["sequence_bias"] = {(token,): amount for token, amount in bias.items()}
        default = min(max(defaults.max_new_tokens or 0, DEFAULT_ANSWER_TOKENS), room - prompt)
        answer = max(min(settings.get("max_new_tokens", default), self._context - prompt), 1)
        if settings.get("do_sample", defaults.do_sample) and defaults.top_k is None:
            settings = {"top_k": 0} | settings  # `generate` would keep only 50 tokens.
        return settings | {"max_new_tokens": answer}


class SequentialRunner(_Runner):
    def __init__(self, config: Config, compiles: bool, model: PreTrainedModel, *args: Any) -> None:
        super().__init__(config, model, *args)
        self._compiles = compiles
        if model.main_input_name == "input_ids" and model.can_generate():
            ids = torch.zeros((1, 2), dtype=torch.int64)
            self._try_a_request(input_ids=ids, attention_mask=ids + 1)
        else:
            _logger.info("KV cache: %s", describe_format(config))

    def generate(self, request_id: int, inputs: dict[str, Any], settings: dict[str, Any], stream: bool) -> None:
        self.count_tokens(prompt=stock.prompt_length(inputs))
        self.submit(request_id, self._answer, (request_id, inputs, settings), stream)

    def _answer(
        self, model: Any, processor: Any, request_id: int, inputs: Any, settings: dict[str, Any], streamer: Any = None
    ) -> list[int]:
        def is_cancelled(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.full((len(ids),), request_id in self.cancelled_request_ids, device=ids.device)

        prompt = stock.prompt_length(inputs)
        settings = self._completed(settings, prompt)
        penalties = penalties_of({name: settings.pop(name, 0) for name in PENALTIES}, prompt)
        if hasattr(model, "has_talker"):  # Else it would speak its answer too.
            settings["generation_mode"] = "text"
        size = self._fixed_size(prompt + settings["max_new_tokens"]) if self._compiles else None
        settings[cache_argument_of(model)] = cache = CompressedTensorsCache(self._config, max_cache_len=size)
        inputs = {name: each.to(model.device) if hasattr(each, "to") else each for name, each in inputs.items()}
        hooks = {"logits_processor": penalties, "stopping_criteria": [is_cancelled], "streamer": streamer}
        try:
            with _seeded(settings.pop("seed", None)):
                return model.generate(**inputs, **settings, **hooks, tokenizer=processor)[0, prompt:].tolist()
        finally:
            self._log_route(cache)

    def _fixed_size(self, tokens: int) -> int:
        return max(int(min(max(1 << (tokens - 1).bit_length(), SMALLEST_FIXED_CACHE), self._context)), tokens)


class BatchingRunner(_Runner, stock.CBGenerateRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        batching_logger.disabled = not _logger.isEnabledFor(logging.DEBUG)  # The command ends in a line with the cause.
        try:
            self._try_a_request(input_ids=[0, 0])
        except ValueError:
            self.manager.stop(hard_stop=True)  # Its thread would keep the process alive.
            raise
        finally:
            batching_logger.disabled = False
        self._log_route(self.manager, ", with continuous batching")

    def generate(self, request_id: int, inputs: dict[str, Any], settings: dict[str, Any], stream: bool) -> None:
        if self._fail_if_worker_died(request_id):
            return
        pages, prompt = self.manager.batch_processor.cache, stock.prompt_length(inputs)
        settings = self._completed(settings, prompt, pages.longest_request)
        if not pages.can_hold_request(prompt + settings["max_new_tokens"]):
            remedy = pages.position_limit or "Ask for fewer, or raise --cb-num-blocks or --cb-max-memory-percent."
            raise ValueError(
                f"The request needs {prompt} tokens for its prompt and {settings['max_new_tokens']} for its answer "
                f"(`max_tokens`), but the KV cache holds at most {pages.longest_request} for one request. {remedy}"
            )
        with self.lock:  # Until the request is known, its tokens would be dropped.
            self.manager.add_request(inputs["input_ids"], str(request_id), streaming=stream, **settings)
            self.active_requests[request_id] = [stream, 0]
        self.count_tokens(prompt=prompt)


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Later requests do not inherit the seed."""
    with torch.random.fork_rng(range(torch.cuda.device_count()), enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
