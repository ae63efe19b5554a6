"""transformers' continuous batching over quantized pages. Its scheduler and threads stay as they are."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from transformers import GenerationConfig, PreTrainedModel

from .._compat import require_continuous_batching
from .._releases import naming_the_release
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration import batching

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig
    from transformers.generation.continuous_batching.requests import GenerationOutput

    from .manager import QuantizedBatchingManager, ServedModel

__all__ = ["generate_batch", "init_continuous_batching"]


def _served(model: PreTrainedModel, cache_config: Any) -> "ServedModel":
    require_continuous_batching()
    with naming_the_release():
        from .manager import ServedModel  # Only a new transformers can import it.

    return ServedModel(model, cache_config)


batching.SERVED.append(_served)


def generate_batch(
    model: PreTrainedModel,
    inputs: Sequence[Sequence[int]],
    cache_config: Config | Mapping[str, Any] | str | None = None,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: "ContinuousBatchingConfig | None" = None,
    *,
    max_new_tokens: int | None = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    warmup: bool = True,
) -> "dict[str, GenerationOutput]":
    """`model.generate_batch`, with keys and values kept as codes. It returns the same kind of result.

    Args:
        inputs: the token ids of each prompt.
        cache_config: as for `generate`. By default the checkpoint's scheme if it has one, else dynamic int8.

    The other arguments are those of `model.generate_batch`.
    """
    return _served(model, cache_config).generate_batch(
        [batching.check_prompt(model, prompt) for prompt in inputs],
        generation_config=generation_config,
        continuous_batching_config=continuous_batching_config,
        max_new_tokens=max_new_tokens,
        record_timestamps=record_timestamps,
        progress_bar=progress_bar,
        warmup=warmup,
    )


def init_continuous_batching(
    model: PreTrainedModel,
    cache_config: Config | Mapping[str, Any] | str | None = None,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: "ContinuousBatchingConfig | None" = None,
) -> "QuantizedBatchingManager":
    """`model.init_continuous_batching` over quantized pages, for requests that arrive over time.

    The result is a `ContinuousBatchingManager` that also has `stats()`, and that runs for the length of a `with` block.
    """
    return _served(model, cache_config).init_continuous_batching(generation_config, continuous_batching_config)
