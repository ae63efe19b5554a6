"""What a request passes before it is parsed: the API key, and the limit on its size."""

import hmac
from collections import deque
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...storage.making_room import describe_bytes
from .errors import reply_to
from .protocol import ApiOptions, Refusal

# The running request's header. transformers' routes give a handler only the body.
authorization = ContextVar[str]("hf_quant_cache_authorization")


class Gate:
    def __init__(self, app: ASGIApp, options: ApiOptions) -> None:
        self._app, self._limit = app, options.max_request_bytes
        self._keys = [key.encode(errors="surrogateescape") for key in options.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        authorization.set(headers.get("authorization", ""))
        try:
            self._check_key(authorization.get())
            self._check_size(int(headers.get("content-length", 0)))
            messages = await self._read(receive)
        except Refusal as refusal:
            return await reply_to(refusal)(scope, receive, send)

        async def replay() -> Message:
            return messages.popleft() if messages else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, header: str) -> None:
        scheme, _, given = header.encode("latin-1").partition(b" ")
        is_known = any(hmac.compare_digest(given.strip(), key) for key in self._keys)
        if self._keys and not (scheme.lower() == b"bearer" and is_known):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Refusal(message, code="invalid_api_key", status=401)

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            message = f"The request is larger than {describe_bytes(self._limit)}, the server's --max-request-size."
            raise Refusal(message, code="request_too_large", status=413)

    async def _read(self, receive: Receive) -> deque[Message]:
        """A body that comes in chunks does not say its size."""
        messages, size = deque[Message](), 0
        while not messages or messages[-1].get("more_body"):
            messages.append(await receive())
            self._check_size(size := size + len(messages[-1].get("body", b"")))
        return messages
