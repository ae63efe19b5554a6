"""transformers' continuous-batching manager, building our cache in place of its own."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import continuous_api as stock
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.utils import WorkloadHints

from ..cache.cache import CacheStats
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration import attention
from ..integration.batching import check_prompt, paged_config
from ..integration.cache_request import names_our_backend
from ..ops.backends import choose_backend
from ..ops.layout import TILE
from .paged_cache import ATTENTION_NAME, QuantizedPagedCache, StateShapes, check_architecture
from .steps import EXTRA_COLUMNS

# The block table is rewritten at every step. A longer request is served too, but outside of CUDA graphs.
MAX_TABLE_COLUMNS = 1024
_REPLACEABLE_ATTENTION = ("eager", "paged|eager", "sdpa", "flex_attention", attention.NAME)


class ServedModel(stock.ContinuousMixin):
    """Runs transformers' `generate_batch` with our manager, whatever the generation config names."""

    def __init__(self, model: PreTrainedModel, cache_config: Config | Mapping[str, Any] | None) -> None:
        self._model, self._cache_config, self.generation_config = model, cache_config, model.generation_config

    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: WorkloadHints | None = None,
    ) -> "QuantizedBatchingManager":
        generation_config = deepcopy(generation_config or self.generation_config)
        cache_config = _paged_config(self._model, self._cache_config, generation_config)
        batching = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
        batching = batching if isinstance(batching, ContinuousBatchingConfig) else ContinuousBatchingConfig()
        return QuantizedBatchingManager(self._model, cache_config, generation_config, batching, workload_hints)


