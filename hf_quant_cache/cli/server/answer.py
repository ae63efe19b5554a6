"""In the API process: a request's tokens become the text of its choices, each up to its first stop string."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import Detokenizer, ToolCall, prompt_length

from .protocol import Order, Token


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


class Scored(NamedTuple):
    offset: int  # Of the token, in its choice's text.
    logprobs: list[tuple[int, float]]  # See `Token`.


class Piece(NamedTuple):
    choice: "Choice"
    item: str | ToolCall | None  # Text, `ReasoningText` or a tool call. None is the choice's end.
    scored: Sequence[Scored] = ()  # The tokens that begin in this text.


class Choice(Detokenizer):
    """Stop strings and log-probabilities are about the answer's text, and not its reasoning or its tool calls."""

    may_call_several = True
    is_cut_short = False  # The model's process does not know that it has ended.

    def __init__(
        self, index: int, tokenizer: Any, parser: Any, stops: Sequence[str], send: Callable[[Piece], None]
    ) -> None:
        self.index, self.stops, self._send = index, StopFilter(stops), send
        self.tokens, self.calls = list[int](), list[ToolCall]()
        self.finish_reason: str | None = None
        self._decoded = self._sent = 0  # Characters of text.
        self._unsent = deque[Scored]()
        super().__init__(tokenizer, self, parser)

    def go_on_from(self, prompt: list[int]) -> None:
        """Many tokenizers drop the space before the first word of a text."""
        self._decode_stream = DecodeStream(prompt, skip_special_tokens=True)

    def take(self, token: Token) -> None:
        if self.finish_reason is None:
            self.tokens.append(token.id)
            if token.logprobs:
                self._unsent.append(Scored(self._decoded, token.logprobs))
            self.put_token(token.id)
        if token.finish_reason is not None:
            self.close(token.finish_reason)

    def close(self, reason: str) -> None:
        if self.finish_reason is None:
            self.end()
            self._finish(reason)

    def put_nowait(self, item: Any) -> None:
        """What the parent has decoded, or None at the end."""
        if self.finish_reason is not None:
            return
        is_text = type(item) is str
        self._decoded += len(item) if is_text else 0
        if text := self.stops.feed(item) if is_text else self.stops.flush():
            self._sent += len(text)
            count = sum(each.offset < self._sent for each in self._unsent)
            self._send(Piece(self, text, [self._unsent.popleft() for _ in range(count)]))
        if self.stops.has_stopped:
            self._finish("stop", is_cut_short=True)
        elif not is_text and item is not None:
            self._unsent.clear()
            self.calls += [item] if isinstance(item, ToolCall) else []
            self._send(Piece(self, item))
            if self.calls and not self.may_call_several:
                self._finish("stop", is_cut_short=True)

    def _finish(self, reason: str, is_cut_short: bool = False) -> None:
        if self.finish_reason is None:
            self.finish_reason, self.is_cut_short = "tool_calls" if self.calls else reason, is_cut_short
            self._send(Piece(self, None))


class Answer:
    cached_tokens = 0
    _error: Exception | None = None

    def __init__(self, engine: Any, inputs: Any, order: Order, stops: list[str], parser: Callable[[], Any]) -> None:
        self._engine, self.inputs, self.order, self.prompt_tokens = engine, dict(inputs), order, prompt_length(inputs)
        self.tokenizer = getattr(engine.processor, "tokenizer", engine.processor)._tokenizer
        self._pieces = asyncio.Queue[Piece | None]()
        send = self._pieces.put_nowait
        self.choices = [Choice(index, self.tokenizer, parser(), stops, send) for index in range(order.choices)]
        self._has_begun = asyncio.Event()

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    async def begin(self) -> None:
        """Waits for the first token, so that what the model's process refuses gets its status even if streamed."""
        self._task = asyncio.create_task(self._run())
        handling = asyncio.current_task()
        assert handling is not None
        handling.add_done_callback(lambda _: self._task.cancel())  # However it ends, as when the client leaves.
        await self._has_begun.wait()
        if self._error is not None:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        """All that has arrived, each time."""
        while True:
            pieces = [await self._pieces.get(), *(self._pieces.get_nowait() for _ in range(self._pieces.qsize()))]
            yield list(filter(None, pieces))
            if pieces[-1] is None:
                break
        if self._error is not None:
            raise self._error

    def put_token(self, token: Token) -> None:
        """The engine calls this."""
        self.cached_tokens = token.cached_tokens
        self.choices[token.choice].take(token)
        self._has_begun.set()
        if all(each.finish_reason for each in self.choices) and any(each.is_cut_short for each in self.choices):
            self._task.cancel()

    async def _run(self) -> None:
        try:
            await self._engine._send_request("generate", (self.inputs, self.order), streamer=self)
            for choice in self.choices:
                choice.close("length")
        except Exception as error:
            self._error = error
        finally:
            self._has_begun.set()
            self._pieces.put_nowait(None)
