"""The endpoints that generate text: from a request's body to its prompt, its `Answer` and its reply."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jinja2 import TemplateError
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import (
    BaseHandler,
    _unwrap_ids,
    build_response_parser,
    parse_assistant_message,
    prompt_length,
)

from .answer import Answer
from .fields import ChatFields, CompletionFields, Fields, ResponseFields, TemplateFields
from .gate import authorization
from .messages import checked_messages, checked_tools, checked_variables
from .protocol import Refusal
from .replies import ChatReply, CompletionReply
from .responses import ResponseReply


class _Handler(BaseHandler):
    model_manager: Any
    _prompt_field: str

    def _answer(
        self, request_id: str, fields: Fields, engine: Any, inputs: Any, parser: Callable[[], Any] = lambda: None
    ) -> Answer:
        order, stops = fields.order(engine.generation_config, prompt_length(inputs), authorization.get())
        try:
            self._check_prompt_length(engine, inputs)
        except ValueError as error:
            raise Refusal(str(error), self._prompt_field, "context_length_exceeded") from error
        if not prompt_length(inputs):
            raise Refusal("The prompt has no tokens.", self._prompt_field, "invalid_value")
        body = fields.model_dump(exclude={"cache_salt"}, exclude_unset=True, warnings=False)
        self._log_request(request_id, engine, inputs, order.settings, fields.stream, body)
        return Answer(engine, inputs, order, stops, parser)

    async def _chat(
        self, request_id: str, fields: TemplateFields, messages: Callable[[], list[dict[str, Any]]]
    ) -> tuple[Answer, Callable[..., Any]]:
        """The answer, and a parser for all its tokens at once."""
        engine = self.model_manager.get_engine(fields.model)
        tools = checked_tools(fields, engine.processor)
        with self._reading_the_prompt():
            checked = checked_messages(messages(), self._prompt_field, engine)
            arguments = {"tools": tools, "chat_template_kwargs": checked_variables(fields, engine.processor)}
            inputs = await self.run_in_thread(self.render_messages, engine, checked, arguments)
        model, prompt = (engine.processor, engine.model_config), {"input_ids": inputs["input_ids"], "tools": tools}
        answer = self._answer(request_id, fields, engine, inputs, partial(build_response_parser, *model, **prompt))
        for choice in answer.choices:
            choice.may_call_several = fields.parallel_tool_calls
        return answer, partial(parse_assistant_message, *model, **prompt)

    @contextmanager
    def _reading_the_prompt(self) -> Iterator[None]:
        """Templates, tokenizers and decoders of images raise whatever a malformed prompt makes them run into."""
        try:
            yield
        except Refusal:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, OSError, TemplateError) as error:
            message = f"Cannot make a prompt of `{self._prompt_field}`: {type(error).__name__}: {error!s:.500}"
            raise Refusal(message, self._prompt_field, "invalid_value") from error


class Chat(_Handler):
    _prompt_field = "messages"

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        fields = ChatFields.of(body)
        answer, parse = await self._chat(request_id, fields, lambda: fields.messages)
        return await ChatReply(answer, request_id, self.model_manager.name, parse).send(fields)


class Responses(_Handler):
    _prompt_field = "input"

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        fields = ResponseFields.of(body)
        answer, _ = await self._chat(request_id, fields, partial(ResponseHandler._normalize_input, dict(fields)))
        return await ResponseReply(answer, request_id, self.model_manager.name, fields).send(fields)


class Completions(_Handler):
    _prompt_field = "prompt"

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        fields = CompletionFields.of(body)
        engine, prompt = self.model_manager.get_engine(fields.model), "".join(fields.prompt)
        tokenizer = getattr(engine.processor, "tokenizer", engine.processor)
        with self._reading_the_prompt():
            inputs = await self.run_in_thread(tokenizer, prompt, return_tensors=None if engine.use_cb else "pt")
        answer = self._answer(request_id, fields, engine, inputs)
        for choice in () if engine.model_config.is_encoder_decoder else answer.choices:
            choice.go_on_from(_unwrap_ids(inputs["input_ids"]))
        return await CompletionReply(answer, request_id, self.model_manager.name, prompt).send(fields)
