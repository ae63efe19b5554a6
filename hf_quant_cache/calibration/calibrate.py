"""Watch the cache while a model reads, then fit scales to what it received."""

from typing import Any

from torch import Tensor
from tqdm.auto import tqdm
from transformers import DynamicCache, PreTrainedModel

from ..checkpoint.weight_scales import check_weights
from ..config import CompressedTensorsQuantizedCacheConfig
from ..formats import CODE_TYPES, DYNAMIC_TYPES, CodeType, code_type_named
from ..layer_specs import layer_specs
from ..texts import Feed, Texts, check_positive, measuring, read_texts, token_windows, window_length
from .balancing import balanced_config
from .histogram import Histogram
from .ranges import least_error, min_max
from .sampling import sampled_windows

STRATEGIES = ("attn_head", "tensor", "balanced")
METHODS = {"minmax": min_max, "mse": least_error}
SAMPLED_TOKENS = 8192

Histograms = dict[tuple[str, int], Histogram]  # By side and layer.


def calibrate(
    model: PreTrainedModel,
    tokenizer: Any,
    texts: Texts | None = None,
    dtype: str = "fp8",
    strategy: str = "attn_head",
    *,
    symmetric: bool = True,
    method: str = "mse",
    column: str | None = None,
    max_length: int = 512,
    max_tokens: int | None = None,
    progress: bool = True,
) -> CompressedTensorsQuantizedCacheConfig:
    """Fit static scales to the keys and values that `model` caches while it reads `texts`, or balance a dynamic format.

    Args:
        texts: strings, chats (lists of messages) or data set rows, or the path of a `.txt` or `.jsonl` file.
            With None, the model samples 8,192 tokens of its own, or `max_tokens`.
        dtype: "int8", "int4", "fp8" or "fp8_e5m2". For "balanced": "int8", "int4", "int3" or "int2".
        strategy: "attn_head" for a scale per KV head, "tensor" for one per layer. "balanced" gives a dynamic config
            that spends its bits on the channels and layers that matter, as far as held-out tokens show that to help.
        symmetric: False adds zero points.
        method: "minmax" covers every value seen. "mse" takes the range with the least squared error.
        column: the column of a row that holds its text. By default "text", else "messages".
        max_length: a longer text is read as several windows of this many tokens.
        max_tokens: stop after this many tokens. By default all of `texts` is read, or for "balanced" 8,192.
        progress: show a progress bar.
    """
    for name, choice, choices in (("strategy", strategy, STRATEGIES), ("method", method, tuple(METHODS))):
        if choice not in choices:
            raise ValueError(f"Unknown {name} {choice!r}. Choose one of: {', '.join(choices)}.")
    code_type = code_type_for(strategy, dtype)
    if max_tokens is None and strategy == "balanced":
        max_tokens = SAMPLED_TOKENS
    check_positive(max_length=max_length, max_tokens=max_tokens)
    check_weights(model)
    histograms: Histograms = {}
    with measuring(model):
        length = window_length(model, max_length)
        if texts is None:
            max_tokens = max_tokens or SAMPLED_TOKENS
            windows = sampled_windows(model, tokenizer, length, max_tokens, progress)
        else:
            windows = token_windows(read_texts(texts, column), tokenizer, length, max_tokens)
        if strategy == "balanced":
            return balanced_config(model, windows, code_type, length, progress)
        with tqdm(desc="Calibrating", total=max_tokens, unit=" tokens", disable=not progress) as bar:
            for window in windows:
                feed = Feed(model, window[None])
                cache = _ObservingCache(model, histograms, per_head=strategy == "attn_head")
                feed.logits(feed.complete(cache), slice(None), last_only=True)
                _check_observed(histograms, model)
                bar.update(len(window))

    layers = layer_specs(model.config)
    count = max(len(layers), getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 0))
    fitted = {place: METHODS[method](histogram, code_type, symmetric) for place, histogram in histograms.items()}
    fields: dict[str, Any] = {
        f"{side}_{name}": [fitted[side, i][part].tolist() if (side, i) in fitted else () for i in range(count)]
        for side in ("key", "value")
        for part, name in enumerate(("scales",) if symmetric else ("scales", "zero_points"))
    }
    return CompressedTensorsQuantizedCacheConfig(dtype, layers=layers, **fields)


def code_type_for(strategy: str, dtype: str) -> CodeType:
    if strategy != "balanced" and dtype in DYNAMIC_TYPES and dtype not in CODE_TYPES:
        raise ValueError(f'{dtype} needs dynamic scales. To calibrate it, pass `strategy="balanced"`.')
    code_type = code_type_named(dtype, DYNAMIC_TYPES if strategy == "balanced" else CODE_TYPES)
    if strategy == "balanced" and not code_type.is_integer:
        raise ValueError(f"The strategy 'balanced' needs an integer dtype, such as int4 or int3, not {code_type.name}.")
    return code_type


class _ObservingCache(DynamicCache):
    """Whatever a model does to its keys first (RoPE, a norm, a compression), this is where they end up."""

    def __init__(self, model: PreTrainedModel, histograms: Histograms, per_head: bool) -> None:
        super().__init__(config=model.config)
        self._histograms, self._per_head = histograms, per_head

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        for side, states in (("key", key_states), ("value", value_states)):  # [batch, heads, tokens, dim]
            rows = states.float().transpose(0, 1).reshape(states.shape[1] if self._per_head else 1, -1)
            if (side, layer_idx) not in self._histograms:
                self._histograms[side, layer_idx] = Histogram(len(rows), rows.device)
            self._histograms[side, layer_idx].add(rows)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


def _check_observed(histograms: Histograms, model: PreTrainedModel) -> None:
    if not histograms:
        raise ValueError(f"{type(model).__name__} wrote no keys and values to its cache: there is nothing to scale.")
    for (side, layer), histogram in histograms.items():
        if not (histogram.high - histogram.low).isfinite().all():
            raise ValueError(f"The {side}s of layer {layer} are not finite. Load the model in bfloat16 or float32.")
