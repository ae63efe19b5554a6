"""A server's scheduler: each request goes on from what its own user has stored, and all share one budget."""

from array import array
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from transformers.generation.continuous_batching.requests import RequestState, RequestStatus
from transformers.generation.continuous_batching.scheduler import FIFOScheduler
from transformers.generation.continuous_batching.utils import stream_context

from ..integration import long_prompts
from ..ops.layout import RECENT_TOKENS, TILE
from ..reuse import PromptStore
from .paged_cache import QuantizedPagedCache
from .stored_pages import Request, StoredPages


@dataclass(eq=False)
class Reuse:
    """What a request carries to its forks, and through an eviction."""

    salt: bytes  # 32 bytes, which only the requests that may share its blocks have.
    store: PromptStore | None  # Its user's view.
    reused: int = 0  # Tokens of its prompt that it did not have to read.
    restored: int = 0  # The most that it has ever been given.
    kept: int = 0  # Tokens that it has left in the store.

    def disguise(self, tokens: list[int]) -> list[int]:
        """Each block's hash covers those before it, so the salt need only change the first."""
        words = array("i", self.salt)[:TILE]
        return [token ^ word for token, word in zip(tokens, words, strict=False)] + tokens[len(words) :]

    def __deepcopy__(self, memo: object) -> Self:
        return self


