"""transformers' endpoints, with our reading of a request's fields and our `Answer`."""

import json
from functools import partial
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from transformers import GenerationConfig
from transformers.cli.serving import chat_completion, completion, response, systemone, transcription
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, prompt_length

from .answer import Answer
from .fields import READ, settings_of


class _Handler(BaseHandler):
    _parses_answers = True  # Into reasoning, text and tool calls.

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        reply = await super().handle_request(body, request_id)
        return await reply if body.get("stream") else reply

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: GenerationConfig) -> dict[str, Any]:
        return settings_of(body, defaults)

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        super()._check_prompt_length(engine, inputs)
        if not prompt_length(inputs):
            raise ValueError("The prompt has no tokens.")

    async def _streaming(self, request_id: str, engine: Any, *args: Any) -> Any:
        """The status goes out with the first token, so that a request which the model's process refuses gets a 400."""
        reply = super()._streaming(request_id, answer := Answer(engine, self._parses_answers), *args)
        assert answer.stream is not None
        await answer.stream.until(answer.stream.has_begun)
        return reply

    async def _non_streaming(self, request_id: str, engine: Any, *args: Any, **kwargs: Any) -> Any:
        reply = await super()._non_streaming(
            request_id, answer := Answer(engine, self._parses_answers), *args, **kwargs
        )
        if answer.stream is None or not answer.stream.stops.has_stopped:
            return reply
        body = json.loads(reply.body)
        self._set_text(body, answer.stream.text)  # A parser reads the tokens, and they hold the stop string.
        return JSONResponse(body)

    def _set_text(self, body: dict[str, Any], text: str) -> None:
        """Nothing, where the reply was not parsed."""

    @staticmethod
    def _get_finish_reason(settings: dict[str, Any], tokens: int, tool_calls: bool = False) -> str:
        return "tool_calls" if tool_calls else settings["finish_reason"]


class _Chat(_Handler, chat_completion.ChatCompletionHandler):
    _unused_fields = chat_completion.UNUSED_CHAT_COMPLETION_FIELDS - READ

    def _set_text(self, body: dict[str, Any], text: str) -> None:
        body["choices"][0]["message"]["content"] = text


class _Completion(_Handler, completion.CompletionHandler):
    _unused_fields, _parses_answers = completion.UNUSED_LEGACY_COMPLETION_FIELDS - READ, False


class _Response(_Handler, response.ResponseHandler):
    _unused_fields = response.UNUSED_RESPONSE_FIELDS - READ

    def _set_text(self, body: dict[str, Any], text: str) -> None:
        next(item for item in body["output"] if item["type"] == "message")["content"][0]["text"] = text


def build_app(
    models: ModelManager, template_kwargs: dict[str, Any], decision_config: str | None, cors: bool
) -> FastAPI:
    shared = models, models.generation_state, template_kwargs
    decisions = systemone.SystemOneHandler(*shared, decision_config=decision_config)
    audio = transcription.TranscriptionHandler(models)
    app = build_server(models, _Chat(*shared), _Completion(*shared), _Response(*shared), audio, decisions, cors)
    app.add_exception_handler(ValueError, partial(_error_reply, 400, "invalid_request_error"))
    app.add_exception_handler(RuntimeError, partial(_error_reply, 500, "server_error"))  # From the model's process.
    return app


def _error_reply(status: int, kind: str, request: object, error: Exception) -> JSONResponse:
    """In OpenAI's shape, since its client shows no other."""
    return JSONResponse({"error": {"message": str(error), "type": kind, "param": None, "code": None}}, status)
