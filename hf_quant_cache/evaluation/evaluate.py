"""Step an unquantized cache and each quantized one through the same text, side by side."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ..cache import CompressedTensorsCache
from ..checkpoint.weight_scales import check_weights
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.cache_request import resolve
from ..named_formats import is_format_name
from ..texts import Feed, Texts, check_positive, in_batches, measuring, read_texts, token_windows, window_length
from .clipping import CountingCache, StateCounts
from .peers import PEERS, SimulatedCache
from .report import BASELINE, Report, Result
from .scores import Scores

# A step reads its own tokens quantized too, so this many at once give what decoding them one by one gives.
_STEP_TOKENS = 16
# Short steps leave a processor idle, so several windows take them together.
_BATCH_TOKENS, _BATCH_WINDOWS = 4096, 8

Format = Config | str | None
Configs = Mapping[str, Any] | Iterable[Format | Mapping[str, Any]] | Config | str


def evaluate(
    model: PreTrainedModel,
    tokenizer: Any,
    texts: Texts,
    configs: Configs,
    *,
    column: str | None = None,
    max_length: int = 512,
    max_tokens: int | None = None,
    prompt_length: int = 1,
    progress: bool = True,
) -> Report:
    """Measure how far each cache config moves the model's predictions from those with an unquantized cache.

    Args:
        texts: strings, chats (lists of messages) or data set rows, or the path of a `.txt` or `.jsonl` file.
        configs: a list of configs or formats' names, or a dict that names them. None stands for another unquantized
            cache, and a name such as "rotated-q8_0" for a simulation of another project's format.
        column: the column of a row that holds its text. By default "text", else "messages".
        max_length: a longer text is read as several windows of this many tokens.
        max_tokens: stop after this many tokens. By default all of `texts` is read.
        prompt_length: this many tokens of each window are read at once, as a prompt is, and are not predicted.
        progress: show a progress bar.
    """
    check_positive(max_length=max_length, max_tokens=max_tokens, prompt_length=prompt_length)
    check_weights(model)
    with measuring(model):
        length = window_length(model, max_length)
        windows = token_windows(read_texts(texts, column), tokenizer, length, max_tokens)
        trials = compare(model, windows, configs, length, prompt_length, max_tokens, progress)
    baseline, *results = (trial.result() for trial in trials)
    return Report(trials[0].scores.tokens, baseline, tuple(results))


def compare(
    model: PreTrainedModel,
    windows: Iterable[Tensor],
    configs: Configs,
    length: int,
    prompt_length: int,
    total: int | None,
    progress: bool,
) -> list["_Trial"]:
    """The baseline and each config, on windows `[tokens]` of up to `length`, and `total` tokens in all if known."""
    trials = [_Trial(name, config, model) for name, config in ({BASELINE: None} | _named(configs)).items()]
    with tqdm(desc="Evaluating", total=total, unit=" tokens", disable=not progress) as bar:
        for batch in in_batches(windows, max(1, min(_BATCH_WINDOWS, _BATCH_TOKENS // length))):
            done = bar.n + batch.numel()
            _read_windows(Feed(model, batch), trials, prompt_length, bar)
            bar.update(done - bar.n)  # Tokens that took no step of their own.
    if not trials[0].scores.tokens:
        raise ValueError(f"There is nothing to predict: no text is longer than the prompt of {prompt_length} tokens.")
    return trials


def step_tokens(config: object) -> int:
    """A step's later tokens push older ones out of the exact few, which its earlier tokens should still see there."""
    return 4 if isinstance(config, Config) and config._has_exact_tokens else _STEP_TOKENS


class _Trial:
    """One config's running totals."""

    def __init__(self, name: str, config: Format, model: PreTrainedModel) -> None:
        self._name, self._model = name, model
        self._format = resolve(model, config)[0] if isinstance(config, Config) else PEERS.get(config or "")
        self._counts = StateCounts(self._format)
        self.scores = Scores()
        self.step_tokens = step_tokens(self._format)

    def new_cache(self, feed: Feed) -> Cache:
        if self._format is None:
            return feed.complete(_CountingDynamicCache(self._counts, config=self._model.config))
        if not isinstance(self._format, Config):
            own = _CountingSimulatedCache(self._counts, self._format, config=self._model.config)
            return feed.complete(own, SimulatedCache(self._format))
        # As in `generate`, static scales describe self-attention only.
        cross_attention = CompressedTensorsCache(self._format._format)
        cross_attention._is_cross_attention = True
        return feed.complete(_CountingQuantizedCache(self._counts, self._format), cross_attention)

    def result(self) -> Result:
        return Result(name=self._name, **self.scores.summary(), **self._counts.summary())


