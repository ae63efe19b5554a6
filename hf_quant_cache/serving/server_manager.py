"""Continuous batching as `hf-quant-cache serve` runs it: with a prompt store, a budget, and forks for each request."""

from copy import deepcopy
from typing import Any

from transformers import ContinuousBatchingConfig, PreTrainedModel
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.utils import WorkloadHints

from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.long_prompts import EXACT_TOKENS, cuts_unasked
from ..reuse import PromptStore
from ..storage.making_room import describe_bytes
from .architectures import check_architecture
from .manager import QuantizedBatchingManager
from .paged_cache import QuantizedPagedCache
from .sampling import Sampling
from .scheduler import Reuse, ReusingScheduler
from .stored_pages import StoredPages

_SHARE_OF_RECENT_TOKENS = 1 / 16  # Of a budget, at most.


class ServerManager(QuantizedBatchingManager):
    """Its model must not change, and its requests come through `submit`."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: Config,
        batching: ContinuousBatchingConfig,
        hints: WorkloadHints | None,
        store: PromptStore | None,
        budget: int | None,
    ) -> None:
        check_architecture(model)
        self._store, self._budget, batching = store, budget, deepcopy(batching)
        self._cuts_prompts = batching.max_batch_tokens is None and cuts_unasked(model.device, EXACT_TOKENS + 1)
        if self._cuts_prompts:
            batching.max_batch_tokens = EXACT_TOKENS
        super().__init__(model, config, model.generation_config, batching, hints)
        self.logit_processor.supported_keys["reuse"] = Reuse

    def submit(self, request_id: str, prompt: list[int], choices: int, sampling: Sampling, reuse: Reuse) -> None:
        """The prompt is read once, and then forked."""
        state = RequestState(
            request_id,
            prompt,
            streaming=True,
            max_new_tokens=sampling.config.max_new_tokens,
            eos_token_id=sampling.config.eos_token_id,
            num_children=choices - 1,
            logit_processor_kwargs={"sampling": sampling, "reuse": reuse},
        )
        self.input_queue.put(state)
        self._wake_up_loop.set()

    def _limit(self, sectors: int) -> int:
        """Also the requests of a batch, since room is set aside for the recent tokens of each."""
        if self._budget is None:
            return super()._limit(sectors)
        sector, slot, batching = self._bytes_per["sector"], self._bytes_per["slot"], self.continuous_batching_config
        if sector + slot > self._budget:
            raise ValueError(
                f"--max-cache-memory is {describe_bytes(self._budget)}, and one block of pages takes "
                f"{describe_bytes(sector + slot)}. Raise it, or lower --cb-block-size."
            )
        for_slots = min(int(self._budget * _SHARE_OF_RECENT_TOKENS), self._budget - sector)
        batching.max_requests_per_batch = min(batching.max_requests_per_batch, max(for_slots // max(slot, 1), 1))
        return min(super()._limit(sectors), self._budget // sector)

    def _scheduler_for(self, cache: QuantizedPagedCache, batching: ContinuousBatchingConfig) -> ReusingScheduler:
        return ReusingScheduler(
            *(cache, batching.safety_margin, batching.max_requests_per_batch),
            pages=StoredPages(self.model, self.cache_config, list(cache.cache_allocators.values())),
            store=self._store,
            budget=self._budget,
            cuts_prompts=self._cuts_prompts,
        )

    def _build_cache_and_batch_processor(self, *args: Any) -> Any:
        processor = super()._build_cache_and_batch_processor(*args)
        processor.scheduler.stream = processor.inputs_and_outputs.compute_stream
        return processor
