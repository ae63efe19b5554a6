"""A model for lm-eval that predicts every token from the quantized cache.

lm-eval's own scores a text in one pass, which reads no cache, and so would give every format the same result.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from tqdm.auto import tqdm

from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.cache_request import resolve
from ..integration.cutting import frequencies_for
from ..integration.fit import check_takes_our_cache
from ..integration.identity import identity_of
from ..integration.virtual_tokens import learns_prompts
from ..integration.weights import digest
from ..layer_specs import context_length
from ..named_formats import cache_settings, describe_format
from ..texts.feeding import Feed, fake_quantizing_attention
from .evaluate import step_tokens

NAME = "hf-quant-cache"

Tokens = tuple[int, ...]
Score = tuple[float, bool]  # A continuation's log-probability, and whether greedy decoding would produce it.


class _Choice(NamedTuple):
    request: int
    row: int  # Of its context, in the batch.
    tokens: Tokens


class _WholeContextLM(HFLM):
    @property
    def max_length(self) -> int:
        """With what RoPE scaling adds."""
        return self._max_length or max(super().max_length, context_length(self.model.config) or 0)


class UnquantizedCacheLM(_WholeContextLM):
    """lm-eval's `hf` model as a baseline. A checkpoint with a KV scheme would round its keys and values by itself."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for module in fake_quantizing_attention(self.model):
            module.quantization_enabled = False

    def set_cache_hook(self, cache_hook: Any) -> None:
        _keep_results_apart(self, cache_hook, None)