class _CountingDynamicCache(CountingCache, DynamicCache):
    pass


class _CountingQuantizedCache(CountingCache, CompressedTensorsCache):
    pass


class _CountingSimulatedCache(CountingCache, SimulatedCache):
    pass


def _read_windows(feed: Feed, trials: list[_Trial], prompt_length: int, bar: tqdm) -> None:
    caches = [trial.new_cache(feed) for trial in trials]
    prompt: Tensor | None = None  # Its last logits, if other caches can be filled from the baseline's.
    inputs = feed.tokens.shape[1] - 1  # The last token predicts nothing.
    starts = [0, *range(prompt_length, inputs, _STEP_TOKENS)] if inputs >= prompt_length else []
    for start, stop in zip(starts, [*starts[1:], inputs], strict=False):
        reference: Tensor | None = None
        for trial, cache in zip(trials, caches, strict=True):
            if start == 0 and prompt is not None:  # Every cache shows a prompt its exact states: one pass serves all.
                logits = prompt
                for index, layer in enumerate(caches[0].layers):
                    cache.update(layer.keys, layer.values, index)
            elif start == 0:
                logits = feed.logits(cache, slice(0, stop), last_only=True)[:, -1:]
                prompt = logits if cache is caches[0] and _holds_whole_prompt(cache) else None
            else:
                steps = (slice(at, min(at + trial.step_tokens, stop)) for at in range(start, stop, trial.step_tokens))
                logits = torch.cat([feed.logits(cache, step) for step in steps], 1)
            log_probabilities = logits.float().log_softmax(-1)
            reference = log_probabilities if reference is None else reference
            trial.scores.add(log_probabilities, reference, feed.tokens[:, stop + 1 - logits.shape[1] : stop + 1])
        bar.update(len(feed.tokens) * (stop - start))
    for trial in trials:
        trial.scores.end_windows()


def _holds_whole_prompt(cache: Cache) -> bool:
    """Whether its keys and values are all that the prompt has left."""
    return isinstance(cache, DynamicCache) and all(
        type(layer) is DynamicLayer and layer.is_initialized for layer in cache.layers
    )


def _named(configs: Configs) -> dict[str, Format]:
    is_one_dict = isinstance(configs, Mapping) and is_format_name(configs.get("dtype"))
    given: Any = [configs] if is_one_dict or isinstance(configs, str) or not isinstance(configs, Iterable) else configs
    pairs = list(given.items() if isinstance(given, Mapping) else ((None, config) for config in given))
    named: dict[str, Format] = {}
    for given_name, config in pairs:
        if isinstance(config, Config | Mapping) or is_format_name(config):
            config = Config._coerce(config)
        elif config is not None and not (isinstance(config, str) and config in PEERS):
            raise ValueError(
                f'`configs` must hold {Config.__name__} objects, formats such as "int4", None or one of '
                f"{', '.join(PEERS)}; got {config!r}."
            )
        name = stem = _default_name(config) if given_name is None else str(given_name)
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


def _default_name(config: Format) -> str:
    if not isinstance(config, Config):
        return config or "unquantized"
    if config.is_dynamic:
        kind = "balanced" if config.key_balance else "by layer" if config.layer_dtypes else "dynamic"
        return f"{config._format} {kind}"
    scope = strategy_of(config).removeprefix("attn_")
    return f"{config.dtype} per {scope}{' with zero points' * bool(config.key_zero_points)}"


def strategy_of(config: Config) -> str:
    """In compressed-tensors' words."""
    if config.key_scales is None:
        return "token"
    return "attn_head" if any(len(row) > 1 for row in config.key_scales) else "tensor"
