"""transformers' continuous-batching manager, building our cache in place of its own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from traceback import walk_tb
from typing import Any, Self

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import continuous_api as stock
from transformers.generation.continuous_batching.utils import WorkloadHints

from ..cache import CacheStats
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.batching import check_prompt, paged_config
from ..integration.cache_request import names_our_backend
from ..integration.identity import Identity, identity_of
from ..ops.backends import choose_backend
from ..ops.layout import TILE
from .architectures import check_architecture, needs_float_history, refuse
from .attention import paged_attention_on
from .paged_cache import QuantizedPagedCache, StateShapes
from .processor import Processor
from .sampling import Sampling
from .steps import EXTRA_COLUMNS

# The block table is rewritten at every step. A longer request is served too, but outside of CUDA graphs.
MAX_TABLE_COLUMNS = 1024
MAX_SECTORS = 2**18  # Each is an entry of a list, which would outweigh very small pages.


class ServedModel(stock.ContinuousMixin):
    """Runs transformers' `generate_batch` with our manager, whatever the generation config names."""

    def __init__(self, model: PreTrainedModel, cache_config: Config | Mapping[str, Any] | str | None) -> None:
        check_architecture(model)
        self._model, self._cache_config, self.generation_config = model, cache_config, model.generation_config

    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: WorkloadHints | None = None,
    ) -> "QuantizedBatchingManager":
        generation_config = generation_config or self.generation_config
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
        self._dequantizes = needs_float_history(model.config.get_text_config())
        columns = 0 if self._dequantizes else _table_columns(model, batching, hints)
        super().__init__(model, GenerationConfig(), _with_our_defaults(batching, model, columns), hints)
        self._set_defaults(generation_config)
        self.logit_processor.supported_keys["sampling"] = Sampling
        # transformers grants a block table to flash attention alone.
        self.continuous_batching_config.max_blocks_per_request = columns and columns + EXTRA_COLUMNS
        self.cache_config, self._hints = cache_config, hints
        self._made_for = deepcopy(batching), model.dtype, model.device
        self._kept_for: Identity | None = None  # The model whose prefixes a stopped manager holds.
        self._is_sized = batching.num_blocks is not None or batching.num_sectors is not None
        with torch.inference_mode(False):
            self._calls = torch.zeros((), dtype=torch.int64, device=model.device)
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

    def take_on(
        self,
        cache_config: Config,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: WorkloadHints | None = None,
    ) -> bool:
        """Whether a kept manager suits a later call. If so, it takes that call's generation settings."""
        asked = continuous_batching_config or self._made_for[0], self.model.dtype, self.model.device
        is_large_enough = workload_hints is None or self._has_room_for(workload_hints)
        if suits := cache_config == self.cache_config and asked == self._made_for and is_large_enough:
            self._set_defaults(generation_config or self.model.generation_config)
        return suits

    def _has_room_for(self, hints: WorkloadHints) -> bool:
        """False only if it was sized for an earlier call's requests, and a new manager would be larger."""
        if self._is_sized or self._hints is None or not self._hints.max_generated_length or not self.batch_processor:
            return True
        return self.batch_processor.cache.can_hold_request(
            hints.max_prompt_length + (hints.max_generated_length or math.inf)
        )

    def _set_defaults(self, generation_config: GenerationConfig) -> None:
        Sampling.of(generation_config, {}, 1).try_out(self.model)  # `generate_batch` would only log the error.
        self.generation_config = deepcopy(generation_config)
        self.num_return_sequences = generation_config.num_return_sequences or 1

    def stats(self) -> CacheStats:
        """The pages' memory, of which `used_bytes` belongs to requests or kept prefixes, and attention's calls."""
        processor = self.batch_processor
        allocated, used = (0, 0) if processor is None else processor.cache.bytes_allocated_and_used()
        fused, dequantized = (0, int(self._calls)) if self._dequantizes else (int(self._calls), 0)
        return CacheStats(
            allocated, used, fused, dequantized, backend=self._backend if processor is None else processor.cache.backend
        )

    def add_request(
        self,
        input_ids: Sequence[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,
    ) -> str | None:
        """`settings` are those of a `GenerationConfig`, and `seed`, `presence_penalty` and `frequency_penalty`."""
        prompt = check_prompt(self.model, input_ids)
        limits = {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
        sampling = Sampling.of(self.generation_config, settings | limits, len(prompt))
        if settings:  # The defaults have had their trial.
            sampling.try_out(self.model)
        limit, ends = sampling.config.max_new_tokens, sampling.config.eos_token_id
        return super().add_request(prompt, request_id, limit, streaming, record_timestamps, ends, sampling=sampling)

    def warmup(self) -> None:
        calls = self._calls.clone()
        with paged_attention_on(self.model):
            super().warmup()
        self._calls.copy_(calls)

    def start(self) -> None:
        if self.is_running():
            return super().start()
        with ExitStack() as stack:
            stack.enter_context(paged_attention_on(self.model))
            self.batch_processor = self._get_batch_processor()  # Here, so that the caller gets its errors.
            if self._kept_for is not None:
                self._note_changes_since(self._kept_for)
            self._while_running = stack.pop_all()
        return super().start()

    def stop(self, *args: Any, **kwargs: Any) -> None:
        super().stop(*args, **kwargs)
        self._kept_for = None if self.batch_processor is None else identity_of(self.model)

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        with super().pause(release_memory) as released:
            before = identity_of(self.model)
            try:
                yield released
            finally:
                self._note_changes_since(before)

    def _note_changes_since(self, identity: Identity) -> None:
        """Every weight is read again, since an edit through `.data` leaves no other trace."""
        if self.batch_processor is not None:
            self.batch_processor.changes.append(identity_of(self.model, reread=True) != identity)

    def switch_to_cb_friendly_attn(self, model: PreTrainedModel, auto_switch_to_flash: bool = True) -> None:
        """`start` does that."""

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        with self._while_running:  # `stop` may return before the last step has run.
            super()._run_generation_loop(*args, **kwargs)

    def _get_batch_processor(self) -> stock.ContinuousBatchProcessor:
        try:
            return super()._get_batch_processor()
        except Exception as error:
            calls = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
            if stock.hook_cached_tensor_meta.__code__ not in calls or isinstance(error, torch.OutOfMemoryError):
                raise
            refuse(self.model, f"transformers' continuous batching calls it in a way that fails ({error!r})")

    def _run_probe_and_infer_num_sectors(self, shapes: StateShapes) -> int:
        """Up to all the free memory, unless the requests are known and could never fill it."""
        calls = self._calls.clone()
        sectors, hints = self._limit(super()._run_probe_and_infer_num_sectors(shapes)), self._hints
        self._calls.copy_(calls)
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

    def _limit(self, sectors: int) -> int:
        """Of those that the memory has room for."""
        return min(sectors, MAX_SECTORS)

    def _scheduler_for(self, cache: QuantizedPagedCache, batching: ContinuousBatchingConfig) -> stock.Scheduler:
        scheduler_class = stock.SCHEDULER_MAPPING[batching.scheduler_type]
        return scheduler_class(cache, batching.safety_margin, batching.max_requests_per_batch)

    def _build_cache_and_batch_processor(
        self, shapes: StateShapes, batching: ContinuousBatchingConfig
    ) -> stock.ContinuousBatchProcessor:
        if batching.scheduler_type not in stock.SCHEDULER_MAPPING:
            known = ", ".join(stock.SCHEDULER_MAPPING)
            raise ValueError(f"Unknown `scheduler_type` {batching.scheduler_type!r}. Choose one of: {known}.")
        is_elastic = self.model.device.type == "cpu" and not self._is_sized
        cache = QuantizedPagedCache(self.model, self.cache_config, batching, shapes, is_elastic)
        self._backend, block = cache.backend, max(each.bytes_per_block for each in cache.cache_allocators.values())
        self._bytes_per = {"slot": cache.recents.slot_bytes, "block": block, "sector": cache.bytes_per_sector}
        if cache.backend != "triton":  # The reference reads the lengths on the host.
            batching.use_cuda_graph = (False, False)
        inbox, cancellations = (self.input_queue, self.cancel_queue) if self.is_tp_driver else (None, None)
        return Processor(
            *(cache, cache.config, self.generation_config, batching, self.logit_processor),
            *(inbox, cancellations, self.output_router, self.background_thread_status),
            model_device=self.model.device,
            model_dtype=self.model.dtype,
            scheduler=self._scheduler_for(cache, batching),
            distributed_helper=self.distributed_helper,
            model=self.model,
            calls=self._calls,
        )


def _paged_config(model: PreTrainedModel, settings: Any, generation_config: GenerationConfig) -> Config:
    if settings is None:
        settings = generation_config.cache_config if names_our_backend(generation_config.cache_config) else {}
    is_foreign = isinstance(settings, Mapping) and "backend" in settings and not names_our_backend(settings)
    if is_foreign or not isinstance(settings, Config | Mapping | str):
        raise ValueError(
            "`cache_config` must be a CompressedTensorsQuantizedCacheConfig, its dict or a format's name, "
            f"got {settings!r:.200}."
        )
    return paged_config(model, settings)


def _table_columns(model: PreTrainedModel, batching: ContinuousBatchingConfig, hints: WorkloadHints | None) -> int:
    if batching.max_blocks_per_request is not None:
        return batching.max_blocks_per_request
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if hints is not None and hints.max_generated_length:
        longest = hints.max_prompt_length + hints.max_generated_length
    return min(longest // batching.page_size + 2, MAX_TABLE_COLUMNS) if longest else MAX_TABLE_COLUMNS


def _with_our_defaults(
    batching: ContinuousBatchingConfig, model: PreTrainedModel, columns: int
) -> ContinuousBatchingConfig:
    """Decode steps run as CUDA graphs where they can: with a block table, and with all weights on one GPU."""
    batching = deepcopy(batching)
    has_own_graphs = getattr(batching.decode_compile_config, "mode", None) in ("reduce-overhead", "max-autotune")
    wanted = not has_own_graphs if batching.use_cuda_graph is None else batching.cuda_graph_booleans[1]
    is_capturable = columns > 0 and len(set(getattr(model, "hf_device_map", {}).values())) < 2
    graphs = wanted and is_capturable and model.device.type == "cuda" and choose_backend(model.device) == "triton"
    batching.use_cuda_graph, batching.max_blocks_per_request = (False, graphs), 0
    if batching.use_async_batching is None:
        batching.use_async_batching = graphs
    return batching