@register_model(NAME)
class QuantizedCacheLM(_WholeContextLM):
    """lm-eval's `hf` model, with two more arguments. With neither: the checkpoint's scheme, else dynamic int8.

    Args:
        cache_dtype: a format such as "int4" or "int8/int4".
        cache_config: a config, or a folder or hub id that holds one.
    """

    def __init__(self, pretrained: Any, *, cache_config: Config | str | None = None, **kwargs: Any) -> None:
        if kwargs.get("cache_dtype", "") is None:  # lm-eval's reading of `cache_dtype=none`.
            raise ValueError("This model always quantizes its cache. For a baseline, use `--model hf`.")
        name = kwargs.pop("cache_dtype", None)
        if isinstance(cache_config, Config) and name is not None:
            raise ValueError("Give `cache_config` or `cache_dtype`, not both.")
        settings = cache_config if isinstance(cache_config, Config) else cache_settings(name, cache_config)
        super().__init__(pretrained, **kwargs)
        if self.backend != "causal":
            raise ValueError(f"{NAME} scores decoder-only models. For others, use `hf-quant-cache evaluate`.")
        check_takes_our_cache(self.model)
        self.cache_config, _ = resolve(self.model, settings)

    def get_model_info(self) -> dict[str, Any]:
        return super().get_model_info() | {"kv_cache": describe_format(self.cache_config)}

    def set_cache_hook(self, cache_hook: Any) -> None:
        _keep_results_apart(self, cache_hook, self.cache_config)

    def _model_generate(self, *args: Any, **kwargs: Any) -> Tensor:
        ours = {"cache_implementation": "quantized", "cache_config": self.cache_config}
        return super()._model_generate(*args, **kwargs | ours)

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
        override_bs: int | None = None,
    ) -> list[Score]:
        """Each request is its texts, its context's tokens and its continuation's. Perplexity comes here too."""
        size = override_bs or self.batch_size
        if size == "auto" and requests:
            size = self._detect_batch_size([max(requests, key=lambda request: len(request[1]) + len(request[2]))])
        scores: dict[int, Score] = {}
        bar = tqdm(total=len(requests), desc="Scoring on the cache", disable=disable_tqdm or self.rank != 0)
        precision = self.mixed_precision_dtype
        with bar, torch.no_grad(), torch.autocast(self.device.type, precision, enabled=precision is not None):
            for contexts, choices in self._batches(requests, size):
                for index, score in self._score(contexts, choices):
                    scores[index] = score
                    if (texts := requests[index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", texts, score)
                    bar.update()
        return [scores[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Any], size: int) -> Iterator[tuple[list[Tokens], list[_Choice]]]:
        """Distinct contexts of one length, so that none is padded. The longest come first, in case memory runs out."""
        groups: dict[tuple[int, int], dict[Tokens, list[int]]] = defaultdict(lambda: defaultdict(list))
        virtual = self.model.active_peft_config.num_virtual_tokens if learns_prompts(self.model) else 0
        for index, (_, context, continuation) in enumerate(requests):
            if not context or not 0 < len(continuation) <= self.max_length:
                raise ValueError(f"A request needs a context, and a continuation of 1 to {self.max_length} tokens.")
            kept = tuple(context[-(self.max_length + 1 - len(continuation)) :])  # As lm-eval cuts it.
            # Under LongRoPE, a context's keys depend on the length of what follows it.
            frequencies = frequencies_for(self.model, virtual + len(kept) + len(continuation) - 1)
            groups[len(kept), frequencies][kept].append(index)
        for _, sharing in sorted(groups.items(), reverse=True):
            contexts = list(sharing)
            for batch in (contexts[start : start + size] for start in range(0, len(contexts), size)):
                places = ((index, row) for row, context in enumerate(batch) for index in sharing[context])
                yield batch, [_Choice(index, row, tuple(requests[index][2])) for index, row in places]

    def _score(self, contexts: list[Tokens], choices: list[_Choice]) -> Iterator[tuple[int, Score]]:
        """A context's last token takes a step of its own, since a prompt attends to its exact keys and values."""
        cache, length = CompressedTensorsCache(self.cache_config), len(contexts[0])
        cache._origin.is_kept = False
        whole = length + len(choices[0].tokens) - 1  # The last token predicts nothing.
        feed = Feed(self.model, torch.tensor(contexts), whole)
        if length > 1:
            feed.logits(cache, slice(0, length - 1), last_only=True)
        first_logits = feed.logits(cache, slice(length - 1, length))
        step = step_tokens(self.cache_config)
        for count in sorted({len(choice.tokens) for choice in choices}):
            alike, end = [choice for choice in choices if len(choice.tokens) == count], length + count - 1
            rows = torch.tensor([choice.row for choice in alike])
            feed = Feed(self.model, torch.tensor([contexts[choice.row] + choice.tokens for choice in alike]), end)
            parts = [_judge(first_logits[rows], feed.tokens[:, length : length + 1])]
            if count > 1:
                own = cache.fork()
                own.batch_select_indices(rows)
                for start in range(length, end, step):
                    stop = min(start + step, end)
                    parts.append(_judge(feed.logits(own, slice(start, stop)), feed.tokens[:, start + 1 : stop + 1]))
            totals, are_greedy = (torch.cat(side, 1).cpu() for side in zip(*parts, strict=True))
            for choice, total, is_greedy in zip(alike, totals.double().sum(1), are_greedy.all(1), strict=True):
                yield choice.request, (float(total), bool(is_greedy))


def _keep_results_apart(lm: HFLM, hook: Any, config: Config | None) -> None:
    """`--use_cache` stores a result under its request alone, whichever model and format gave it."""
    HFLM.set_cache_hook(lm, hook)
    if hook.dbdict is not None:
        # Here the head counts too.
        facts = [config and config.to_dict(), identity_of(lm.model), digest([lm.model.get_output_embeddings().weight])]
        facts.append(lm.max_length)
        tag = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
        hook.dbdict.encode_key = lambda key: f"{tag}:{key}"


def _judge(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and whether it is the likeliest token: `[batch, tokens]`, as `targets`."""
    targets = targets.to(logits.device)
    return logits.float().log_softmax(-1).gather(2, targets[..., None])[..., 0], logits.argmax(-1) == targets
