"""In the API process: one request's tokens on their way to the client, up to its first stop string."""

import asyncio
from collections.abc import Sequence
from typing import Any

from transformers.cli.serving.utils import Detokenizer, _StreamError, build_response_parser, prompt_length


class StopFilter:
    """Passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def feed(self, text: str) -> str:
        text, stops = self._held + text, self._stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Answer:
    """Stands in for the model's `EngineClient` in one request, and adds `finish_reason` to its settings."""

    def __init__(self, engine: Any, parses: bool) -> None:
        self._engine, self._parses = engine, parses
        self.stream: Stream | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate_streaming(
        self, inputs: Any, settings: dict[str, Any], response_parser: Any = None
    ) -> tuple[asyncio.Queue[Any], "Stream"]:
        self.stream = Stream(self._engine, inputs, settings, response_parser)
        return self.stream.items, self.stream

    async def generate_non_streaming(self, inputs: Any, settings: dict[str, Any]) -> tuple[str, int, list[int]]:
        if not settings["stop_strings"]:
            text, prompt, tokens = await self._engine.generate_non_streaming(inputs, _for_the_model(settings))
            settings["finish_reason"] = _finish_reason(self._engine, settings, tokens)
            return text, prompt, tokens
        parser = build_response_parser(self.processor, self.model_config, inputs["input_ids"]) if self._parses else None
        _, stream = self.generate_streaming(inputs, settings, parser)
        await stream.until(stream.has_ended)
        text = (
            stream.text if stream.stops.has_stopped else self.processor.decode(stream.tokens, skip_special_tokens=True)
        )
        return text, prompt_length(inputs), stream.tokens


class Stream(Detokenizer):
    """Stop strings count in the answer's text, and not in its reasoning or its tool calls."""

    def __init__(self, engine: Any, inputs: Any, settings: dict[str, Any], parser: Any) -> None:
        self._engine, self._settings = engine, settings
        self.items, self.stops = asyncio.Queue[Any](), StopFilter(settings["stop_strings"])
        self.has_begun, self.has_ended = asyncio.Event(), asyncio.Event()
        self.tokens: list[int] = []
        self.text = ""
        self._error: Exception | None = None
        super().__init__(getattr(engine.processor, "tokenizer", engine.processor)._tokenizer, self, parser)
        self.task = asyncio.create_task(self._run(dict(inputs), _for_the_model(settings)))

    async def until(self, event: asyncio.Event) -> None:
        """Raises the request's error, if it failed first."""
        try:
            await event.wait()
        except asyncio.CancelledError:  # The client has left.
            self.cancel()
            raise
        if self._error is not None:
            raise self._error

    def put_token(self, token: int) -> None:
        if not self.has_ended.is_set():
            self.tokens.append(token)
            super().put_token(token)
            self.has_begun.set()

    def put_nowait(self, item: Any) -> None:
        """What the parent has decoded: text, reasoning, a tool call, or None at the end."""
        if self.has_ended.is_set():
            return
        if text := self.stops.feed(item) if type(item) is str else self.stops.flush():
            self.text += text
            self.items.put_nowait(text)
        if self.stops.has_stopped:
            self._end(None, "stop")
            self.cancel()
        elif item is None:
            self._end(None, _finish_reason(self._engine, self._settings, self.tokens))
        elif type(item) is not str:
            self.items.put_nowait(item)

    async def _run(self, inputs: dict[str, Any], settings: dict[str, Any]) -> None:
        try:
            await self._engine._send_request("generate", (inputs, settings), streamer=self)
            self.end()
        except Exception as error:
            self._error = error
            self._end(_StreamError(str(error)), None)

    def _end(self, last_item: object, finish_reason: str | None) -> None:
        self._settings["finish_reason"] = finish_reason
        self.items.put_nowait(last_item)
        self.has_begun.set()
        self.has_ended.set()


def _for_the_model(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "stop_strings"}


def _finish_reason(engine: Any, settings: dict[str, Any], tokens: list[int]) -> str:
    """By the last token, since the model's process may have lowered the limit."""
    ends = settings.get("eos_token_id", engine.generation_config.eos_token_id)
    return "stop" if set(tokens[-1:]) & set(ends if isinstance(ends, list) else [ends]) else "length"