class ReusingScheduler(FIFOScheduler):
    """Running requests share blocks, as in transformers. The store has all else, down to the token."""

    cache: QuantizedPagedCache
    stream: Any = None  # On which the model runs, so that copies wait for its steps.

    def __init__(
        self, *args: Any, pages: StoredPages, store: PromptStore | None, budget: int | None, cuts_prompts: bool
    ) -> None:
        super().__init__(*args)
        self._pages, self._store, self._budget, self._cuts_prompts = pages, store, budget, cuts_prompts
        self.cache.pool.on_demand = self._leave_room
        for allocator in pages.allocators.values():
            allocator.disguise = lambda request_id, tokens: _reuse_of(self.active_requests[request_id]).disguise(tokens)

    def schedule_batch(self, token_budget: int, cache_budget: int) -> Any:
        for state in self.active_requests.values():
            if state.generated_tokens and not _reuse_of(state).kept:
                self._keep(state, state.initial_tokens)
        states = chain(self.active_requests.values(), self.waiting_requests.values())
        longest = max((len(state.initial_tokens) for state in states if state.remaining_prefill_tokens), default=0)
        if self._cuts_prompts and longest > long_prompts.EXACT_TOKENS:
            token_budget = min(token_budget, long_prompts.STEP_TOKENS)
        return super().schedule_batch(token_budget, cache_budget)

    def finish_request(self, request_id: str) -> None:
        self._keep_answer(request_id)
        super().finish_request(request_id)

    def clear_cancelled_requests(self) -> list[RequestState]:
        """This runs before each step, and while idle. A stop string cancels its request too."""
        for request_id in self._requests_to_cancel:
            self._keep_answer(request_id)
        cancelled, pool = super().clear_cancelled_requests(), self.cache.pool
        if pool.is_elastic or self._store is None:  # Spare blocks would hold the store's pages twice, or serve nobody.
            self.cache.evict_cached_blocks()
            pool.try_to_free_sectors()
        self._leave_room(pool.allocated_bytes)
        return cancelled

    def _get_waiting_candidates(self) -> list[RequestState]:
        """In order, those whose whole prompts fit. One that began and then ran out would only be read again."""
        if not (waiting := super()._get_waiting_candidates()[: self.max_requests_per_batch]):
            return []
        begun = [state for state in self.active_requests.values() if state.remaining_prefill_tokens]
        needs = list(map(self._blocks_needed, (*begun, *waiting)))
        if self.cache.use_prefix_sharing:
            prompt = _shareable(waiting[0])
            for name, allocator in self.cache.cache_allocators.items():
                needs[len(begun)][name] -= len(allocator.match_prefix_blocks(prompt))
        count = self.cache.count_storable_requests(needs) - len(begun)
        if count < 1 and self.cache.evict_cached_blocks():
            self.cache.pool.try_to_free_sectors()
            return self._get_waiting_candidates()
        return waiting[: max(count, not self.active_requests)]

    def _blocks_needed(self, state: RequestState) -> dict[str, int]:
        step = state.request_id, state.current_len(), len(state.remaining_prefill_tokens)
        return {name: allocator.needs_new_blocks(*step) for name, allocator in self.cache.cache_allocators.items()}

    def _infer_request_tokens(self, state: RequestState, started: set[str]) -> list[int]:
        if state.status == RequestStatus.PENDING and not state.is_cpu_offloaded:
            self._start(state)
            if state.position_offset:
                started.add(state.request_id)
        return state.tokens_to_process if state.status == RequestStatus.DECODING else state.remaining_prefill_tokens

    def _start(self, state: RequestState) -> None:
        """A prompt's last tokens are always read, so that they are exact."""
        reuse, request_id, tokens = _reuse_of(state), state.request_id, state.initial_tokens
        state.position_offset = shared = self.cache.search_prefix_match(request_id, _shareable(state))
        if reuse.store is not None:
            ends = range(shared + 1, len(tokens) - RECENT_TOKENS + 1)
            prefix = self._pages.prefix(reuse.store, tokens)
            found = reuse.store._fetch(prefix, self._pages.policies, False, ends.__contains__)
            if found.length and self.cache.can_store_request_tokens(state, found.length - shared):
                with stream_context(self.stream):
                    self._pages.restore(request_id, found, shared)
                state.position_offset = found.length
        length = state.position_offset
        reuse.restored = max(reuse.restored, length)
        if not state._true_initial_tokens:  # Else it starts over, after an eviction or as a fork that found no room.
            reuse.reused = length
        if length:
            self.active_requests[request_id] = self.waiting_requests.pop(request_id)
            state.status, state.remaining_prefill_tokens = RequestStatus.PREFILLING, tokens[length:]
            allocators = self.cache.cache_allocators.items() if self.cache.use_prefix_sharing else ()
            blocks = {name: (length - shared) // allocator.tokens_per_page for name, allocator in allocators}
            self.cache.mark_complete_blocks(state, blocks)

    def _keep_answer(self, request_id: str) -> None:
        """A request that failed may count tokens that were never written, and one that was evicted has no pages."""
        state, tables = self.active_requests.get(request_id), self.cache.layer_to_allocator[0].block_table
        if state is not None and state.status != RequestStatus.FAILED and request_id in tables:
            self._keep(state, (state.initial_tokens + state.generated_tokens)[: state.position_offset])

    def _keep(self, state: RequestState, tokens: list[int]) -> None:
        if (reuse := _reuse_of(state)).store is not None:
            request = Request(self._pages, state.request_id, reuse.restored, state.position_offset)
            with stream_context(self.stream):
                reuse.store._keep(self._pages.prefix(reuse.store, tokens), request, reuse.kept or reuse.reused)
        reuse.kept = reuse.kept or len(tokens)

    def _leave_room(self, page_bytes: int) -> None:
        """A GPU's pages take their memory at the start, and none of the host's, where the store is."""
        if self._store is not None and self._budget is not None and self.cache.pool.is_elastic:
            states, recents = chain(self.active_requests.values(), self.waiting_requests.values()), self.cache.recents
            slots = max(min(sum(1 + state.num_children for state in states), recents.slots), recents.touched_slots)
            self._store._stay_within(self._budget - page_bytes - slots * recents.slot_bytes)


def _reuse_of(state: RequestState) -> Reuse:
    return state.logit_processor_kwargs["reuse"]


def _shareable(state: RequestState) -> list[int]:
    """transformers leaves one more token out."""
    return _reuse_of(state).disguise(state.initial_tokens[: 1 - RECENT_TOKENS])
