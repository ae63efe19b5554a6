"""Watches `from_pretrained`, the only moment at which it is known where a model's weights come from."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..checkpoint.origin import record_origin
from ..checkpoint.weight_scales import UnreadWeights, check_weights
from .fp8_loading import check_scales, keep_16_bits

_MENDING = "_HF_QUANT_CACHE_MENDING"  # In the environment, since the server loads its model in another process.


@contextmanager
def mending_weights() -> Iterator[None]:
    """A model that loads in this block gets the weight scales that transformers drops, or is refused.

    For our commands. The models of other programs are theirs, and are never changed.
    """
    os.environ[_MENDING] = "1"
    try:
        yield
    finally:
        os.environ.pop(_MENDING, None)


def watch(load: Callable[..., Any]) -> Callable[..., Any]:
    def watched(
        model: PreTrainedModel, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if "expected_keys" not in kwargs:
            keep_16_bits(model, checkpoint_files)
        report, _ = loaded = load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        name = load_config.pretrained_model_name_or_path
        if name is None or not checkpoint_files or "expected_keys" in kwargs:  # Only adapters load with those.
            return loaded
        check_scales(report.missing_keys)
        paths = [Path(file) for file in checkpoint_files]
        unread = UnreadWeights(model, paths, report.unexpected_keys, report.missing_keys)
        if unread.names and _MENDING in os.environ:
            unread.apply()
        example = f"it dropped `{unread.names[0]}`" if unread.names else None
        record_origin(model, os.fspath(name), paths, load_config.download_kwargs or {}, example)
        if _MENDING in os.environ:
            check_weights(model)
        return loaded

    return watched
