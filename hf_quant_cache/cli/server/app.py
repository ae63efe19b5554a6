"""transformers' routes, with our handlers, errors and gate."""

from typing import Any

from fastapi import FastAPI, Response
from starlette.middleware import Middleware
from transformers.cli.serving import systemone, transcription
from transformers.cli.serving.model_manager import EngineClient, ModelManager
from transformers.cli.serving.server import build_server

from . import errors, handlers, metrics
from .gate import Gate
from .protocol import ApiOptions, Refusal


class Models(ModelManager):
    """One model, under the name that clients know it by."""

    def __init__(self, *args: Any, name: str | None) -> None:
        super().__init__(*args)
        self.name = name or self.force_model

    def get_engine(self, model: str | None) -> EngineClient:
        if model not in (None, self.name):
            message = f"The model {model!r:.200} is not served here. This server has {self.name!r}."
            raise Refusal(message, "model", "model_not_found", 404)
        return super().get_engine(None)

    def list_models(self, cache_dir: str | None = None) -> list[dict[str, Any]]:
        return [each | {"id": self.name} for each in super().list_models()]


def build_app(
    models: Models, options: ApiOptions, template_kwargs: dict[str, Any], decision_config: str | None, cors: bool
) -> FastAPI:
    shared = models, models.generation_state, template_kwargs
    texts = handlers.Chat(*shared), handlers.Completions(*shared), handlers.Responses(*shared)
    decisions = systemone.SystemOneHandler(*shared, decision_config=decision_config)
    app = build_server(models, *texts, transcription.TranscriptionHandler(models), decisions, cors)
    app.user_middleware.append(Middleware(Gate, options))  # Inside CORS, whose preflight has no key.
    errors.install(app)

    @app.get("/v1/models/{name:path}")
    def retrieve_model(name: str) -> dict[str, Any]:
        models.get_engine(name)
        return models.list_models()[0]

    @app.get("/metrics")
    async def measure() -> Response:
        return metrics.reply_with(await models.get_engine(None)._send_request("measure", ()))

    return app
