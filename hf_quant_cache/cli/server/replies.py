"""The bodies of chat and text completions, whole or streamed."""

import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.utils import EventStream, ReasoningText, ToolCall

from . import errors, logprobs
from .answer import Answer, Choice, Piece
from .fields import Fields

Json = dict[str, Any]


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class _Reply:
    _objects: tuple[str, str]  # What OpenAI calls it: whole, and streamed.

    def __init__(self, answer: Answer, request_id: str, model: str) -> None:
        self._answer, self._id = answer, request_id
        self._head = {"id": request_id, "created": int(time.time()), "model": model}

    async def send(self, fields: Fields) -> Any:
        await self._answer.begin()
        if fields.stream:
            return EventStream(self._events(bool(fields.stream_options.include_usage)), media_type="text/event-stream")
        by_choice = {choice: list[Piece]() for choice in self._answer.choices}
        async for pieces in self._answer:
            for piece in pieces:
                by_choice[piece.choice].append(piece)
        choices = [self._choice(each, pieces, self._whole(each, pieces)) for each, pieces in by_choice.items()]
        return JSONResponse(self._head | {"object": self._objects[0], "choices": choices, "usage": self._usage()})

    async def _events(self, with_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self._objects[1]} | ({"usage": None} if with_usage else {})
        try:
            async for pieces in self._answer:
                choices = [self._choice(piece.choice, [piece], self._delta(piece)) for piece in pieces]
                yield "".join(event(head | {"choices": [choice]}) for choice in choices)
        except Exception as error:
            yield event(errors.describe(error)[1])
            return
        yield (event(head | {"choices": [], "usage": self._usage()}) if with_usage else "") + "data: [DONE]\n\n"

    def _choice(self, choice: Choice, pieces: list[Piece], content: Json) -> Json:
        scored = [each for piece in pieces for each in piece.scored]
        return content | {
            "index": choice.index,
            "logprobs": None if self._answer.order.top_logprobs is None else self._logprobs(scored),
            "finish_reason": choice.finish_reason if pieces[-1].item is None else None,
        }

    def _usage(self) -> Json:
        prompt, completion = self._answer.prompt_tokens, self._answer.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
        }

    _whole: Callable[..., Json]
    _delta: Callable[..., Json]
    _logprobs: Callable[..., Json]


def joined(pieces: list[Piece], kind: type = str) -> str:
    return "".join(str(piece.item) for piece in pieces if type(piece.item) is kind)


class CompletionReply(_Reply):
    _objects = "text_completion", "text_completion"

    def __init__(self, answer: Answer, request_id: str, model: str, prompt: str) -> None:
        super().__init__(answer, request_id, model)
        self._prompt = prompt

    def _whole(self, choice: Choice, pieces: list[Piece]) -> Json:
        return {"text": joined(pieces)}

    def _delta(self, piece: Piece) -> Json:
        return {"text": piece.item or ""}

    def _logprobs(self, scored: Any) -> Json:
        return logprobs.for_completion(self._answer.tokenizer, scored, self._prompt)


class ChatReply(_Reply):
    _objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, answer: Answer, request_id: str, model: str, parse: Callable[..., Any]) -> None:
        """`parse` reads a whole answer's tokens, and unlike a stream it can trim each part's white space."""
        super().__init__(answer, request_id, model)
        self._parse, self._calls_sent = parse, dict[Choice, int]()

    def _whole(self, choice: Choice, pieces: list[Piece]) -> Json:
        content, reasoning = joined(pieces), joined(pieces, ReasoningText)
        if not choice.stops.has_stopped:  # The tokens hold the stop string.
            with suppress(ValueError):  # It ends inside a tool call.
                content, reasoning, _ = self._parse(choice.tokens, cleaned_content=content)
        calls = [self._call(choice, number) for number in range(len(choice.calls))]
        extras = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"message": {"role": "assistant", "content": content} | {k: v for k, v in extras.items() if v}}

    def _delta(self, piece: Piece) -> Json:
        choice, item = piece.choice, piece.item
        delta: Json = {} if choice in self._calls_sent else {"role": "assistant"}
        number = self._calls_sent.setdefault(choice, 0)
        if isinstance(item, ToolCall):
            delta["tool_calls"], self._calls_sent[choice] = [self._call(choice, number) | {"index": number}], number + 1
        elif item is not None or delta:
            delta["reasoning_content" if isinstance(item, ReasoningText) else "content"] = item or ""
        return {"delta": delta}

    def _call(self, choice: Choice, number: int) -> Json:
        name = f"{self._id}_tool_call_{choice.index}_{number}"
        return {"id": name, "type": "function", "function": vars(choice.calls[number])}

    def _logprobs(self, scored: Any) -> Json:
        return logprobs.for_chat(self._answer.tokenizer, scored)
