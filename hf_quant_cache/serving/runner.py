"""One step on the device: the forward pass, which a CUDA graph may replay, and then each request's own sampling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.utils import stream_context

from .memory import reserve
from .sampling import Sampler


class _KernelFailedError(Exception):
    pass


class Runner(ModelRunner):
    def __init__(self, processor: Any, calls: Tensor) -> None:
        """`calls` is int64 [] on the device, where the replay of a graph adds to it too."""
        parts = processor.logit_processor, processor.cb_config, processor.inputs_and_outputs, processor.cache
        super().__init__(*parts, do_sample=False, return_logprobs=processor.return_logprobs)
        self._calls, self.sampler = calls, Sampler(self.cache.device)
        self._scores: Tensor | None = None  # float32 [requests, vocabulary], at one address for all graphs.

    def compute_batch(self, model: nn.Module, batch: dict[str, Any]) -> None:
        if batch["block_table"] is None:  # Its plan is made on the host, so it must not pass for a graph's decode step.
            batch["max_length_q"] = max(batch["max_length_q"], 2)
        super().compute_batch(model, batch)
        io = self.inputs_and_outputs
        host = io.io_pairs[io.current_pair].host_io if self.cb_config.use_async_batching else io
        requests = [each.state for each in host.requests_in_batch if each.has_new_token]
        assert self._scores is not None
        with stream_context(io.compute_stream):
            newest = batch["input_ids"][0, batch["logits_indices"][: len(requests)]]
            self.sampler(model, requests, self._scores, newest, io.output_ids)

    def _capture_graph(self, forward: Callable[..., None], *rest: Any) -> None:
        """The run before the capture checks the kernels. What replaces one that fails needs each step's lengths."""

        def checked(*arguments: Any) -> None:
            forward(*arguments)
            if "reference" in self.cache.backend:
                raise _KernelFailedError

        try:
            super()._capture_graph(checked, *rest)
        except _KernelFailedError:
            self.use_cuda_graph_decode = False

    def _forward_process_and_sample(self, model: nn.Module, batch: dict[str, Any], *token_ids: Tensor) -> None:
        self.cache.begin_step(batch)
        super()._forward_process_and_sample(model, batch, *token_ids)
        self._end_step()

    @torch.compiler.disable
    def _end_step(self) -> None:
        self._calls += self.cache.end_step()

    @torch.compiler.disable
    def _sample(self, scores: Tensor, output_ids: Tensor) -> None:
        """Only keeps the scores `[1, rows, vocabulary]`. A step always runs once before it is captured."""
        if self._scores is None:
            shape = self.cb_config.max_requests_per_batch, scores.shape[2]
            self._scores, _ = reserve(shape, scores.dtype, scores.device)
        self._scores[: scores.shape[1]] = scores[0]

    def _measure_batch_activations(self, model: nn.Module) -> tuple[float, ...]:
        """The parent extrapolates memory for the history and its scores, which the fused kernels never build."""
        before_head, per_token, head = super()._measure_batch_activations(model)
        return before_head, per_token if self.cache.dequantizes else 0.0, head
