"""In the model's process: requests in continuous batches, on pages that share the budget."""

import logging
import secrets
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.cli.serving import utils as stock
from transformers.generation.continuous_batching.utils import logger as batching_logger

from ...cache import CacheStats
from ...integration.batching import check_prompt
from ...serving.sampling import LogprobProbe, Sampling, fork_ids, split_id
from ...serving.scheduler import Reuse
from ...serving.server_manager import ServerManager
from .protocol import Order, Token, too_long, unsupported
from .runner import Progress, Runner, logger, logprobs_of


class _Running(NamedTuple):
    progress: Progress
    sampling: Sampling
    reuse: Reuse


class BatchingRunner(Runner, stock.CBGenerateRunner):
    manager: Any
    active_requests: dict[int, Any]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        batching_logger.disabled = not logger.isEnabledFor(logging.DEBUG)  # The command ends in a line with the cause.
        try:
            self._try_a_request(input_ids=[0, 0])
        except ValueError:
            self.manager.stop(hard_stop=True)  # Its thread would keep the process alive.
            raise
        finally:
            batching_logger.disabled = False
        self._log_route(self.manager, ", with continuous batching")

    def _start_continuous_batching(self, model: PreTrainedModel, *args: Any) -> Any:
        config, budget, store = self._setup

        def build(continuous_batching_config: Any, workload_hints: Any) -> ServerManager:
            limit = budget.get("max_cache_memory")
            return ServerManager(model, config, continuous_batching_config, workload_hints, store, limit)

        return super()._start_continuous_batching(SimpleNamespace(init_continuous_batching=build), *args)

    def _cache_stats(self) -> CacheStats:
        return self.manager.stats()

    def _start(self, request_id: int, inputs: Any, order: Order) -> None:
        if self._fail_if_worker_died(request_id):
            return
        pages, prompt = self.manager.batch_processor.cache, check_prompt(self.model, inputs["input_ids"])
        settings = self._completed(order.settings, len(prompt), pages.longest_request)
        progress = Progress(order, len(prompt), settings, self.model.generation_config)
        if not pages.can_hold_request(len(prompt) + progress.limit):
            flags = "--max-cache-memory" if self._setup.budget else "--cb-num-blocks or --cb-max-memory-percent"
            raise too_long(
                f"The request needs {len(prompt)} tokens for its prompt and {progress.limit} for its answer "
                f"(`max_tokens`), but the KV cache holds at most {pages.longest_request} for one request. "
                f"{pages.position_limit or f'Ask for fewer, or raise {flags}.'}"
            )
        try:
            sampling = Sampling.of(self.manager.generation_config, settings, len(prompt))
            sampling.try_out(self.model)
        except ValueError as error:
            raise unsupported("generation_config", str(error).rstrip(".")) from error
        sampling.probe = None if order.top_logprobs is None else LogprobProbe(order.top_logprobs)
        store = self._store_for(order)
        reuse = Reuse(secrets.token_bytes(32) if store is None else store._salt, store)
        with self.lock:
            self.active_requests[request_id] = _Running(progress, sampling, reuse)
        self.manager.submit(str(request_id), prompt, progress.rows, sampling, reuse)

    def cancel(self, request_id: int) -> None:
        with self.lock:
            running = self.active_requests.pop(request_id, None)
        if running is None:
            return super().cancel(request_id)
        for each in fork_ids(str(request_id), running.progress.rows):  # Itself first, so that it forks no more.
            self.manager.cancel_request(each)

    def _collect_output(self, output: Any, ids: list[int], tokens: list[Token], finished: list[Any]) -> None:
        name, row = split_id(output.request_id)
        if (running := self.active_requests.get(request_id := int(name))) is None:  # It was cancelled.
            return
        if output.error is not None:
            self.cancel(request_id)
            return finished.append((request_id, RuntimeError(output.error)))
        progress, sampling, reuse = running
        progress.cached_tokens = reuse.reused
        for place in range(progress.lengths[row], len(output.generated_tokens)):
            token = output.generated_tokens[place]
            likelihoods = sampling.likelihoods.pop((output.request_id, place), None)
            new = self._advance(progress, row, token, *logprobs_of([token], likelihoods))
            ids += [request_id] * len(new)
            tokens += new
        if not progress.open_rows:
            with self.lock:
                self.active_requests.pop(request_id, None)
            finished.append((request_id, None))
