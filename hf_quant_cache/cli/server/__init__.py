"""transformers' server on our cache.

It has an API process, which runs `handlers`, and a process for the model, which `loader` hands to a `runner`:
`sequential` or `batching`. `protocol` has what passes between the two.
"""

import gc
import inspect
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import typer
import uvicorn
from transformers import PreTrainedConfig
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import GenerationState, freeze_garbage_collector, set_serve_log_level

from ...layer_specs import context_length
from .app import Models, build_app
from .loader import QuantizingLoader
from .protocol import ApiOptions, CacheOptions

_SECONDS_BETWEEN_CHECKS = 5


def serve(cache: CacheOptions, api: ApiOptions, flags: Sequence[str]) -> None:
    """`flags` are those of `transformers serve`."""

    def start(**options: Any) -> None:
        if options["force_model"] is None:
            raise ValueError("Name the model to serve: hf-quant-cache serve MODEL.")
        if options["continuous_batching"] and cache.budget:
            _check_budget_of_pages(cache.budget, options["cb_num_blocks"])
        _QuantizedServe(cache, api, **options)

    start.__signature__ = inspect.signature(Serve)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(start)
    try:
        with _exiting_on_sigterm():
            typer.main.get_command(app).main(flags, "hf-quant-cache serve")
    except RuntimeError as error:  # How the server reports whatever went wrong in the model's process.
        raise ValueError(str(error).removeprefix("ValueError: ")) from error
    except SystemExit as end:
        if end.code:
            raise


def _check_budget_of_pages(budget: dict[str, Any], blocks: int | None) -> None:
    if blocks is not None:
        raise ValueError("--max-cache-memory and --cb-num-blocks both say how large the cache is. Leave one out.")
    if budget["evict"]:
        raise ValueError("--evict does not go with --continuous-batching, where requests wait for memory.")


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """uvicorn raises the signal again once it has stopped. Dying of it would leave the queues' semaphores behind."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit()))
        yield


class _GenerationState(GenerationState):
    def context_length(self, config: PreTrainedConfig) -> int | None:
        """With the context that RoPE scaling adds."""
        return super().context_length(PreTrainedConfig(max_position_embeddings=context_length(config)))


class _QuantizedServe(Serve):
    def __init__(self, cache: CacheOptions, api: ApiOptions, **options: Any) -> None:
        self._cache, self._api = cache, api
        super().__init__(**options)  # It builds its loader, and then serves.

    @property
    def generation_state(self) -> "_GenerationState":
        return self._state

    @generation_state.setter
    def generation_state(self, stock: GenerationState) -> None:
        self._state = _GenerationState()
        self._state.__dict__ = vars(stock)

    @property
    def loader(self) -> QuantizingLoader:
        return self._loader

    @loader.setter
    def loader(self, stock: ModelLoader) -> None:
        self._loader = QuantizingLoader(stock, self._cache, self.generation_state._compile)

    def run(self, socket: socket.socket | None = None, engine_connection: Any = None) -> None:
        """One API process. If there are several, they get the socket and the model's process that they share."""
        set_serve_log_level(self.log_level, self.enable_log_requests)
        models = Models(
            self.loader, self.generation_state, -1, self.force_model, engine_connection, name=self._api.name
        )

        async def end_with_the_model() -> None:
            server.should_exit |= models.is_dead

        app = build_app(models, self._api, self.chat_template_kwargs, self.decision_config, self.enable_cors)
        checks: dict[str, Any] = {"callback_notify": end_with_the_model, "timeout_notify": _SECONDS_BETWEEN_CHECKS}
        server = uvicorn.Server(uvicorn.Config(app, self.host, self.port, log_level="info", **checks))
        freeze_garbage_collector()
        try:
            server.run(None if socket is None else [socket])
        finally:
            gc.unfreeze()
        if causes := [engine.fatal_error for engine in models.engines.values() if engine.is_dead]:
            raise RuntimeError(causes[0])
