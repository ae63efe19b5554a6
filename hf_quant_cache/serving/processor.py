"""What happens between steps: requests wait for pages, spare memory is given back, and stale histories are dropped."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.requests import RequestStatus

from ..integration import weights
from ..integration.identity import stamp_of
from ..layer_specs import layer_specs
from .runner import Runner


class Processor(ContinuousBatchProcessor):
    def __init__(self, *args: Any, model: PreTrainedModel, calls: Tensor, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model_runner = Runner(self, calls)
        eviction = self.offloading_manager
        eviction.offload_requests = partial(_evict, eviction.offload_requests, self.scheduler, self.inputs_and_outputs)
        self._model, self._layers = model, layer_specs(model.config)
        self._stamp, self._sample = stamp_of(model), _sample_of(model)
        # Set by the manager when the caller has had the model: whether its identity has changed meanwhile.
        self.changes: list[bool] = []

    def _update_tp_group_state(self) -> bool:
        if super()._update_tp_group_state():  # It takes in new requests, and waits out a pause.
            return True
        scheduler = self.scheduler
        if (self.changes or scheduler.waiting_requests) and self._has_model_changed():
            self._forget_histories()
        # An eviction holds new requests back until a running one finishes, which a cancelled one never does.
        if scheduler.active_requests.keys() & scheduler._requests_to_cancel:
            scheduler.block_new_requests = False
        self.cache.trim()
        return False

    def update_batch(self) -> None:
        """A request whose own settings have failed ends alone."""
        super().update_batch()
        while failed := self.model_runner.sampler.failed:
            if (state := self.scheduler.active_requests.get((request := failed.pop()).request_id)) is not None:
                self._handle_request_error(ValueError(request.error), state)
                self.scheduler.finish_request(state.request_id)
                self.scheduler.block_new_requests = False

    def _has_model_changed(self) -> bool:
        known, changes, self.changes = (self._stamp, self._sample), self.changes, []
        self._stamp = stamp_of(self._model)
        # A sample also shows updates through `.data`, but takes too long for a busy loop.
        if changes or not self.scheduler.active_requests or self._stamp != known[0]:
            self._sample = _sample_of(self._model)
        is_same = torch.tensor(known == (self._stamp, self._sample) and not any(changes), dtype=torch.int32)
        return not self.distributed_helper.tp_all_reduce_min(is_same, on_cpu=True)

    def _forget_histories(self) -> None:
        """No request is lost: each goes on from the tokens that it has."""
        if layer_specs(self._model.config) != self._layers:
            raise ValueError(
                "The model's layers or windows have changed, so its pages no longer fit. Use a new manager."
            )
        scheduler, io = self.scheduler, self.inputs_and_outputs
        swapped = [state for state in scheduler.waiting_requests.values() if state.is_cpu_offloaded]
        self.offloading_manager.free_all_waiting_cpu_caches()
        _start_over([*scheduler.active_requests.values(), *swapped], scheduler, io)
        self.cache.evict_cached_blocks()
        if io.compute_stream is not None:
            io.compute_stream.synchronize()
        io.clear_graphs()  # They hold the old adapters, and the addresses of the old weights.

    def _handle_request_error(self, error: Exception, state: Any) -> None:
        if self.cache.position_limit and "for a single request" in str(error):
            error = ValueError(f"{error} {self.cache.position_limit}")
        super()._handle_request_error(error, state)


def _sample_of(model: PreTrainedModel) -> int:
    return weights.samples(tensor for module in model.modules() for tensor in weights.own_tensors(module, ()))


def _evict(evict_others: Callable[[], bool], scheduler: Any, io: Any) -> bool:
    """With two kinds of layer, a request's blocks may lie so scattered that it finds no free sector even when alone."""
    if evict_others():
        return True
    is_stuck = 0 < len(scheduler.active_requests) == len(scheduler.starved_requests)
    if is_stuck:
        _start_over(scheduler.active_requests.values(), scheduler, io)
    return is_stuck


def _start_over(requests: Iterable[Any], scheduler: Any, io: Any) -> None:
    """They go to the front of the queue, to read their prompts and their answers so far again."""
    for state in reversed(list(requests)):
        if state.request_id not in scheduler.waiting_requests:
            scheduler.waiting_requests_order.appendleft(state.request_id)
        scheduler.waiting_requests[state.request_id] = state.create_equivalent_initial_request()
        state._status = RequestStatus.FINISHED  # With asynchronous batching, this drops its step that is under way...
        scheduler.finish_request(state.request_id)
    for pair in getattr(io, "io_pairs", ()):  # ...and this keeps that step's token out of the next one.
        pair.host_io.req_id_to_new_token_position = {}
    scheduler._requests_to_fork.clear()
    scheduler.block_new_requests = False
