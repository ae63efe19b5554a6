"""transformers' server on our cache.

It has an API process, which runs `handlers`, and a process for the model, which `loader` hands to our `runners`.
"""

import gc
import inspect
import socket
from collections.abc import Sequence
from typing import Any

import typer
import uvicorn
from transformers import PreTrainedConfig
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader, ModelManager
from transformers.cli.serving.utils import GenerationState, freeze_garbage_collector, set_serve_log_level

from ...config import CompressedTensorsQuantizedCacheConfig as Config
from ...layer_specs import context_length
from .handlers import build_app
from .loader import QuantizingLoader

_SECONDS_BETWEEN_CHECKS = 5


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


class _GenerationState(GenerationState):
    def context_length(self, config: PreTrainedConfig) -> int | None:
        """With the context that RoPE scaling adds."""
        return super().context_length(PreTrainedConfig(max_position_embeddings=context_length(config)))


class _QuantizedServe(Serve):
    def __init__(self, settings: Config | dict[str, Any], **options: Any) -> None:
        self._settings = settings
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
        self._loader = QuantizingLoader(stock, self._settings, self.generation_state._compile)

    def run(self, socket: socket.socket | None = None, engine_connection: Any = None) -> None:
        """One API process. If there are several, they get the socket and the model's process that they share."""
        set_serve_log_level(self.log_level, self.enable_log_requests)
        models = ModelManager(self.loader, self.generation_state, -1, self.force_model, engine_connection)

        async def end_with_the_model() -> None:
            server.should_exit |= models.is_dead

        app = build_app(models, self.chat_template_kwargs, self.decision_config, self.enable_cors)
        checks: dict[str, Any] = {"callback_notify": end_with_the_model, "timeout_notify": _SECONDS_BETWEEN_CHECKS}
        server = uvicorn.Server(uvicorn.Config(app, self.host, self.port, log_level="info", **checks))
        freeze_garbage_collector()
        try:
            server.run(None if socket is None else [socket])
        finally:
            gc.unfreeze()
        if causes := [engine.fatal_error for engine in models.engines.values() if engine.is_dead]:
            raise RuntimeError(causes[0])
