"""Step an unquantized cache and each quantized one through the same text, side by side."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm
from transformers import Cache, DynamicCache, PreTrainedModel

from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.cache_request import resolve
from ..texts import (
    Feed,
    Texts,
    check_positive,
    in_batches,
    measuring,
    read_texts,
    token_windows,
    window_length,
)
from .clipping import CountingCache, StateCounts
from .report import BASELINE, Report, Result
from .scores import Scores

# A step reads its own tokens quantized too, so this many at once give what decoding them one by one gives.
_STEP_TOKENS = 16
# Short steps leave a processor idle, so several windows take them together.
_BATCH_TOKENS, _BATCH_WINDOWS = 4096, 8

Configs = Mapping[str, Config | None] | Iterable[Config | None] | Config


def evaluate(
    model: PreTrainedModel,
    tokenizer: Any,
    texts: Texts,
    configs: Configs,
    *,
    column: str | None = None,
    max_length: int = 512,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Report:
    """Measure how far each cache config moves the model's predictions from those with an unquantized cache.

    Args:
        texts: strings, chats (lists of messages) or data set rows, or the path of a `.txt` or `.jsonl` file.
        configs: a list of configs, or a dict that names them. None stands for another unquantized cache.
        column: the column of a row that holds its text. By default "text", else "messages".
        max_length: a longer text is read as several windows of this many tokens.
        max_tokens: stop after this many tokens. By default all of `texts` is read.
        progress: show a progress bar.
    """
    check_positive(max_length=max_length, max_tokens=max_tokens)
    with measuring(model):
        trials = [_Trial(name, config, model) for name, config in ({BASELINE: None} | _named(configs)).items()]
        length = window_length(model, max_length)
        windows = token_windows(read_texts(texts, column), tokenizer, length, max_tokens)
        batches = in_batches(windows, max(1, min(_BATCH_WINDOWS, _BATCH_TOKENS // length)))
        with tqdm(desc="Evaluating", total=max_tokens, unit=" tokens", disable=not progress) as bar:
            for batch in batches:
                done = bar.n + batch.numel()
                _read_windows(Feed(model, batch), trials, bar)
                bar.update(done - bar.n)  # Tokens that took no step of their own.
    if not trials[0].scores.tokens:
        raise ValueError("There is nothing to predict: no text has more than one token.")
    baseline, *results = (trial.result() for trial in trials)
    return Report(trials[0].scores.tokens, baseline, tuple(results))


class _Trial:
    """One config's running totals."""

    def __init__(self, name: str, config: Config | None, model: PreTrainedModel) -> None:
        self._name, self._model = name, model
        self._config = None if config is None else resolve(model, config)[0]
        self._counts = StateCounts(self._config)
        self.scores = Scores()

    def new_cache(self, feed: Feed) -> Cache:
        if self._config is None:
            return feed.complete(_CountingDynamicCache(self._counts, config=self._model.config))
        # As in `generate`, static scales describe self-attention only.
        cross_attention = CompressedTensorsCache(Config.dynamic(self._config.dtype))
        cross_attention._is_cross_attention = True
        return feed.complete(_CountingQuantizedCache(self._counts, self._config), cross_attention)

    def result(self) -> Result:
        return Result(name=self._name, **self.scores.summary(), **self._counts.summary())


class _CountingDynamicCache(CountingCache, DynamicCache):
    pass


class _CountingQuantizedCache(CountingCache, CompressedTensorsCache):
    pass


def _read_windows(feed: Feed, trials: list[_Trial], bar: tqdm) -> None:
    caches = [trial.new_cache(feed) for trial in trials]
    inputs = feed.tokens.shape[1] - 1  # The last token predicts nothing.
    # A cache's first step reads exact keys, as a prompt does. Keep that step to a single token.
    starts = [0, *range(1, inputs, _STEP_TOKENS)] if inputs else []
    for start, stop in zip(starts, [*starts[1:], inputs], strict=False):
        reference: Tensor | None = None
        for trial, cache in zip(trials, caches, strict=True):
            log_probabilities = feed.logits(cache, slice(start, stop)).float().log_softmax(-1)
            reference = log_probabilities if reference is None else reference
            trial.scores.add(log_probabilities, reference, feed.tokens[:, start + 1 : stop + 1])
        bar.update(len(feed.tokens) * (stop - start))
    for trial in trials:
        trial.scores.end_windows()


def _named(configs: Configs) -> dict[str, Config | None]:
    if not isinstance(configs, Iterable) or isinstance(configs, str):
        configs = [configs]
    pairs = list(configs.items() if isinstance(configs, Mapping) else ((None, config) for config in configs))
    named: dict[str, Config | None] = {}
    for given_name, config in pairs:
        if config is not None and not isinstance(config, Config):
            raise ValueError(f"`configs` must hold {Config.__name__} objects or None, got {type(config).__name__}.")
        name = stem = default_name(config) if given_name is None else str(given_name)
        if given_name == BASELINE:
            raise ValueError(
                f"The name {BASELINE!r} is taken by the unquantized cache that all others are compared to."
            )
        copies = 1
        while name in named:
            copies += 1
            name = f"{stem} ({copies})"
        named[name] = config
    return named


def default_name(config: Config | None) -> str:
    if config is None:
        return "unquantized"
    if config.key_scales is None:
        return f"{config.dtype} dynamic"
    per_head = any(len(row) > 1 for row in config.key_scales)
    return f"{config.dtype} per {'head' if per_head else 'tensor'}{' with zero points' * bool(config.key_zero_points)}"
