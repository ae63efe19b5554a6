"""Every error in OpenAI's shape, since its clients show no other."""

import json
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import EngineDeadError

from .protocol import Refusal


def install(app: FastAPI) -> None:
    """The model's process reports all its own failures as a `RuntimeError`. Starlette logs any other `Exception`."""
    for kind in (ValueError, HTTPException, RequestValidationError, EngineDeadError, RuntimeError, Exception):
        app.add_exception_handler(kind, lambda request, error: reply_to(error))


def reply_to(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else getattr(error, "headers", None)
    return Response(json.dumps(body), status, headers, "application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    match error:
        case Refusal():
            known = error
        case RequestValidationError():
            known = Refusal("The request's body must be a JSON object, sent as application/json.")
        case HTTPException():
            known = Refusal(str(error.detail), status=400 if error.status_code == 422 else error.status_code)
        case ValueError():
            known = Refusal(str(error))
        case _:
            known = Refusal(str(error), status=503 if isinstance(error, EngineDeadError) else 500)
    kind = "invalid_request_error" if known.status < 500 else "server_error"
    return known.status, {"error": {"message": str(known), "type": kind, "param": known.param, "code": known.code}}
