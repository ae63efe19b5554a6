"""In the model's process: one request at a time, through `generate`, on a cache that has the whole budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cli.serving.utils import prompt_length
from transformers.generation import GenerationMode

from ..._compat import cache_argument_of
from ...cache import CacheStats, CompressedTensorsCache
from ...integration import budgeting
from ...integration.batching import PENALTIES
from ...named_formats import describe_format
from ...serving.sampling import LogprobProbe, penalties_of
from ...storage import PAGE_TOKENS
from ...storage.making_room import CacheFullError
from .protocol import Order, Refusal, too_long, unsupported
from .runner import Progress, Runner, Setup, logger, logprobs_of

SMALLEST_FIXED_CACHE = 2048  # Sizes double from there, so that few of them are compiled.
_WITH_SPARE_PAGES = 9 / 8
# Any other comes from a request's `generation_config`, and only `generate` finds out whether it is well formed.
_CHECKED_SETTINGS = {"max_new_tokens", "do_sample", "temperature", "top_p", "seed", "logit_bias", *PENALTIES}


class SequentialRunner(Runner):
    def __init__(self, setup: Setup, compiles: bool, model: PreTrainedModel, *args: Any) -> None:
        super().__init__(setup, model, *args)
        self._compiles = compiles
        self._stats = CacheStats(0, 0, 0, 0, None)  # Only the thread that generates may ask a cache.
        if model.main_input_name == "input_ids" and model.can_generate():
            ids = torch.zeros((1, 2), dtype=torch.int64)
            self._try_a_request(input_ids=ids, attention_mask=ids + 1)
        else:
            logger.info("KV cache: %s", describe_format(setup.config))

    def _cache_stats(self) -> CacheStats:
        return self._stats

    def _start(self, request_id: int, inputs: Any, order: Order) -> None:
        self.submit(request_id, self._answer, (request_id, inputs, order), stream=False)

    def _answer(self, model: Any, processor: Any, request_id: int, inputs: Any, order: Order) -> Refusal | None:
        try:
            self._generate(request_id, inputs, order)
        except CacheFullError as error:
            cause = str(error).rpartition(" To go on")[0]
            return too_long(f"{cause} Send or ask for fewer tokens, or raise --max-cache-memory.")
        except Refusal as refusal:
            return refusal
        except (TypeError, IndexError) as error:
            if order.settings.keys() <= _CHECKED_SETTINGS:
                raise
            return unsupported("generation_config", str(error))
        return None

    def _generate(self, request_id: int, inputs: Any, order: Order) -> None:
        model, prompt, store = self.model, prompt_length(inputs), self._store_for(order)
        settings = self._completed(order.settings, prompt)
        progress = Progress(order, prompt, settings, model.generation_config)
        is_search = self._searches(order, settings)
        if "max_new_tokens" in order.settings:  # It raises if they can never fit. Choices share only the prompt.
            self._keeps_its_format(prompt + progress.rows * progress.limit, progress.rows)
        start = 1 if model.config.is_encoder_decoder else prompt
        processors = penalties_of({name: settings.pop(name, 0) for name in PENALTIES}, start)
        probe = None if order.top_logprobs is None else LogprobProbe(order.top_logprobs)
        processors += [] if probe is None else [probe]
        if hasattr(model, "has_talker"):  # Else it would speak its answer too.
            settings["generation_mode"] = "text"
        inputs = {name: each.to(model.device) if hasattr(each, "to") else each for name, each in inputs.items()}

        def is_cancelled(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), request_id in self.cancelled_request_ids, device=ids.device)

        def send(new: Tensor) -> None:
            progress.cached_tokens = 0 if store is None else store._reused_tokens
            for column in new.view(progress.rows, -1).T:
                ids = column.tolist()
                rows = enumerate(zip(ids, logprobs_of(ids, probe and probe.of(column)), strict=True))
                tokens = [each for row, token in rows for each in self._advance(progress, row, *token)]
                self.send_results([request_id] * len(tokens), tokens, [])
            if max(progress.lengths) % PAGE_TOKENS == 1:
                note_stats()

        settings |= {"logits_processor": processors, "stopping_criteria": [is_cancelled], "tokenizer": self.processor}
        settings |= {"num_return_sequences": progress.rows, "streamer": None if is_search else _streamer(send)}
        size = self._fixed_size(prompt + progress.limit, progress.rows) if self._compiles else None
        with self._cache(size) as (cache, note_stats), _seeded(settings.pop("seed", None)):
            try:
                output = model.generate(**inputs, **settings, **{cache_argument_of(model): cache}, prompt_store=store)
            except CacheFullError:
                if not any(progress.lengths):
                    raise
            else:
                if is_search:
                    send(output[:, start:])

    def _searches(self, order: Order, settings: dict[str, Any]) -> bool:
        """Whether the answer is known only at its end."""
        config = copy(self.model.generation_config)
        vars(config).update(settings)
        if (mode := config.get_generation_mode()) in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return False
        if order.choices > 1 or order.top_logprobs is not None:
            raise unsupported("n" if order.choices > 1 else "logprobs", f"the generation config asks for {mode.value}")
        return mode != GenerationMode.ASSISTED_GENERATION

    @contextmanager
    def _cache(self, size: int | None) -> Iterator[tuple[CompressedTensorsCache, Callable[[], None]]]:
        """With a way to publish its statistics. Stored prompts give way as it grows."""
        cache, before = CompressedTensorsCache(self._setup.config, size, **self._setup.budget), self._stats
        budget, store, peak = cache._owners.budget, self._setup.store, 0

        def leave_room(needed: int) -> None:
            nonlocal peak
            assert store is not None and budget is not None
            peak = max(peak, int(needed * _WITH_SPARE_PAGES))
            store._stay_within(budget.limit - peak)

        def note_stats() -> None:
            now = cache.stats()
            fused, dequantized = before.fused_calls + now.fused_calls, before.dequantized_calls + now.dequantized_calls
            self._stats = replace(now, fused_calls=fused, dequantized_calls=dequantized)

        if budget is not None and store is not None and self.model.device.type == "cpu":
            budget.on_demand = leave_room
        try:
            yield cache, note_stats
        finally:
            self._log_route(cache)
            note_stats()
            cache.reset()  # Its pages go now, and not when the collector finds it.
            self._stats = replace(self._stats, allocated_bytes=0)

    def _keeps_its_format(self, tokens: int, rows: int, size: int | None = None) -> bool:
        cache = CompressedTensorsCache(self._setup.config, size, **self._setup.budget)
        return budgeting.keeps_its_format(self.model, cache, tokens, rows)

    def _fixed_size(self, tokens: int, rows: int) -> int | None:
        """None for a cache that grows, since spare room is not worth fewer bits."""
        size = max(int(min(max(1 << (tokens - 1).bit_length(), SMALLEST_FIXED_CACHE), self._context)), tokens)
        with suppress(CacheFullError):
            if self._keeps_its_format(tokens, rows, size):
                return size
        return None


def _streamer(send: Callable[[Tensor], None]) -> SimpleNamespace:
    """`generate` gives it the prompt first."""
    streamer = SimpleNamespace(end=lambda: None)
    streamer.put = lambda prompt: setattr(streamer, "put", send)
    return streamer


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Later requests do not inherit the seed."""
    with torch.random.fork_rng(range(torch.cuda.device_count()), enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