class QuantizedBatchingManager(stock.ContinuousBatchingManager):
    """The model's attention setting is ours only while the generation thread runs."""

    def __init__(
        self,
        model: PreTrainedModel,
        cache_config: Config,
        generation_config: GenerationConfig,
        batching: ContinuousBatchingConfig,
        hints: WorkloadHints | None,
    ) -> None:
        if batching.page_size < TILE or batching.page_size % TILE:
            raise ValueError(
                f"Quantized pages need a `page_size` that is a multiple of {TILE}, got {batching.page_size}."
            )
        check_architecture(model)
        columns = _table_columns(model, batching, hints)
        super().__init__(model, generation_config, _with_our_defaults(batching, model.device), hints)
        # transformers grants a block table to flash attention alone.
        self.continuous_batching_config.max_blocks_per_request = columns and columns + EXTRA_COLUMNS
        self.cache_config, self._hints = cache_config, hints
        self._fused_calls = Counter[str]()
        self._bytes_per: dict[str, int] = {}  # Of the latest cache, which is a small one while memory is measured.
        self._backend: str | None = None
        self._while_running = ExitStack()

    def __enter__(self) -> Self:
        if not self.warmed_up:
            self.warmup()
        self.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self.stop(hard_stop=error_type is not None)
        self.destroy()

    def stats(self) -> CacheStats:
        """The pages' memory, of which `used_bytes` belongs to requests or kept prefixes, and attention's routes."""
        allocated = used = 0
        if (processor := self.batch_processor) is not None:
            pages, recents = processor.cache.num_sectors * processor.cache.bytes_per_sector, processor.cache.recents
            allocated = pages + recents.slots * recents.slot_bytes
            used = pages - int(processor.cache.compute_free_capacity(relative=False))
            used += recents.used_slots * recents.slot_bytes
        return CacheStats(allocated, used, self._fused_calls.total(), 0, self._backend)

    def add_request(self, input_ids: Sequence[int], *args: Any, **kwargs: Any) -> str | None:
        return super().add_request(check_prompt(self.model, input_ids), *args, **kwargs)

    def warmup(self) -> None:
        with _paged_attention_on(self.model):
            super().warmup()
        self._fused_calls.clear()

    def start(self) -> None:
        if self.is_running():
            return super().start()
        with ExitStack() as stack:
            stack.enter_context(_paged_attention_on(self.model))
            self.batch_processor = self._get_batch_processor()  # Here, so that the caller gets its errors.
            self._while_running = stack.pop_all()
        return super().start()

    def switch_to_cb_friendly_attn(self, model: PreTrainedModel, auto_switch_to_flash: bool = True) -> None:
        """`start` does that."""

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        with self._while_running:  # `stop` may return before the last step has run.
            super()._run_generation_loop(*args, **kwargs)

    def _get_batch_processor(self) -> stock.ContinuousBatchProcessor:
        try:
            return super()._get_batch_processor()
        except (TypeError, AttributeError) as error:
            if "HookedDummyCache" not in str(error):  # The stand-in with which transformers probes the model.
                raise
            raise ValueError(
                f"{type(self.model).__name__} uses its cache in a way that transformers' continuous batching does not "
                f"support ({error}). Use `generate` for it."
            ) from error

    def _run_probe_and_infer_num_sectors(self, shapes: StateShapes) -> int:
        """All the free memory, unless the requests are known and could never fill it."""
        sectors, hints = super()._run_probe_and_infer_num_sectors(shapes), self._hints
        batching = self.continuous_batching_config
        # The recent tokens lie outside the sectors. There is a slot for each request of a batch, if it has a block.
        slot, block, sector = (self._bytes_per[unit] for unit in ("slot", "block", "sector"))
        sectors = max(
            sectors - -(-batching.max_requests_per_batch * slot // sector), sectors * block // (block + slot), 1
        )
        if hints is None or not hints.max_generated_length:
            return sectors
        pages = hints.num_requests * ((hints.max_prompt_length + hints.max_generated_length) // batching.page_size + 2)
        warmup_pages = batching.max_batch_tokens // batching.page_size + 2
        # A sector holds at least one block. Tripled: for two kinds of layers, and for the scheduler's margin.
        return min(sectors, 3 * max(pages, warmup_pages))

    def _build_cache_and_batch_processor(
        self, shapes: StateShapes, batching: ContinuousBatchingConfig
    ) -> stock.ContinuousBatchProcessor:
        if batching.scheduler_type not in stock.SCHEDULER_MAPPING:
            known = ", ".join(stock.SCHEDULER_MAPPING)
            raise ValueError(f"Unknown `scheduler_type` {batching.scheduler_type!r}. Choose one of: {known}.")
        cache = QuantizedPagedCache(self.model, self.cache_config, batching, shapes)
        self._backend, block = cache.backend, max(each.bytes_per_block for each in cache.cache_allocators.values())
        self._bytes_per = {"slot": cache.recents.slot_bytes, "block": block, "sector": cache.bytes_per_sector}
        if cache.backend != "triton":  # Only now have the kernels had their check. The reference cannot be captured.
            batching.use_cuda_graph = (False, False)
        scheduler_class = stock.SCHEDULER_MAPPING[batching.scheduler_type]
        inbox, cancellations = (self.input_queue, self.cancel_queue) if self.is_tp_driver else (None, None)
        processor = stock.ContinuousBatchProcessor(
            *(cache, cache.config, self.generation_config, batching, self.logit_processor),
            *(inbox, cancellations, self.output_router, self.background_thread_status),
            model_device=self.model.device,
            model_dtype=self.model.dtype,
            scheduler=scheduler_class(cache, batching.safety_margin, batching.max_requests_per_batch),
            distributed_helper=self.distributed_helper,
        )
        processor.model_runner = _Runner(processor, self._fused_calls)
        return processor


class _Runner(ModelRunner):
    def __init__(self, processor: stock.ContinuousBatchProcessor, fused_calls: Counter[str]) -> None:
        parts = processor.logit_processor, processor.cb_config, processor.inputs_and_outputs, processor.cache
        super().__init__(*parts, do_sample=processor.do_sample, return_logprobs=processor.return_logprobs)
        self._fused_calls = fused_calls

    def compute_batch(self, model: nn.Module, batch: dict[str, Any]) -> None:
        self._fused_calls[self.cache.backend] += self.cache.fused_calls_of(batch)
        if batch["block_table"] is None:  # Its plan is made on the host, so it must not pass for a graph's decode step.
            batch["max_length_q"] = max(batch["max_length_q"], 2)
        super().compute_batch(model, batch)

    def _forward_process_and_sample(self, model: nn.Module, batch: dict[str, Any], *token_ids: torch.Tensor) -> None:
        self.cache.begin_step(batch)
        super()._forward_process_and_sample(model, batch, *token_ids)
        self.cache.end_step()

    def _measure_batch_activations(self, model: nn.Module) -> tuple[float, ...]:
        """The parent extrapolates memory for the history and its scores, which our kernels never build."""
        before_head, _, head = super()._measure_batch_activations(model)
        return before_head, 0.0, head


def _paged_config(model: PreTrainedModel, settings: Any, generation_config: GenerationConfig) -> Config:
    if settings is None:
        settings = generation_config.cache_config if names_our_backend(generation_config.cache_config) else {}
    if not (names_our_backend(settings) or (isinstance(settings, Mapping) and "backend" not in settings)):
        raise ValueError(
            f"`cache_config` must be a CompressedTensorsQuantizedCacheConfig or its dict, got {settings!r:.200}."
        )
    return paged_config(model, settings)


def _table_columns(model: PreTrainedModel, batching: ContinuousBatchingConfig, hints: WorkloadHints | None) -> int:
    if batching.max_blocks_per_request is not None:
        return batching.max_blocks_per_request
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if hints is not None and hints.max_generated_length:
        longest = hints.max_prompt_length + hints.max_generated_length
    return min(longest // batching.page_size + 2, MAX_TABLE_COLUMNS) if longest else MAX_TABLE_COLUMNS


def _with_our_defaults(batching: ContinuousBatchingConfig, device: torch.device) -> ContinuousBatchingConfig:
    """Decode steps run as CUDA graphs where they can. Steps with a prompt are planned on the host, and never do."""
    batching = deepcopy(batching)
    has_own_graphs = getattr(batching.decode_compile_config, "mode", None) in ("reduce-overhead", "max-autotune")
    wanted = not has_own_graphs if batching.use_cuda_graph is None else batching.cuda_graph_booleans[1]
    graphs = wanted and device.type == "cuda" and choose_backend(device) == "triton"
    batching.use_cuda_graph, batching.max_blocks_per_request = (False, graphs), 0
    if batching.use_async_batching is None:
        batching.use_async_batching = graphs
    return batching


@contextmanager
def _paged_attention_on(model: PreTrainedModel) -> Iterator[None]:
    original, switch = model.config._attn_implementation, model.set_attn_implementation
    is_replaceable = original in _REPLACEABLE_ATTENTION or "flash" in original
    if original == "ct_hooked_attention":  # It quantizes the queries, then calls the function that it replaced.
        from compressed_tensors.modeling.attention import QuantizedAttentionImpl

        original, switch = (
            QuantizedAttentionImpl._original_impl,
            partial(setattr, QuantizedAttentionImpl, "_original_impl"),
        )
        is_replaceable = original == "sdpa"  # All models share that setting, and for theirs our function is SDPA.
    if not is_replaceable:  # An unknown function may do more than attention.
        cause = "another manager is running" if original == ATTENTION_NAME else f"its attention is {original!r}"
        raise ValueError(f"This model cannot be switched to quantized pages: {cause}.")
    switch(ATTENTION_NAME)
    try:
        yield
    finally:
        switch(original)
