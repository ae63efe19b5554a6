"""transformers' server, with a model loader that selects our cache.

The server has no plugins, and runs its model in a spawned process. The loader is pickled into that process, which
thereby imports this package and its hooks.
"""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import typer
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from .._compat import cache_argument_of
from ..bench.model_steps import describe_route
from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.cache_request import resolve
from ..named_formats import describe_format
from ..ops.backends import choose_backend
from .terminal import plain_output

_DEFAULT_ANSWER_TOKENS = 1024  # What the server allows a request that names no limit, however long its prompt is.
_logger: logging.Logger = model_manager.logger  # It follows `--log-level`.
_until_exit = ExitStack()


def serve(settings: Config | dict[str, Any], flags: Sequence[str]) -> None:
    """`flags` are those of `transformers serve`."""

    def start(**options: Any) -> None:
        if options["force_model"] is None:
            raise ValueError("Name the model to serve: hf-quant-cache serve MODEL.")
        _QuantizedServe(settings, **options)

    start.__signature__ = inspect.signature(Serve)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(start)
    try:
        typer.main.get_command(app).main(flags, "hf-quant-cache serve")
    except RuntimeError as error:  # How the server reports whatever went wrong in the model's process.
        raise ValueError(str(error).removeprefix("ValueError: ")) from error
    except SystemExit as end:
        if end.code:
            raise


class _QuantizedServe(Serve):
    def __init__(self, settings: Config | dict[str, Any], **options: Any) -> None:
        self._settings = settings
        super().__init__(**options)  # It builds its loader, and then serves.

    @property
    def loader(self) -> "_QuantizingLoader":
        return self._loader

    @loader.setter
    def loader(self, stock: model_manager.ModelLoader) -> None:
        self._loader = _QuantizingLoader(stock, self._settings, self.generation_state)


class _QuantizingLoader(model_manager.ModelLoader):
    def __init__(self, stock: model_manager.ModelLoader, settings: Config | dict[str, Any], state: Any) -> None:
        self.__dict__ = vars(stock).copy()
        self._settings, self._state = settings, state

    def load_config(self, model_id: str) -> tuple[PreTrainedConfig, GenerationConfig]:
        """Under `--compile`, requests would otherwise ask for transformers' static cache."""
        model_config, generation_config = super().load_config(model_id)
        generation_config.cache_implementation = "quantized"
        return model_config, generation_config

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[PreTrainedModel, Any]:
        """Runs in the model's process."""
        _until_exit.enter_context(plain_output())
        _logger.addFilter(_is_not_repeated_by_the_command)
        model, processor = super().load_model_and_processor(*args, **kwargs)
        config, _ = resolve(model, self._settings)
        settings = config.to_dict()
        if self._state.use_continuous_batching(model.config, processor):
            kernel = f"{choose_backend(model.device)}, fused, with continuous batching"
        else:
            kernel = _try_a_step(model, config)
            if self._state._compile:
                settings["max_cache_len"] = self._longest_prompt(model) + _DEFAULT_ANSWER_TOKENS
        vars(model.generation_config).update(cache_implementation="quantized", cache_config=settings, use_cache=True)
        _logger.info("KV cache: %s; kernel: %s", describe_format(config), kernel)
        return model, processor

    def _longest_prompt(self, model: PreTrainedModel) -> int:
        if (length := self._state.context_length(model.config)) is None:
            raise ValueError("--compile needs a cache of fixed size, and this model names none. Pass --max-model-len.")
        return length


def _try_a_step(model: PreTrainedModel, config: Config) -> str:
    """Names the kernel. A model or scales that the cache refuses stop the server now, and not each request later."""
    if model.main_input_name != "input_ids" or not model.can_generate():
        return choose_backend(model.device)
    cache, ids = CompressedTensorsCache(config), torch.zeros((1, 2), dtype=torch.int64, device=model.device)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "cache_implementation": None}
    model.generate(ids, attention_mask=ids + 1, use_cache=True, **options, **{cache_argument_of(model): cache})
    return describe_route(cache)


def _is_not_repeated_by_the_command(record: logging.LogRecord) -> bool:
    """The command ends in one line with the cause. `--log-level debug` keeps the traceback."""
    return record.msg != "Loading the model failed" or _logger.isEnabledFor(logging.DEBUG)
