"""Loads the model in its own process, to which this loader is pickled. That imports our package and its hooks there."""

import logging
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.cli.serving import model_manager

from ...integration.cache_request import resolve
from ...reuse import PromptStore
from ..terminal import plain_output
from .batching import BatchingRunner
from .fields import SERVERS_SETTINGS
from .protocol import CacheOptions
from .runner import Setup
from .sequential import SequentialRunner

_logger: logging.Logger = model_manager.logger
_until_exit = ExitStack()


class QuantizingLoader(model_manager.ModelLoader):
    def __init__(self, stock: model_manager.ModelLoader, options: CacheOptions, compiles: bool) -> None:
        self.__dict__ = vars(stock).copy()
        self._options, self._compiles = options, compiles

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[PreTrainedModel, Any]:
        _until_exit.enter_context(plain_output())
        tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which would leak when this process is terminated.
        _logger.addFilter(_is_not_repeated_by_the_command)
        options, store = self._options, None
        if options.prompt_memory or options.prompt_folder is not None:
            store = PromptStore(options.prompt_memory, options.prompt_folder, options.prompt_disk)
        with options.linears.loading() as loaded:
            model, processor = super().load_model_and_processor(*args, **kwargs)
            loaded.append(model)
        setup = Setup(resolve(model, options.settings)[0], options.budget, store)
        # The API process looks for the stop strings.
        ours = dict.fromkeys((*SERVERS_SETTINGS, "stop_strings"))
        vars(model.generation_config).update(ours, cache_config=setup.config.to_dict() | setup.budget, use_cache=True)
        # The server has no plugins. It builds one of these two next.
        model_manager.GenerateRunner = partial(SequentialRunner, setup, self._compiles)
        model_manager.CBGenerateRunner = partial(BatchingRunner, setup)
        return model, processor


def _is_not_repeated_by_the_command(record: logging.LogRecord) -> bool:
    """The command ends in one line with the cause. `--log-level debug` keeps the traceback."""
    return record.msg != "Loading the model failed" or _logger.isEnabledFor(logging.DEBUG)
