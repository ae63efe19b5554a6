"""The bodies of the Responses API. transformers builds their events, of which the last holds the whole response."""

import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.response import _ResponseStreamBuilder, compute_usage
from transformers.cli.serving.utils import EventStream, ReasoningText, ToolCall

from .answer import Answer
from .fields import ResponseFields
from .replies import event


class ResponseReply:
    def __init__(self, answer: Answer, request_id: str, model: str, fields: ResponseFields) -> None:
        head = {
            "id": f"resp_{request_id}",
            "created_at": time.time(),
            "model": model,
            "object": "response",
            "tools": [],
        }
        head |= fields.model_dump(include={"tool_choice", "parallel_tool_calls"})
        self._answer, self._id = answer, request_id
        self._builder = _ResponseStreamBuilder(request_id=request_id, response_defaults=head)

    async def send(self, fields: ResponseFields) -> Any:
        await self._answer.begin()
        if fields.stream:
            return EventStream(self._stream(), media_type="text/event-stream")
        async for _ in self._events():
            pass
        return JSONResponse(self._last_event()["response"])

    async def _stream(self) -> AsyncIterator[str]:
        try:
            async for events in self._events():
                yield events
            yield event(self._last_event())
        except Exception as error:
            yield "".join(self._builder.error(str(error)))

    async def _events(self) -> AsyncIterator[str]:
        yield "".join(self._builder.start_response())
        async for pieces in self._answer:
            yield "".join(each for piece in pieces for each in self._events_for(piece.item))

    def _events_for(self, item: str | ToolCall | None) -> Iterator[str]:
        builder = self._builder
        if isinstance(item, ReasoningText):
            yield from () if builder.reasoning_open else builder.start_reasoning()
            yield from builder.reasoning_delta(item)
            return
        yield from builder.finish_reasoning() if builder.reasoning_open else ()
        if not builder.message_open and (isinstance(item, str) or builder.message_item is None):
            yield from builder.start_message()
        if isinstance(item, str):
            yield from builder.text_delta(item)
        elif builder.message_open:
            yield from builder.finish_message()
        if isinstance(item, ToolCall):
            yield from builder.tool_call(f"{self._id}_tool_call_{len(builder.tool_calls)}", item.name, item.arguments)

    def _last_event(self) -> dict[str, Any]:
        usage = compute_usage(self._answer.prompt_tokens, self._answer.completion_tokens)
        usage.input_tokens_details.cached_tokens = self._answer.cached_tokens
        last = json.loads(self._builder.completed(usage)[0].removeprefix("data: "))
        if self._answer.choices[0].finish_reason == "length":
            last["type"] = "response.incomplete"
            last["response"] |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return last
